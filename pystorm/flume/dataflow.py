"""Flume 0.9's `node : source | sink ;`. A node is rewritten as an agent, and checked as one."""

import os
import re
from typing import NamedTuple, NoReturn

import javaproperties

from pystorm.flume.config import checked
from pystorm.flume.plan import AgentPlan
from pystorm.flume.properties import Report
from pystorm.flume.repairs import follow
from pystorm.flume.sections import Agent, Section, unknown_agent
from pystorm.topology.errors import did_you_mean

_TOKEN = re.compile(r'\s+|(?:#|//).*|("(?:[^"\\\n]|\\.)*"|[\w.-]+|.)')
_PORT = "35853"
_POLL_MILLIS = 250

# The arguments of each element. Those before the bar are required.
_SOURCES = {"tail": "file | startFromEnd", "collectorSource": "| port bind"}
_SINKS = {
    "collectorSink": "dir prefix | millis format",
    **dict.fromkeys(["agentSink", "agentE2ESink", "agentDFOSink", "agentBESink"], "| host port"),
    "console": "|",
    "null": "|",
}


class _Element(NamedTuple):
    name: str
    arguments: dict[str, str]
    line: int

    def __str__(self) -> str:
        shown = (v if re.fullmatch(r"\d+", v) else f'"{v}"' for v in self.arguments.values())
        return f"{self.name}({', '.join(shown)})"


def read_spec(path: str | os.PathLike[str], name: str, *, strict: bool = False) -> AgentPlan:
    """Raises `InvalidTopology`."""
    report = Report(path, strict)
    nodes = _Parser(report).nodes()
    if name not in nodes:
        raise unknown_agent(name, list(nodes), report, f"Write {name} : source | sink ;")
    source, sink = nodes[name]
    agent = Agent(name)
    _source(source, agent.add("sources", source.name, source.line))
    _sink(sink, agent.add("sinks", sink.name, sink.line), report)
    channel = agent.add("channels", "log", source.line)
    # A tailed file can be read again. What has been acknowledged to a sender cannot.
    if source.name == "tail" and not sink.name.startswith("agent"):
        _fill(channel, source.line, type="memory", capacity="50000", transactionCapacity="10000")
    else:
        _fill(channel, source.line, type="file")
    agent.listed["sources"][source.name].put("channels", "log", source.line)
    agent.listed["sinks"][sink.name].put("channel", "log", sink.line)
    return checked(agent, report)


def _fill(section: Section, line: int, **values: str | None) -> None:
    for key, value in values.items():
        if value:
            section.put(key, value, line)


def _source(element: _Element, section: Section) -> None:
    given, line = element.arguments, element.line
    if element.name == "collectorSource":
        _fill(section, line, type="avro", port=given.get("port", _PORT), bind=given.get("bind"))
        return
    follow(section, given["file"], line)
    values = {
        "skipToEnd": given.get("startFromEnd"),
        "headers.file.tailSrcFile": os.path.basename(given["file"]),
        # In 0.9 every event has the time and the host of its origin.
        "interceptors": "time host",
        "interceptors.time.type": "timestamp",
        "interceptors.host.type": "host",
        "interceptors.host.useIP": "false",
    }
    _fill(section, line, **values)


def _sink(element: _Element, section: Section, report: Report) -> None:
    given, line = element.arguments, element.line
    if element.name.startswith("agent"):
        host, port = given.get("host", "localhost"), given.get("port", _PORT)
        _fill(section, line, type="avro", hostname=host, port=port, **{"batch-size": "1000"})
    elif element.name == "collectorSink":
        millis = given.setdefault("millis", "30000")
        if re.fullmatch("[0-9]{1,3}", millis) and 0 < int(millis) < _POLL_MILLIS:
            given["millis"] = f"{int(millis)}000"
            report.repair(
                line, f"the roll time is in milliseconds, so {millis} is too short", element
            )
        if "format" not in given:
            given["format"] = "raw"
            report.repair(line, "without a format, Flume 0.9 wraps each line in JSON", element)
        _fill(section, line, type="collector", path=given["dir"], prefix=given["prefix"])
        _fill(section, line, rollMillis=given["millis"], format=given["format"])
    else:
        _fill(section, line, type="logger" if element.name == "console" else "null")


class _Parser:
    def __init__(self, report: Report) -> None:
        self._report = report
        self._tokens: list[tuple[str, int]] = []
        line = 1
        for found in _TOKEN.finditer(report.read()):
            if found[1]:
                self._tokens.append((found[1], line))
            line += found[0].count("\n")
        self._tokens.append(("", self._tokens[-1][1] if self._tokens else 1))
        self._tokens.reverse()

    def nodes(self) -> dict[str, tuple[_Element, _Element]]:
        nodes: dict[str, tuple[_Element, _Element]] = {}
        while self._tokens[-1][0]:
            line = self._tokens[-1][1]
            name = self._take(r"\w[\w.-]*", "a node's name")
            self._take(":", f"a : after {name}")
            source = self._element("source", _SOURCES)
            self._take(r"\|", "a | between the source and the sink")
            sink = self._element("sink", _SINKS)
            self._take(";|", "a ; after the sink")
            if name in nodes:
                self._report.warn(line, f"{name} overrides line {nodes[name][0].line}.")
            nodes[name] = source, sink
        return nodes

    def _element(self, kind: str, known: dict[str, str]) -> _Element:
        choice, line = f"one of {', '.join(known)}", self._tokens[-1][1]
        name = self._take(r"\w+", f"a {kind}, {choice}, without decorators or lists")
        if name not in known:
            self._refuse(
                line, f"there is no {kind} {name}. Use {choice}.{did_you_mean(name, known)}"
            )
        required, optional = (each.split() for each in known[name].split("|"))
        names = required + optional
        values: list[str] = []
        named: dict[str, str] = {}
        if self._accept("("):
            while not self._accept(")"):
                if values or named:
                    self._take(",", "a , or a )")
                value = self._value()
                if self._accept("="):
                    named[value] = self._value()
                else:
                    values.append(value)
        given = dict(zip(names, values, strict=False)) | named
        missing = set(required) - given.keys()
        if missing or len(given) < len(values) + len(named) or given.keys() - set(names):
            usage = ", ".join([*required, *(f"[{each}]" for each in optional)])
            self._refuse(line, f"these are not the arguments of {name}. Write {name}({usage}).")
        return _Element(name, given, line)

    def _value(self) -> str:
        line = self._tokens[-1][1]
        text = self._take(r'".*"|\w+', "a number, or text in double quotes")
        if "\\" in re.sub(r'\\(?:[tnrf"\'\\]|u[0-9a-fA-F]{4})', "", text):
            self._refuse(line, "a single backslash would vanish. Write two.")
        return javaproperties.unescape(text[1:-1]) if text.startswith('"') else text

    def _accept(self, token: str) -> bool:
        return self._tokens[-1][0] == token and bool(self._tokens.pop())

    def _take(self, syntax: str, wanted: str) -> str:
        token, line = self._tokens[-1]
        if not re.fullmatch(syntax, token):
            self._refuse(
                line, f"expected {wanted}, but found {token[:40] or 'the end of the file'}"
            )
        return self._tokens.pop()[0] if token else ""

    def _refuse(self, line: int, text: str) -> NoReturn:
        self._report.error(line, text)
        raise self._report.failure()
