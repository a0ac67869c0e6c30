"""Channels on their own: room, order, and what a file channel finds after a crash."""

import errno
import os
import random
import signal
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from pathlib import Path

import pytest

from flume_agents import AgentProcess, numbered
from pystorm import PystormError
from pystorm.flume.channels import log, records
from pystorm.flume.channels.file import FileChannel
from pystorm.flume.channels.memory import MemoryChannel
from pystorm.flume.events import Events
from pystorm.flume.outlet import Receipt, Refused
from support import ROOT, wait_for


def file_channel(folder, **options):
    channel = FileChannel(
        checkpoint_dir=f"{folder}/checkpoint", data_dirs=f"{folder}/1, {folder}/2", **options
    )
    channel.open("a", "c")
    return channel


@pytest.fixture(params=["memory", "file"])
def make(request, tmp_path):
    def made(**options):
        memory = request.param == "memory"
        channel = MemoryChannel(**options) if memory else file_channel(tmp_path, **options)
        request.addfinalizer(channel.close)
        return channel

    return made


def put(channel, *bodies, wait_secs=0):
    channel.put(Events(list(bodies)), wait_secs)


def emptied(channel):
    bodies = []
    while taken := channel.take(7):
        bodies += taken.events.bodies
        channel.commit(taken)
    assert channel.size == 0
    return bodies


def segments(folder):
    return sorted(folder.glob("*/*.events"), key=lambda path: path.name)


def test_a_put_is_all_or_nothing_and_taken_events_keep_their_room(make):
    channel = make(capacity=5)
    put(channel, b"a", b"b", b"c")
    taken = channel.take(2)

    with pytest.raises(Refused, match="is full"):
        put(channel, b"d", b"e", b"f", wait_secs=0.01)
    channel.rollback(taken)
    put(channel, b"d", b"e")

    assert emptied(channel) == [b"a", b"b", b"c", b"d", b"e"]


def test_a_commit_lets_a_waiting_put_in(make):
    channel = make(capacity=1)
    put(channel, b"a")
    with ThreadPoolExecutor() as pool:
        waiting = pool.submit(put, channel, b"b", wait_secs=60)
        channel.commit(channel.take(1))
        waiting.result(10)

    assert emptied(channel) == [b"b"]


def test_a_sink_finds_waiting_puts_in_memory_as_soon_as_it_has_committed():
    channel = MemoryChannel(capacity=1)
    put(channel, b"first")
    with ThreadPoolExecutor() as pool:
        for count, body in enumerate(numbered(3), 1):
            pool.submit(put, channel, body, wait_secs=10)
            wait_for(lambda count=count: len(channel._puts) == count)

        assert emptied(channel) == [b"first", *numbered(3)]


def test_bytes_and_headers_come_out_as_they_went_in(make):
    channel = make()
    batches = (
        Events([bytes(range(256)), b""], {"k": "é"}),
        Events([b"x", b"y"], [{}, {"a": "\udcff"}]),
    )
    for batch in batches:
        channel.put(batch, 0)

    assert list(channel.take(10).events) == [event for batch in batches for event in batch]


def test_byte_capacity_bounds_a_memory_channel():
    channel = MemoryChannel(byte_capacity=1000)
    put(channel, bytes(500), bytes(300))

    with pytest.raises(Refused):
        put(channel, b"x")
    channel.commit(channel.take(1))
    put(channel, bytes(500))


def test_events_in_memory_are_at_risk_until_committed_and_on_disk_never(make):
    channel, receipt = make(), Receipt(lambda: None)
    channel.put(Events(numbered(3)), 0, receipt)
    channel.rollback(channel.take(3))
    channel.commit(channel.take(2))

    assert receipt.at_risk == (1 if isinstance(channel, MemoryChannel) else 0)


@pytest.mark.parametrize("seed", range(12))
def test_a_file_channel_follows_a_model_through_sinks_that_race_and_restarts(
    tmp_path, monkeypatch, seed
):
    monkeypatch.setattr(log, "SEGMENT_BYTES", 300)
    chance, channel = random.Random(seed), file_channel(tmp_path, capacity=60)
    ready, in_flight, made = [], [], 0
    for _ in range(300):
        step = chance.choice(["put"] * 5 + ["take"] * 6 + ["commit"] * 4 + ["undo"] * 2 + ["stop"])
        count = chance.randint(1, 9)
        if step == "put" and channel.size + count <= 60:
            ready += (bodies := [b"%05d" % each for each in range(made, made + count)])
            made += count
            put(channel, *bodies)
        elif step == "take" and ready:
            in_flight.append(channel.take(count))
            assert in_flight[-1].events.bodies == ready[:count]
            del ready[:count]
        elif step == "commit" and in_flight:
            channel.commit(in_flight.pop(chance.randrange(len(in_flight))))
        elif step == "undo" and in_flight:
            channel.rollback(taken := in_flight.pop(chance.randrange(len(in_flight))))
            ready = sorted(ready + taken.events.bodies)
        elif step == "stop":
            channel.close()
            ready = sorted(ready + [body for each in in_flight for body in each.events.bodies])
            channel, in_flight = file_channel(tmp_path, capacity=60), []
        assert channel.size == len(ready) + sum(len(each.events) for each in in_flight)
    for taken in in_flight:
        channel.commit(taken)

    assert emptied(channel) == ready
    channel.close()
    assert not segments(tmp_path)


CRASHING = """
import os, sys, time
from pystorm.flume.channels.file import FileChannel
from pystorm.flume.events import Events

channel = FileChannel(checkpoint_dir="checkpoint", data_dirs="1,2")
channel.open("a", "c")
channel.put(Events([b"e%d" % number for number in range(100)]), 0)
channel.commit(channel.take(98))
channel.take(1)

def write_half(file, data, write=os.write):
    write(file, data[:-2])
    print("ready", flush=True)
    time.sleep(100)

os.write = write_half
channel.put(Events([b"ghost"]), 0)
"""


def test_case_11_the_file_channel_survives_a_crash_and_is_locked_meanwhile(tmp_path):
    env = os.environ | {"PYTHONPATH": str(ROOT)}
    command = [sys.executable, "-c", CRASHING]
    with subprocess.Popen(command, cwd=tmp_path, env=env, stdout=subprocess.PIPE) as first:
        try:
            assert first.stdout.readline() == b"ready\n"
            text = """
                channels = c
                sinks = k
                channels.c.type = file
                channels.c.checkpointDir = checkpoint
                channels.c.dataDirs = 1,2
                sinks.k.type = null
                sinks.k.channel = c
            """
            second = AgentProcess(tmp_path, "b", text)
            with pytest.raises(AssertionError, match=f"{tmp_path}/checkpoint is locked"):
                second.start()
            assert second.process.returncode == 1
        finally:
            first.send_signal(signal.SIGKILL)

    with closing(file_channel(tmp_path)) as channel:
        assert emptied(channel) == [b"e98", b"e99"]


def test_a_log_cut_at_any_byte_gives_its_whole_puts_and_takes_more(tmp_path, caplog):
    with closing(file_channel(tmp_path / "whole")) as channel:
        put(channel, b"a", b"b")
        (segment,) = segments(tmp_path / "whole")
        first = segment.stat().st_size
        put(channel, b"c")
    data = segment.read_bytes()

    for size in range(len(data)):
        folder = tmp_path / str(size)
        (folder / "1").mkdir(parents=True)
        (folder / "1" / segment.name).write_bytes(data[:size])
        with closing(file_channel(folder)) as channel:
            put(channel, b"d")
            assert emptied(channel) == [b"a", b"b"] * (size >= first) + [b"d"]
    assert not caplog.records


@pytest.mark.parametrize("while_open", [False, True])
def test_a_damaged_byte_costs_one_batch_which_is_kept_and_reported(tmp_path, caplog, while_open):
    batches = [[b"a", b"b"], [b"c", b"d"], [b"e", b"f"]]
    size = len(records.head(0, b"") + records.encode(Events(batches[0])))
    for at in range(0, 3 * size, 5):
        caplog.clear()
        channel = file_channel(folder := tmp_path / str(at))
        for batch in batches:
            put(channel, *batch)
        (segment,) = segments(folder)
        with open(segment, "r+b") as file:
            os.pwrite(file.fileno(), bytes([os.pread(file.fileno(), 1, at)[0] ^ 0x40]), at)
        if not while_open:
            channel.close()
            channel = file_channel(folder)

        with closing(channel):
            kept = [batch for index, batch in enumerate(batches) if index != at // size]
            assert emptied(channel) == [*kept[0], *kept[1]]
        assert f"{segment} is damaged" in caplog.text
        assert segment.with_suffix(".damaged").stat().st_size == 3 * size


def test_a_torn_record_of_progress_only_repeats_the_last_commit(tmp_path):
    with closing(file_channel(tmp_path)) as channel:
        put(channel, *numbered(4))
        channel.commit(channel.take(1))
        before = (path := tmp_path / "checkpoint/delivered").read_bytes()
        channel.commit(channel.take(1))
        after = path.read_bytes()
    at = next(at for at in range(len(after)) if before[at] != after[at]) + 1
    path.write_bytes(after[:at] + before[at:])

    with closing(file_channel(tmp_path)) as channel:
        assert emptied(channel) == numbered(1, 4)


def test_a_later_format_is_refused_and_left_alone(tmp_path, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(records, "_VERSION", 2)
        with closing(file_channel(tmp_path)) as channel:
            put(channel, b"a")

    with pytest.raises(PystormError, match="in format 2"):
        file_channel(tmp_path)
    assert segments(tmp_path)


def test_the_first_format_still_opens(tmp_path):
    payload = b"\x92\x91\xc4\x02hi\x81\xa1k\xa1v"
    head = "ff707973746f726d0107000000000000000b0000000000000095ab7f48a3dd8732e0d4f079f6d65cd3"
    (tmp_path / "1").mkdir()
    (tmp_path / "1" / f"{7:020}.events").write_bytes(bytes.fromhex(head) + payload)

    with closing(file_channel(tmp_path)) as channel:
        assert list(channel.take(5).events) == [({"k": "v"}, b"hi")]


@pytest.mark.parametrize("call", ["write", "fsync"])
def test_a_put_that_the_disk_refuses_leaves_no_trace(tmp_path, monkeypatch, call):
    def full(file, *data, write=os.write):
        if data:
            write(file, data[0][:20])
        raise OSError(errno.ENOSPC, "No space left on device")

    with closing(file_channel(tmp_path)) as channel:
        put(channel, b"a")
        with monkeypatch.context() as patch:
            patch.setattr(os, call, full)
            for _ in range(2):
                with pytest.raises(Refused, match="No space left"):
                    put(channel, b"refused")
        put(channel, b"b")
        assert channel.size == 2

    with closing(file_channel(tmp_path)) as channel:
        assert emptied(channel) == [b"a", b"b"]


def test_puts_that_wait_together_share_a_sync_and_return_after_it(tmp_path, monkeypatch):
    synced, go = [], threading.Event()

    def slow_sync(file):
        go.wait(30)
        synced.append(time.monotonic())

    with closing(file_channel(tmp_path)) as channel, ThreadPoolExecutor(9) as pool:
        put(channel, b"first")
        monkeypatch.setattr(os, "fsync", slow_sync)
        puts = [pool.submit(put, channel, body) for body in numbered(9)]
        wait_for(lambda: channel.size == 10)
        assert emptied_so_far(channel) == [b"first"] and not any(each.done() for each in puts)
        go.set()
        for each in puts:
            each.result()

        assert len(synced) <= 3
        assert sorted(emptied(channel)) == numbered(9)


def emptied_so_far(channel):
    channel.commit(taken := channel.take(100))
    return taken.events.bodies


def test_default_directories_are_each_channels_own(home):
    channels = [FileChannel(), FileChannel()]
    for name, channel in zip("xy", channels, strict=True):
        channel.open("a", name)
        put(channel, name.encode())

    assert [emptied(channel) for channel in channels] == [[b"x"], [b"y"]]
    assert len(list(Path(home, ".flume/file-channel").glob("a/*/data/*.events"))) == 2
    for channel in channels:
        channel.close()
