"""Drill's queries on a real broker."""

import json
import random
import re
import subprocess
import sys
import threading

import pyarrow as pa
import pytest

from daemons import free_port
from drilling import Drill, point_at, query_processes, random_condition
from pystorm.sql.drill import DrillSession, pieces, query, scan
from pystorm.sql.drill.options import ALL_TEXT, READER, SKIP, UNION
from pystorm.sql.drill.pushdown import Pushdown
from pystorm.sql.session import Cancelled, Job
from pystorm.topology.errors import PystormError
from support import ROOT, wait_for

METADATA = ["kafkaTopic", "kafkaPartitionId", "kafkaMsgOffset", "kafkaMsgTimestamp"]
TIMES = [4, 3, 2, 1, 5, 6, 7, 8, 9, 10]


@pytest.fixture
def drill(kafka):
    return Drill(kafka)


@pytest.fixture
def flags(drill):
    """Five partitions of ten messages, whose first timestamps are out of order."""
    messages = [
        {"value": json.dumps({"flag": at % 2 == 1}), "partition": index, "timestamp_ms": millis}
        for index in range(5)
        for at, millis in enumerate(TIMES)
    ]
    return drill.make(*messages, partitions=5)


def fails(*words):
    return pytest.raises(PystormError, match="(?s)" + ".*".join(map(re.escape, words)))


def test_the_manuals_click_stream(drill, kafka):
    subprocess.run([sys.executable, ROOT / "examples/clickstream.py", kafka.servers], check=True)
    drill.topic = "clickstream-json-demo"

    assert drill.table("use kafka").to_pylist() == [
        {"ok": True, "summary": "Default schema changed to [kafka]"}
    ]
    assert {"TABLE_SCHEMA": "kafka", "TABLE_NAME": drill.topic} in drill.table(
        "show tables"
    ).to_pylist()
    for name, value in {
        READER: "'org.apache.drill.exec.store.kafka.decoders.JsonMessageReader'",
        "store.kafka.poll.timeout": 200,
        ALL_TEXT: "false",
        "store.kafka.read_numbers_as_double": "false",
        UNION: "false",
    }.items():
        assert drill.rows(f"alter session set `{name}` = {value}") == [(True, f"{name} updated.")]
    first = drill.table("select * from {} limit 2")
    fields = "userID sessionID pageName refferalUrl ipAddress userAgent client_ts"
    assert (len(first), first.column_names) == (2, fields.split() + METADATA)
    assert drill.table("select count(*) from {}").to_pydict() == {"EXPR$0": [980]}
    ends = (
        "select kafkaPartitionId, %s as lo, %s as hi from {} group by kafkaPartitionId order by 1"
    )
    assert drill.rows(ends % ("MIN(kafkaMsgOffset)", "MAX(kafkaMsgOffset)")) == [
        (index, 10, 254) for index in range(4)
    ]
    times = tuple(f"from_unixtime({each}(kafkaMsgTimestamp)/1000)" for each in ("MIN", "MAX"))
    assert {row[1:] for row in drill.rows(ends % times)} == {("2017-11-05 23:53:43",) * 2}
    pacific = DrillSession({"sql.time.zone": "America/Los_Angeles"})
    assert pacific.query(drill.sql(ends % times))["lo"][0].as_py() == "2017-11-05 15:53:43"
    referrers = drill.table("select distinct(refferalUrl) from {}")["refferalUrl"]
    assert sorted(referrers.to_pylist()) == ["bing", "google", "yahoo", "yelp"]
    pages = drill.table("select pageName, count(*) from {} group by pageName order by 2 desc")
    assert (pages["pageName"][0].as_py(), pages["EXPR$1"].to_pylist()) == (
        "login",
        [90] + [89] * 10,
    )
    with fails("line 1, column 49", "\u2018"):
        drill.set(
            READER, "\u2018org.apache.drill.exec.store.kafka.decoders.JsonMessageReader\u2019"
        )
    for script in re.findall(r"```sql\n(.*?)```", (ROOT / "docs/drill.md").read_text(), re.DOTALL):
        assert len(drill.table(script)), script


def test_pushdown_narrows_the_scan(flags):
    for condition, rows, scanned in [
        ("kafkaMsgOffset > 4 AND kafkaMsgOffset < 6", 5, 5),
        ("kafkaPartitionId = 1", 10, 10),
        ("kafkaMsgTimestamp > 6", 20, 20),
        ("kafkaPartitionId = 100", 0, 0),
        *((f"kafkaMsgOffset {test}", 0, 0) for test in ("= 10", "= -1", "> 9", "< 0")),
        ("kafkaMsgTimestamp > 6 OR kafkaPartitionId = 1", 26, 26),
        ("kafkaMsgTimestamp > 6 AND flag = true", 10, 20),
        ("flag = true OR (kafkaMsgTimestamp > 6 AND kafkaMsgTimestamp < 9)", 30, 50),
        ("kafkaMsgTimestamp = 2", 5, 50),
        ("2 <> KAFKAPARTITIONID AND 4 + 4 <= kafkaMsgOffset", 8, 8),
        ("kafkaPartitionId IN (0, 3) AND kafkaMsgOffset BETWEEN 1.5 AND 3", 4, 4),
        ("kafkaPartitionId = 100 AND flag AND n + 1 > length(t.a.b[0])", 0, 0),
    ]:
        sql = f"SELECT * FROM {{}} t WHERE {condition}"
        assert (len(flags.rows(sql)), flags.scanned(sql)) == (rows, scanned), condition


def test_pushdown_never_changes_a_result(drill, monkeypatch):
    rng = random.Random(8)
    drill.make(partitions=3)
    for turn in range(5):
        messages = [
            {
                "value": f'{{"n":{rng.randrange(30)}}}',
                "partition": rng.randrange(3),
                "timestamp_ms": rng.randrange(1, 30),
            }
            for _ in range(15)
        ]
        drill.kafka.write(drill.topic, messages, turn == 2, {"transactional_id": drill.topic})
    drill.kafka.expire(drill.topic, 3, partition=1)

    shapes = [
        "SELECT a.kafkaPartitionId, a.kafkaMsgOffset FROM {} a WHERE %(a)s",
        "SELECT a.kafkaPartitionId, a.kafkaMsgOffset FROM {} a WHERE %(a)s",
        "SELECT a.kafkaMsgOffset, b.n FROM {} a LEFT JOIN {} b ON a.n = b.n AND %(b)s WHERE %(a)s",
        "SELECT a.n FROM (SELECT * FROM {} ORDER BY n, 3, 4 LIMIT 20) a WHERE %(a)s",
        "SELECT a.n FROM {} a WHERE %(a)s UNION ALL SELECT b.n FROM {} b WHERE %(b)s",
    ]

    def condition(alias):
        column = rng.choice(METADATA[2:])
        bound = f"{alias}.{column} >= {rng.randrange(5, 25)}"
        others = [f"{alias}.kafkaPartitionId = 1", random_condition(rng, 1, alias)]
        return f"({bound} {rng.choice(['AND', 'OR'])} {rng.choice(others)})"

    queries = [shape % {name: condition(name) for name in "ab"} for shape in shapes * 8]
    whole = drill.scanned("SELECT n FROM {}")
    narrowed = {
        sql: sorted(drill.rows(sql), key=repr) for sql in queries if drill.scanned(sql) < whole
    }
    monkeypatch.setattr(Pushdown, "of_all", lambda self, conditions: self.snapshot)

    for sql, rows in narrowed.items():
        assert rows == sorted(drill.rows(sql), key=repr), sql
    assert sum(map(bool, narrowed.values())) > 5


def test_metadata_and_unknown_names(flags, kafka):
    sql = "SELECT MIN(kafkaMsgOffset) AS lo, MAX(kafkaMsgOffset), count(*) FROM {}"
    for _ in range(2):
        assert flags.table(sql).to_pylist() == [{"lo": 0, "EXPR$1": 9, "EXPR$2": 50}]
    assert flags.column("SELECT DISTINCT kafkaTopic FROM {}") == [flags.topic]
    assert flags.column("SELECT DISTINCT kafkaMsgKey FROM {}") == [None]
    assert flags.column("SELECT DISTINCT flog FROM {}") == [None]
    assert "`flog`" in flags.said[0] and "Did you mean 'flag'?" in flags.said[0]
    for name in ("no-such", "not a name"):
        with fails("column 15", f"Table '{name}' does not exist"):
            flags.table(f"SELECT * FROM kafka.`{name}`")
    with fails("no storage plugin 'kafak'", "'kafka'"):
        flags.table("SELECT * FROM kafak.t")
    with fails("USE kafka"):
        flags.table("SELECT * FROM t")
    assert "no-such" not in kafka.topics()
    assert kafka.committed("drill") == {}


def test_keys_are_text_and_in_the_star_only_if_there_are_any(drill):
    keys = [None, "é", b"\xff\x00a"]
    drill.make(*({"key": key, "value": '{"a":1}'} for key in keys))

    assert drill.table("SELECT * FROM {}")["kafkaMsgKey"].to_pylist() == [None, "é", "\\xff\x00a"]
    assert drill.table("SELECT * FROM {} WHERE kafkaMsgOffset = 0").column_names == ["a", *METADATA]


def test_a_bad_record_fails_the_query_or_is_counted(drill):
    drill.make('{"n":1}', "", "   ", "{oops}", '{"n":2}', {"key": "k", "value": None})

    with fails("offset 3", "partition 0", drill.topic, SKIP):
        drill.table("SELECT n FROM {}")
    drill.set(SKIP)
    assert drill.rows("SELECT n, kafkaMsgOffset FROM {}") == [(1, 0), (2, 4)]
    assert drill.said == [f"Skipped 1 invalid record of '{drill.topic}'."]


def test_the_readers_options(drill):
    drill.make('{"v":Infinity}', r'{"v":"a\qb"}', '{"v":-30}', '{"v":1.50}', '{"v":true}')

    def v(offset):
        [value] = drill.column(f"SELECT v FROM {{}} WHERE kafkaMsgOffset = {offset}")
        return repr(value)

    assert (v(0), v(2)) == ("inf", "-30")
    with fails("offset 1"):
        v(1)
    drill.set("store.kafka.reader.allow_nan_inf", "false")
    with fails("offset 0", "Infinity"):
        v(0)
    drill.set("store.kafka.reader.allow_escape_any_char")
    drill.set("store.kafka.read_numbers_as_double")
    assert (v(1), v(2)) == ("'aqb'", "-30.0")
    drill.set(ALL_TEXT)
    assert (v(2), v(3), v(4)) == ("'-30'", "'1.50'", "'true'")
    assert drill.rows(f"ALTER SESSION RESET {ALL_TEXT}") == [(True, f"{ALL_TEXT} updated.")]
    assert v(2) == "-30.0"
    with fails("does not exist", ALL_TEXT):
        drill.set("store.kafka.alltext_mode")
    with fails("true or false"):
        drill.set(ALL_TEXT, "'maybe'")


def test_a_system_option_lasts_and_a_session_option_beats_it(drill):
    drill.make('{"v":1}').table(f"ALTER SYSTEM SET `{ALL_TEXT}` = true")
    drill.set(ALL_TEXT, "false")
    sql = drill.sql("SELECT v FROM {}")

    assert (drill.column(sql), DrillSession({}).query(sql)["v"].to_pylist()) == ([1], ["1"])
    drill.table(f"ALTER SYSTEM RESET `{ALL_TEXT}`")
    assert DrillSession({}).query(sql)["v"].to_pylist() == [1]


def test_casts_round(drill):
    drill.make_json(*({"x": x} for x in (0.4, 0.5, -0.5, 2.5)))

    assert drill.column("SELECT CAST(x AS INT) FROM {} ORDER BY kafkaMsgOffset") == [0, 1, -1, 3]


def test_nested_values(drill):
    drill.make_json(
        {"id": 1, "a": {"b": 1, "c": {"d": "x"}}, "tags": ["p", "q"], "none": {}, "": 5},
        {"ID": 2, "A": {"B": 2.5}, "tags": [], "items": [{"n": 1}, {"n": 2, "m": [[3]]}]},
    )

    sql = "SELECT id, t.a.b, t.a['c'].d, t.a.zz, t.tags[0], t.items[1].m[0][0] FROM {} t"
    assert drill.rows(sql) == [(1, 1.0, "x", None, "p", None), (2, 2.5, None, None, None, 3)]
    assert drill.rows("SELECT id, flatten(tags) FROM {}") == [(1, "p"), (1, "q")]
    assert drill.column("SELECT sum(f.i.n) FROM (SELECT flatten(items) AS i FROM {}) f") == [3]
    everything = drill.table("SELECT * FROM {}")
    assert everything.column_names == ["id", "a", "tags", "none", "", "items", *METADATA]
    assert everything["none"].to_pylist() == ["{}", None]
    assert drill.rows("DESCRIBE {}")[:2] == [("id", "BIGINT", "YES"), ("a", "STRUCT", "YES")]


def test_a_mixed_field_can_be_described_and_its_members_ignore_case(drill):
    drill.make_json({"m": 1}, {"m": {"a/B": {"c": 2}}}, {"m": {"A/B": 0, "a/b": {"C": 3}}})

    assert drill.rows("DESCRIBE {}")[0] == ("m", "ANY", "YES")
    drill.set("exec.enable_union_type")
    assert drill.column("SELECT t.m['a/b'].c FROM {} t") == [None, "2", "3"]
    assert drill.column(f"SELECT t.m{'.x' * 30} FROM {{}} t") == [None] * 3


def test_queries_that_depend_on_which_fields_there_are(drill):
    names = drill.make_json({"id": 1, "name": "z"}, {"id": 2, "name": "a"}).sql("{}")
    drill.make_json({"uid": 2, "o": {"": 1}}, {"uid": 2})

    assert drill.column(f"SELECT name FROM {{}} o JOIN {names} n ON uid = id") == ["a", "a"]
    assert drill.column(f"SELECT DISTINCT * FROM {names} ORDER BY name") == [2, 1]
    assert drill.column(f"SELECT id FROM (SELECT * FROM {names} ORDER BY 2 LIMIT 1)") == [2]
    renamed = f"(SELECT * FROM {names}) t(a, b, c, d, e, f)"
    assert drill.rows(f"SELECT b, e FROM {renamed} WHERE d = 0") == [("z", 0), ("a", 1)]
    assert drill.column("SELECT o FROM {}") == [{"": 1}, None]


def test_mixed_types_matter_only_where_they_are_used(drill):
    drill.make_json(
        {
            "ok": 1,
            "mixed": 1,
            "big": 2**60 + 1,
            "o": {"fine": 1, "bad": 1},
            "xs": [{"k": 1, "v": 1}],
        },
        {
            "ok": 2,
            "mixed": "a",
            "big": 0.5,
            "o": {"fine": 2, "bad": [1]},
            "xs": [{"k": 2, "v": "a"}],
        },
    )

    assert drill.rows("SELECT ok, t.o.fine, t.xs[0].k FROM {} t") == [(1, 1, 1), (2, 2, 2)]
    assert drill.column("SELECT sum(s.o.fine) FROM (SELECT * FROM {}) s") == [3]
    for selected, name in [
        ("mixed + 1", "mixed"),
        ("*", "mixed"),
        ("big", "big"),
        ("o", "o.bad"),
        ("t.o.bad + 1", "o.bad"),
        ("t.o.bad[0]", "o.bad"),
        ("flatten(xs)", "xs[].v"),
    ]:
        with fails(f"`{name}`", "all_text_mode"):
            drill.table(f"SELECT {selected} FROM {{}} t")
    drill.set(UNION)
    assert drill.rows("SELECT mixed, big, t.o.bad FROM {} t") == [
        ("1", str(2**60 + 1), "1"),
        ('"a"', "0.5", "[1]"),
    ]
    drill.set(ALL_TEXT)
    assert drill.column("SELECT mixed FROM {}") == ["1", "a"]


def test_objects_that_do_not_fit_columns_are_json(drill):
    deep = json.loads('{"a":' * 23 + "7" + "}" * 23)
    drill.make_json(
        {
            "wide": {f"k{n}": n for n in range(2500)},
            "deep": deep,
            "case": {"e": 1, "E": 2},
            "t": 1,
            "T": 2,
        }
    )

    sql = f"SELECT x.wide['k2400'], x.deep{'.a' * 23}, x.`case`['E'] FROM {{}} x"
    assert drill.rows(sql) == [(2400, "7", "2")]
    assert json.loads(drill.column("SELECT wide FROM {}")[0])["k2400"] == 2400
    with fails("`t`", "differ only in case"):
        drill.table("SELECT t, T FROM {}")


@pytest.mark.parametrize("before", [[], ['{"id":0}'], ['{"ID":0}'], ['{"id":0}', "{}"]])
def test_of_two_spellings_in_one_message_only_the_exact_one_counts(drill, before):
    drill.make(*before, '{"id":1,"ID":2}', '{"ID":4,"id":3}')

    assert drill.column("SELECT id FROM {}")[-2:] == [1, 3]
    assert drill.column("SELECT `ID` FROM {}")[-2:] == [2, 4]
    for ambiguous in ("Id", "id, ID", "*"):
        with fails("differ only in case"):
            drill.table(f"SELECT {ambiguous} FROM {{}}")


def test_several_processes_agree_on_types_that_only_late_messages_show(drill, monkeypatch):
    monkeypatch.setattr(scan, "cores", lambda: 3)
    monkeypatch.setattr(scan, "_LEAST_SHARE", 100)
    monkeypatch.setattr(scan, "_START_MESSAGES", 100)
    values = [f'{{"n":{n},"o":{{"a":1}}}}' for n in range(3000)]
    drill.make(*values, '{"N":0.5,"o":{"b":[]},"late":true}', partitions=2)

    sql = """SELECT sum(n), count(late), sum(t.o.a),
        count(DISTINCT kafkaMsgOffset * 2 + kafkaPartitionId) FROM {} t"""
    assert drill.rows(sql) == [(sum(range(3000)) + 0.5, 1, 3000, 3001)]
    drill.kafka.write(drill.topic, ["[1]"])
    with fails("not an object"):
        drill.table("SELECT count(*) FROM {}")
    assert not query_processes()


def test_batches_larger_than_a_fetch_asks_for(drill):
    values = [{"value": json.dumps({"s": "x" * 700_000}), "partition": n % 3} for n in range(6)]
    drill.make(*values, partitions=3)

    assert drill.column("SELECT length(s) FROM {} WHERE kafkaMsgOffset = 1") == [700_000] * 3


def test_a_limit_reads_only_as_far_as_it_must(drill, monkeypatch):
    monkeypatch.setattr(query, "SAMPLE", 10)
    drill.make(*(f'{{"n":{n}}}' for n in range(200)), "broken")

    assert drill.column("SELECT n FROM {} LIMIT 3 OFFSET 9") == [9, 10, 11]
    assert "within 12 messages" in drill.said[0]
    assert drill.column("SELECT n FROM {} WHERE n IN (19, 39, 59) LIMIT 2") == [19, 39]
    assert drill.column("SELECT kafkaMsgOffset / 2 FROM {} WHERE n > 2.5 LIMIT 1") == [1]
    for whole in (
        "n FROM {} ORDER BY n",
        "DISTINCT n FROM {}",
        "count(*) OVER () FROM {}",
        "n FROM {} WHERE n < 0",
    ):
        with fails("offset 200"):
            drill.table(f"SELECT {whole} LIMIT 1")


def test_a_limit_changes_no_value_that_a_late_fraction_decides(drill, monkeypatch):
    monkeypatch.setattr(query, "SAMPLE", 10)
    drill.make(*['{"n":7,"a":[7]}'] * 100, '{"n":0.5,"a":[0.5],"late":0.5}')

    for value in ("n / 2", "t.a[0] / 2", "CAST(n AS VARCHAR)", "coalesce(late, 7) / 2"):
        sql = f"SELECT {value} FROM {{}} t"
        assert drill.column(f"{sql} LIMIT 1") == drill.column(sql)[:1]
    assert drill.column("SELECT m / 2 FROM (SELECT n AS m FROM {}) LIMIT 1") == [3.5]


def test_a_query_sees_its_snapshot_or_fails(drill, monkeypatch):
    drill.make(*['{"n":1}'] * 5)
    meanwhile, advance = [], scan.Scan.advance
    monkeypatch.setattr(scan.Scan, "advance", lambda *given: (meanwhile.pop()(), advance(*given)))

    meanwhile.append(lambda: drill.kafka.write(drill.topic, ['{"n":1}']))
    assert drill.column("SELECT count(*) FROM {} a JOIN {} b ON a.n = b.n") == [25]
    meanwhile.append(lambda: drill.kafka.expire(drill.topic, 2))
    with fails("removed offset 0", drill.topic):
        drill.table("SELECT count(*) FROM {}")


def test_a_python_record_reader(drill, tmp_path, monkeypatch):
    (tmp_path / "pairs.py").write_text(
        "def read(value):\n    key, n = value.decode().split('=')\n    return {key: (int(n), 0)}\n"
    )
    monkeypatch.syspath_prepend(tmp_path)
    drill.make("a=1", "", "a=2", "junk")

    with fails("pairs.raed"):
        drill.set(READER, "'pairs.raed'")
    drill.set(READER, "'pairs.read'")
    with fails("offset 3", "ValueError"):
        drill.table("SELECT a FROM {}")
    drill.set(SKIP)
    assert drill.column("SELECT a FROM {}") == [[1, 0], [2, 0]]


def test_javas_security_properties_and_a_secret(drill, kafka, security, monkeypatch):
    monkeypatch.setenv("PASSWORD", security.password)
    login = f'PlainLoginModule required username="{security.user}" password="${{env:PASSWORD}}";'
    settings = {
        "security.protocol": "SASL_SSL",
        "sasl.jaas.config": login,
        "ssl.truststore.location": str(security.certificate),
        "value.deserializer": "org.apache.kafka.common.serialization.ByteArrayDeserializer",
    }
    point_at(kafka.addresses["SASL_SSL"], "secure", **settings)
    drill.make('{"n":1}')

    assert drill.column(f"SELECT n FROM secure.`{drill.topic}`") == [1]


def test_plugins_that_cannot_be_used(drill, home):
    point_at(f"127.0.0.1:{free_port()}")
    with fails("cannot be reached", "bootstrap.servers"):
        drill.table("SHOW TABLES IN kafka")
    file = home / "storage/kafka.json"
    file.write_text(file.read_text().replace("true", "false"), "utf-8-sig", newline="\r\n")
    with fails("'kafka' is disabled"):
        drill.table("SELECT * FROM kafka.t")
    file.write_text("{")
    with fails(str(file), "not valid JSON"):
        drill.table("USE kafka")


def test_a_silent_broker_fails_the_scan_and_a_cancel_does_not_wait_for_it(drill, monkeypatch):
    drill.make('{"n":1}')
    begin = scan.Scan.__init__

    def with_no_leader(self, topic, ranges, order, *more):
        order.leaders[topic, 0] = "127.0.0.1", free_port()
        begin(self, topic, ranges, order, *more)

    monkeypatch.setattr(scan.Scan, "__init__", with_no_leader)
    monkeypatch.setattr("pystorm.connectors.kafka.reader._RETRY_SECS", 60)
    [statement] = drill.session.statements(drill.sql("SELECT n FROM {}"))
    with pytest.raises(Cancelled), Job() as job:
        threading.Thread(target=lambda: wait_for(lambda: job.progress()) and job.cancel()).start()
        drill.session.execute(statement, job)
    monkeypatch.setattr(pieces, "PATIENCE_SECS", 0.3)
    with pytest.raises(ConnectionError, match=r"no message for 0.3 s.*cannot be reached"):
        drill.table("SELECT n FROM {}")


def test_a_query_spills_past_its_memory(drill, home):
    drill.make(*(f'{{"n":{n}}}' for n in range(1500)))
    sql = """SELECT count(*)
        FROM (SELECT DISTINCT concat(a.n, ' and then, much later, ', b.n) FROM {} a, {} b)"""
    session, spilled = DrillSession({"sql.memory.limit": "80MB"}), []
    [statement] = session.statements(drill.sql(sql))

    with Job() as job:
        batches = session.execute(statement, job).batches
        watcher = threading.Thread(
            target=lambda: spilled.extend(wait_for(lambda: list(home.glob("spill/*/*"))))
        )
        watcher.start()
        assert pa.Table.from_batches(batches)[0].to_pylist() == [1500**2]
        watcher.join()

    assert spilled and not list(home.glob("spill/*"))
    with fails("out of memory", "Raise sql.memory.limit"):
        DrillSession({"sql.memory.limit": "1MB"}).query(drill.sql(sql))
