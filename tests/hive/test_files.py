"""What counts as a table's lines, however its files are cut up."""

import bz2
import gzip
import random
import re

import pytest

from hive_client import put
from pystorm.sql.errors import SqlError
from pystorm.sql.hive import pieces


def test_only_finished_data_files_are_read(hive):
    hive.table("a INT", "1\n")
    for name in ("_SUCCESS", ".hidden", "open.tmp", "_logs/x", "deep/er/file", "empty"):
        put(f"t/{name}", "2\n" * (name != "empty"))
    put("t/two.GZ", gzip.compress(b"3\n") + gzip.compress(b"4"))
    put("t/z.bz2", bz2.compress(b"5\n"))

    assert hive("SELECT * FROM t") == [(1,), (2,), (3,), (4,), (5,)]


@pytest.mark.parametrize("seed", range(6))
def test_lines_do_not_depend_on_where_pieces_end(hive, monkeypatch, seed):
    rng = random.Random(seed)
    monkeypatch.setattr(pieces, "PIECE_BYTES", rng.choice([1, 2, 7, 16]) + seed)
    monkeypatch.setattr(pieces, "_PROBE_BYTES", 2)
    monkeypatch.setattr(pieces, "MAX_LINE_BYTES", 30)
    sizes = [0, 0, 1, 2, 5, 29, 30, 31, 32, 90]
    ends = [b"\n", b"\r\n", b"\r"]
    data = b"".join(
        b"x" * rng.choice(sizes) + rng.choice(ends) for _ in range(60)
    ) + b"x" * rng.choice(sizes)
    expected = [(line.decode() if len(line) <= 30 else None,) for line in data.splitlines()]
    hive.table("a STRING", data)
    put("u/data.gz", gzip.compress(data))

    assert hive("SELECT * FROM t") == expected
    assert hive.warned(f"rows of NULLs: {expected.count((None,))},")
    assert hive("CREATE EXTERNAL TABLE u (a STRING) LOCATION 'u'; SELECT * FROM u") == expected


def test_several_compressed_files_are_each_read_once(hive, monkeypatch):
    monkeypatch.setattr(pieces, "PIECE_BYTES", 500)
    hive.table("a INT", "", more="TBLPROPERTIES ('skip.header.line.count' = '1')")
    for n in range(11):
        put(f"t/{n}.gz", gzip.compress(b"a\n" + b"".join(b"%d\n" % i for i in range(n * 100))))

    assert hive("SELECT count(*), sum(a) FROM t") == [
        (5500, sum(sum(range(n * 100)) for n in range(11)))
    ]


def test_a_bad_line_leaves_its_neighbours_alone(hive):
    long = "y" * (9 << 20)
    hive.table(
        "a STRING, n INT",
        b"\xef\xbb\xbf\xc3\xa9,1\ncaf\xe9,2\n\xf0,3\n\0,4\n%b,5\n\xef\xbb\xbfz,6" % long.encode(),
    )

    assert hive("SELECT * FROM t") == list(
        zip(["é", "caf\ufffd", "\ufffd", "\0", long, "z"], range(1, 7), strict=True)
    )
    assert hive.warned("invalid UTF-8", ": 2")


def test_header_lines_are_skipped_in_every_file_but_never_cost_a_row(hive):
    hive.table(
        "a INT", "title\r\na\r\n1\r\n", more="TBLPROPERTIES ('skip.header.line.count' = '2')"
    )
    put("t/short", "title")

    assert hive("INSERT INTO t VALUES (2); SELECT * FROM t ORDER BY a") == [(1,), (2,)]


@pytest.mark.parametrize(
    ("name", "data", "cause"),
    [
        ("a.txt", "1\n".encode("utf-16"), "UTF-16"),
        ("a.txt", gzip.compress(b"1\n"), r"gzip.*\.gz"),
        ("a.gz", gzip.compress(b"1\n" * 1000)[:-12], "cannot be read"),
        ("a.gz", b"1\n2\n3\n4\n5\n6\n7\n", "cannot be read"),
        ("a", b"SEQ\x06!org.apache.hadoop.io.LongWritable", "SequenceFile"),
    ],
    ids=range(5),
)
def test_a_file_that_is_not_text_is_named(hive, name, data, cause):
    hive.table("a INT", "1\n")
    put(f"t/{name}", data)

    with pytest.raises(SqlError, match=f"t/{re.escape(name)} .*{cause}"):
        hive("SELECT count(*) FROM t")


def test_a_limit_stops_the_scan_and_progress_names_the_table(hive, monkeypatch):
    monkeypatch.setattr(pieces, "PIECE_BYTES", 1 << 16)
    hive.table("a INT", "12345\n" * 2_000_000)

    assert hive("SELECT * FROM t LIMIT 2") == [(12345,)] * 2
    progress = hive.job.progress()
    assert progress.doing == "Reading t" and 0 < progress.share < 0.5


def test_a_sort_larger_than_the_memory_limit_spills(hive):
    count = 600_000
    hive.table("n INT", "".join(f"{n * 7919 % count}\n" for n in range(count)))

    hive("SET sql.memory.limit=100MB")
    hive("CREATE TABLE u AS SELECT n, lpad(n, 200, '0') AS pad FROM t ORDER BY n")

    assert hive.query("SELECT n FROM u")["n"].to_pylist() == list(range(count))
