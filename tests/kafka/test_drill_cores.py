"""Seeded checks that the quick ways to read a topic agree with the plain ones."""

import json
import random
from types import SimpleNamespace

import pyarrow as pa
import pytest

import planning
from drilling import random_condition
from pystorm.connectors.kafka.records import Records
from pystorm.sql.analysis import scans
from pystorm.sql.dialects import DRILL
from pystorm.sql.drill.messages import Decoder
from pystorm.sql.drill.options import Options
from pystorm.sql.drill.pushdown import Pushdown
from pystorm.sql.drill.shapes import Builder, Shape, widened
from pystorm.sql.drill.tables import sql_type_of


def as_messages(values):
    records = Records(("t", 0), 0)
    records.add([SimpleNamespace(offset=at, value=each) for at, each in enumerate(values)], True)
    return records


ODD = [
    *(
        None,
        b"",
        b" \r\n",
        b"null",
        b"[1]",
        b"7",
        b"{}{}",
        b'{"a":[{}',
        b"{}]}",
        b'{"a":"}',
        b'{"}',
    ),
    *(b'{"a":1}\n{"a":2}', b'{"a":NaN}', b'{"z":"\xff"}', b'{"z":1e999}', b'{"a":"\\ud800"}'),
    *(b'\xef\xbb\xbf{"a":3}', b'{\n "A": 4\n}\n', b'{"\\u0061":5}', b'{"q\\"":1,"b":2}', b"{}"),
]


@pytest.mark.parametrize("seed", range(10))
def test_a_messages_row_does_not_depend_on_its_neighbours(seed):
    rng, options = random.Random(seed), Options(skip_invalid=True)

    def rows(decoder, values):
        found, kept, skipped = decoder.decode(as_messages(values))
        cells = [
            {k.lower(): repr(v[at]) for k, v in found.items() if v[at] is not None}
            for at in range(kept.true_count)
        ]
        return cells, kept.to_pylist(), [None] * skipped

    for _ in range(30):
        wanted = rng.choice([None, frozenset(), frozenset("a"), frozenset("ab")])
        decoder = Decoder(options, wanted)
        for _ in range(4):
            values = [b'{"a":1,"b":"x","z":[]}'] * 2 + rng.sample(ODD, rng.choice([0, 1, 1, 3]))
            rng.shuffle(values)
            alone = [Decoder(options, wanted) for _ in values]
            each = [rows(one, [value, b"!"]) for one, value in zip(alone, values, strict=True)]
            expected = (
                [row for cells, _, _ in each for row in cells],
                [kept[0] for _, kept, _ in each],
                [skip for _, _, skipped in each for skip in skipped[1:]],
            )
            assert rows(decoder, values) == expected, values


@pytest.mark.parametrize("seed", range(10))
def test_types_and_values_do_not_depend_on_where_pieces_end(seed):
    rng = random.Random(seed)

    def maker(depth):
        """Its values share a type, apart from NULLs, missing keys and whole numbers."""
        kind = rng.randrange(6 if depth else 4)
        if kind == 4:
            item = maker(depth - 1)
            make = lambda: [item() for _ in range(rng.randrange(3))]  # noqa: E731
        elif kind == 5:
            members = {key: maker(depth - 1) for key in "abc"}
            make = lambda: {k: members[k]() for k in rng.sample("abc", rng.randrange(4))}  # noqa: E731
        else:
            options = [[1, -(2**63)], [1, 2.5, 2**70], ["", "é"], [True, False]][kind]
            make = lambda: rng.choice(options)  # noqa: E731
        return lambda: None if rng.random() < 0.25 else make()

    def plain(value):
        if isinstance(value, dict):
            return {key: plain(each) for key, each in value.items() if each is not None}
        return (
            list(map(plain, value)) if isinstance(value, list) else {} if value == "{}" else value
        )

    def read(values, size):
        shape, arrays = Shape(classes={dict}), []
        for start in rng.sample(starts := range(0, len(values), size), len(starts)):
            own, builder = Shape(classes={dict}), Builder(Options(), frozenset(), {()}, (0, start))
            arrays.append(
                (start, builder.members({"v": values[start : start + size]}, own, (), None))
            )
            shape.merge(own)
        kind = sql_type_of(shape, False).arrow
        return kind, [
            row["v"] for _, each in sorted(arrays) for row in widened(each, kind).to_pylist()
        ]

    for _ in range(20):
        make = maker(3)
        values = [make() for _ in range(12)]
        kind, found = read(values, 12)
        assert plain(found) == plain(values), json.dumps(values)
        assert read(values, rng.randrange(1, 5)) == (kind, found), json.dumps(values)


def test_pushdown_leaves_out_no_row_that_meets_the_condition():
    rng, narrowed = random.Random(3), 0
    snapshot = {0: range(20), 1: range(7, 30), 2: range(4, 4)}
    log = [
        (index, at, rng.randrange(at + 5), at % 7) for index in snapshot for at in snapshot[index]
    ]
    names = ["kafkaPartitionId", "kafkaMsgOffset", "kafkaMsgTimestamp", "n"]
    table = pa.table(list(zip(*log, strict=True)), names)

    def first_at(millis):
        later = {index: at for index, at, time, _ in reversed(log) if time >= millis}
        return {index: later.get(index, each.stop) for index, each in snapshot.items()}

    def evaluate(constant):
        return planning.database().query(f"SELECT {constant.sql}")[0][0].as_py()

    for _ in range(300):
        sql = (
            f"SELECT kafkaPartitionId, kafkaMsgOffset FROM t WHERE {random_condition(rng, 2, 't')}"
        )
        [(scan, conditions)] = scans(planning.plan_of(DRILL, sql, t=table))
        columns = {column: column.name for column in scan.columns}
        ranges = Pushdown(snapshot, first_at, columns, evaluate).of_all(conditions)
        rows = planning.rows(DRILL, sql, t=table)

        assert all(at in ranges.get(index, ()) for index, at in rows), sql
        narrowed += bool(rows) and sum(map(len, ranges.values())) < len(log)
    assert narrowed > 50
