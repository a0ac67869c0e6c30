"""The sources that read files and commands."""

import json
import os
import random
import shutil
import sys
from itertools import count

import psutil
import pytest

from flume_agents import AgentProcess
from flume_ends import agent_keys, collecting
from pystorm import PystormError
from pystorm.connectors.files import tail as tail_module
from pystorm.flume.sources import spooldir, taildir
from pystorm.flume.sources.taildir import TaildirSource
from support import wait_for


def append(path, data):
    with open(path, "ab") as file:
        file.write(data)


def tailing(pattern, **keys):
    return {"type": "TAILDIR", "filegroups": "g", "filegroups.g": pattern} | keys


def positions(path):
    return [(each["inode"], each["pos"], each["file"]) for each in json.loads(path.read_text())]


def spool(folder, name, data, age=10):
    (folder / ".new").write_bytes(data)
    at = (folder / ".new").stat().st_mtime - age
    os.utime(folder / ".new", (at, at))
    (folder / ".new").rename(folder / name)


@pytest.fixture
def folder(tmp_path):
    (tmp_path / "in").mkdir()
    return tmp_path / "in"


def test_line_ends_partial_lines_and_a_restart(tmp_path):
    log, saved = tmp_path / "app.log", tmp_path / "positions.json"
    source = tailing(log, byteOffsetHeader="true", positionFile=saved)
    for data, lines, end in (
        (b"one\ntw\ro\r\nthr", {0: b"one", 4: b"tw\ro"}, 10),
        (b"ee\nfour\n", {10: b"three", 16: b"four"}, 21),
    ):
        append(log, data)
        with collecting(tmp_path, source) as kept:
            kept.awaited(2)

        assert kept.events == [({"byteoffset": str(at)}, line) for at, line in lines.items()]
        assert positions(saved) == [(log.stat().st_ino, end, str(log))]


def test_a_file_that_cannot_be_read_holds_up_no_other(tmp_path, folder, caplog):
    (folder / "loop").symlink_to("loop")
    (folder / "sub").mkdir()
    (folder / "z").write_text("line\n")
    with collecting(tmp_path, tailing(folder / ".*", positionFile=folder / "positions")) as kept:
        kept.awaited(1)

    assert kept.bodies == [b"line"] and "loop cannot be read" in caplog.text


@pytest.mark.parametrize(("millis", "secs"), [(20, 0.02), (5000, 0.25)])
def test_max_backoff_sleep_shortens_the_rests(tmp_path, monkeypatch, millis, secs):
    rests = []
    monkeypatch.setattr(TaildirSource, "read", lambda it: rests.append(it.longest_rest_secs))
    with collecting(tmp_path, tailing(tmp_path / "app.log", maxBackoffSleep=millis)):
        wait_for(lambda: rests)

    assert rests[0] == secs


def test_a_position_waits_for_the_sink(tmp_path):
    log, saved = tmp_path / "app.log", tmp_path / "positions.json"
    log.write_bytes(b"one\n")
    source = tailing(log, positionFile=saved, writePosInterval=0)
    with collecting(tmp_path, source, stalled=True) as kept:
        append(log, b"two\n")
        wait_for(lambda: kept.runner.agent.channels["c"].size == 2)
        assert positions(saved)[0][1] == 0

        kept.stalls.clear()
        wait_for(lambda: positions(saved)[0][1] == 8)


def test_flumes_positions_seed_ours_and_are_left_alone(tmp_path, folder, home):
    for name in "a.log", "b.log.1", "c.log", "other":
        (folder / name).write_text(f"old {name}\nnew {name}\n")
    # b.log has been rotated since, and gone.log's inode has been reused.
    was = {"a.log": "a.log", "b.log": "b.log.1", "gone.log": "c.log", "other": "other"}
    entries = [
        {"inode": (folder / now).stat().st_ino, "pos": 5 + len(now), "file": str(folder / name)}
        for name, now in was.items()
    ]
    (home / ".flume").mkdir()
    (home / ".flume/taildir_position.json").write_text(json.dumps(entries))

    with collecting(tmp_path, tailing(folder / r".*\\.log")) as kept:
        kept.awaited(4)

    assert sorted(kept.bodies) == [b"new a.log", b"new b.log.1", b"new c.log", b"old c.log"]
    assert json.loads((home / ".flume/taildir_position.json").read_text()) == entries
    assert len(positions(home / ".flume/taildir_position.a.r.json")) == 3


def test_groups_keep_their_headers_through_rotation_and_skip_only_what_is_unknown(tmp_path, folder):
    source = tailing(folder / "a.log", skipToEnd="true", fileHeader="true")
    source |= {"filegroups": "g h", "filegroups.h": folder / "b.log", "headers.h.app": "b"}
    append(folder / "b.log", b"old\n" * 100_000 + b"par")
    with collecting(tmp_path, source) as kept:
        append(folder / "b.log", b"tial\n")
        kept.awaited(1)
    assert kept.events == [({"app": "b", "file": str(folder / "b.log")}, b"partial")]

    append(folder / "b.log", b"before\n")
    (folder / "b.log").rename(folder / "b.log.1")
    append(folder / "b.log", b"after\n")
    append(folder / "a.log", b"unknown\n")
    with collecting(tmp_path, source) as kept:
        kept.awaited(2)
    assert [(h["app"], body) for h, body in kept.events] == [("b", b"before"), ("b", b"after")]


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        (
            {"filegroups": "g h", "filegroups.g": "logs/*.log", "filegroups.h": "a"},
            r"\b6: a.sources.r.filegroups.g ends in a regex.*not a glob",
        ),
        ({"filegroups.g": "logs/*/app.log"}, "only the file's name is a regex"),
        ({"filegroups": "g h"}, "Set filegroups.h"),
        ({"headers.x.app": "web"}, "a listed group"),
        ({"positionFile": __file__ + "/positions"}, "cannot be written"),
    ],
)
def test_a_mistaken_taildir_says_what_to_change(tmp_path, keys, message):
    with pytest.raises(PystormError, match=message), collecting(tmp_path, tailing("a") | keys):
        pass


def test_a_position_file_that_is_damaged_or_in_use_stops_the_start(tmp_path):
    source = tailing(tmp_path / "a", positionFile=tmp_path / "positions")
    (tmp_path / "positions").write_text('[{"inode": 1')
    with (
        pytest.raises(PystormError, match="positions cannot be read"),
        collecting(tmp_path, source),
    ):
        pass

    (tmp_path / "positions").unlink()
    with collecting(tmp_path, source), pytest.raises(PystormError, match="Another source"):
        TaildirSource(["g"], {"g": "a"}, str(tmp_path / "positions")).open()


@pytest.mark.parametrize("seed", range(int(os.environ.get("SEEDS", 40))))
def test_no_line_is_lost_or_torn_by_rotations_and_stops(tmp_path, folder, monkeypatch, seed):
    """Lines that are not settled are lost with each stop. Only a crash may repeat any."""
    rng, now, ticks = random.Random(seed), [0.0], count(1_000_000_000, 3)
    monkeypatch.setattr(tail_module, "CHUNK_BYTES", rng.choice([30, 4000]))
    monkeypatch.setattr(taildir, "_READ_BYTES", rng.choice([1, 500]))
    monkeypatch.setattr(taildir, "Tail", lambda *given: tail_module.Tail(*given, lambda: now[0]))
    monkeypatch.setattr(os, "fsync", lambda file: None)
    log, pattern = folder / "app.log", rng.choice([r"app\.log", r"app\.log.*"])
    copies, crashes = rng.random() < 0.5, rng.random() < 0.5
    written, delivered, in_flight = [], [], []

    def start():
        in_flight.clear()
        saved, interval = str(tmp_path / "positions"), rng.choice([0, 1000])
        source = TaildirSource(
            ["g"], {"g": f"{folder}/{pattern}"}, saved, write_pos_interval=interval
        )
        source.open()
        return source

    def touch(path, data=b""):
        append(path, data)
        os.utime(path, (at := next(ticks), at))

    def settle(most):
        for events, position in in_flight[:most]:
            delivered.extend(events.bodies)
            source.settled(position)
        del in_flight[:most]

    touch(log)
    source = start()
    for _ in range(80):
        match rng.choice(["write", "read"] * 3 + ["settle", "settle", "rotate", "stop"]):
            case "write":
                lines = [b"line %d" % (len(written) + n) for n in range(rng.choice([1, 5, 150]))]
                touch(log, b"\n".join([*lines, b""]))
                written += lines
            case "read":
                now[0] += rng.choice([0, 1, 6, 40])
                in_flight.extend(filter(None, (source.read() for _ in range(rng.choice([1, 30])))))
            case "settle":
                settle(rng.choice([1, 3, 1000]))
            case "rotate":
                for n in range(40, 0, -1):
                    if (old := folder / f"app.log.{n}").exists():
                        old.rename(folder / f"app.log.{n + 1}")
                if copies:
                    touch(shutil.copyfile(log, folder / "app.log.1"))
                else:
                    log.rename(folder / "app.log.1")
                log.write_bytes(b"")
                touch(log)
            case "stop":
                if crashes:
                    source._store.write = lambda entries: None
                source.close()
                source = start()
    for _ in range(4):
        now[0] += 40
        in_flight.extend(iter(source.read, None))
    settle(None)
    source.close()

    assert sorted(set(delivered) if crashes else delivered) == sorted(written)


def test_spooled_files_are_read_oldest_first_and_then_renamed(tmp_path, folder):
    spool(folder, "b", b"one\r\n\xff\n\nlast", age=30)
    spool(folder, "a", b"x" * 5000 + b"\n", age=20)
    for name in "empty", "c.tmp", ".hidden":
        spool(folder, name, b"" if name == "empty" else b"unwanted\n")
    source = {"type": "spooldir", "spoolDir": folder, "ignorePattern": r".*\\.tmp"}
    with collecting(tmp_path, source | {"basenameHeader": "true"}, stalled=True) as kept:
        wait_for(lambda: kept.runner.agent.channels["c"].size == 5)
        assert not list(folder.glob("*.COMPLETED"))
        kept.stalls.clear()
        wait_for(lambda: len(list(folder.glob("*.COMPLETED"))) == 3)

    assert kept.bodies == [b"one\r", b"\xff", b"", b"last", b"x" * 5000]
    assert [headers for headers, _ in kept.events[3:]] == [{"basename": "b"}, {"basename": "a"}]


def test_a_spooled_file_is_resumed_after_a_stop(tmp_path, folder, monkeypatch):
    monkeypatch.setattr(spooldir, "_READ_BYTES", 300)
    lines = [b"%d" % n for n in range(2000)]
    spool(folder, "a", b"\n".join(lines))
    source = {"type": "spooldir", "spoolDir": folder, "deletePolicy": "immediate"}
    with collecting(tmp_path, source, stalled=True) as kept:
        wait_for(lambda: kept.runner.agent.channels["c"].size)

    with collecting(tmp_path, source) as kept:
        wait_for(lambda: not list(folder.glob("a*")))
    assert kept.bodies == lines


def test_long_spooled_lines_are_split_between_characters(tmp_path, folder, monkeypatch):
    monkeypatch.setattr(spooldir, "_READ_BYTES", 7)
    monkeypatch.setattr(spooldir, "MAX_TUPLE_BYTES", 64)
    spool(folder, "a", ("€" * 101 + "\nabcd\n").encode())
    source = {"type": "spooldir", "spoolDir": folder, "deserializer.maxLineLength": 4}
    with collecting(tmp_path, source) as kept:
        wait_for((folder / "a.COMPLETED").exists)

    assert [body.decode() for body in kept.bodies] == ["€€€€"] * 25 + ["€", "abcd"]


@pytest.mark.parametrize("fault", ["has changed", "has been used before"])
def test_a_changed_file_or_a_reused_name_halts_spooling(tmp_path, folder, caplog, fault):
    spool(folder, "a", b"one\n")
    with collecting(tmp_path, {"type": "spooldir", "spoolDir": folder}, stalled=True) as kept:
        wait_for(lambda: kept.runner.agent.channels["c"].size)
        append(folder / ("a" if fault == "has changed" else "a.COMPLETED"), b"two\n")
        kept.stalls.clear()
        wait_for(lambda: fault in caplog.text)

    assert (folder / "a").exists()


@pytest.mark.parametrize("kind", ["TAILDIR", "spooldir", "exec"])
def test_a_line_over_the_limit_alone_is_a_dead_letter(tmp_path, folder, caplog, kind):
    spool(folder, "a", b"before\n" + b"x" * (18 << 20) + b"\nafter\n")
    source = {
        "TAILDIR": tailing(folder / "a"),
        "spooldir": {"type": kind, "spoolDir": folder},
        "exec": {"type": kind, "command": f"cat {folder / 'a'}"},
    }[kind]
    with collecting(tmp_path, source) as kept:
        assert kept.awaited(2) == [b"before", b"after"]

    assert "has 1 dead letter" in caplog.text


def test_a_command_is_split_at_whitespace_and_its_lines_are_as_a_files(tmp_path):
    with collecting(
        tmp_path, {"type": "exec", "command": r"printf 'a\\r\\nb\\rc\\n\\377'"}
    ) as kept:
        assert kept.awaited(3) == [b"'a", b"b\rc", b"\xff'"]


def test_a_command_is_restarted_and_its_failure_is_told(tmp_path, caplog):
    source = {"type": "exec", "shell": "/bin/sh -c", "command": "echo hi; echo oh no >&2; exit 3"}
    with collecting(tmp_path, source | {"restart": "true", "restartThrottle": 10}) as kept:
        assert set(kept.awaited(3)) == {b"hi"}

    assert "status 3" in caplog.text and "oh no" in caplog.text


def test_a_full_channel_pauses_a_command_and_a_stop_loses_nothing_of_it(tmp_path):
    written = tmp_path / "written"
    (tmp_path / "count.py").write_text(
        "import itertools, os, sys\n"
        "record = os.open(sys.argv[1], os.O_WRONLY | os.O_CREAT | os.O_EXCL)\n"
        "for n in itertools.count():\n"
        "    os.write(record, b'.' * bool(os.write(1, b'%0500d\\n' % n)))\n"
    )
    source = {"type": "exec", "command": f"{sys.executable} {tmp_path}/count.py {written}"}
    with collecting(tmp_path, source, stalled=True):
        wait_for(lambda: written.exists() and written.stat().st_size > 1500)
    lines = written.stat().st_size
    assert lines < 10_000

    with collecting(tmp_path, source) as kept:
        kept.awaited(lines)
    assert list(map(int, kept.bodies)) in (list(range(lines)), list(range(lines + 1)))


@pytest.mark.parametrize("stop", ["finish", "stop"])
def test_nothing_that_a_command_starts_outlives_the_agent(tmp_path, stop):
    command = "trap '' TERM; sleep 100 & echo $! $$ > new; mv new pids; wait"
    keys = agent_keys({"type": "exec", "shell": "/bin/sh -c", "command": command})
    with AgentProcess(tmp_path, "a", keys) as agent:
        wait_for((tmp_path / "pids").exists)
        children = [psutil.Process(int(pid)) for pid in (tmp_path / "pids").read_text().split()]
        getattr(agent, stop)()

    def is_over(process):
        try:
            return process.status() == psutil.STATUS_ZOMBIE
        except psutil.NoSuchProcess:
            return True

    wait_for(lambda: all(map(is_over, children)), 10)
