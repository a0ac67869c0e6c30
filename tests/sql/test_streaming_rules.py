"""Late rows, bad rows, upserts, freed state, and what is refused."""

import pyarrow as pa
import pytest

from pystorm.engine.values import unpack
from pystorm.sql.errors import SqlError
from pystorm.sql.storm import compile_script
from pystorm.sql.storm.buckets import BUCKET, with_buckets
from sql.streaming import Streams, at, script

TEN = "INTERVAL '10' SECOND"
WINDOWS = {
    "tumble": f"TABLE(TUMBLE(TABLE A, DESCRIPTOR(TS), {TEN}))",
    "hop": f"TABLE(HOP(TABLE A, DESCRIPTOR(TS), INTERVAL '5' SECOND, {TEN}))",
    "session": "TABLE(SESSION(TABLE A PARTITION BY K, DESCRIPTOR(TS), INTERVAL '2' SECOND))",
}
SUMS = "SELECT K, SUM({}) FROM {} GROUP BY K, window_start, window_end"
NEAR = f"A.K = B.K AND B.TS BETWEEN A.TS AND A.TS + {TEN}"
PAIR = "K VARCHAR, N BIGINT"


def rows(*times, key="a", value=1):
    return [(id, key, value, secs if secs is None else at(secs)) for id, secs in enumerate(times)]


@pytest.mark.parametrize("size", [1, 7])
def test_a_row_is_late_by_its_place_in_the_data_and_not_in_a_batch(size):
    given = rows(1, 13.9, 2, 14, 3, None, 10)
    with Streams(SUMS.format("V", WINDOWS["tumble"]), PAIR) as streams:
        for start in range(0, len(given), size):
            streams.feed("A", given[start : start + size])

        assert streams.rows() == [("a", 2)]
        late, timeless = sorted(streams.dead_letters, key=lambda letter: letter.error)
        assert unpack(late.values) == [4, "a", 1, at(3)]
        assert "late: event time had reached 1970-01-01 00:00:10" in late.error
        assert "NULL" in timeless.error
        streams.close_all_windows()
        assert streams.rows() == [("a", 2), ("a", 3)]


def test_a_row_that_is_filtered_out_is_not_late():
    query = f"SELECT K, COUNT(*) FROM {WINDOWS['hop']} WHERE ID <> 1 GROUP BY K, window_end"
    with Streams(query, PAIR) as streams:
        streams.feed("A", rows(100, 1))

        assert not streams.dead_letters


def test_an_expression_that_fails_takes_only_its_row_or_its_group():
    query = f"SELECT K, 12 / SUM(6 / V) FROM {WINDOWS['tumble']} GROUP BY K, window_end"
    with Streams(query, PAIR) as streams:
        streams.feed("A", rows(1, 2, value=3) + rows(1, value=0) + rows(1, key="b", value=7))
        streams.close_all_windows()

        assert streams.rows() == [("a", 3)]
        assert len(streams.dead_letters) == 2


def test_a_bad_row_of_a_lookup_table_leaves_the_stream_alone():
    query = "SELECT D.K, A.ID FROM A JOIN D ON CAST(D.K AS INT) = A.V"
    with Streams(query, PAIR) as streams:
        streams.feed("D", rows(0, key="1") + rows(0, key="one"))
        streams.feed("A", rows(5))

        assert streams.rows() == [("1", 0)]
        assert [unpack(letter.values)[1] for letter in streams.dead_letters] == ["one"]


def test_an_interval_join_gives_matches_at_once_and_the_rest_when_none_can_come():
    with Streams(f"SELECT A.K, B.ID FROM A LEFT JOIN B ON {NEAR}", PAIR) as streams:
        streams.feed("A", rows(0) + rows(0, key="b") + rows(99, key="z"))
        streams.feed("B", rows(10, 14))
        assert streams.rows() == [("a", 0)]

        streams.feed("B", rows(14.001))
        assert streams.rows() == [("a", 0), ("b", None)]


@pytest.mark.parametrize(
    "query",
    [
        *(SUMS.format("V", source) for source in WINDOWS.values()),
        f"SELECT A.K, B.ID FROM A FULL JOIN B ON {NEAR}",
    ],
    ids=[*WINDOWS, "join"],
)
def test_state_is_freed_as_time_passes(query):
    with Streams(query, PAIR) as streams:
        sizes = []
        for start in range(0, 800, 100):
            for name in "AB":
                streams.feed(name, rows(*range(start, start + 100, 4)))
            (operator,) = streams.operators
            sizes.append(sum(map(len, streams.state(operator).values())))

        assert 0 < sizes[-1] <= 2 * sizes[0]
        streams.advance_watermark(900)
        streams.advance_time(1)
        assert not streams.state(operator)


def test_upserts_come_for_changes_only_and_a_row_that_fails_having_is_deleted():
    query = "SELECT K, 60 / SUM(V) FROM A GROUP BY K HAVING SUM(V) > 0"
    with Streams(query, "K VARCHAR PRIMARY KEY, N BIGINT") as streams:
        for value in (-1, 3, 0, 1, -3, -1, 2):
            streams.feed("A", rows(0, value=value))

        written = [tuple(row) for row in streams.output("select-O")]
        assert written == [("a", 30, False), ("a", 20, False), ("a", None, True), ("a", 60, False)]
        assert not streams.dead_letters


@pytest.mark.parametrize(
    ("query", "reason", "place"),
    [
        ("SELECT A.K, B.ID FROM A JOIN B ON A.K = B.K", "Bound it by time", "JOIN"),
        ("SELECT A.K, B.ID FROM A JOIN B ON A.TS < B.TS", "Bound it by time", "JOIN"),
        ("SELECT A.K, D.ID FROM A RIGHT JOIN D ON A.K = D.K", "never matches", "RIGHT"),
        (f"SELECT A.K, B.ID FROM A LEFT JOIN B ON {NEAR} AND A.V / B.V = 1", "one side", "LEFT"),
        ("SELECT K, COUNT(*) FROM A GROUP BY K, V", "all the GROUP BY keys (K, V)", "K, V"),
        ("SELECT MAX(K), COUNT(*) FROM A", "a constant", ""),
        ("SELECT 'x', MAX(N) FROM (SELECT SUM(V) AS N FROM A GROUP BY K)", "outermost", "K)"),
        ("SELECT K, STDDEV_POP(V) FROM A GROUP BY K", "STDDEV_POP cannot", ""),
        ("SELECT K, V FROM A ORDER BY V", "ORDER BY cannot", "V"),
        ("SELECT K, V FROM A LIMIT 3", "LIMIT cannot", "3"),
        ("SELECT K, SUM(V) OVER (PARTITION BY K) FROM A", "OVER cannot", "SUM"),
        ("SELECT K, V FROM A EXCEPT SELECT K, V FROM B", "EXCEPT cannot", "SELECT K, V FROM B"),
        ("SELECT K, V FROM A WHERE V IN (SELECT V FROM B)", "keep changing", ""),
        (
            "WITH A2 AS (SELECT K, V, FLOOR(TS TO HOUR) AS TS FROM A) "
            + SUMS.format("V", WINDOWS["tumble"].replace("TABLE A", "TABLE A2")),
            "TS has no watermark",
            "TABLE(TUMBLE",
        ),
    ],
)
def test_what_cannot_stream_is_refused_with_its_reason_and_place(query, reason, place):
    text = script(query, "K VARCHAR PRIMARY KEY, N DOUBLE")

    with pytest.raises(SqlError) as caught:
        compile_script(text)

    assert reason in caught.value.message
    assert caught.value.line == 5
    assert text.splitlines()[4][caught.value.column - 1 :].startswith(place)


def test_buckets_never_change_as_stored_state_is_dealt_by_them():
    table = pa.table({"text": ["a", "é", None], "number": [1, -7, None], "real": [0.0, -0.0, 2.5]})

    found = [with_buckets(table, [name])[BUCKET].to_pylist() for name in table.column_names]

    assert found == [[71, 0, 66], [85, 110, 0], [0, 0, 47]]


def test_an_aggregate_that_is_used_twice_is_computed_once():
    sums = f"SELECT K, COUNT(*) FROM {WINDOWS['tumble']} WHERE K <> '{{}}' GROUP BY K, window_end"

    with Streams(" UNION ALL ".join(map(sums.format, ["c1", "c1", "c2"])), PAIR) as streams:
        streams.feed("A", rows(1, key="c2"))
        streams.close_all_windows()

        assert len(streams.operators) == 2
        assert streams.rows() == [("c2", 1)] * 2
