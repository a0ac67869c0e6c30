import asyncio
import gc
import json
import random
import subprocess
import sys
import weakref

import pytest

from pystorm import Bolt, DRPCSpout, InvalidTopology
from pystorm.drpc import LinearDRPCTopologyBuilder, RequestBolt
from serving import refusal
from support import ROOT, Shared, chain, wait_for


class Split(Bolt):
    outputs = ["id", "value"]

    def process(self, tup):
        self.emit_rows([tup.values.request, number] for number in json.loads(tup.values.args))


class Repeat(Bolt):
    """Emits a value 0, 1 or 2 times."""

    outputs = ["id", "value"]

    def process(self, tup):
        for _ in range(tup.values.value % 3):
            self.emit(tup.values)


class SlowRepeat(Repeat):
    async def initialize(self, conf, context):
        await asyncio.sleep(0)
        self.secs = 0.001

    async def process(self, tup):
        await asyncio.sleep(self.secs * (tup.values.value % 2))
        super().process(tup)


class Gather(RequestBolt):
    """Passes its values on once it has them all."""

    outputs = ["id", "value"]

    def start_request(self, id):
        self.values = []

    def process(self, tup):
        self.values.append(tup.values.value)

    def finish_request(self, id):
        self.emit_columns([[id] * len(self.values), self.values])


class Sorted(Gather):
    def finish_request(self, id):
        self.emit([id, sorted(self.values)])


def linear(*bolts, config=None):
    builder = LinearDRPCTopologyBuilder("f")
    for bolt in bolts:
        builder.add_bolt(bolt, parallelism=2)
    builder.add_bolt(Sorted(), parallelism=2).fields_grouping("id")
    return builder.create_topology(config)


def test_the_reach_example():
    printed = subprocess.check_output([sys.executable, ROOT / "examples/reach.py"], text=True)
    assert printed.split()[1::2] == ["7", "4", "0"]


def test_a_chain_of_plain_bolts(cluster):
    class Exclaim(Bolt):
        outputs = ["id", "result"]

        def process(self, tup):
            self.emit([tup.values[0], tup.values[1] + "!"])

    builder = LinearDRPCTopologyBuilder("f")
    builder.add_bolt(Exclaim(), 2)
    builder.add_bolt(Exclaim(), 2)
    cluster.submit("test", builder.create_topology())
    assert cluster.drpc("f", "hey") == "hey!!"


@pytest.mark.parametrize("seed", range(12))
def test_random_chains_agree_with_plain_python(request, pool, seed):
    cluster = request.getfixturevalue("cluster" if seed else "processes")
    rng = random.Random(seed)
    groupings = [
        lambda step: step.shuffle_grouping(),
        lambda step: step.local_or_shuffle_grouping(),
        lambda step: step.global_grouping(),
        lambda step: step.fields_grouping(["id"]),
        lambda step: step.fields_grouping("value"),
        lambda step: step.partial_key_grouping("value"),
    ]
    builder, repeats, copies = LinearDRPCTopologyBuilder("f"), 0, 1
    builder.add_bolt(Split(), rng.randint(1, 3))
    for kind in rng.choices([Repeat, SlowRepeat, Gather], k=rng.randint(1, 4)):
        step = builder.add_bolt(kind(), tasks := rng.randint(1, 3))
        repeats += kind is not Gather
        if rng.random() < 0.15:
            step.all_grouping()
            copies *= tasks
        else:
            rng.choice(groupings)(step)
    rng.choice(groupings[2:4])(builder.add_bolt(Sorted(), rng.randint(1, 3)))
    config = {
        "topology.workers": 2,
        "topology.guarantee": "exactly-once" if seed % 3 == 2 else None,
    }
    cluster.submit("test", builder.create_topology(config))

    inputs = [rng.choices(range(20), k=rng.randrange(8)) for _ in range(30)]
    results = pool.map(lambda values: cluster.drpc("f", json.dumps(values), timeout=30), inputs)
    assert list(map(json.loads, results)) == [
        sorted(value for value in values for _ in range((value % 3) ** repeats * copies))
        for values in inputs
    ]


@pytest.mark.parametrize("how", ["raise", "fail"])
def test_a_request_with_a_failed_part_is_never_finished_and_then_forgotten(cluster, how):
    class Fussy(Repeat):
        def process(self, tup):
            if tup.values.value != 13:
                self.emit(tup.values)
            elif how == "fail":
                self.fail(tup)
            else:
                raise ValueError("unlucky")

    class Watched(Sorted):
        alive, finished = Shared(), Shared()

        def start_request(self, id):
            super().start_request(id)
            self.alive.append(weakref.ref(self))

        def finish_request(self, id):
            self.finished.append(self.values)
            super().finish_request(id)

    builder = LinearDRPCTopologyBuilder("f")
    builder.add_bolt(Split())
    builder.add_bolt(Fussy())
    builder.add_bolt(Watched())
    cluster.submit("test", builder.create_topology({"topology.message.timeout.secs": 1}))
    assert refusal(cluster.drpc, "f", "[1, 13, 2]", timeout=20).error == "FAILED_REQUEST"

    def forgotten():
        assert cluster.drpc("f", "[5]") == "[5]"
        gc.collect()
        return Watched.alive[0]() is None

    wait_for(forgotten)
    assert set(map(tuple, Watched.finished)) == {(5,)}


def test_an_emit_without_the_id_fails_the_request_with_the_fix(cluster):
    class Forgetful(Split):
        def process(self, tup):
            self.emit([1, 2])

    cluster.submit("test", linear(Forgetful()))
    assert "first field must be the id" in refusal(cluster.drpc, "f", timeout=20).message


def test_a_dict_is_not_taken_for_columns(cluster):
    class Mistaken(Split):
        def process(self, tup):
            self.emit_columns({"id": [tup.values.request], "value": [1]})

    cluster.submit("test", linear(Mistaken()))
    assert "a dict or text as columns" in refusal(cluster.drpc, "f", timeout=20).message


def test_a_decorated_async_hook_is_awaited(cluster):
    def traced(method):
        return lambda *arguments: method(*arguments)

    class Traced(SlowRepeat):
        initialize, process = traced(SlowRepeat.initialize), traced(SlowRepeat.process)

    cluster.submit("test", linear(Split(), Traced()))
    assert cluster.drpc("f", "[1, 2, 3]") == "[1,2,2]"


def test_what_could_not_work_is_refused_when_built():
    class Holds(Split):
        auto_ack = False

    class Wide(Split):
        outputs = ["id", "a", "b"]

    def build(*bolts, parallelism=1):
        builder = LinearDRPCTopologyBuilder("f")
        for bolt in bolts:
            builder.add_bolt(bolt, parallelism)
        return builder.create_topology()

    for make, words in [
        (build, "needs a bolt"),
        (lambda: build(Wide()), r"must emit \[id, result\]"),
        (lambda: build(Holds(), Sorted()), "leave auto_ack on"),
        (lambda: build(Split(), Sorted(), parallelism=2), "its own part"),
        (lambda: chain(DRPCSpout("f"), Sorted()), "only in a LinearDRPCTopologyBuilder"),
    ]:
        with pytest.raises(InvalidTopology, match=words):
            make()
