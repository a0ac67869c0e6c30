"""Our own Flume agents for tests: as processes, and in this process with sinks that tests steer."""

import signal
from contextlib import contextmanager
from dataclasses import replace
from math import inf
from textwrap import dedent

from daemons import Daemon
from pystorm.cli.flume_run import AgentCluster, Runner
from pystorm.flume.config import read_config
from pystorm.flume.events import Events
from pystorm.flume.plan import Part
from pystorm.flume.sink import Sink
from pystorm.flume.source import Source
from support import PYSTORM, Shared, wait_for


def agent_text(name, text):
    """Lines of keys, each with the agent's name put before it."""
    return "".join(f"{name}.{line}\n" for line in dedent(text).splitlines() if line)


class AgentProcess(Daemon):
    """`pystorm flume` in `folder`. Without `text` it runs the flume.conf that is there."""

    def __init__(self, folder, name, text=None, *options):
        folder.mkdir(parents=True, exist_ok=True)
        self.file = folder / ("flume.conf" if text is None else f"{name}.conf")
        if text is not None:
            self.file.write_text(agent_text(name, text))
        command = [*PYSTORM, "flume", "agent", "-n", name, "-f", self.file.name, *options]
        super().__init__(command, folder / f"{name}.out")

    def start(self):
        self.log.write_text("")
        super().start()
        wait_for(lambda: "has started" in self.output() or self.process.poll() is not None, 60)
        assert self.process.poll() is None, self.output()
        return self

    def finish(self):
        """A clean stop."""
        self.stop(signal.SIGTERM)
        assert self.process.returncode == 0, self.output()
        assert "Traceback" not in self.output(), self.output()

    def __enter__(self):
        return self.start()

    def __exit__(self, *error):
        self.stop()


@contextmanager
def running(file, text, drain=True, **stand_ins):
    """The agent `a` in this process. `stand_ins` replace its sources and sinks, by name.

    Gives the `Runner`, and stops it cleanly.
    """

    factories = {name: lambda given=each: given for name, each in stand_ins.items()}

    def read():
        plan = read_config(file, "a")
        for name in stand_ins:
            part = Part(name, "test", factories[name], {})
            if name in plan.sources:
                plan.sources[name] = replace(plan.sources[name], source=part)
            elif name in plan.sinks:
                plan.sinks[name] = replace(plan.sinks[name], sink=part)
        return plan

    file.write_text(agent_text("a", text))
    with AgentCluster() as cluster:
        runner = Runner(cluster, file, read, [] if drain else _Impatience())
        runner.cluster = cluster
        runner.start(read())
        try:
            yield runner
        finally:
            runner.stop()


class _Impatience:
    """Signals, of which none stops the start, and there is always one more."""

    asked = 0

    def __bool__(self):
        return False

    def __len__(self):
        self.asked += 1
        return self.asked


class Script(Source):
    """Reads the lines that a test adds to `lines`, from where the last run had settled."""

    idle_secs = 0.005

    def __init__(self, lines=(), size=1000):
        self.lines, self.positions, self.running = Shared(lines), Shared([0]), Shared()
        self.size = size

    def open(self):
        self.at = self.positions[-1]
        self.running.append(self)

    def read(self):
        if lines := self.lines[self.at : self.at + self.size]:
            self.at += len(lines)
            return Events(lines), self.at
        return None

    def settled(self, position):
        self.positions.append(position)

    def send(self, *bodies, **headers):
        """As a listener would."""
        self.running[-1].put(Events(list(bodies), headers))


class Keeper(Sink):
    """Keeps what it gets, and fails a batch that would take it past `limit` events."""

    def __init__(self, batch_size=100, limit=inf):
        self.batch_size = batch_size
        self.events, self.failed, self.limits = Shared(), Shared(), Shared([limit])

    @property
    def bodies(self):
        return [body for _, body in self.events[:]]

    def allow(self, limit=inf):
        self.limits.append(limit)

    def deliver(self, events):
        if len(self.events) + len(events) > self.limits[-1]:
            self.failed.append(events.bodies)
            raise ConnectionError("no more")
        for headers, body in events:
            if body == b"unusable":
                self.reject(headers, body, "It cannot be used.")
            else:
                self.events.append((headers, body))


def numbered(*span):
    return [b"e%d" % number for number in range(*span)]
