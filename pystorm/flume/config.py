"""Turns a flume.conf into a plan, or into a list of all its faults with their lines and fixes."""

import os
from collections.abc import Collection, Mapping
from itertools import product

from pystorm.flume.parts import part_of
from pystorm.flume.plan import AgentPlan, GroupPlan, Part, SinkPlan, SourcePlan
from pystorm.flume.properties import Report, Setting, parse
from pystorm.flume.repairs import repair
from pystorm.flume.sections import Agent, Section, agent_in, names_in
from pystorm.topology.errors import InvalidTopology, did_you_mean, nearest


def read_config(
    path: str | os.PathLike[str],
    name: str,
    *,
    properties: Mapping[str, str] | None = None,
    strict: bool = False,
) -> AgentPlan:
    """`properties` are those of `-D`. Raises `InvalidTopology`. Nothing is opened or started."""
    report = Report(path, strict)
    agent = agent_in(parse(report.read()), name, properties or {}, report)
    repair(agent, report)
    return checked(agent, report)


def checked(agent: Agent, report: Report) -> AgentPlan:
    text = "".join(f"{line}\n" for line in agent.lines())
    checker = _Checker(agent, report)
    sources = {name: checker.source(each) for name, each in agent.listed["sources"].items()}
    sinks = {name: checker.sink(each) for name, each in agent.listed["sinks"].items()}
    groups = {name: checker.group(each) for name, each in agent.listed["sinkgroups"].items()}
    checker.leftovers()
    checker.kafka_loops(sources, sinks)
    report.check()
    if not sources and not sinks:
        raise InvalidTopology(f"{report.path} lists no source and no sink for {agent.name}.")
    return AgentPlan(
        agent.name,
        {name: plan for name, plan in sources.items() if plan},
        {name: part for name, part in checker.channels.items() if part},
        {name: plan for name, plan in sinks.items() if plan},
        {name: plan for name, plan in groups.items() if plan},
        report.warnings,
        text,
    )


class _Checker:
    """Each method takes from a section the keys that join it to others, and reports any fault."""

    def __init__(self, agent: Agent, report: Report) -> None:
        self._agent, self._report = agent, report
        listed = agent.listed["channels"]
        self.channels = {name: part_of("channel", each, report) for name, each in listed.items()}
        self._fed: set[str] = set()
        self._drained: set[str] = set()
        self._grouped: dict[str, str] = {}

    def source(self, section: Section) -> SourcePlan | None:
        channels = self._channels_of(section, "channels")
        self._fed.update(channels)
        interceptors = self._interceptors(section)
        selecting = section.split_off("selector", section.line)
        if "type" not in selecting.settings:
            selecting.put("type", "replicating", section.line)
        for key, setting in selecting.settings.items():
            if key.partition(".")[0] in ("optional", "default", "mapping"):
                self._members(setting, channels, f"{section.prefix}.channels")
                if key != "optional" and selecting.is_a("selector", "replicating"):
                    fix = f"{selecting.prefix}.type = multiplexing"
                    self._report.error(setting.line, f"{setting.key} needs {fix}. Add it.")
        selector = part_of("selector", selecting, self._report)
        source = part_of("source", section, self._report, self._batch_limit(channels))
        return SourcePlan(source, interceptors, selector, channels) if source and selector else None

    def sink(self, section: Section) -> SinkPlan | None:
        setting = section.settings.get("channel")
        channels = self._channels_of(section, "channel")
        self._drained.update(channels)
        if setting and len(channels) > 1:
            self._report.error(setting.line, "a sink drains one channel. Give each its own sink.")
        sink = part_of("sink", section, self._report, self._batch_limit(channels))
        return SinkPlan(sink, channels[0]) if sink and channels else None

    def group(self, section: Section) -> GroupPlan | None:
        processing = section.split_off("processor", section.line)
        listing = section.settings.pop("sinks", None)
        for key, setting in section.settings.items():
            meant = "sinks" if nearest(key, ["sinks"]) else f"processor.{key}"
            self._report.error(
                setting.line, f"{setting.key} is misspelt: {section.prefix}.{meant}?"
            )
        if not listing:
            self._report.error(section.line, f"{section.prefix}.sinks is missing. List its sinks.")
            return None
        sinks = self._members(listing, self._agent.listed["sinks"], f"{self._agent.name}.sinks")
        for sink in sinks:
            if (first := self._grouped.setdefault(sink, section.name)) != section.name:
                self._report.error(listing.line, f"{sink} is in {first} already. Keep it in one.")
        for key, setting in processing.settings.items():
            if key.startswith("priority."):
                self._members(setting.as_(setting.key, key[9:]), sinks, listing.key)
        if len(sinks) == 1 and processing.value("type").lower() in ("", "default"):
            return None
        processor = part_of("processor", processing, self._report)
        return GroupPlan(processor, sinks) if processor else None

    def leftovers(self) -> None:
        for kind, sections in self._agent.unlisted.items():
            for section in sections.values():
                others = [k for k, listed in self._agent.listed.items() if section.name in listed]
                hint = did_you_mean(section.name, self._agent.listed[kind])
                if others:
                    hint = f" Did you mean {self._agent.name}.{others[0]}.{section.name}?"
                self._unlisted(section, f"{self._agent.name}.{kind}", hint, whole=not others)
        for name in self._fed - self._drained:
            line = self._agent.listed["channels"][name].line
            self._report.warn(line, f"no sink drains the channel {name}, so it will fill up.")

    def kafka_loops(
        self, sources: Mapping[str, SourcePlan | None], sinks: Mapping[str, SinkPlan | None]
    ) -> None:
        for source, sink in product(filter(None, sources.values()), filter(None, sinks.values())):
            reading, writing = source.source.arguments, sink.sink.arguments
            if (
                source.source.type == sink.sink.type == "kafka"
                and sink.channel in source.channels
                and not source.interceptors
                and reading.get("set_topic_header", True)
                and writing.get("allow_topic_override", True)
                and reading.get("topic_header", "topic") == writing.get("topic_header", "topic")
            ):
                section = self._agent.listed["sinks"][sink.sink.name]
                self._report.warn(
                    section.settings["type"].line,
                    f"{section.name} writes each record to the topic that it was read from, as in "
                    "Flume: without end, if the cluster is the same. If that is not meant, add: "
                    f"{section.prefix}.allowTopicOverride = false",
                )

    def _unlisted(self, section: Section, listing: str, hint: str, whole: bool = True) -> None:
        """A whole component may have been switched off on purpose. A stray key is a slip."""
        line = min(setting.line for setting in section.settings.values())
        if whole and section.settings.keys() & {"type", "sinks"}:
            self._report.warn(line, f"{section.name} is not in {listing}, so it does not run.")
        else:
            fix = hint or " List it there, or remove its settings."
            self._report.error(line, f"{section.name} is not in {listing}.{fix}")

    def _interceptors(self, source: Section) -> list[Part]:
        listing = source.settings.pop("interceptors", None)
        nested = source.split_off("interceptors", source.line)
        names = names_in(listing, self._report) if listing else []
        line = listing.line if listing else source.line
        parts = [part_of("interceptor", nested.split_off(n, line), self._report) for n in names]
        for name in {key.partition(".")[0] for key in nested.settings}:
            stray = nested.split_off(name, line)
            if name in nested.settings:
                stray.settings[""] = nested.settings[name]
            self._unlisted(stray, nested.prefix, did_you_mean(name, names))
        return [part for part in parts if part]

    def _channels_of(self, section: Section, key: str) -> list[str]:
        listing = f"{self._agent.name}.channels"
        if setting := section.settings.pop(key, None):
            return self._members(setting, self.channels, listing)
        if slip := section.settings.pop("channel" if key == "channels" else "channels", None):
            self._report.error(slip.line, f"{slip.key} is misspelt. Write {section.prefix}.{key}.")
        else:
            choice = (
                f"Choose from {', '.join(self.channels)}" if self.channels else f"Add {listing}"
            )
            self._report.error(section.line, f"{section.prefix}.{key} is missing. {choice}.")
        return []

    def _members(self, setting: Setting, known: Collection[str], listing: str) -> list[str]:
        names = names_in(setting, self._report)
        for name in names:
            if name not in known:
                fix = did_you_mean(name, known) or f" It holds: {' '.join(known) or 'nothing'}."
                self._report.error(setting.line, f"{name} is not in {listing}.{fix}")
        return [name for name in names if name in known]

    def _batch_limit(self, channels: list[str]) -> tuple[int, str] | None:
        parts = [part for name in channels if (part := self.channels[name])]
        limits = [(part.build().transaction_capacity, part.name) for part in parts]
        return min(limits, default=None)
