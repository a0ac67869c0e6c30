"""Messages and values as columns of declared types, and back."""

import json
import random
from datetime import date, datetime, time
from decimal import Decimal

import pyarrow as pa
import pytest
from aiokafka.partitioner import murmur2

from pystorm.connectors.kafka.partitioning import shares
from pystorm.formats.typed import Column, convert, exact_json, fitter
from pystorm.formats.typed_encoders import sifted
from pystorm.formats.typed_formats import Format

TYPES = {
    "BOOLEAN": pa.bool_(),
    "TINYINT": pa.int8(),
    "INT": pa.int32(),
    "BIGINT": pa.int64(),
    "REAL": pa.float32(),
    "DOUBLE": pa.float64(),
    "DECIMAL": pa.decimal128(20, 8),
    "VARCHAR": pa.string(),
    "BINARY": pa.binary(),
    "DATE": pa.date32(),
    "TIME": pa.time64("us"),
    "TIMESTAMP": pa.timestamp("us"),
    "ANY": pa.string(),
}
BAD = object()


def column(kind, name="V", **more):
    return Column(name, TYPES[kind], kind, is_json=kind == "ANY", **{"any_case": True} | more)


def decoded(decoder, messages):
    faults = {}
    arrays = decoder.decode([m if isinstance(m, bytes) else m.encode() for m in messages], faults)
    rows = zip(*(array.to_pylist() for array in arrays), strict=True)
    return [BAD if at in faults else row for at, row in enumerate(rows)]


@pytest.mark.parametrize(
    ("kind", "text", "expected"),
    [
        *[("INT", text, 12) for text in ("12", '"12"', '" 12 "', "12.0", '"1.2e1"', '"+12"')],
        *[("INT", text, BAD) for text in ("4.7", '"4.7"', '"0x10"', "true", "[1]", "2147483648")],
        ("INT", "4.0000000000000000001", BAD),
        ("INT", '"1e9999"', BAD),
        ("INT", '""', None),
        ("TINYINT", "128", BAD),
        ("BIGINT", "9007199254740993.0", 9007199254740993),
        ("BIGINT", "9223372036854775808", BAD),
        ("DOUBLE", '"757467"', 757467.0),
        ("DOUBLE", "1e999", BAD),
        ("DOUBLE", '"1,5"', BAD),
        ("REAL", "1e39", BAD),
        ("DECIMAL", "123456789012.12345678", Decimal("123456789012.12345678")),
        ("DECIMAL", "0.123456789", BAD),
        ("DECIMAL", "1e12", BAD),
        ("BOOLEAN", '"TRUE"', True),
        ("BOOLEAN", "2", BAD),
        ("VARCHAR", "1.10", "1.10"),
        ("VARCHAR", '{"a": [1, 2.50]}', '{"a":[1,2.50]}'),
        ("VARCHAR", '""', ""),
        ("BINARY", '"b2s="', b"ok"),
        ("BINARY", '"ok!"', BAD),
        ("DATE", '"2024/3/1"', date(2024, 3, 1)),
        ("DATE", '"01/02/2024"', BAD),
        ("DATE", '"2024-03-01 10:00:00"', BAD),
        ("TIME", '"23:59:58.5"', time(23, 59, 58, 500000)),
        ("TIMESTAMP", '"2024-03-01T01:00:00+02:00"', datetime(2024, 2, 29, 23)),
        ("TIMESTAMP", '"2024-03-01 01:00:00 UTC"', datetime(2024, 3, 1, 1)),
        ("TIMESTAMP", "1500", datetime(1970, 1, 1, 0, 0, 1, 500000)),
        ("TIMESTAMP", '"1500"', datetime(1970, 1, 1, 0, 0, 1, 500000)),
        ("TIMESTAMP", '"2024-03-01 01:00:00.1234567"', BAD),
        ("TIMESTAMP", '"0000-01-01 00:00:00"', BAD),
        ("TIMESTAMP", "1e17", BAD),
        ("ANY", '{"a":1.10}', '{"a":1.10}'),
        ("ANY", "null", None),
    ],
)
def test_a_value_converts_only_if_nothing_is_lost(kind, text, expected):
    decoder, row = Format().decoder([column(kind)]), expected if expected is BAD else (expected,)

    # The second time, it has learnt what such data is like.
    for _ in range(2):
        assert decoded(decoder, [f'{{"V":{text}}}']) == [row]


def test_keys_match_exactly_and_else_in_any_case():
    decoder = Format().decoder([column("INT", "ID"), column("INT", "N", any_case=False)])
    messages = ['{"id":1,"n":5}', '{"id":2,"ID":3}', '{"ID":null,"id":4}', '{"Id":5,"id":6}', "{}"]

    assert decoded(decoder, messages) == [(1, None), (3, None), (None, None), BAD, (None, None)]


@pytest.mark.parametrize(
    ("message", "expected"),
    [('{"new":1,"ID":2}', (2,)), ('{"id":3}', (3,)), ('{"Id":5,"id":6}', BAD), ("{}", (None,))],
)
def test_keys_that_no_column_wants_hide_no_other_spelling(message, expected):
    decoder = Format().decoder([column("INT", "ID")])
    decoded(decoder, ['{"ID":1,"other":0}'])

    assert decoded(decoder, [message]) == [expected]


def test_a_timestamp_with_an_offset_is_read_in_the_session_zone():
    decoder = Format().decoder([column("TIMESTAMP", zone="Europe/Paris")])
    messages = ['{"V":"2024-07-01T10:00:00Z"}', '{"V":"2024-07-01 12:00"}', '{"V":1719828000000}']

    assert decoded(decoder, messages) == [(datetime(2024, 7, 1, 12),)] * 3


PIECES = [
    *"0 1 -1 12 128 007 +3 1.0 2.5 -0.0 1e2 1e400 .5 5. 0x1F nan inf true No x é - e".split(),  # noqa: SIM905
    *("", " 4", "2147483648", "9223372036854775808", "0.000000001", "1700000000000", "10:00:01"),
    *("2024-02-29", "2023-02-29", "2024-02-29T10", "2024-02-29 10:00:01.25", "0000-01-01"),
    *("2024-02-29T10:00:01Z", "2024-02-29 10:00:01-0800", "2024-02-29 24:00:00", "b2s="),
]


@pytest.mark.parametrize("kind", TYPES)
def test_a_column_converts_as_its_values_would_alone(kind):
    rng, of = random.Random(kind), column(kind)
    numbers = [0, 1, -1, 200, 2**31, 2**53 + 1, 10**15, 2**63, 2.5, True]

    def alone(value):
        try:
            empty = value is None or (value == "" and of.type != pa.string())
            return None if empty else pa.scalar(fitter(of)(value), of.type).as_py()
        except ValueError:
            return BAD

    for _ in range(400):
        pool = rng.choice([PIECES, PIECES, numbers, PIECES + numbers])
        values, faults = rng.choices([*pool, None], k=rng.choice([1, 1, 2])), {}
        got = convert(values, of, faults).to_pylist()

        got = [BAD if at in faults else value for at, value in enumerate(got)]
        assert repr(got) == repr(list(map(alone, values))), values


@pytest.mark.parametrize("kind", [kind for kind in TYPES if kind != "ANY"])
def test_json_that_changes_how_it_writes_a_column_converts_as_each_value_would(kind):
    rng, of = random.Random(kind), column(kind)
    numbers = [0, 1, 200, 1_700_000_000_000, 10**15, 2**63, Decimal("2.5"), Decimal("2.0")]
    for _ in range(40):
        decoder = Format().decoder([of])
        for _ in range(6):
            pool = rng.choice([PIECES, ["12", "1700000000000"], numbers[:4], numbers, [True]])
            values, faults = rng.choices([*pool, None], k=3), {}
            alone = convert(values, of, faults).to_pylist()
            wanted = [BAD if at in faults else (value,) for at, value in enumerate(alone)]

            messages = [exact_json.encode({"V": value}) for value in values]
            assert repr(decoded(decoder, messages)) == repr(wanted), values


def test_what_a_message_gives_depends_on_no_other():
    rng = random.Random(1)
    columns = [
        column("INT", "A"),
        column("VARCHAR", "B"),
        column("ANY", "C"),
        column("DOUBLE", "D"),
    ]
    values = ["1", "2.0", "2.5", '"3"', '"x"', "null", "true", '{"k":[1]}', "1e400", str(2**40)]
    keys = ["A", "A", "a", "B", "b", "C", "D", "d", "other", "\\u0041", 'q\\"', "B"]
    junk = [b"", b"[1]", b"{}{}", b"{", b'{"B":"\xff"}', b'{"C":"\xff"}', b"[" * 5000]

    def message():
        if rng.random() < 0.05:
            return rng.choice(junk)
        members = (f'"{k}":{rng.choice(values)}' for k in rng.sample(keys, rng.randrange(4)))
        return f"{{{','.join(members)}}}".encode()

    for _ in range(20):
        messages, decoder = [message() for _ in range(60)], Format().decoder(columns)
        together, rest = [], messages
        while rest:
            size = rng.choice([1, 2, 20])
            together, rest = together + decoded(decoder, rest[:size]), rest[size:]

        assert together == [decoded(Format().decoder(columns), [each])[0] for each in messages]


SAMPLES = {
    "BOOLEAN": [True, False],
    "BIGINT": [-(2**63), 7],
    "REAL": [0.1, 3e38],
    "DOUBLE": [1e-7, 2.0, 1e22],
    "DECIMAL": [Decimal("1E-8"), Decimal("0"), Decimal("-123456789012.5")],
    "VARCHAR": ['a,"b"', "é\\ ", "x;y", "\x01"],
    "BINARY": [b"\0\xff"],
    "DATE": [date(1, 1, 1), date(2024, 2, 29)],
    "TIME": [time(1, 2, 3), time(1, 2, 3, 4000), time(1, 2, 3, 4)],
    "TIMESTAMP": [datetime(1969, 1, 2, 3, 4, 5, 6000), datetime(2024, 1, 1), datetime.max],
    "ANY": ['{"a":[1.50,"x"]}', '"text"', "5"],
}


@pytest.mark.parametrize("format", [Format(), Format("csv"), Format("tsv", "\t")], ids=str)
def test_what_is_written_reads_back_the_same(format):
    rng, columns = random.Random(2), [column(kind, kind) for kind in SAMPLES]
    for size in (1, 1, 30):
        nulls = {kind: [None] * (format.kind == "json" or kind != "VARCHAR") for kind in SAMPLES}
        given = {
            k: pa.array(rng.choices(v + nulls[k], k=size), TYPES[k]) for k, v in SAMPLES.items()
        }
        batch = pa.record_batch(given)

        messages = format.encoder(columns).messages(batch)

        rows = [tuple(row.values()) for row in batch.to_pylist()]
        assert decoded(format.decoder(columns), messages) == rows


def test_json_has_the_shortest_digits_and_iso_times():
    columns = [column(kind, kind) for kind in ("REAL", "DECIMAL", "TIMESTAMP")]
    values = 0.1, Decimal("1E-8"), datetime(2024, 1, 2, 3, 4, 5, 60000)
    batch = pa.record_batch(
        {c.name: pa.array([v], c.type) for c, v in zip(columns, values, strict=True)}
    )

    assert Format().encoder(columns).messages(batch) == [
        b'{"REAL":0.1,"DECIMAL":0.00000001,"TIMESTAMP":"2024-01-02T03:04:05.060"}'
    ]


def avro(kind):
    fields = [{"name": "v", "type": kind}]
    return Format("avro", schema=json.dumps({"type": "record", "name": "R", "fields": fields}))


@pytest.mark.parametrize(
    ("format", "kind", "good", "bad", "words"),
    [
        (Format(), "DOUBLE", 1.0, float("nan"), "NaN"),
        (Format(), "TIMESTAMP", 0, 2**62, "year"),
        (Format("tsv", "|"), "VARCHAR", "a\tb", "a|b", "delimiter"),
        (Format("tsv", "\t"), "VARCHAR", "a", "a\nb", "line end"),
        (avro("int"), "BIGINT", 1, 2**40, "Avro"),
        (avro("string"), "VARCHAR", "a", None, "Avro"),
        (avro("long"), "TIMESTAMP", 1000, 1001, "milliseconds"),
    ],
)
def test_a_row_that_cannot_be_written_is_left_out_alone(format, kind, good, bad, words):
    batch = pa.record_batch({"V": pa.array([good, bad, good], TYPES[kind])})

    messages, [(_, reason)] = sifted(format.encoder([column(kind)]).messages, batch)

    assert decoded(format.decoder([column(kind)]), messages) == [(batch["V"][0].as_py(),)] * 2
    assert words in reason


def test_keys_go_to_the_partitions_of_kafkas_own_hash():
    rng = random.Random(3)
    keys = [rng.randbytes(rng.choice([0, 1, 2, 3, 4, 7, 8, 36, 300])) for _ in range(1000)]

    found = shares(keys, list(range(1000)), 5)

    for index in range(5):
        rows = [at for at, key in enumerate(keys) if (murmur2(key) & 0x7FFFFFFF) % 5 == index]
        assert found[index] == ([keys[at] for at in rows], rows)
