"""Steps a topology on a simulated clock. The tasks are the real ones, so no run differs."""

import tempfile
from collections import deque
from collections.abc import Mapping, Sequence
from copy import deepcopy
from dataclasses import replace
from datetime import timedelta
from typing import Any, Self

from msgspec import structs

from pystorm.cluster.calls import signal_bytes
from pystorm.cluster.messages import Launch, Orders, Phase
from pystorm.cluster.records import Assignment, Placement, Slot
from pystorm.engine.checkpoints import Start
from pystorm.engine.frames import Mail
from pystorm.state.collection import Collection
from pystorm.state.dead_letters import DeadLetter
from pystorm.testing.clock import SimulatedClock
from pystorm.testing.recording import Recorder, Result
from pystorm.topology.builder import Topology, check_topology
from pystorm.topology.components import DEFAULT_STREAM, Spout
from pystorm.topology.context import Context
from pystorm.topology.errors import PystormError, TopologyFailed, did_you_mean
from pystorm.topology.event_time import seconds
from pystorm.topology.plan import Plan
from pystorm.topology.settings import check_config
from pystorm.worker.crew import Crew
from pystorm.worker.host import Host

_NEVER = 1 << 50


class _StandIn(Spout):
    """Its first task emits what the test sends."""

    def __init__(self, outputs: Any) -> None:
        self.outputs = outputs
        self.queue = deque[tuple[Sequence[Any], int, str | None]]()

    def initialize(self, conf: Mapping[str, Any], context: Context) -> None:
        self._is_first = context.task_index == 0

    def next_tuple(self) -> None:
        if self.queue:
            self.emit(*self.queue.popleft())

    def backlog(self) -> dict[Any, bool]:
        return {None: bool(self.queue)} if self._is_first else {}


class Harness:
    """Each call returns when the topology is idle, and has committed a checkpoint if it can.

    A component's exceptions are retried as usual, and listed in `errors`.
    """

    def __init__(
        self,
        topology: Topology | type[Topology],
        config: Mapping[str, Any] | None = None,
        start_time: float = 0,
    ) -> None:
        self._state = tempfile.TemporaryDirectory(prefix="pystorm-")
        fixed = {
            "topology.name": "test",
            "storm.state.url": self._state.name,
            "topology.state.checkpoint.interval.ms": _NEVER,
        }
        above = check_config(config, "the harness's configuration") | fixed
        topology = check_topology(topology).with_config(
            {"topology.max.spout.pending": _NEVER}, above
        )
        plan = topology.plan()
        declarations, components = dict(topology.declarations), dict(plan.components)
        self._sent = {id: 0 for id, each in components.items() if each.is_spout}
        for id in self._sent:
            stand_in = _StandIn(declarations[id].template.declare_outputs())
            declarations[id] = replace(declarations[id], template=stand_in)
            components[id] = structs.replace(components[id], rewinds=False)
        plan = self._plan = Plan(components, False, plan.checkpointed)
        executors = tuple(tasks for each in components.values() for tasks in each.executors)
        place = Placement(1, Slot("test", 0), "", executors)
        orders = Orders(1, Phase.ACTIVE, Assignment("test", 1, (place,)))
        launch = Launch("test", plan, place, orders, "", 1, False, start=Start("test"))
        self._result = Result(plan)
        self._last_letters: list[DeadLetter] | None = None
        self._clock = SimulatedClock(start_time)
        self._host = Host(
            launch,
            Topology(declarations, topology.config),
            lambda: None,
            Recorder(self._result, stops_at_error=False),
            self._clock,
        )
        self._host.post, self._host.all_ready = self._post, True
        self._crew = Crew(self._host)
        self._crew.start()
        try:
            self._settle()
        except BaseException:
            self.close()
            raise

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def close(self) -> None:
        self._host.phase = Phase.STOP
        self._crew.ring()
        self._clock.settle()
        self._last_letters = self.dead_letters
        self._state.cleanup()

    def send(self, spout: str, values: Sequence[Any], stream: str | None = None) -> None:
        """Emit one tuple from the spout. Its id is how many were sent there before."""
        task = self._tasks(spout, "spout")[0]
        streams = list(task.me.streams)
        stream = streams[0] if stream is None and len(streams) == 1 else stream
        task.capture.freeze(task.capture.stream(stream), values)
        task.component.queue.append((deepcopy(values), self._sent[spout], stream))
        self._sent[spout] += 1
        self._settle()

    def signal(self, component: str, payload: bytes | str) -> None:
        """Call `on_signal` on every task of a bolt. Spouts have been replaced, and take none."""
        hearing = [
            e.id for e in self._plan.components.values() if e.hears_signals and not e.is_spout
        ]
        if component not in hearing:
            raise PystormError(f"{component!r} is no bolt with on_signal. These are: {hearing}.")
        for task in self._plan.components[component].tasks:
            self._crew.tasks[task].signals.append(signal_bytes(payload))
        self._settle()

    def advance_time(self, secs: float | timedelta) -> None:
        self._clock.advance(seconds(secs, "advance_time's argument", zero=True))
        self._settle()

    def advance_watermark(self, at: float) -> None:
        """Move every spout's watermark up to `at`."""
        spouts = [id for id in self._sent if id in self._plan.timed]
        if not spouts:
            raise PystormError("No spout has an event_time, so there is no watermark to advance.")
        for spout in spouts:
            self._tasks(spout, "spout")[0].emit_watermark(at, None)
        self._settle()

    def crash(self) -> None:
        """Every bolt loses its memory and is made afresh. What is in flight is replayed."""
        if self._crew.coordinator:
            self._crew.coordinator.roll_back()
        else:
            self._crew.renew(max(task.generation for task in self._crew.tasks.values()) + 1)
            self._clock.settle()
            self._crew.lost()
        self._settle()

    def output(self, component: str, stream: str = DEFAULT_STREAM) -> list[Any]:
        """All that it has emitted; with checkpoints, all that is committed."""
        return list(self._result[component, stream])

    def state(self, component: str) -> dict[Any, Any]:
        """A copy of the state of all its tasks."""
        merged: dict[Any, Any] = {}
        for task in self._tasks(component, "StatefulBolt"):
            merged |= deepcopy(task.tables.keyed.peek())
        return merged

    def acked(self, spout: str) -> list[int]:
        self._tasks(spout, "spout")
        return sorted(self._result.acked[spout])

    def failed(self, spout: str) -> list[int]:
        """An id is listed once for each time that its tuple has failed."""
        self._tasks(spout, "spout")
        return sorted(self._result.failed[spout])

    @property
    def dead_letters(self) -> list[DeadLetter]:
        if self._last_letters is not None:
            return list(self._last_letters)
        return [letter for letter, _ in Collection([self._host.dead_letters]).read_all()]

    @property
    def errors(self) -> list[BaseException]:
        return list(self._result.errors)

    def _tasks(self, id: str, kind: str) -> list[Any]:
        components = self._plan.components.values()
        known = [
            each.id for each in components if (each.is_spout if kind == "spout" else each.stateful)
        ]
        if id not in known:
            raise PystormError(f"{id!r} is no {kind}. These are: {known}.{did_you_mean(id, known)}")
        return [self._crew.tasks[task] for task in self._plan.components[id].tasks]

    def _post(self, mail: Sequence[Mail]) -> None:
        for item in mail:
            self._crew.deliver(item)

    def _settle(self) -> None:
        if self._host.phase is Phase.STOP:
            raise PystormError("This harness is closed. Step it inside its with block.")
        self._crew.ring()
        self._clock.settle()
        if self._crew.coordinator:
            self._crew.coordinator.hurry()
            self._clock.settle()
        if failure := self._host.failure:
            raise TopologyFailed(str(failure)) from next(reversed(self._result.errors), None)
