"""CPU time per tuple of windows and joins, as they get longer and as their keys get more.

python benchmarks/windows.py [--scale 1] [--only WORD]

Each figure is of a whole run in one worker, with its spout and checkpoints, less that of a run with
no tuples. A thousand tuples make one second of event time.
"""

import argparse
import os
import tempfile

from racing import heading, row

from pystorm import (
    EventTime,
    JoinBolt,
    LocalCluster,
    Spout,
    StatefulBolt,
    TopologyBuilder,
    WindowedBolt,
)
from pystorm.windows import CountWindow, Session, Sliding, Tumbling

TUPLES = 1_000_000
PER_SEC = 1000


class Events(Spout):
    """With `keys_last`, each key is used for so many seconds and then never again."""

    outputs = ["key", "at", "amount"]

    def __init__(self, count, keys, keys_last):
        self.count, self.keys, self.next = count, keys, 0
        self.era = int(keys_last * PER_SEC) or count

    def next_tuple(self):
        keys, era = self.keys, self.era
        numbers = range(self.next, min(self.next + 500, self.count))
        self.emit_rows([[n // era * keys + n % keys, n / PER_SEC, 1] for n in numbers])
        self.next = numbers.stop
        if self.next == self.count:
            self.finish()

    def snapshot(self):
        return {0: self.next}

    def restore(self, positions):
        self.next = positions[0]


class NoWindow(StatefulBolt):
    def process(self, tup):
        self.state[tup.values.key] = self.state.get(tup.values.key, 0) + tup.values.amount


def total(tuples):
    return sum(tup.values.amount for tup in tuples)


class Whole(WindowedBolt):
    outputs = ["key", "total"]

    def __init__(self, window):
        self.window = window

    def process_window(self, window):
        self.emit([window.key, total(window.tuples)])


class Changes(Whole):
    def process_window(self, window):
        before = 0 if window.first else self.state[window.key] - total(window.expired)
        self.state[window.key] = now = before + total(window.new)
        if now != len(window.tuples):
            raise ValueError("the total is wrong")
        self.emit([window.key, now])
        if window.last:
            del self.state[window.key]


def join(size):
    return JoinBolt("a", "key", window=Tumbling(size)).join("b", "key").select("key, b:amount")


def cases():
    """What it is, the bolt, how many keys are in use, and how long they last."""
    for keys in (100, 1000):
        yield "no window", NoWindow(), keys, 0
        # Each key has ten tuples in a slide, so that as many windows fire with any number of keys.
        slide = keys // 100
        for times in (10, 100, 300) if keys == 100 else (10, 30):
            window = Sliding(slide * times, slide)
            yield f"{window}, new and expired", Changes(window), keys, 0
        for size in (10, 100):
            yield f"Tumbling({size})", Whole(Tumbling(size)), keys, 0
        for lasts in (10, 100):
            yield f"Session(2), {lasts} s long", Whole(Session(2)), keys, lasts
        for size in (100, 1000, 3000) if keys == 100 else (100, 300):
            window = CountWindow(size, 10)
            yield f"{window}, new and expired", Changes(window), keys, 0
    for size in (1, 10, 100):
        yield f"join in Tumbling({size}), one to one", join(size), size * PER_SEC, size
    yield "Sliding(10, 1), all tuples", Whole(Sliding(10, 1)), 100, 0


def measure(bolt, count, keys, keys_last):
    """The worker's CPU seconds, and how many results there were."""
    builder = TopologyBuilder()
    inputs = builder.set_bolt("bolt", bolt)
    sources = "ab" if isinstance(bolt, JoinBolt) else "a"
    for source in sources:
        events = Events(count // len(sources), keys, keys_last)
        builder.set_spout(source, events, event_time=EventTime("at"))
        inputs.fields_grouping(source, "key")
    before = os.times()
    with tempfile.TemporaryDirectory() as state, LocalCluster(processes=True) as cluster:
        config = {"storm.state.url": state, "topology.workers": 1}
        cluster.submit("windows", builder.create_topology(), config)
        stats = cluster.wait("windows")["components"]["bolt"]
    after = os.times()
    secs = after.children_user + after.children_system
    secs -= before.children_user + before.children_system
    if stats["dead_letters"]:
        raise SystemExit("some tuples or windows were not processed")
    return secs, stats["emitted"]


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--scale", type=float, default=1)
    parser.add_argument("--only", default="")
    arguments = parser.parse_args()
    count, (overhead, _) = int(TUPLES * arguments.scale), measure(NoWindow(), 0, 1, 1)
    heading("Bolt", "Keys", "Results", "µs a tuple")
    for name, bolt, keys, keys_last in cases():
        if arguments.only in name:
            secs, results = measure(bolt, count, keys, keys_last)
            micros = (secs - overhead) / count * 1e6
            row(name, keys, results, f"{micros:.2f}")
