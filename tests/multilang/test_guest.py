"""`Component.run()`, against a script of what a host says."""

import json
import subprocess
import sys
from textwrap import dedent, indent

import pytest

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


@pytest.fixture
def converse(tmp_path):
    def run(base, body, *told, conf=None):
        code = f"from pystorm import *\nclass It({base}):\n{indent(dedent(body), '  ')}\nIt().run()"
        greeting = {"conf": conf or {}, "context": CONTEXT, "pidDir": str(tmp_path)}
        script = "".join(f"{json.dumps(each)}\nend\n" for each in (greeting, *told))
        done = subprocess.run(
            [sys.executable, "-c", code], input=script, capture_output=True, text=True, timeout=60
        )
        hello, *said = map(json.loads, done.stdout.split("\nend\n")[:-1])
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
