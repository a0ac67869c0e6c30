"""FileSpout's snapshots, on files that are read to their end."""

import csv
import gzip
import io
import json
import os
import random
from collections import Counter

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from pystorm.connectors.files import FileSpout, reader, scan
from pystorm.topology.errors import Halt

WORDS = ["a", "é", "", "two words", "x" * 150, 'say "hi"', "1,2\n3,4\n5,6", '"\r\n"', "a,b"]


class Writer:
    """Appends numbered records, some of them broken, and knows what must come of them."""

    def __init__(self, rng, folder, format):
        self.rng, self.folder, self.format = rng, folder, format
        self.rows, self.broken, self.paths = [], 0, []
        self.end = rng.choice(["\n", "\r\n", "\r"])
        self.encoding = rng.choice(["utf-8", "utf-8", "cp1252", "utf-16-le"])
        self.options = {"encoding": self.encoding} | {
            "text": {},
            "csv": {"fields": {"n": int, "word": None}},
        }.get(format, {"fields": ["n", "word"]})

    def append(self):
        rng = self.rng
        new = not self.paths or self.format == "parquet" or rng.random() < 0.4
        if new:
            suffix = ".gz" if self.format != "parquet" and rng.random() < 0.2 else ""
            self.paths.append(self.folder / f"{rng.getrandbits(30):x}{suffix}")
        path = self.paths[-1] if new else rng.choice(self.paths)
        rows = [(len(self.rows) + n, rng.choice(WORDS)) for n in range(rng.randrange(1, 60))]
        self.rows += [(ascii(row),) for row in rows] if self.format == "text" else rows
        if self.format == "parquet":
            table = pa.table(list(map(list, zip(*rows, strict=True))), ["n", "word"])
            return pq.write_table(table, path, row_group_size=rng.randrange(1, 20))
        text = f"n,word{self.end}" if new and self.format == "csv" else ""
        data = (text + "".join(map(self.line, rows))).encode(self.encoding)
        with open(path, "ab") as file:
            return file.write(gzip.compress(data) if path.suffix else data)

    def line(self, row):
        if self.format == "text":
            return ascii(row) + self.end
        bad = ""
        if self.rng.random() < 0.1:
            bad = self.rng.choice(["1,2,3", 'x,5" disk', '1,"a"b']) + self.end
            self.broken += 1
        if self.format == "jsonl":
            return bad + json.dumps({"n": row[0], "word": row[1]}) + self.end
        csv.writer(out := io.StringIO()).writerow(row)
        return bad + out.getvalue().removesuffix("\r\n") + self.end


@pytest.mark.parametrize("format", ["text", "jsonl", "csv", "parquet"])
@pytest.mark.parametrize("seed", range(int(os.environ.get("SEEDS", 40))))
def test_each_record_comes_once_through_restarts_rescaling_and_appends(
    start, tmp_path, monkeypatch, format, seed
):
    rng = random.Random(seed)
    monkeypatch.setattr(reader, "BLOCK_BYTES", rng.choice([16, 100, 700]))
    monkeypatch.setattr(reader, "_PAGE_FILES", 2)
    writer = Writer(rng, tmp_path, format)
    writer.append()
    rows, letters, positions = [], [], {}
    for runs_left in range(12, -1, -1):
        monkeypatch.setattr(scan, "CHUNK_BYTES", rng.choice([1, 50, 4000]))
        spout = FileSpout(tmp_path, format=format, split=rng.random() < 0.9, **writer.options)
        count = rng.randint(1, 4)
        tasks = []
        for index in range(count):
            # Tasks do not start at one moment, so they see different files and sizes.
            if runs_left and rng.random() < 0.2:
                writer.append()
            tasks.append(start(spout, index, count, positions, timed=rng.random() < 0.5))
            tasks[-1].room = rng.randint(1, 6)
            for _ in range(rng.choice([0, 1, 3, 10, 1000]) if runs_left else 10_000):
                if not tasks[-1].finished:
                    tasks[-1].spout.next_tuple()
                if rng.random() < 0.01:
                    tasks[-1].spout.snapshot()
        positions = {key: at for task in tasks for key, at in task.spout.snapshot().items()}
        rows += [row for task in tasks for row in task.rows]
        letters += [letter for task in tasks for letter in task.letters]

    assert Counter(rows) == Counter(writer.rows)
    assert len(letters) == writer.broken


@pytest.mark.parametrize("format", ["text", "csv"])
def test_one_large_file_is_split_evenly_and_each_task_keeps_its_order(start, tmp_path, format):
    line = "{:09}," + ("x" * 500 if format == "text" else '"' + "1,2\n" * 125 + '"') + "\n"
    (tmp_path / "big").write_text("n,text\n" + "".join(map(line.format, range(12_000))))

    tasks = [start(FileSpout(tmp_path, format=format), n, 3).to_end() for n in range(3)]

    shares = [[int(row[0][:9]) for row in task.rows if row[0] != "n,text"] for task in tasks]
    assert sorted(n for share in shares for n in share) == list(range(12_000))
    assert all(share == sorted(share) and len(share) > 3500 for share in shares)
    assert [task.spout.progress()[0] for task in tasks] == [t.spout.progress()[1] for t in tasks]


def after_reading(start, path):
    return start(FileSpout(path)).to_end().spout.snapshot()


@pytest.mark.parametrize("now", ["one\nTWO\n", "one\n", "", "zero\none\ntwo\n", "eno\nowt\nmore\n"])
def test_a_file_that_changed_under_its_position_stops_the_run(start, tmp_path, now):
    (path := tmp_path / "in.txt").write_text("one\ntwo\n")
    os.utime(path, (1, 1))
    positions = after_reading(start, path)
    path.write_text(now)

    task = start(FileSpout(path), positions=positions)
    for hook in task.to_end, task.to_end, task.spout.snapshot:
        with pytest.raises(Halt, match=r"in\.txt is not the file that was read before.*--fresh"):
            hook()
    assert task.rows == []


def test_a_file_that_is_rewritten_while_it_is_read_stops_the_run(start, tmp_path):
    (path := tmp_path / "in.txt").write_text("old\n" * 100_000)
    task = start(FileSpout(path))
    task.spout.next_tuple()
    path.write_text("newer\n" * 100_000)

    with pytest.raises(Halt, match="not the file that was read before"):
        task.to_end()
    assert set(task.rows) == {("old",)}


def test_a_folder_that_was_copied_elsewhere_is_not_read_again(start, tmp_path):
    for folder, text in ("here", "one\n"), ("there", "one\ntwo\n"):
        (tmp_path / folder).mkdir()
        (tmp_path / folder / "in.txt").write_text(text)
    positions = after_reading(start, tmp_path / "here")

    assert start(FileSpout(tmp_path / "there/*"), positions=positions).to_end().rows == [("two",)]


def test_a_file_is_remembered_while_the_pattern_names_another(start, tmp_path):
    (tmp_path / "a").write_text("a\n")
    (tmp_path / "b").write_text("b\n")
    positions = after_reading(start, tmp_path / "a")
    positions = start(FileSpout(tmp_path / "b"), positions=positions).to_end().spout.snapshot()

    assert start(FileSpout(tmp_path), positions=positions).to_end().rows == []


@pytest.mark.parametrize(("more", "letters"), [("\nnext\n", []), ("ine\nnext\n", ["ine"])])
def test_the_rest_of_a_last_line_does_not_pass_for_a_line(start, tmp_path, more, letters):
    (path := tmp_path / "in.txt").write_text("last l")
    positions = after_reading(start, path)
    path.write_text("last l" + more)

    task = start(FileSpout(path), positions=positions).to_end()

    assert task.rows == [("next",)]
    assert [record for record, _ in task.letters] == letters


def test_a_file_that_vanished_half_read_is_a_dead_letter(start, tmp_path):
    (tmp_path / "a").write_text("done\n")
    (tmp_path / "b").write_text("line\n" * 5000)
    (tmp_path / "c").write_text("c\n")
    task = start(FileSpout(tmp_path))
    task.spout.next_tuple(), task.spout.next_tuple()
    positions = task.spout.snapshot()
    (tmp_path / "a").unlink(), (tmp_path / "b").unlink()

    task = start(FileSpout(tmp_path), positions=positions).to_end()

    assert task.rows == [("c",)]
    assert task.letters == [
        (f"{tmp_path}/b", f"{tmp_path}/b is gone, and only part of it had been read.")
    ]


def test_a_snapshot_takes_a_few_bytes_a_file_and_encodes_only_what_changed(start, tmp_path):
    for n in range(2000):
        (tmp_path / f"part-{n:05}.txt").write_text(f"{n}\n")
    task = start(FileSpout(tmp_path))
    while len(task.rows) < 1999:
        task.spout.next_tuple()
    before = task.spout.snapshot()
    after = task.to_end().spout.snapshot()

    assert sum(map(len, after.values())) < 30 * 2000
    assert sum(after[key] is not before[key] for key in after) == 1


def test_too_many_files_to_list_still_hold_event_time_back(start, tmp_path, monkeypatch):
    monkeypatch.setattr(reader, "_MOST_PARTITIONS", 2)
    for name in "abc":
        (tmp_path / name).write_text("line\n")
    task = start(FileSpout(tmp_path), timed=True)

    task.spout.next_tuple()
    assert list(task.spout.backlog().values()) == [True]
    assert task.partitions[0] not in task.spout.backlog()
    assert task.to_end().spout.backlog() == {}


def test_a_pipe_is_read_but_never_resumed(start, tmp_path):
    out, into = os.pipe()
    os.write(into, b"x;y\n1;2\n"), os.close(into)
    spout = FileSpout(f"/dev/fd/{out}", format="csv", fields=["y"])
    task = start(spout)
    first = task.spout.snapshot()

    assert task.to_end().rows == [("2",)]
    with pytest.raises(Halt, match="is a pipe"):
        start(spout, positions=first)
    assert start(spout, positions=task.spout.snapshot()).to_end().rows == []
    os.close(out)


@pytest.mark.parametrize(
    ("options", "steps"),
    [
        ({}, [(b"\xef\xbb", []), (b"\xbfa\nb", ["a"]), (b"c\r", []), (b"\nd\re", ["bc", "d"])]),
        (
            {"format": "jsonl", "fields": ["y"]},
            [(b'{"y": "a"}\n{"y"', ["a"]), (b': "b"}\n{"y": "e"}', ["b"])],
        ),
        (
            {"format": "csv", "fields": ["y"]},
            [(b"Title\n", []), (b"x;y\n1;a\n", ["a"]), (b'2;"b\n', []), (b'c"\n3;e', ["b\nc"])],
        ),
    ],
    ids=["text", "jsonl", "csv"],
)
def test_a_slow_pipes_records_come_as_soon_as_they_are_whole(start, options, steps):
    out, into = os.pipe()
    task = start(FileSpout(f"/dev/fd/{out}", **options))
    for data, values in [(b"", []), *steps]:
        os.write(into, data)
        task.spout.next_tuple(), task.spout.next_tuple()
        assert (task.rows, task.finished) == ([(value,) for value in values], False)
        task.rows = []
    os.close(into)

    assert (task.to_end().rows, task.letters) == ([("e",)], [])
    os.close(out)


def test_positions_are_not_taken_for_those_of_following(start, tmp_path):
    (tmp_path / "a").write_text("a\n")

    with pytest.raises(Halt, match="follow="):
        start(FileSpout(tmp_path, follow=True), positions=after_reading(start, tmp_path))
