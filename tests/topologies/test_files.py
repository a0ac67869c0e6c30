"""FileSpout."""

import gzip
import re

import pyarrow.parquet as pq
import pytest

from pystorm import InvalidTopology, PystormError, TopologyBuilder
from pystorm.connectors.files import FileSink, FileSpout
from pystorm.connectors.files.listing import list_files
from pystorm.testing import run
from support import Collect


def read(path, tasks=1, **options):
    builder = TopologyBuilder()
    builder.set_spout("lines", FileSpout(path, **options), tasks)
    return [row.line for row in run(builder.create_topology())["lines"]]


@pytest.mark.parametrize(
    "data",
    [
        b"a\n\n\xc3\xa9\x0cb\n",
        b"a\r\n\r\n\xc3\xa9\x0cb\r\n",
        b"a\r\r\xc3\xa9\x0cb",
        b"\xef\xbb\xbfa\n\n\xc3\xa9\x0cb",
    ],
)
@pytest.mark.parametrize("name", ["x.txt", "x.TXT.GZ", "[x].txt"])
def test_a_file_reads_the_same_however_it_was_saved(tmp_path, data, name):
    (tmp_path / name).write_bytes(gzip.compress(data) if name.endswith("GZ") else data)

    assert read(tmp_path / name) == ["a", "", "é\x0cb"]


def test_tasks_share_out_the_files_of_a_pattern_or_folder(tmp_path):
    for n in range(5):
        (tmp_path / f"{n}.log").write_text(f"{n}\n" * 40_000)
    (tmp_path / ".unfinished").write_text("no")

    expected = sorted(map(str, range(5))) * 40_000
    assert sorted(read(tmp_path / "*.log", tasks=3)) == sorted(expected)
    assert sorted(read(tmp_path, tasks=7)) == sorted(expected)


def write_names(folder, *names):
    for name in names:
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(name)


@pytest.mark.parametrize("top", [[], ["top"]])
def test_a_folder_with_files_in_sub_folders_is_refused_with_both_ways_out(tmp_path, top):
    write_names(folder := tmp_path / "[in]", "2026/05/log", *top)

    with pytest.raises(PystormError, match="files in its sub-folder '2026'") as refusal:
        read(folder)

    deep, flat = re.findall(r"'([^']*\*)'", str(refusal.value))
    assert sorted(read(deep)) == ["2026/05/log", *top]
    if top:
        assert read(flat) == top
    else:
        with pytest.raises(PystormError, match=r"matches only folders.*/\*\*"):
            read(flat)


def test_a_file_that_links_also_lead_to_is_read_once(tmp_path):
    write_names(tmp_path, "in/may/b.log", "elsewhere")
    for link, target in ("latest", "may"), ("may/a.log", "b.log"), ("only", "../elsewhere"):
        (tmp_path / "in" / link).symlink_to(target)

    assert read(tmp_path / "in/may") == ["in/may/b.log"]
    assert sorted(read(tmp_path / "in/**", tasks=2)) == ["elsewhere", "in/may/b.log"]
    # Positions go by name, and a link may lead elsewhere tomorrow.
    assert list_files(f"{tmp_path}/in/*/*") == [tmp_path / "in/may/b.log"]


def test_drafts_and_markers_are_not_read_unless_the_pattern_spells_them(tmp_path):
    write_names(tmp_path, "a.log", "_b.log", "_staging/c.log", ".git/d.log", "out/_staging/e.log")

    for pattern in "", "*", "**":
        assert read(tmp_path / pattern) == ["a.log"]
    assert sorted(read(tmp_path / "**/*.log")) == ["_b.log", "a.log"]
    assert read(tmp_path / "_staging") == read(tmp_path / "_s*/*") == ["_staging/c.log"]


@pytest.mark.parametrize(
    ("name", "data", "message"),
    [
        ("gone.txt", None, r"no file at '.*gone.txt'"),
        (
            "old.txt",
            b"fine\n" * 100_000 + b"caf\xe9\n",
            r"old.txt, line 100,001, is not utf-8.*encoding=",
        ),
        ("wide.txt", "text\n".encode("utf-16"), r"wide.txt is not utf-8.*encoding="),
        ("cut.gz", gzip.compress(b"line\n" * 1000)[:-9], r"cut.gz is not a whole gzip file"),
        ("huge.txt", b"a\n" + b"x" * (17 << 20), r"huge.txt, line 2, is longer than"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_file_names_itself_and_the_line(tmp_path, name, data, message):
    if data is not None:
        (tmp_path / name).write_bytes(data)

    with pytest.raises(PystormError, match=message):
        read(tmp_path / name)


def test_another_encoding_can_be_named(tmp_path):
    (tmp_path / "old.txt").write_bytes(b"caf\xe9\n")

    assert read(tmp_path / "old.txt", encoding="cp1252") == ["café"]
    with pytest.raises(InvalidTopology, match="unknown"):
        FileSpout("old.txt", encoding="klingon")


@pytest.mark.parametrize("config", [{}, {"topology.guarantee": "exactly-once"}])
@pytest.mark.parametrize("format", ["jsonl", "csv", "text", "parquet"])
def test_a_copy_by_batches_equals_one_by_rows(tmp_path, format, config):
    lines = [f'{n},{n / 4},"a, {n}"' for n in range(50_000)]
    lines[40_000] = "broken,1,a"
    (tmp_path / "in.csv").write_text("\n".join(["n,x,note", *lines]))

    def copy(name, *others):
        builder, fields = TopologyBuilder(), {"n": int, "x": float, "note": str}
        builder.set_spout("in", FileSpout(tmp_path / "in.csv", format="csv", fields=fields))
        for number, bolt in enumerate([FileSink(tmp_path / name, format), *others]):
            builder.set_bolt(f"bolt{number}", bolt).shuffle_grouping("in")
        [letter] = run(builder.create_topology(config)).dead_letters
        [path] = (tmp_path / name).glob("part-*")
        return letter.error, pq.read_table(path) if format == "parquet" else path.read_bytes()

    assert copy("batches") == copy("rows", Collect())
