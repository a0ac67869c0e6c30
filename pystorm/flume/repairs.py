"""Mistakes whose meaning is certain. Each is mended aloud, or refused under `--strict`."""

import os
import re

from pystorm.flume.catalog import class_of
from pystorm.flume.properties import Report, Setting
from pystorm.flume.sections import Agent, Section

_TAIL = re.compile(r"(?:/usr)?(?:/bin/)?tail\s+-[fF]\s+([^-\s\"'][^\s\"']*)")
_FOR_THE_SHELL = re.compile(r"[*?\[\]{}$`~|&;<>()\\]")


def repair(agent: Agent, report: Report) -> None:
    sources, channels, sinks = (agent.listed[kind] for kind in ("sources", "channels", "sinks"))
    for name in (agent.unlisted["sources"].keys() & sinks.keys()) - channels.keys():
        for key, setting in agent.unlisted["sources"].pop(name).settings.items():
            sinks[name].adopt(key, setting, f"{name} is a sink, not a source", report)
    for name, channel in channels.items():
        if not channel.settings and "mem" in name.lower():
            typed = channel.put("type", "memory", channel.line)
            report.repair(channel.line, f"the channel {name} has no type", typed)
    for key, sections in (("channels", sources), ("channel", sinks)):
        for name, section in sections.items():
            if len(channels) == 1 and not section.settings.keys() & {"channel", "channels"}:
                bound = section.put(key, next(iter(channels)), section.line)
                report.repair(section.line, f"{name} names no channel", bound)
    for sink in sinks.values():
        if sink.is_a("sink", "hdfs"):
            _hdfs(sink, report)
    for source in sources.values():
        if source.is_a("source", "exec"):
            _tail(source, report)


def follow(source: Section, path: str, line: int) -> list[Setting]:
    """Make a source follow one file."""
    folder, name = os.path.split(path)
    return [
        source.put("type", "TAILDIR", line),
        source.put("filegroups", "file", line),
        source.put("filegroups.file", os.path.join(folder, re.escape(name)), line),
    ]


def _hdfs(sink: Section, report: Report) -> None:
    # Flume drops a sink without hdfs.path, so nothing can have come to rely on its defaults.
    never_ran = "hdfs.path" not in sink.settings
    known = {key.name for key in class_of("sink", "hdfs").keys.arguments.values()}
    for key in [key for key in sink.settings if f"hdfs.{key}" in known]:
        sink.adopt(f"hdfs.{key}", sink.settings.pop(key), f"{key} lacks its hdfs prefix", report)
    if not (path := sink.settings.get("hdfs.path")):
        return

    def mend(line: int, fault: str, values: dict[str, str]) -> None:
        fix = " and ".join(f"{sink.prefix}.{key} = {value}" for key, value in values.items())
        if never_ran:
            report.repair(line, fault, fix)
            for key, value in values.items():
                sink.put(key, value, line)
        else:
            report.warn(line, f"{fault}, as in Flume. If that is not meant, add: {fix}")

    if "hdfs.fileType" not in sink.settings:
        text = "CompressedStream" if "hdfs.codeC" in sink.settings else "DataStream"
        fault = f"without a fileType, {sink.name} writes SequenceFiles, which a text table misreads"
        mend(path.line, fault, {"hdfs.fileType": text})
    others = {"hdfs.rollSize": "0", "hdfs.rollCount": "0"}
    interval = sink.settings.get("hdfs.rollInterval")
    if interval and interval.value != "0" and not others.keys() & sink.settings.keys():
        fault = f"with only rollInterval, {sink.name} also rolls at 10 events or 1024 bytes"
        mend(interval.line, fault, others)


def _tail(source: Section, report: Report) -> None:
    found = _TAIL.fullmatch(source.value("command"))
    if not found or ("shell" in source.settings and _FOR_THE_SHELL.search(found[1])):
        return
    line = source.settings["command"].line
    keys = class_of("source", "exec").keys
    of_exec = {key.name for key in keys.arguments.values()} | set(keys.tuning)
    dropped = sorted((of_exec & source.settings.keys()) - {"batchSize"})
    for key in dropped:
        del source.settings[key]
    fix = " and ".join(map(str, follow(source, found[1], line)))
    fault = (
        "tail starts ten lines from the end at every start, so it loses lines and repeats others"
    )
    report.repair(line, fault, f"{fix}, in place of {', '.join(dropped)}")
