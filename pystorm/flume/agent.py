"""One run of a checked configuration: its topology, its channels, and the steps of a clean stop.

Sources put into channels and sinks take from them in memory, each on its own task's thread. So
the topology must run in one process, and its streams say only what is connected to what.
"""

import logging
import time
from collections.abc import Callable, Collection
from contextlib import ExitStack
from pathlib import Path

from pystorm.flume.channels.channel import Channel, Piece, release
from pystorm.flume.channels.saved import Saved, unclaimed
from pystorm.flume.groups import Processor
from pystorm.flume.inlet import Group, Inlet
from pystorm.flume.meter import ChannelBolt
from pystorm.flume.plan import AgentPlan, Part
from pystorm.flume.routing import ChannelOutlet
from pystorm.flume.source import Source
from pystorm.topology.builder import Topology, TopologyBuilder
from pystorm.topology.components import Stream
from pystorm.topology.settings import home

logger = logging.getLogger("pystorm.flume")

DRAIN_SECS = 30.0
_SOURCES_SECS = 10.0
_CLOSE_SECS = 90.0
_HURRIED_SECS = 3.0
_SAVE_AFTER_SECS = 1.0
_LOOK_SECS = 0.01
_ROOMY = {"capacity": 20_000, "transaction_capacity": 10_000, "byte_capacity": 16 << 20}
_SETTINGS = {
    "topology.workers": 1,
    # No tuple travels, so the engine need not keep waking to flush any.
    "pystorm.flush.millis": 100,
    # A sink has its own time limits, and a thread cannot be replaced.
    "topology.worker.timeout.secs": 1e9,
}

Unsaved = dict[str, list[Piece]]


class Agent:
    def __init__(self, plan: AgentPlan, file: Path) -> None:
        self.plan = plan
        self._file = file
        self.channels = {name: self._channel(part) for name, part in plan.channels.items()}
        self._saved: dict[str, Saved] = {}
        self._resources = ExitStack()
        self._outlets = {
            name: ChannelOutlet(
                name,
                [part.build() for part in each.interceptors],
                each.selector.build(),
                {channel: self.channels[channel] for channel in each.channels},
            )
            for name, each in plan.sources.items()
        }
        self._inlets: dict[str, Inlet] = {}
        groups = [(each.processor.build(), each.sinks) for each in plan.groups.values()]
        grouped = {sink for _, sinks in groups for sink in sinks}
        groups += [(Processor(), [sink]) for sink in plan.sinks if sink not in grouped]
        for processor, sinks in groups:
            channels = {sink: self.channels[plan.sinks[sink].channel] for sink in sinks}
            self._inlets |= Group(processor, channels).inlets

    def open(self, unsaved: Unsaved) -> None:
        """Open the channels. They take their own out of what an earlier run could not save."""
        folder = home() / "flume" / self.plan.name
        for name, channel in self.channels.items():
            channel.open(self.plan.name, name)
            self._resources.callback(channel.close)
            feeding = [self.plan.sources[each].source for each in self._feeding(name)]
            origins = str(self._file.resolve()), repr([(s.type, s.arguments) for s in feeding])
            saved = self._saved[name] = Saved(folder, channel, _names(self.plan, name), origins)
            self._resources.callback(saved.close)
            saved.restore()
            for piece in unsaved.pop(name, ()):
                channel.carry(piece.events, None)
            if channel.size:
                logger.info("Channel %r starts with %d undelivered events.", name, channel.size)
        for path in unclaimed(folder):
            logger.warning(
                "%s holds undelivered events of another channel or configuration. To deliver "
                "them, run that one again.",
                path,
            )

    def topology(self) -> Topology:
        builder, taken = TopologyBuilder(), set(self.plan.sources)

        def unique(name: str, kind: str) -> str:
            """Flume lets components of different kinds share a name."""
            taken.add(id := f"{name} ({kind})" if name in taken else name)
            return id

        for name, each in self.plan.sources.items():
            source = each.source.build()
            source.outlet = self._outlets[name]
            source.outputs = [Stream(Source.outputs, channel) for channel in each.channels]
            builder.set_spout(name, source)
        ids = {name: unique(name, "channel") for name in self.channels}
        for name, channel in self.channels.items():
            inputs = builder.set_bolt(ids[name], ChannelBolt(channel))
            for source_name in self._feeding(name):
                inputs.global_grouping(source_name, stream=name)
            if not self._feeding(name):
                # It may still hold events, and the engine wants an input for every bolt.
                builder.set_spout(nothing := unique(f"no source for {name}", "source"), Source())
                inputs.global_grouping(nothing)
        for name, planned in self.plan.sinks.items():
            sink = planned.sink.build()
            sink.inlet = self._inlets[name]
            builder.set_bolt(unique(name, "sink"), sink).global_grouping(ids[planned.channel])
        return builder.create_topology(_SETTINGS)

    @property
    def started(self) -> bool:
        """Sources are activated once every component is open."""
        return all(outlet.started for outlet in self._outlets.values())

    def channels_left_by(self, plan: AgentPlan) -> list[str]:
        """Those whose events an agent with this other plan would not find."""

        def is_found(old: Part) -> bool:
            if old.type == "memory":
                names = set(_names(self.plan, old.name))
                return any(names.intersection(_names(plan, name)) for name in plan.channels)
            new = plan.channels.get(old.name)
            folders = old.type, old.arguments.get("data_dirs")
            return new is not None and (new.type, new.arguments.get("data_dirs")) == folders

        return [name for name, part in self.plan.channels.items() if not is_found(part)]

    def stop_sources(self) -> None:
        for outlet in self._outlets.values():
            outlet.stop()
        for channel in self.channels.values():
            channel.overfill()
        closed = [outlet.closed for outlet in self._outlets.values() if outlet.started]
        _wait(lambda: all(each.is_set() for each in closed), _SOURCES_SECS)

    def drain(self, names: Collection[str], hurried: Callable[[], bool]) -> None:
        """Let the sinks empty these channels, for as long as a stop may take."""
        drained = {each.channel for each in self.plan.sinks.values()}
        channels = [self.channels[name] for name in names if name in drained]

        def done() -> bool:
            return hurried() or not any(channel.size for channel in channels)

        if not _wait(done, _SAVE_AFTER_SECS):
            # Whoever sent the signal may well kill the process before the time is up.
            self._save(final=False)
            logger.info(
                "Delivering %d events, for up to %g s. Another Ctrl-C or SIGTERM keeps them for "
                "the next start instead.",
                sum(channel.size for channel in channels),
                DRAIN_SECS,
            )
            _wait(done, DRAIN_SECS - _SAVE_AFTER_SECS)

    def stop_sinks(self, hurried: Callable[[], bool]) -> None:
        """A batch in flight may be delivered already, so its answer is worth waiting for."""
        inlets = self._inlets.values()
        for inlet in inlets:
            inlet.stop()

        def closed(or_in_flight: bool = False) -> bool:
            return all(
                each.closed.is_set() or (or_in_flight and each.delivering) for each in inlets
            )

        if not _wait(closed, _HURRIED_SECS):
            logger.info("Waiting for the sinks. Another Ctrl-C or SIGTERM may repeat a batch.")
            _wait(lambda: closed(hurried()), _CLOSE_SECS)

    def close(self) -> Unsaved:
        """Save what is left, so that the sources' positions may pass it. Returns what was not."""
        with self._resources:
            for name in self._saved:
                self.channels[name].close()
                if size := self.channels[name].size:
                    logger.info("Channel %r keeps %d events for the next start.", name, size)
            return self._save(final=True)

    def _channel(self, part: Part) -> Channel:
        """Flume keeps a memory channel small as a crash loses it. Where a crash loses nothing and
        no size is set, there is room to put, and to sync, many events at once."""
        sources = [self.plan.sources[name].source.factory for name in self._feeding(part.name)]
        sinks = sum(each.channel == part.name for each in self.plan.sinks.values())
        roomy = (part.type, part.arguments, sinks) == ("memory", {}, 1) and all(
            getattr(source, "rereads", False) for source in sources
        )
        channel: Channel = part.build(**_ROOMY if roomy else {})
        return channel

    def _feeding(self, channel: str) -> list[str]:
        return [name for name, each in self.plan.sources.items() if channel in each.channels]

    def _save(self, final: bool) -> Unsaved:
        unsaved = {}
        for name, saved in self._saved.items():
            pieces = self.channels[name].at_risk()
            try:
                saved.save(pieces)
            except OSError as error:
                unsaved[name] = pieces
                logger.error("Channel %r cannot save its events: %s", name, error)
            else:
                if final:
                    release(pieces)
        return unsaved


def _names(plan: AgentPlan, channel: str) -> list[str]:
    """An agent's only channel stays the same one when it is renamed."""
    return [channel, "~only"] if len(plan.channels) == 1 else [channel]


def _wait(condition: Callable[[], bool], secs: float) -> bool:
    until = time.monotonic() + secs
    while not (met := condition()) and time.monotonic() < until:
        time.sleep(_LOOK_SECS)
    return met
