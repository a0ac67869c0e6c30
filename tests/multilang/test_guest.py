"""`Component.run()`, against a script of what a host says."""

import json
import socket
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from subprocess import PIPE
from textwrap import dedent, indent

import pytest

from pystorm import ShellSpout
from pystorm.multilang.hosted_io import Inlet
from support import Collect, chain, finish, wait_for

CONTEXT = {
    "taskid": 3,
    "task->component": {"1": "source", "2": "me", "3": "me"},
    "source->stream->fields": {"source": {"default": ["user-id"]}},
}
TICK = {"id": "t", "comp": "__system", "stream": "__tick", "task": -1, "tuple": [1]}
HEARTBEAT = {"id": "h", "comp": None, "stream": "__heartbeat", "task": -1, "tuple": []}
SYNC, NEXT = {"command": "sync"}, {"command": "next", "id": ""}


def tup(id=14, value="a"):
    return {"id": id, "comp": "source", "stream": "default", "task": 1, "tuple": [value]}


def emit(values, **more):
    return {"command": "emit", "tuple": values, "need_task_ids": False, **more}


def ack(id):
    return {"command": "ack", "id": id}


def fail(id):
    return {"command": "fail", "id": id}


def script_of(*messages):
    return "".join(f"{json.dumps(each)}\nend\n" for each in messages)


def messages_in(script):
    return list(map(json.loads, script.split("\nend\n")[:-1]))


def program(base, body):
    return f"from pystorm import *\nclass It({base}):\n{indent(dedent(body), '  ')}\nIt().run()"


@pytest.fixture
def converse(tmp_path):
    def run(base, body, *told, conf=None):
        code = program(base, body)
        greeting = {"conf": conf or {}, "context": CONTEXT, "pidDir": str(tmp_path)}
        script = script_of(greeting, *told)
        done = subprocess.run(
            [sys.executable, "-c", code], input=script, capture_output=True, text=True, timeout=60
        )
        hello, *said = messages_in(done.stdout)
        assert (tmp_path / str(hello["pid"])).exists()
        return said, done.returncode

    return run


@pytest.mark.parametrize(
    ("setting", "call", "expected"),
    [
        ("", "self.emit([1])", [emit([1], anchors=[14]), ack(14)]),
        ("auto_anchor = False", "self.emit(tup=[1])", [emit([1], anchors=[]), ack(14)]),
        ("", "self.emit([1], anchors=[42])", [emit([1], anchors=[42]), ack(14)]),
        ("auto_ack = False", "self.emit([1])", [emit([1], anchors=[14])]),
        ("", "self.ack(tup)", [ack(14)]),
        ("", "self.fail(tup.id)", [fail(14)]),
        ("", "self.emit([getattr(tup.values, 'user-id')])", [emit(["a"], anchors=[14]), ack(14)]),
    ],
)
def test_anchoring_and_acking(converse, setting, call, expected):
    said, status = converse("Bolt", f"{setting}\ndef process(self, tup): {call}", tup())

    assert said == expected
    assert status == 2


@pytest.mark.parametrize("form", ["rows", "columns", "arrow"])
def test_batch_hooks_get_one_tuple_at_a_time(converse, form):
    said, _ = converse("Bolt", f"def process_{form}(self, it): self.emit_{form}(it)", tup())

    assert said == [emit(["a"], anchors=[14]), ack(14)]


@pytest.mark.parametrize("call", ["rows([[1]]", "columns([[1]]", "arrow({'n': [1]}"])
def test_a_spout_emits_batches(converse, call):
    said, _ = converse("Spout", f"def next_tuple(self): self.emit_{call}, ['id'])", NEXT)

    assert said == [emit([1], id="id"), SYNC]


@pytest.mark.parametrize(
    ("columns", "words"), [("{'n': [1]}", "a dict or text"), ("[[1, 2], [3]]", "of one length")]
)
def test_bad_columns_are_refused_whole(converse, columns, words):
    said, _ = converse("Bolt", f"def process(self, tup): self.emit_columns({columns})", tup())

    assert [each["command"] for each in said] == ["error", "fail"]
    assert words in said[0]["msg"]


def test_a_spout_may_ask_to_be_woken(converse):
    assert converse("Spout", "def next_tuple(self): self.wake()", NEXT)[0] == [SYNC]


def test_a_bolt_is_woken_from_another_thread_while_the_host_is_silent(tmp_path):
    body = """
        auto_ack, done = False, None
        def process(self, tup):
            import threading
            self.tup, self.attended = tup, threading.Event()
            threading.Thread(target=self.work).start()
        def work(self):
            self.attended.wait()
            self.done = self.tup
            self.wake()
        def attend(self, input_ended):
            if self.done:
                self.ack(self.done)
            elif hasattr(self, "tup"):
                self.attended.set()
    """
    greeting = {"conf": {}, "context": CONTEXT, "pidDir": str(tmp_path)}
    command, said = [sys.executable, "-c", program("Bolt", body)], tmp_path / "said"

    with said.open("w") as output, subprocess.Popen(command, stdin=PIPE, stdout=output) as bolt:
        bolt.stdin.write(script_of(greeting, tup()).encode())
        bolt.stdin.flush()

        assert wait_for(lambda: messages_in(said.read_text())[1:]) == [ack(14)]


def test_an_interrupt_ends_one_wait_for_a_command():
    ours, theirs = socket.socketpair()
    with ThreadPoolExecutor() as pool, ours, theirs:
        inlet = Inlet(ours.makefile("rb", buffering=0))
        inlet.interrupt()
        assert pool.submit(inlet.command).result(30) is None

        with pytest.raises(TimeoutError):
            (second := pool.submit(inlet.command)).result(0.05)
        theirs.sendall(script_of(NEXT).encode())
        assert second.result(30) == NEXT


def test_a_batch_has_the_time_of_its_arrival(converse):
    body = """
        def process_rows(self, rows):
            self.emit_rows([[self.timestamps()]], timestamps=self.timestamps())
        def process_tick(self, tup):
            self.timestamps()
    """
    before = time.time()

    (emitted, acked, error, _), _ = converse("Bolt", body, tup(), TICK)

    [[at]] = emitted["tuple"]
    assert before <= at <= time.time() and acked == ack(14)
    assert "timestamps() works only in process_rows" in error["msg"]


def test_a_bolt_finds_no_event_time_and_no_commits(converse):
    body = """
        def process(self, tup):
            self.request_commit()
            self.report_counts("source", executed=1)
            self.emit([repr(self.watermark), self.last_commit, self.context.is_timed])
    """

    assert converse("Bolt", body, tup())[0] == [emit(["-inf", False, False], anchors=[14]), ack(14)]


@pytest.mark.parametrize("method", ["dead_letter", "keep_aside"])
def test_what_would_be_a_dead_letter_is_reported(converse, method):
    (error, acked), _ = converse(
        "Bolt", f"def process(self, tup): self.{method}([7], 'Odd.')", tup()
    )

    assert "Odd. Dropped, as this host keeps no dead letters: [7]" in error["msg"]
    assert acked == ack(14)


@pytest.mark.parametrize(
    ("base", "method", "arguments", "need"),
    [
        ("Bolt", "set_aside", "[1], ValueError()", "checkpoints"),
        ("Bolt", "as_arrived", "0", "batches"),
        ("Bolt", "stamp", "0", "event time"),
        ("Bolt", "store_dead_letters", "[([1], 'Odd.')]", "dead letters"),
        ("Bolt", "drpc_answer", "'ticket', 'yes'", "DRPC"),
        ("Bolt", "drpc_fail", "'ticket', 'no'", "DRPC"),
        ("Spout", "drpc_requests", "", "DRPC"),
    ],
)
def test_what_only_a_worker_can_do_is_refused_by_name(converse, base, method, arguments, need):
    [error], status = converse(base, f"def initialize(self, *_): self.{method}({arguments})")

    assert f"PystormError: It calls {method}, so it needs pystorm's {need}," in error["msg"]
    assert status == 1


def test_a_file_spout_runs_as_a_program(cluster, tmp_path):
    (book := tmp_path / "book").write_text("a\nb\n")
    code = f"from pystorm.connectors.files import FileSpout; FileSpout({str(book)!r}).run()"
    spout = ShellSpout([sys.executable, "-c", code], outputs=["line"], finite=True)

    finish(cluster, chain(spout, sink := Collect()))

    assert sink.values == ["a", "b"]


def test_a_heartbeat_gets_only_sync(converse):
    assert converse("Bolt", "pass", HEARTBEAT)[0] == [SYNC]


@pytest.mark.parametrize(("exits", "failed", "status"), [(True, [14], 1), (False, [14, 15], 2)])
def test_an_exception_is_reported_and_fails_its_tuple(converse, exits, failed, status):
    body = f"exit_on_exception = {exits}\ndef process(self, tup): 1 / 0"

    said, ended = converse("Bolt", body, tup(14), tup(15))

    assert "ZeroDivisionError" in said[0]["msg"]
    assert said[0]["command"] == "error"
    assert said[1::2] == list(map(fail, failed))
    assert ended == status


def test_task_ids_may_come_behind_thousands_of_tuples(converse):
    body = """
        def process(self, tup):
            if tup.id == 0:
                self.emit([self.emit([0], need_task_ids=True)])
    """

    said, _ = converse("Bolt", body, *map(tup, range(5000)), [7, 8])

    assert said[1] == emit([[7, 8]], anchors=[0])
    assert said[2:] == list(map(ack, range(5000)))


def test_no_output_but_the_protocols_reaches_stdout(converse):
    body = """
        async def process(self, tup):
            import os
            os.system("echo noise")
            print("hello", self.component_name, self.context.task_index, self.context.task_count)
            self.log("careful", "warn")
            self.report_metric("depth", 7)
        def cleanup(self):
            print("bye")
    """

    said, _ = converse("Bolt", body, tup(), conf={"pystorm.log.format": "%(message)s"})

    assert said == [
        {"command": "log", "msg": "hello me 1 2", "level": 2},
        {"command": "log", "msg": "careful", "level": 3},
        {"command": "metrics", "name": "depth", "params": 7},
        ack(14),
        {"command": "log", "msg": "bye", "level": 2},
    ]


def test_logs_go_to_the_configured_file(converse, tmp_path):
    conf = {"pystorm.log.path": str(tmp_path), "pystorm.log.file": "{component_name}{task_id}.log"}

    said, _ = converse("Bolt", "def process(self, tup): self.log('noted')", tup(), conf=conf)

    assert said == [ack(14)]
    assert "noted" in (tmp_path / "me3.log").read_text()


def test_a_bolt_with_state_is_refused(converse):
    [error], status = converse("StatefulBolt", "def process(self, tup): pass", tup())

    assert "needs pystorm's checkpoints" in error["msg"]
    assert status == 1


BATCHING = """
    def group_key(self, tup): return sum(tup.values[0]) % 2
    def process_batch(self, key, tups): self.emit([key, [each.values[0] for each in tups]])
"""


def test_batches_flush_on_every_second_tick(converse):
    told = [tup(1, [1, 2, 3]), tup(2, [4, 5, 6]), TICK, tup(3, [7, 8, 9]), TICK]

    assert converse("BatchingBolt", BATCHING, *told)[0] == [
        ack("t"),
        ack("t"),
        emit([0, [[1, 2, 3], [7, 8, 9]]], anchors=[1, 3]),
        ack(1),
        ack(3),
        emit([1, [[4, 5, 6]]], anchors=[2]),
        ack(2),
    ]


def test_a_group_that_raises_fails_with_the_later_ones(converse):
    body = """
        def group_key(self, tup): return tup.values[0]
        def process_batch(self, key, tups): 1 / key
    """

    said, status = converse("BatchingBolt", body, tup(1, 1), tup(2, 0), tup(3, 2), TICK, TICK)

    assert [each for each in said[2:] if "id" in each] == [ack(1), fail(2), fail(3)]
    assert status == 1


def test_a_spout_keeps_its_own_ids_and_is_replayed_for(converse):
    body = """
        def next_tuple(self):
            self.emit(["a"], tup_id=("file", 1))
            self.finish()
        def ack(self, tup_id):
            self.emit([repr(tup_id)])
    """

    said, _ = converse("Spout", body, NEXT, NEXT, fail("pystorm-0"), ack("pystorm-1"))

    assert said == [
        *(emit(["a"], id="pystorm-0"), SYNC),
        SYNC,
        *(emit(["a"], id="pystorm-1"), SYNC),
        *(emit(["('file', 1)"]), SYNC),
    ]
