"""FileSpout with follow=True."""

import pytest

from pystorm.connectors.files import FileSpout
from pystorm.topology.errors import Halt
from support import Collect, chain, wait_for


def append(path, data):
    with open(path, "ab") as file:
        file.write(data)


def until(task, condition):
    wait_for(lambda: task.spout.next_tuple() or condition())


def test_a_topology_follows_files_that_appear_grow_and_rotate(cluster, tmp_path):
    log, seen = tmp_path / "app.log", Collect()
    cluster.submit("test", chain(FileSpout(tmp_path / "*.log", follow=True), seen))

    append(log, b"\xef\xbb\xbfone\ntw\ro\r\ncaf\xe9\nthr")
    wait_for(lambda: seen.values == ["one", "tw\ro"])
    append(log, b"ee\n")
    log.rename(tmp_path / "app.log.1")
    append(log, b"four\n")

    wait_for(lambda: seen.values == ["one", "tw\ro", "three", "four"])
    wait_for(lambda: cluster.describe("test")["components"]["source"]["dead_letters"] == 1)


def test_csv_waits_for_its_header_and_for_the_end_of_a_quoted_cell(start, tmp_path):
    append(path := tmp_path / "in.csv", b"Title\nB;")
    task = start(FileSpout(tmp_path, follow=True, format="csv", fields=["a", "b"]))
    task.spout.next_tuple()
    append(path, b'A\n1;2\n3;"x\n')
    until(task, lambda: task.rows)
    cell = "y\n" * 200_000
    append(path, cell.encode() + b'"\nbad\n5;6\n')
    until(task, lambda: len(task.rows) == 3 and task.letters)

    assert task.rows == [("2", "1"), ("x\n" + cell, "3"), ("6", "5")]
    assert task.letters == [("bad", f"{path}, line 200,006, should have 2 cells, and has 1.")]


def test_a_csv_file_without_the_columns_stops_the_topology(start, tmp_path):
    append(tmp_path / "in.csv", b"a,c\n1,2\n")

    with pytest.raises(Halt, match="has no column 'b'"):
        start(FileSpout(tmp_path, follow=True, format="csv", fields=["a", "b"])).spout.next_tuple()


def test_a_sub_folder_that_gets_a_file_stops_the_following_of_a_folder(start, tmp_path):
    append(tmp_path / "app.log", b"a\n")
    (tmp_path / "day=1").mkdir()
    task = start(FileSpout(tmp_path, follow=True))
    until(task, lambda: task.rows)
    positions = task.spout.snapshot()

    append(tmp_path / "day=1/app.log", b"b\n")

    with pytest.raises(Halt, match="sub-folder 'day=1'"):
        until(task, lambda: False)
    resumed = start(FileSpout(tmp_path / "**", follow=True), positions=positions)
    until(resumed, lambda: resumed.rows)
    assert resumed.rows == [("b",)]


def test_positions_survive_rotation_and_rescaling_in_the_middle_of_a_batch(start, tmp_path):
    logs = [tmp_path / f"host{n}" / "app.log" for n in range(3)]
    spout = FileSpout(tmp_path / "*/app.log", follow=True, format="jsonl", fields=["n"])
    rows, positions, written = [], {}, 0
    for count, room in (1, 3), (3, 4), (2, 1000):
        for log in logs:
            log.parent.mkdir(exist_ok=True)
            append(log, b"".join(b'{"n": %d}\n' % n for n in range(written, written + 10)))
            written += 10
        tasks = [start(spout, index, count, positions) for index in range(count)]
        for task in tasks:
            task.room = room
            for _ in range(1 if room < 10 else 20):
                task.spout.next_tuple()
            rows += task.rows
        positions = {key: at for task in tasks for key, at in task.spout.snapshot().items()}
        for log in logs:
            log.rename(log.with_name(f"old-{count}"))

    assert sorted(rows) == [(n,) for n in range(90)]


def test_only_files_with_unread_lines_have_a_backlog(start, tmp_path):
    append(tmp_path / "a", b"1\n")
    append(tmp_path / "b", b"2\n")
    task = start(FileSpout(tmp_path, follow=True))
    assert any(task.spout.backlog().values())

    task.spout.next_tuple()
    assert list(task.spout.backlog().values()) == [True, True]
    until(task, lambda: not any(task.spout.backlog().values()))
    assert set(task.spout.backlog()) == set(task.partitions) and len(task.rows) == 2
