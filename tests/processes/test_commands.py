"""The pystorm command, run as a user runs it."""

import json
import os
import pty
import re
import signal
import subprocess
import sys
from collections import Counter
from contextlib import contextmanager, suppress
from textwrap import dedent

import click
import psutil
import pytest

from pystorm.cli.main import cli
from support import PYSTORM, ROOT, lines_of, pystorm, wait_for

HEAD = """
import os, subprocess, sys, time
from pystorm import *

class Source(Spout):
    outputs = ["value"]
    count = 0
    def next_tuple(self):
        if self.count < 3:
            self.emit([self.make(self.count)], tup_id=self.count)
            self.count += 1
        else:
            self.finish()
    def make(self, count):
        return count
"""
TAIL = """
builder = TopologyBuilder()
builder.set_spout("source", Source())
builder.set_bolt("sink", Sink()).shuffle_grouping("source")
topology = builder.create_topology()
"""
ENDLESS = """
class Source(Spout):
    outputs = ["value"]
    count = 0
    def next_tuple(self):
        self.emit([self.count], tup_id=self.count)
        self.count += 1
    def cleanup(self):
        print("emitted", self.count)

class Sink(Bolt):
    def initialize(self, conf, context):
        self.file = open("seen", "w", buffering=1)
        self.child = subprocess.Popen(["sleep", "600"])
    def process(self, tup):
        time.sleep(0.001)
        print(tup.values.value, file=self.file)
"""
PRINT = """
class Sink(Bolt):
    def process(self, tup):
        print("got", repr(tup.values.value))
"""


@pytest.fixture
def write(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return lambda body, tail=TAIL: (tmp_path / "job.py").write_text(HEAD + dedent(body) + tail)


@contextmanager
def running(*arguments, **options):
    options = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE} | options
    with psutil.Popen(
        [*PYSTORM, *arguments], text=True, start_new_session=True, **options
    ) as process:
        try:
            yield process
        finally:
            with suppress(psutil.NoSuchProcess):
                process.kill()


def test_the_word_count_example(tmp_path):
    done = pystorm("local", ROOT / "examples/word_count.py", "--", ROOT / "LICENSE", tmp_path)

    expected = Counter(re.findall(r"\w+(?:'\w+)*", (ROOT / "LICENSE").read_text().lower()))
    saved = [json.loads(line) for path in tmp_path.iterdir() for line in lines_of(path)]
    assert {row["word"]: row["count"] for row in saved} == expected
    assert done.stdout.split()[:2] == [str(expected["the"]), "the"]
    assert (done.returncode, "0 dead letters" in done.stderr) == (0, True)


def test_the_starter_project_runs_and_passes_its_test(tmp_path):
    assert pystorm("new", tmp_path / "app").returncode == 0

    assert "river 2" in pystorm("local", "topology.py", cwd=tmp_path / "app").stdout
    subprocess.run([sys.executable, "-m", "pytest", "-q"], cwd=tmp_path / "app", check=True)
    assert "already has" in pystorm("new", tmp_path / "app").stderr


def test_the_files_own_classes_travel_and_it_runs_only_once(write, tmp_path):
    (tmp_path / "helper.py").write_text("import enum\nSize = enum.Enum('Size', 'BIG')")
    write("""
        import dataclasses, enum, typing, helper
        print("loading", sys.argv[1:])

        class Colour(enum.Enum):
            RED = 1
        class Pair(typing.NamedTuple):
            a: int
        class Money:
            def __init__(self, cents):
                self.cents = cents
        register_serializer(Money, lambda money: money.cents, Money)
        @dataclasses.dataclass
        class Order:
            parts: tuple
        Source.make = lambda self, n: Order((Colour.RED, Pair(n), Money(5), helper.Size.BIG))

        class Sink(Bolt):
            def process(self, tup):
                colour, pair, money, size = tup.values.value.parts
                assert type(tup.values.value) is Order and type(pair) is Pair
                assert colour is Colour.RED and size is helper.Size.BIG and money.cents == 5
                self.logger.info("fine %d", pair.a)
    """)

    done = pystorm("local", "job.py", "--workers", "2", "--", "--flag", "x")

    assert (done.returncode, done.stdout) == (0, "loading ['--flag', 'x']\n")
    assert re.findall(r"component.sink: fine (\d)", done.stderr) == ["0", "1", "2"]


@pytest.mark.parametrize(
    ("body", "tail", "arguments", "message"),
    [
        (
            PRINT,
            TAIL.replace('g("source")', 'g("sorce")'),
            [],
            r"job.py, line \d+: .*Did you mean 'source'",
        ),
        (
            PRINT,
            TAIL.replace("topology = ", ""),
            [],
            r"add: topology = builder.create_topology\(\)",
        ),
        ("def broken(:", TAIL, [], r'(?s)File "job.py", line.*SyntaxError'),
        ("import nowhere", TAIL, [], r'(?s)File "job.py", line.*No module named .nowhere'),
        (PRINT, TAIL, ["-c", "topology.wokers=2"], "Did you mean 'topology.workers'"),
        (PRINT, TAIL, ["--config", "none.yaml"], "none.yaml cannot be read"),
        (PRINT, TAIL, ["a.b"], "cannot name a topology"),
        (
            PRINT + "Source.make = lambda self, n: object()",
            TAIL,
            [],
            "'source' cannot emit field 'value'",
        ),
        (
            PRINT.replace("values.value", "values.vaule"),
            TAIL,
            [],
            r"(?s)values.vaule.*'sink' raised on every",
        ),
    ],
    ids=range(9),
)
def test_a_mistake_gives_one_message(write, body, tail, arguments, message):
    write(body, tail)

    done = pystorm("local", "job.py", *arguments)

    assert done.returncode == 1
    assert re.search(message, done.stderr)
    assert done.stderr.count("Traceback") <= 1
    assert "pystorm/" not in done.stderr


def test_settings_come_from_storm_yaml_and_options(write, home):
    (home / "storm.yaml").write_bytes(
        b"\xef\xbb\xbfa: file\r\nb: file\r\nworker.childopts: -Xmx1g\r\n"
    )
    write("""
        class Sink(Bolt):
            def initialize(self, conf, context):
                print(conf["a"], conf["b"], conf["topology.workers"])
            def process(self, tup):
                pass
    """)

    done = pystorm("local", "job.py", "-c", "b=[1]", "-c", "topology.workers=5", "--workers", "1")

    assert done.stdout == "file [1] 1\n"
    assert "no effect: worker.childopts" in done.stderr


def test_storms_own_settings_serve_until_there_are_ours(home):
    (home / ".storm").mkdir()
    for folder, port in (home / ".storm", 8001), (home, 8002):
        (folder / "storm.yaml").write_text(f"ui.port: {port}")

        assert pystorm("localconfvalue", "ui.port").stdout == f"ui.port: {port}\n"


def test_every_command_takes_settings():
    def commands(group):
        context = click.Context(group)
        for name in group.list_commands(context):
            command = group.get_command(context, name)
            yield from commands(command) if isinstance(command, click.Group) else [command]

    flags = {each.name: {o for p in each.params for o in p.opts} for each in commands(cli)}

    assert {"jar", "replay", "flume"} < flags.keys()
    assert [name for name in flags if not {"--config", "-c"} <= flags[name]] == []


def test_a_named_run_reads_a_file_once_unless_it_is_fresh(write, tmp_path):
    (tmp_path / "in.txt").write_text("a\n")
    write("""
        from pystorm.connectors.files import FileSpout
        Source = lambda: FileSpout("in.txt")

        class Sink(StatefulBolt):
            def process(self, tup):
                print(tup.values.line)
    """)

    runs = [pystorm("local", "job.py", "job", "--debug", *more) for more in ([], [], ["--fresh"])]

    assert [(run.returncode, run.stdout) for run in runs] == [(0, "a\n"), (0, ""), (0, "a\n")]


def test_hive_runs_a_statement_from_its_arguments():
    done = pystorm("hive", "-e", "SELECT 6 * 7 AS answer", "--format", "table")

    assert re.findall(r"\w+", done.stdout) == ["answer", "42"]


def test_dead_letters_are_listed_replayed_and_purged(write):
    body = """
        Source.make = lambda self, n: f"[bold]{n}\\x1b"
        class Sink(Bolt):
            retry = Retry(2, 0.001)
            def process(self, tup):
                if "1" in tup.values.value and not os.environ.get("FIXED"):
                    raise ValueError("[red]odd\\x1b")
                print(repr(tup.values.value))
    """
    write(body)
    unnamed = pystorm("local", "job.py")
    name = re.search(r"1 dead letter in .*dead-letters list (\S+)", unnamed.stderr)[1]
    assert unnamed.returncode == 0

    table = pystorm("dead-letters", "list", name).stdout
    assert "[bold]1\\x1b" in table and "[red]odd\\x1b" in table
    (letter,) = json.loads(pystorm("dead-letters", "list", name, "--json").stdout)
    assert (letter["values"], letter["component"]) == (["[bold]1\x1b"], "sink")
    assert "raise ValueError" in letter["traceback"]

    assert "1 dead letter will be replayed" in pystorm("dead-letters", "replay", name).stdout
    fixed = pystorm("local", "job.py", name, env=os.environ | {"FIXED": "1"})
    assert fixed.stdout.count("[bold]1") == 2
    assert json.loads(pystorm("dead-letters", "list", name, "--json").stdout) == []

    pystorm("local", "job.py", name)
    assert pystorm("dead-letters", "purge", name).stdout == "1 dead letter deleted.\n"
    assert f"Did you mean '{name}'" in pystorm("dead-letters", "list", name[1:]).stderr


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_ctrl_c_drains(write, tmp_path, number):
    write(ENDLESS)
    with running("local", "job.py", "--workers", "2") as process:
        wait_for(lambda: len(lines_of(tmp_path / "seen")) > 100)
        os.killpg(process.pid, number)
        output, _ = process.communicate(timeout=30)

    assert (process.returncode, output) == (0, f"emitted {len(lines_of(tmp_path / 'seen'))}\n")


def test_local_ttl_ends_an_endless_run(write):
    write(ENDLESS)

    assert pystorm("local", "job.py", "--local-ttl", "0.2").returncode == 0


def test_killing_the_command_leaves_no_orphan(write, tmp_path):
    write(ENDLESS)
    with running("local", "job.py", "--workers", "2") as process:
        wait_for(lambda: lines_of(tmp_path / "seen"))
        family = process.children(recursive=True)
        process.kill()

        def gone(member):
            try:
                return member.status() == psutil.STATUS_ZOMBIE
            except psutil.NoSuchProcess:
                return True

        assert len(family) == 3
        wait_for(lambda: all(map(gone, family)))


def test_debug_lets_a_breakpoint_read_the_terminal(write):
    write("""
        class Sink(Bolt):
            def process(self, tup):
                if tup.values.value == 2:
                    breakpoint()
                pass
    """)

    done = pystorm("local", "job.py", "--debug", input="p tup.values\nc\n")

    assert (done.returncode, "Values(value=2)" in done.stdout) == (0, True)


def test_a_terminal_gets_a_live_table_and_a_progress_bar():
    ours, theirs = pty.openpty()
    example, shown = str(ROOT / "examples/word_count.py"), b""
    env = os.environ | {"TERM": "xterm", "COLUMNS": "100"}
    with running("local", example, stdout=theirs, stderr=theirs, env=env) as process:
        os.close(theirs)
        with suppress(OSError):
            while data := os.read(ours, 1 << 16):
                shown += data
        os.close(ours)
        assert process.wait(30) == 0

    for part in ("tuples/s", "p99", "split", "100%", "FINISHED", " distinct"):
        assert part in shown.decode()


def test_importing_the_package_loads_nothing_heavy():
    code = "import sys, pystorm; print(*sys.modules)"
    loaded = subprocess.run(
        [sys.executable, "-c", code], capture_output=True, text=True
    ).stdout.split()

    assert "pystorm.topology.builder" in loaded
    assert not {"zmq", "click", "rich", "numpy", "pystorm_nimbus", "pystorm.worker"} & set(loaded)


def test_a_thread_left_running_does_not_hold_up_the_exit(write):
    write("""
        import threading
        class Sink(Bolt):
            def process(self, tup):
                threading.Thread(target=time.sleep, args=[600], daemon=False).start()
    """)

    assert pystorm("local", "job.py", timeout=30).returncode == 0
