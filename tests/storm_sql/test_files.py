"""Tables in files, locally and on HDFS."""

import gzip
import io
import json
import re
from datetime import datetime
from pathlib import Path

import fastavro
import pytest
from hdfs_native import Client

from pystorm import PystormError
from pystorm.sql.storm import compile_script
from pystorm.storage.urls import open_store
from pystorm.testing import run
from support import ROOT, pystorm, wait_for

COLUMNS = "ID INT, NOTE VARCHAR, SEEN TIMESTAMP"
SEEN = datetime(2024, 3, 1, 10)
FIELDS = [
    {"name": "id", "type": "int"},
    {"name": "note", "type": "string"},
    {"name": "seen", "type": {"type": "long", "logicalType": "timestamp-millis"}},
]
SCHEMA = {"type": "record", "name": "Note", "fields": FIELDS}


def copying(source, sink, reading="", writing="", more=""):
    properties = json.dumps({"output.avro.schema": SCHEMA})
    return f"""
        CREATE EXTERNAL TABLE SRC ({COLUMNS}) {reading} LOCATION '{source}' {more}
        CREATE EXTERNAL TABLE DST ({COLUMNS}) {writing} LOCATION '{sink}'
          TBLPROPERTIES '{properties}'
        INSERT INTO DST SELECT * FROM SRC
    """


def read(url, stored="", more=""):
    result = run(compile_script(copying(url, "file:///unused", stored, more=more), inputs={}))
    return sorted(map(tuple, result["DST"])), [each.error for each in result.dead_letters]


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("a.jsonl", '\ufeff{"id":1,"Note":"a, é","SEEN":"2024-03-01 10:00"}\r\n\r\n'),
        ("a.jsonl.gz", '{"ID":"1","NOTE":"a, é","SEEN":1709287200000}'),
        ("a.csv", '\ufeff1,"a, é",2024-03-01T10:00:00\r\n\r\n,,\r\n'),
        ("a.csv", "1;a, é;2024/03/01 10:00:00\n"),
        ("a.csv", 'id,note,seen\n1,"a, é",2024-03-01 10:00\n'),
        ("a.csv", "Extra;Seen;Note;ID;\nx;2024-03-01 10:00;a, é;1;\n"),
        ("a.csv?header=true", "Notes\n\nSeen;Extra;Note;Id\n2024-03-01 10:00;x;a, é;1\n"),
        ("a.csv?encoding=cp1252", '1,"a, é",2024-03-01 10:00\n'),
        ("a.tsv", "1\ta, é\t2024-03-01T11:00:00+01:00\n"),
        ("with%20space.tsv?header=true", "NOTE\tID\tSEEN\na, é\t1\t2024-03-01 10:00\n"),
    ],
)
def test_a_file_reads_the_same_however_it_was_saved(tmp_path, name, text):
    data = (
        gzip.compress(text.encode())
        if name.endswith(".gz")
        else text.encode(name.partition("encoding=")[2] or "utf-8")
    )
    (tmp_path / name.partition("?")[0].replace("%20", " ")).write_bytes(data)

    assert read(f"file://{tmp_path}/{name}") == ([(1, "a, é", SEEN)], [])


def test_a_first_cell_of_several_lines_does_not_decide_the_separator(tmp_path):
    (tmp_path / "a.csv").write_text('1,"a|b|c\nd",\n')

    assert read(f"file://{tmp_path}/a.csv") == ([(1, "a|b|c\nd", None)], [])


@pytest.mark.parametrize(
    ("name", "lines"),
    [
        ("a.jsonl", ['{"ID":1}', '{"ID":2}{"ID":9}', "", '{"ID":"x"}', '{"ID":5}']),
        ("a.csv", ["1,,", "2,", "", "x,,", "5,,"]),
        ("a.tsv", ['1\t"\t', "2\ta\t\tb", "", "x\t\t", '5\t"\t']),
    ],
)
def test_a_bad_line_is_a_dead_letter_that_says_where(tmp_path, name, lines):
    (tmp_path / name).write_text("\n".join(lines))

    rows, reasons = read(f"file://{tmp_path}/*{name[1:]}")

    assert [row[0] for row in rows] == [1, 5]
    assert [re.search(r"line (\d)", reason)[1] for reason in reasons] == ["2", "4"]


@pytest.mark.parametrize("kind", ["JSON", "CSV", "CSV?header=true", "TSV", "AVRO"])
def test_a_sink_folder_reads_back_the_same_on_several_tasks(tmp_path, kind):
    kind, _, options = kind.partition("?")
    count = 3000 if kind == "AVRO" else 20_000
    rows = [(n, f'"{n}", and so on' + "\n" * (kind != "TSV"), SEEN) for n in range(count)]
    lines = (json.dumps({"ID": n, "NOTE": note, "SEEN": str(SEEN)}) for n, note, _ in rows)
    (tmp_path / "in").write_text("\n".join(lines))
    out, stored = f"file://{tmp_path}/out{'?' * bool(options)}{options}", f"STORED AS {kind}"

    run(compile_script(copying(f"file://{tmp_path}/in", out, "", stored, "PARALLELISM 2")))

    assert read(out, stored, "PARALLELISM 3") == (rows, [])
    first = min((tmp_path / "out").glob("part-*")).read_bytes()
    assert first.startswith(b"ID,NOTE,SEEN\r\n") == bool(options)
    if kind == "AVRO":
        assert next(fastavro.reader(io.BytesIO(first)))["seen"].replace(tzinfo=None) == SEEN


def test_a_resumed_run_reads_what_was_appended_to_an_avro_file(tmp_path, cluster):
    (path := tmp_path / "a.avro").touch()
    schema = SCHEMA | {"fields": [{"name": "id", "type": "long"}, *FIELDS[1:]]}
    script = copying(f"file://{path}", f"file://{tmp_path}/out", more="PARALLELISM 2")
    too_large, expected = 1 << 40, []

    for ids in [1, too_large, 2], [3], [4, too_large], [5]:
        note = "x" * (1 << 20) if 4 in ids else ""
        with open(path, "a+b") as file:
            fastavro.writer(file, schema, [{"id": id, "note": note, "seen": 0} for id in ids])
        cluster.submit("job", compile_script(script))
        cluster.wait("job", timeout=30)

        expected += [id for id in ids if id != too_large]
        lines = b"".join(map(Path.read_bytes, tmp_path.glob("out/part-*"))).split()
        assert sorted(json.loads(line)["ID"] for line in lines) == expected
        assert cluster.describe("job")["components"]["SRC"]["dead_letters"] == ids.count(too_large)


def test_a_followed_file_is_read_as_it_grows(tmp_path, cluster):
    (log := tmp_path / "a.csv").write_text("1,a,\n")
    script = copying(f"file://{log}?follow=true", f"file://{tmp_path}/out?roll-secs=0.01")
    cluster.submit("job", compile_script(script), {"topology.state.checkpoint.interval.ms": 20})

    def ids():
        parts = sorted(tmp_path.glob("out/part-*"))
        return [json.loads(line)["ID"] for part in parts for line in part.read_text().split()]

    wait_for(lambda: ids() == [1])
    with open(log, "a") as file:
        file.write("2,b,\n3,c")
    wait_for(lambda: ids() == [1, 2])


def test_hdfs_as_source_and_sink_with_only_closed_files_followed(hdfs, cluster):
    client, url = Client(hdfs.url), f"{hdfs.url}/sql"

    def put(path, data):
        with client.create(path) as file:
            file.write(data)

    def ids():
        parts = [each.path for each in client.glob_status("/sql/out/part-*")]
        lines = b"".join(client.read(path).read() for path in parts).splitlines()
        return sorted(json.loads(line)["ID"] for line in lines)

    put("/sql/in/a.csv", b"1,a,\n")
    put("/sql/in/b.csv.gz", gzip.compress(b"2,b,\n"))
    put("/sql/in/c.csv.tmp", b"3,c,\n")
    assert [row[0] for row in read(f"{url}/in", "STORED AS CSV", "PARALLELISM 2")[0]] == [1, 2]
    assert read(f"{url}/i*/a.csv") == read(f"{url}/in/a.csv") == ([(1, "a", None)], [])

    script = copying(f"{url}/in?follow=true", f"{url}/out?roll-secs=0.01", "STORED AS CSV")
    config = {"topology.state.checkpoint.interval.ms": 100}
    with client.create("/sql/in/d.csv") as still_open:
        still_open.write(b"4,d,\n4")
        still_open.inner.hsync()
        cluster.submit("job", compile_script(script), config)
        wait_for(lambda: ids() == [1, 2], pause=0.1)
        client.rename("/sql/in/c.csv.tmp", "/sql/in/c.csv")
        wait_for(lambda: ids() == [1, 2, 3], pause=0.1)
        still_open.write(b"0,d,\n")
    wait_for(lambda: ids() == [1, 2, 3, 4, 40], pause=0.1)

    cluster.kill("job")
    put("/sql/in/e.csv", b"5,e,\n")
    cluster.submit("job", compile_script(script), config)
    wait_for(lambda: ids() == [1, 2, 3, 4, 5, 40], pause=0.1)
    cluster.kill("job")


@pytest.mark.parametrize("store", ["file", "hdfs"])
def test_a_location_with_files_in_sub_folders_is_refused(request, tmp_path, store):
    url = f"file://{tmp_path}/in"
    if store == "hdfs":
        url = f"{request.getfixturevalue('hdfs').url}/nested"
    top = open_store(url)
    for id, folder in enumerate([top, top.child("day=1"), top.child("_staging")]):
        folder.write("part", b"%d,a,\n" % id)

    with pytest.raises(PystormError, match="files in its sub-folder 'day=1'"):
        read(url, "STORED AS CSV")
    assert read(f"{url}/*", "STORED AS CSV") == ([(0, "a", None)], [])
    assert read(f"{url}/*/*", "STORED AS CSV") == ([(1, "a", None)], [])

    top.child("day=1").child("hour=2").write("deep.csv", b"3,a,\n")
    for pattern, ids in ("**", [0, 1, 3]), ("d*/**", [1, 3]), ("**/*.csv", [3]):
        assert [row[0] for row in read(f"{url}/{pattern}", "STORED AS CSV")[0]] == ids


def test_the_manuals_first_script_runs_as_it_is_shown(tmp_path):
    page = (ROOT / "docs" / "sql.md").read_text()
    data, script, output = re.findall(r"```(?:text|sql|json)\n(.*?)```", page, re.DOTALL)[:3]
    (tmp_path / "orders.csv").write_text(data)
    (tmp_path / "large.sql").write_text(script)

    done = pystorm("sql", "large.sql", "--local", cwd=tmp_path)

    assert done.returncode == 0, done.stderr
    assert [part.read_text() for part in tmp_path.glob("large/part-*")] == [output]


def test_a_bad_row_can_be_replayed_once_the_script_is_mended(tmp_path):
    (tmp_path / "a.csv").write_text("1,2,\n2,4.7,2024-03-01\n")
    script = copying("file://a.csv", "file://out").replace("*", "CAST(NOTE AS {}), NOTE, SEEN")

    def written_with(kind):
        (tmp_path / "job.sql").write_text(script.replace("AS {}", f"AS {kind}"))
        pystorm("sql", "job.sql", "job", "--local", cwd=tmp_path, check=True)
        parts = sorted(tmp_path.glob("out/part-*"))
        return [json.loads(line)["ID"] for part in parts for line in part.read_text().split()]

    assert written_with("INT") == [2]
    pystorm("dead-letters", "replay", "job", check=True)
    assert written_with("DOUBLE") == [2, 4]


def test_text_is_a_column_of_whole_lines(tmp_path):
    (tmp_path / "a.log").write_text('GET "/a, b"\t200\r\n"\n')
    script = f"CREATE EXTERNAL TABLE T (LINE VARCHAR) STORED AS TEXT LOCATION 'file://{tmp_path}'"

    result = run(compile_script(f"{script}; INSERT INTO T SELECT LINE FROM T", inputs={}))

    assert result["T-2"] == [('GET "/a, b"\t200',), ('"',)]
