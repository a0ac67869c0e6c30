"""Scripts on a real Kafka."""

import json
import os
import re
import signal
import subprocess
import sys
from contextlib import closing

import pytest

from daemons import Cluster, Daemon
from pystorm.connectors.kafka.tables import TopicSpout
from pystorm.sql.storm import compile_script
from pystorm.testing import run
from support import PYSTORM, ROOT, pystorm, wait_for

SERDE = "org.apache.storm.sql.runtime.serde"
EXAMPLE = ROOT / "examples" / "apache_logs"


def table(kafka, name, columns, topic, format=None, properties=None, follow=False):
    kind = f"{SERDE}.{format}.{format.title()}" if format else ""
    stored = f"STORED AS INPUTFORMAT '{kind}Scheme' OUTPUTFORMAT '{kind}Serializer'" * bool(kind)
    url = f"kafka://{topic}?bootstrap-servers={kafka.servers}&follow={follow}"
    tail = f"TBLPROPERTIES '{json.dumps(properties or {})}'"
    return f"CREATE EXTERNAL TABLE {name} ({columns}) {stored} LOCATION '{url}' {tail}\n"


def serializer(name):
    return {"producer": {"key.serializer": f"org.apache.storm.kafka.{name}Serializer"}}


def copied(kafka, messages, source, sink, select, config=None):
    """`source` and `sink` are columns, and then any further arguments of `table`."""
    topics = kafka.topic(), kafka.topic()
    kafka.write(topics[0], messages)
    script = table(kafka, "SRC", source[0], topics[0], *source[1:])
    script += table(kafka, "DST", sink[0], topics[1], *sink[1:])
    result = run(compile_script(f"{script}INSERT INTO DST {select}", config))
    return [(each.key, each.value) for each in kafka.read(topics[1])], result.dead_letters


def test_filter_project_and_key(kafka):
    messages, columns = [f'{{"ID":{n}}}' for n in range(5)], "ID INT PRIMARY KEY"
    select = "SELECT STREAM ID * 100 FROM SRC WHERE ID > 2"

    records, _ = copied(kafka, messages, [columns], [columns, None, serializer("Int")], select)

    assert records == [(b"\0\0\x01\x2c", b'{"ID":300}'), (b"\0\0\x01\x90", b'{"ID":400}')]


def test_nested_values(kafka):
    messages = [
        '{"ID":1,"M":{"b":1,"c":5},"A":[10,20,30]}',
        '{"ID":2,"M":{"b":2,"c":8},"A":[10, 20,\n30]}',
    ]
    conditions = [
        "CAST(M['b'] AS INTEGER) = 2 AND CAST(A[2] AS INTEGER) = 20",
        "CAST(M['zz'] AS INTEGER) = 2",
        "CAST(A[10] AS INTEGER) = 20",
    ]
    select = "SELECT STREAM ID, CAST(M['c'] AS INTEGER), A FROM SRC WHERE "
    selects = "\nINSERT INTO DST ".join(select + each for each in conditions)
    source, sink = "ID INT PRIMARY KEY, M ANY, A ANY", "ID INT PRIMARY KEY, C INT, A ANY"

    records, letters = copied(kafka, messages, [source], [sink], selects)

    assert ([value for _, value in records], letters) == ([b'{"ID":2,"C":8,"A":[10,20,30]}'], [])


FIELDS = [{"name": "ID", "type": "int"}, {"name": "NOTE", "type": "string"}]
SCHEMA = json.dumps({"type": "record", "name": "Note", "fields": FIELDS})


@pytest.mark.parametrize(
    ("source", "messages", "sink", "expected", "bad"),
    [
        ("csv", ['7,"a,""b"""', "7,a,b"], "json", [rb'{"ID":7,"NOTE":"a,\"b\""}'], 1),
        ("json", [r'{"ID":7,"NOTE":"a,\"b\""}', "{}"], "csv", [b'7,"a,""b"""', b","], 0),
        ("tsv", ["7\tx y", "8\tx;y", "9"], "tsv", [b"7;x y"], 2),
        ("json", ['{"ID":1,"NOTE":"ok"}', '{"ID":2}'], "avro", [b"\x02\x04ok"], 1),
        (
            "avro",
            [b"\x02", b"\x02\x04ok", {"key": "k", "value": None}],
            "json",
            [b'{"ID":1,"NOTE":"ok"}'],
            2,
        ),
    ],
)
def test_formats(kafka, source, messages, sink, expected, bad):
    columns = "ID INT PRIMARY KEY, NOTE VARCHAR"
    reading = [columns, source, {"input.avro.schema": SCHEMA}]
    writing = [columns, sink, {"output.avro.schema": SCHEMA, "output.tsv.delimiter": ";"}]

    records, letters = copied(kafka, messages, reading, writing, "SELECT ID, NOTE FROM SRC")

    assert ([value for _, value in records], len(letters)) == (expected, bad)


@pytest.mark.parametrize(
    ("kind", "named", "values", "keys"),
    [
        ("BIGINT", None, [-2, None], [b"\xff" * 7 + b"\xfe", None]),
        ("BIGINT", "Integer", [2**31, 258], [b"\0\0\1\2"]),
        ("VARCHAR", None, ["é"], ["é".encode()]),
        ("VARCHAR", "Long", ["1", "x"], [b"\0" * 7 + b"\1"]),
        ("INT", "String", [12], [b"12"]),
    ],
)
def test_the_key_follows_its_serializer_or_else_its_type(kafka, kind, named, values, keys):
    columns, messages = f"K {kind} PRIMARY KEY", [json.dumps({"K": each}) for each in values]
    sink = [columns, None, named and serializer(named)]

    records, letters = copied(kafka, messages, [columns], sink, "SELECT K FROM SRC")

    assert ([key for key, _ in records], len(letters)) == (keys, len(values) - len(keys))


def test_upserts_are_keyed_and_a_withdrawn_row_is_a_tombstone(kafka, cluster):
    source, sink = kafka.topic(), kafka.topic(3)
    script = table(kafka, "SRC", "K VARCHAR PRIMARY KEY, N INT", source, follow=True)
    script += table(kafka, "DST", "K VARCHAR PRIMARY KEY, N INT", sink)
    script += "INSERT INTO DST SELECT K, SUM(N) FROM SRC GROUP BY K HAVING SUM(N) > 0"
    cluster.submit("job", compile_script(script), {"topology.state.checkpoint.interval.ms": 50})

    def latest():
        return {each.key: each.value for each in kafka.read(sink)}

    kafka.write(source, ['{"K":"a","N":1}', '{"K":"b","N":1}'])
    wait_for(lambda: len(latest()) == 2)
    kafka.write(source, ['{"K":"a","N":-1}', '{"K":"b","N":2}'])
    wait_for(lambda: latest() == {b"a": None, b"b": b'{"K":"b","N":3}'})


def test_a_watermark_closes_windows_and_outlives_a_restart(kafka, cluster):
    source, sink = kafka.topic(), kafka.topic()
    columns = "T TIMESTAMP PRIMARY KEY, WATERMARK FOR T AS T"
    script = table(kafka, "SRC", columns, source, follow=True)
    script += table(kafka, "DST", "N INT PRIMARY KEY", sink)
    script += """INSERT INTO DST SELECT COUNT(*)
        FROM TABLE(TUMBLE(TABLE SRC, DESCRIPTOR(T), INTERVAL '1' SECOND)) GROUP BY window_end"""

    for times, counts in ([100, 900, 1500], [2]), ([950, 1600, 1700, 2000], [2, 3]):
        kafka.write(source, [f'{{"T":{at}}}' for at in times])
        cluster.submit("job", compile_script(script), {"topology.state.checkpoint.interval.ms": 50})
        wait_for(lambda: [json.loads(v)["N"] for v in kafka.values(sink)] == counts)  # noqa: B023
        cluster.kill("job")


def test_a_topic_is_looked_up_whole_in_each_run_whatever_its_group_has_read(kafka, cluster):
    source, names, sink = kafka.topic(), kafka.topic(), kafka.topic()
    columns, group = "ID INT PRIMARY KEY", {"consumer": {"group.id": names}}
    script = table(kafka, "SRC", columns, source, follow=True) + table(kafka, "DST", columns, sink)
    script += table(kafka, "NAMES", columns, names, None, group)
    script += "INSERT INTO DST SELECT ID * 10 + (SELECT COUNT(*) FROM NAMES) FROM SRC"

    for count in (1, 2):
        for topic in (source, names):
            kafka.write(topic, [f'{{"ID":{count}}}'])
        cluster.submit("job", compile_script(script), {"topology.state.checkpoint.interval.ms": 50})
        wait_for(lambda: len(kafka.values(sink)) == count and kafka.committed(names), 60)  # noqa: B023
        cluster.kill("job")

    assert kafka.values(sink) == [b'{"ID":11}', b'{"ID":22}']


def test_a_missing_topic_is_named_without_a_traceback(kafka, tmp_path):
    script = table(kafka, "SRC", "ID INT PRIMARY KEY", "never-made")
    script += "CREATE EXTERNAL TABLE DST (ID INT) LOCATION 'file://out'\n"
    (tmp_path / "job.sql").write_text(f"{script}INSERT INTO DST SELECT ID FROM SRC")

    done = pystorm("sql", "job.sql", "--local", cwd=tmp_path)

    assert done.returncode == 1 and "no topic 'never-made'" in done.stderr
    assert "Traceback" not in done.stderr


def test_a_fetch_wakes_the_source_so_that_a_row_waits_for_no_timer(kafka, monkeypatch):
    woken, columns = [], ["ID INT PRIMARY KEY"]
    monkeypatch.setattr(TopicSpout, "wake", lambda spout: woken.append(spout))

    records, _ = copied(kafka, ['{"ID":1}'], columns, columns, "SELECT ID FROM SRC")

    assert len(records) == 1 and woken


def test_at_least_once_has_the_same_rows_and_letters(kafka):
    messages = ["?" if n % 7 == 3 else f'{{"ID":{n % 50}}}' for n in range(3000)]
    columns, config = ["ID INT PRIMARY KEY"], {"topology.guarantee": "at-least-once"}

    records, letters = copied(kafka, messages, columns, columns, "SELECT 100 / ID FROM SRC", config)

    good = [100 // (n % 50) for n in range(3000) if n % 7 != 3 and n % 50]
    assert [json.loads(value)["ID"] for _, value in records] == good
    assert len(letters) == 3000 - len(good)


def test_a_killed_run_resumes_exactly_once_and_a_fresh_one_starts_over(kafka, tmp_path):
    source, sink, columns = kafka.topic(3), kafka.topic(2), "ID INT PRIMARY KEY"
    script = table(kafka, "SRC", columns, source) + table(kafka, "DST", columns, sink)
    script = script.replace("TBLP", "PARALLELISM 2 TBLP") + "INSERT INTO DST SELECT ID FROM SRC"
    (tmp_path / "finite.sql").write_text(script)
    (tmp_path / "endless.sql").write_text(script.replace("follow=False", "follow=True"))
    kafka.write(source, [f'{{"ID":{n}}}' for n in range(500)])

    def ids():
        return sorted(json.loads(value)["ID"] for value in kafka.values(sink))

    command = [*PYSTORM, "sql", tmp_path / "endless.sql", "job", "--local"]
    first = Daemon(command, tmp_path / "log").start()
    try:
        wait_for(ids, 60, 0.1)
        kafka.write(source, [f'{{"ID":{n}}}' for n in range(500, 1000)])
    finally:
        first.stop(signal.SIGKILL)
    resumed = pystorm("sql", "finite.sql", "job", "--local", cwd=tmp_path)
    assert (resumed.returncode, ids()) == (0, list(range(1000))), resumed.stderr

    pystorm("sql", "finite.sql", "job", "--local", "--fresh", cwd=tmp_path, check=True)
    assert ids() == sorted([*range(1000)] * 2)


LOGS = [
    '{"ID":1,"REMOTE_IP":"192.0.2.1","REQUEST_URL":"/list","STATUS":"200","TIME_ISO":'
    '"2021-07-01T05:02:53+00:00","TIME_US":"757467","REQUEST_URL_QUERY_DICT":{}}',
    '{"ID":2,"REMOTE_IP":"192.0.2.2","REQUEST_URL":"/cart","STATUS":"404","TIME_ISO":'
    '"2021-03-28T19:14:44+00:00","TIME_US":"274222","REQUEST_URL_PORT":null}',
    '{"ID":3,"REMOTE_IP":"192.0.2.3","REQUEST_URL":"/old","STATUS":"399","TIME_ISO":'
    '"2021-03-28T19:14:45+00:00","TIME_US":"99999"}',
]


def test_the_apache_logs_example_and_a_function_on_a_cluster(kafka, tmp_path):
    kafka.topic(5, "apache-logs")
    kafka.write("apache-logs", LOGS)
    project = tmp_path / "project"
    project.mkdir()
    for name in ("errors.sql", "slow.sql"):
        text = (EXAMPLE / name).read_text().replace("localhost:9092", kafka.servers)
        (project / name).write_text(text)
    (project / "funcs.py").write_text("def add(a: int, b: int) -> int:\n    return a + b\n")
    sums = kafka.topic()
    with open(project / "slow.sql", "a") as file:
        file.write(table(kafka, "DST", "ID INT PRIMARY KEY", sums))
        file.write("CREATE FUNCTION PLUS2 AS 'funcs.add'\n")
        file.write("INSERT INTO DST SELECT STREAM PLUS2(ID, 10) FROM APACHE_LOGS WHERE ID > 2\n")
        file.write(table(kafka, "TOTAL", "ID INT PRIMARY KEY, N BIGINT", total := kafka.topic()))
        file.write("INSERT INTO TOTAL SELECT 0, COUNT(*) FROM APACHE_LOGS")

    def written(topic, count):
        return wait_for(lambda: len(found := kafka.read(topic)) >= count and found, 60, 0.1)

    with closing(Cluster(tmp_path / "cluster")) as cluster:
        cluster.dev_cluster()
        wait_for(cluster.answers, 60)

        def command(*arguments):
            done = pystorm(*arguments, *cluster.options(), cwd=tmp_path, timeout=100)
            assert done.returncode == 0, done.stderr
            return done

        errors = command("sql", "project/errors.sql", "errors", "--artifacts", "g:a:1,g:b:2^g:c")
        command("sql", "project/slow.sql", "slow")

        assert re.search("ignored.*fraction.*'apache-error-logs'", errors.stderr, re.DOTALL)
        [error] = written("apache-error-logs", 1)
        assert error.key == b"\0\0\0\2"
        assert error.value == b'{"ID":2,"REMOTE_IP":"192.0.2.2","STATUS":404,"TIME_ELAPSED_MS":274}'
        assert sorted(each.value for each in written("apache-slow-logs", 2)) == [
            b'{"ID":1,"REQUEST_URL":"/list","TIME_RECEIVED_TIMESTAMP":1625115773000,'
            b'"TIME_ELAPSED_MS":757}',
            b'{"ID":2,"REQUEST_URL":"/cart","TIME_RECEIVED_TIMESTAMP":1616958884000,'
            b'"TIME_ELAPSED_MS":274}',
        ]
        assert [each.value for each in written(sums, 1)] == [b'{"ID":13}']

        command("sql", "project/slow.sql", "slow", "--replace")
        kafka.write("apache-logs", LOGS[:1])
        wait_for(lambda: kafka.values(total)[-1:] == [b'{"ID":0,"N":4}'], 60, 0.1)
        assert kafka.values(sums) == [b'{"ID":13}']

        command("kill", "slow")
        listed = json.loads(command("list", "--json").stdout)
        assert [each["name"] for each in listed if each["status"] == "ACTIVE"] == ["errors"]

        options = "--bootstrap-servers", kafka.servers, "--count", "100", "--rate", "10000"
        subprocess.run([sys.executable, EXAMPLE / "make_logs.py", *options], check=True)
        failed = sum(json.loads(each)["STATUS"] >= "400" for each in kafka.values("apache-logs"))
        assert len(written("apache-error-logs", failed)) == failed > 1


def test_the_benchmark_keeps_the_large_orders(kafka):
    source, sink = kafka.topic(2), kafka.topic(2)
    kafka.write(source, [json.dumps({"ID": n, "UNIT_PRICE": n, "QUANTITY": 10}) for n in (5, 6)])
    given = {"BROKER": kafka.servers, "INPUT": source, "OUTPUT": sink, "GROUP": sink}
    env = os.environ | {f"BENCH_{name}": value for name, value in given.items()}

    done = pystorm("local", ROOT / "benchmarks/kafka_filter_sql.py", "--debug", env=env, check=True)

    assert kafka.values(sink) == [b'{"ID":6,"TOTAL":60}'] and '"start"' in done.stdout
