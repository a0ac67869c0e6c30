"""Our own Flume agents for tests: as processes, and in this process with sinks that tests steer."""

import signal
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from textwrap import dedent

from daemons import Daemon
from pystorm.cli.flume_run import AgentCluster, Runner
from pystorm.flume.config import read_config
from pystorm.flume.plan import Part
from support import PYSTORM, wait_for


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

    def read():
        plan = read_config(file, "a")
        for name, component in stand_ins.items():
            part = Part(name, "test", _Factory(component), {})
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


class _Factory(partial):
    def __new__(cls, component):
        return super().__new__(cls, lambda given: given, component)

    def __eq__(self, other):
        return self.args == other.args


class _Impatience:
    """Signals, of which none stops the start, and there is always one more."""

    asked = 0

    def __bool__(self):
        return False

    def __len__(self):
        self.asked += 1
        return self.asked
