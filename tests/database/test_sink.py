"""DatabaseSink in acked mode, and what is the same in both."""

import enum
import os
import signal
from contextlib import closing
from datetime import UTC, date, datetime, timedelta, timezone
from decimal import Decimal
from uuid import UUID

import numpy
import pytest

from postgres_server import PASSWORD
from pystorm import InvalidTopology, PystormError, Secret, TopologyBuilder
from pystorm.connectors.database import DatabaseSink
from pystorm.connectors.database import postgres as postgres_module
from pystorm.testing import run
from support import Feeder, Rows, chain, numbers, wait_for


def write(url, rows, fields, table="t", **options):
    return run(chain(Rows(rows, fields), DatabaseSink(url, table, **options)), timeout=60)


def test_several_tasks_insert_every_row(db):
    db("CREATE TABLE t (value integer, note text DEFAULT 'none')")

    run(chain(numbers(30_000), DatabaseSink(db.url, "t"), parallelism=3))

    assert db("SELECT count(*), count(DISTINCT value), max(note) FROM t") == [
        (30_000, 30_000, "none")
    ]


def test_an_upsert_keeps_the_last_row_of_each_key(db):
    db("CREATE TABLE t (a text, b integer, n integer, other text, PRIMARY KEY (b, a))")
    db("INSERT INTO t VALUES ('x', 1, -1, 'kept')")

    write(db.url, [["x", n % 2, n] for n in range(1000)], ["A", "b", "n"], key=["A", "b"])

    assert db("SELECT * FROM t ORDER BY b") == [("x", 0, 998, None), ("x", 1, 999, "kept")]


def test_streams_with_different_fields_fill_their_own_columns(db):
    db("CREATE TABLE t (id integer PRIMARY KEY, a text, b text)")
    builder = TopologyBuilder()
    sink = builder.set_bolt("sink", DatabaseSink(db.url, "t", "id"))
    for name, row in ("a", [1, "x"]), ("b", [1, "y"]), ("id", [1]):
        builder.set_spout(name, Rows([row], dict.fromkeys(["id", name])))
        sink.shuffle_grouping(name)

    run(builder.create_topology())

    assert db("SELECT * FROM t") == [(1, "x", "y")]


@pytest.mark.parametrize("table", ['a "b"; -- %s ? c.d', "excluded", "Select"])
@pytest.mark.parametrize("keyed", [False, True])
def test_names_stay_names(db, table, keyed):
    fields = ['it\'s "odd", 100%', "order", "?"]
    quoted, *columns = ('"' + name.replace('"', '""') + '"' for name in [table, *fields])
    db(f"CREATE TABLE {quoted} ({columns[0]} text UNIQUE, {columns[1]} text, {columns[2]} text)")
    row = ("'); --", "\\N\t\n\\.", "%s")

    write(db.url, [row], fields, table, key=fields[0] if keyed else None)

    assert db(f"SELECT * FROM {quoted}") == [row]


@pytest.mark.parametrize("key", [None, "id"])
def test_a_refused_row_is_a_dead_letter_and_the_others_are_written(db, key):
    db("CREATE TABLE t (id integer PRIMARY KEY, n bigint NOT NULL CHECK (n >= 0))")
    bad = {10: -1, 50: None, 51: 2**70, 99: -5}

    result = write(db.url, [[id, bad.get(id, id)] for id in range(100)], ["id", "n"], key=key)

    assert db("SELECT id FROM t ORDER BY id") == [(id,) for id in range(100) if id not in bad]
    assert len(result.dead_letters) == len(bad)
    assert any("check constraint" in letter.error.lower() for letter in result.dead_letters)


def test_a_key_of_none_is_refused(db):
    db("CREATE TABLE t (k text UNIQUE)")

    result = write(db.url, [["a"], [None]], ["k"], key="k")

    assert db("SELECT * FROM t") == [("a",)]
    assert result.dead_letters[0].error == "Its key 'k' is None."


def test_a_key_of_nan_is_refused_and_gets_no_made_up_id(sqlite):
    sqlite("CREATE TABLE t (k integer PRIMARY KEY)")

    result = write(sqlite.url, [[7], [float("nan")]], ["k"], key="k")

    assert sqlite("SELECT * FROM t") == [(7,)]
    assert result.dead_letters[0].error == "Its key 'k' is NaN."


class Colour(enum.Enum):
    RED = "red"


AT = datetime(2024, 5, 1, 12, tzinfo=UTC)
VALUES = [
    # What is emitted, what SQLite holds, and PostgreSQL's type and value.
    (b"\0\xff", b"\0\xff", "bytea", b"\0\xff"),
    (AT, "2024-05-01 12:00:00+00:00", "timestamptz", AT),
    (date(2024, 5, 1), "2024-05-01", "date", date(2024, 5, 1)),
    (timedelta(seconds=-90), -90.0, "interval", timedelta(seconds=-90)),
    (Decimal("1.50"), "1.50", "numeric", Decimal("1.50")),
    (UUID(int=1), str(UUID(int=1)), "uuid", UUID(int=1)),
    ({"a": [1, None]}, '{"a":[1,null]}', "jsonb", {"a": [1, None]}),
    (True, 1, "jsonb", True),
    ([1, 2.5], "[1,2.5]", "real[]", [1.0, 2.5]),
    (("a", None), '["a",null]', "text[]", ["a", None]),
    ([1], "[1]", "text", "[1]"),
    (3.0, 3.0, "integer", 3),
    (Colour.RED, "red", "text", "red"),
    (numpy.int32(7), 7, "integer", 7),
    (numpy.arange(2), "[0,1]", "integer[]", [0, 1]),
]
NAMES = [f"c{n}" for n in range(len(VALUES))]


def test_sqlite_gets_its_table_made_and_keeps_values_as_they_are(sqlite):
    write(sqlite.url, [[each[0] for each in VALUES]] * 2, NAMES, key="c6")

    assert sqlite("SELECT * FROM t") == [tuple(each[1] for each in VALUES)]


def test_postgresql_gets_values_in_the_columns_types(postgres):
    columns = ", ".join(f"{name} {each[2]}" for name, each in zip(NAMES, VALUES, strict=True))
    postgres(f'CREATE SCHEMA "s%"; CREATE TABLE "s%".t ({columns})')

    write(postgres.url, [[each[0] for each in VALUES]], NAMES, schema="s%")

    assert postgres('SELECT * FROM "s%".t') == [tuple(each[3] for each in VALUES)]


def test_a_time_keeps_its_instant_whatever_the_zones(postgres):
    postgres("CREATE TABLE t (plain timestamp, zoned timestamptz, several timestamp[])")
    naive, east = AT.replace(tzinfo=None), AT.astimezone(timezone(timedelta(hours=2)))

    rows = [[at, at, [at]] for at in (naive, east)]
    write(f"{postgres.url}?options=-cTimeZone%3DAsia/Tokyo", rows, ["plain", "zoned", "several"])

    assert postgres("SELECT * FROM t") == [(naive, AT, [naive])] * 2


def test_postgresql_neither_rounds_nor_cuts(postgres):
    postgres("CREATE TABLE base (n integer, s varchar(2)); CREATE VIEW t AS SELECT * FROM base")
    rows = [[1.5, "a"], ["one", "a"], [1, "abc"], [1, "\0"], ["2", "ok"]]

    assert len(write(postgres.url, rows, ["n", "s"]).dead_letters) == 4
    assert postgres("SELECT * FROM base") == [(2, "ok")]


@pytest.mark.parametrize(
    ("columns", "key", "message"),
    [
        ("values_ text", None, "no column 'value'.*Did you mean 'values_'"),
        ("value text, more text NOT NULL", None, "needs a value for 'more'"),
        ("value text", "value", "no unique index on the key.*CREATE UNIQUE INDEX"),
        ("value text", "valeu", "key 'valeu' is not among.*Did you mean 'value'"),
    ],
)
def test_a_table_that_does_not_fit_fails_the_start(db, columns, key, message):
    db(f"CREATE TABLE t ({columns})")

    with pytest.raises(PystormError, match=message):
        write(db.url, [], ["value"], key=key)


def test_the_error_for_a_missing_table_has_a_statement_that_makes_it(postgres):
    with pytest.raises(PystormError, match="has no table") as raised:
        write(postgres.url, [], ["k", "v"], key="k")
    postgres(str(raised.value).partition("want: ")[2])

    write(postgres.url, [["a", "b"]], ["k", "v"], key="k")
    assert postgres("SELECT * FROM t") == [("a", "b")]


def test_the_url_or_the_password_may_be_a_secret(postgres, monkeypatch):
    postgres("CREATE TABLE t (n integer)")
    monkeypatch.setenv("URL", postgres.url)
    monkeypatch.setenv("WORD", PASSWORD)

    write(Secret.env("URL"), [[1]], ["n"])
    write(postgres.url.replace(f":{PASSWORD}", ""), [[2]], ["n"], password=Secret.env("WORD"))

    assert postgres("SELECT * FROM t ORDER BY n") == [(1,), (2,)]


@pytest.mark.parametrize(
    ("password", "database", "message"),
    [
        ("hunter2", "postgres", "password authentication failed"),
        (PASSWORD, "none", 'database "none" does not exist'),
        ("hun@ter2", "postgres", "malformed"),
        ("hun/ter2", "postgres", "malformed"),
        ("hun%ter2", "postgres", "malformed"),
    ],
)
def test_a_wrong_url_fails_at_once_and_shows_no_password(
    server, caplog, password, database, message
):
    with pytest.raises(PystormError, match=message) as raised:
        write(server.url(database, password), [], ["n"])

    shown = str(raised.getrepr(style="native")) + caplog.text
    assert "ter2" not in shown and PASSWORD not in shown


@pytest.mark.parametrize(
    "url", ["mysql://me:hunter2@localhost/db", "password=hunter2", "sqlite://"]
)
def test_another_kind_of_url_is_refused_when_built(url):
    with pytest.raises(InvalidTopology, match="URL must be") as raised:
        DatabaseSink(url, "t")
    assert "hunter2" not in str(raised.value)


def stalled(cluster):
    described = cluster.describe("test")
    return described["health"] == "stalled" and str(described)


def test_a_server_that_is_down_shows_as_a_stall_and_flow_resumes(cluster, server, postgres):
    postgres("CREATE TABLE t (value text PRIMARY KEY)")
    spout = Feeder("before")
    cluster.submit("test", chain(spout, DatabaseSink(postgres.url, "t", "value")))
    wait_for(lambda: spout.acked)

    server.stop()
    try:
        spout.queue.append("during")
        shown = wait_for(lambda: stalled(cluster))
    finally:
        server.start()
    assert f"PostgreSQL at 127.0.0.1:{server.port}" in shown and PASSWORD not in shown

    wait_for(lambda: spout.failed)
    spout.queue.append("during")
    wait_for(lambda: len(spout.acked) == 2 and not stalled(cluster))
    assert postgres("SELECT * FROM t ORDER BY 1") == [("before",), ("during",)]


def test_a_frozen_connection_is_given_up(cluster, postgres, monkeypatch):
    monkeypatch.setattr(postgres_module, "_ANSWER_SECS", 1.0)
    postgres("CREATE TABLE t (value text)")
    spout = Feeder("before")
    cluster.submit("test", chain(spout, DatabaseSink(postgres.url, "t")))
    wait_for(lambda: spout.acked)
    mine = "application_name = 'pystorm' AND datname = current_database()"
    [(backend,)] = postgres(f"SELECT pid FROM pg_stat_activity WHERE {mine}")

    os.kill(backend, signal.SIGSTOP)
    try:
        spout.queue.append("lost")
        assert "has not answered" in wait_for(lambda: stalled(cluster))
        spout.queue.append("after")
        wait_for(lambda: "after" in spout.acked)
    finally:
        os.kill(backend, signal.SIGCONT)


def test_a_locked_table_is_waited_for(cluster, db):
    db("CREATE TABLE t (value integer)")
    with closing(db.connect()) as other:
        other.execute("BEGIN EXCLUSIVE" if "sqlite" in db.url else "BEGIN; LOCK t")
        cluster.submit("test", chain(numbers(100), DatabaseSink(db.url, "t")))
        assert "lock" in wait_for(lambda: stalled(cluster))

    cluster.wait("test", 60)
    assert db("SELECT count(*) FROM t") == [(100,)]


def test_a_table_that_is_dropped_stops_the_topology(cluster, db):
    db("CREATE TABLE t (value text)")
    spout = Feeder("before")
    cluster.submit("test", chain(spout, DatabaseSink(db.url, "t")))
    wait_for(lambda: spout.acked)

    db("DROP TABLE t")
    spout.queue.append("after")

    with pytest.raises(PystormError, match="cannot be written"):
        cluster.wait("test", 30)
