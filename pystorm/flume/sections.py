"""Sorts one agent's settings by component."""

import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace

from pystorm.flume.catalog import type_named
from pystorm.flume.properties import Report, Setting, substituted
from pystorm.topology.errors import InvalidTopology, did_you_mean, nearest

KINDS = ("sources", "channels", "sinks", "sinkgroups")


@dataclass
class Section:
    """The settings under a prefix, by the rest of their keys. `line` is where it is listed."""

    prefix: str
    line: int
    settings: dict[str, Setting] = field(default_factory=dict)

    @property
    def name(self) -> str:
        return self.prefix.rpartition(".")[2]

    def value(self, key: str) -> str:
        return self.settings[key].value if key in self.settings else ""

    def is_a(self, kind: str, type: str) -> bool:
        return type_named(kind, self.value("type")) == type

    def put(self, key: str, value: str, line: int) -> Setting:
        setting = self.settings[key] = Setting(f"{self.prefix}.{key}", value, line)
        return setting

    def adopt(self, key: str, setting: Setting, fault: str, report: Report) -> None:
        """Take a setting that was written under a wrong name."""
        moved = replace(setting, key=f"{self.prefix}.{key}")
        if (other := self.settings.setdefault(key, moved)).value == moved.value:
            report.repair(setting.line, fault, moved)
        else:
            report.error(
                setting.line,
                f"{setting.key} differs from {other.key}, on line {other.line}. Remove this line.",
            )

    def split_off(self, name: str, line: int) -> "Section":
        """Remove the settings under `name.`, which are those of a nested component."""
        keys = [key for key in self.settings if key.startswith(f"{name}.")]
        nested = {key[len(name) + 1 :]: self.settings.pop(key) for key in keys}
        return Section(f"{self.prefix}.{name}", line, nested)


class Agent:
    """`listed` and `unlisted` are sections by kind and name."""

    def __init__(self, name: str) -> None:
        self.name = name
        self.listed: dict[str, dict[str, Section]] = {kind: {} for kind in KINDS}
        self.unlisted: dict[str, dict[str, Section]] = {kind: {} for kind in KINDS}

    def add(self, kind: str, name: str, line: int) -> Section:
        section = self.listed[kind][name] = Section(f"{self.name}.{kind}.{name}", line)
        return section

    def lines(self) -> Iterator[str]:
        for kind, sections in self.listed.items():
            if sections:
                yield f"{self.name}.{kind} = {' '.join(sections)}"
        for sections in self.listed.values():
            for section in sections.values():
                yield ""
                keys = sorted(section.settings, key=lambda key: key != "type")
                yield from (str(section.settings[key]) for key in keys)


def agent_in(
    settings: list[Setting], name: str, properties: Mapping[str, str], report: Report
) -> Agent:
    heads = [setting.key.partition(".") for setting in settings]
    agents = dict.fromkeys(agent for agent, _, rest in heads if rest in KINDS)
    if name not in agents:
        raise unknown_agent(
            name, list(agents), report, f"List its parts, as in {name}.sources = r1."
        )
    own: dict[str, Setting] = {}
    for setting, (owner, _, rest) in zip(settings, heads, strict=True):
        if owner == name:
            if earlier := own.pop(rest, None):
                report.warn(setting.line, f"{setting.key} overrides line {earlier.line}.")
            own[rest] = setting
    own = {key: substituted(setting, properties, report) for key, setting in own.items()}
    agent = Agent(name)
    for kind in own.keys() & set(KINDS):
        for each in names_in(own[kind], report):
            agent.add(kind, each, own[kind].line)
    for key, setting in own.items():
        if key not in KINDS and setting.value:
            _file(agent, key, setting, report)
    for setting, (owner, _, rest) in zip(settings, heads, strict=True):
        if owner not in agents:
            kind, _, tail = rest.partition(".")
            ours = tail.partition(".")[0] in agent.listed.get(kind, ()) and rest not in own
            if ours and nearest(owner.lower(), [name.lower()], 0.5):
                report.error(setting.line, f"there is no agent {owner}. Write {name}.{rest}.")
            else:
                report.warn(setting.line, "this line is no setting of any agent, and is ignored.")
    return agent


def unknown_agent(name: str, agents: list[str], report: Report, fix: str) -> InvalidTopology:
    known = f"Its agents are {', '.join(agents)}." if agents else fix
    return InvalidTopology(
        f"{report.path} has no agent named {name!r}. {known}{did_you_mean(name, agents)}"
    )


def names_in(setting: Setting, report: Report) -> list[str]:
    names = re.sub("""#.*|[,;"']""", " ", setting.value).split()
    if names != setting.value.split():
        fix = setting.as_(setting.key, " ".join(names))
        report.error(setting.line, f"only names and spaces can stand here. Write: {fix}")
    elif len(set(names)) < len(names):
        report.warn(setting.line, f"{setting.key} holds a name twice, which counts once.")
    return list(dict.fromkeys(names))


def _file(agent: Agent, key: str, setting: Setting, report: Report) -> None:
    kind, _, rest = key.partition(".")
    name, _, own = rest.partition(".")
    if kind in KINDS and own:
        section = agent.listed[kind].get(name) or agent.unlisted[kind].setdefault(
            name, Section(f"{agent.name}.{kind}.{name}", setting.line)
        )
        section.settings[own] = setting
    elif kind in KINDS:
        report.error(setting.line, f"{setting.key} lacks a key, as in {setting.key}.type.")
    elif kind == "configfilters":
        report.error(setting.line, "configfilters are not supported. Use ${env:NAME} instead.")
    elif near := nearest(kind.lower(), KINDS):
        fix = ".".join(filter(None, [agent.name, near, rest]))
        report.error(setting.line, f"{setting.key} is misspelt. Write {fix}.")
    else:
        report.warn(setting.line, f"{setting.key} is not a known key, and is ignored.")
