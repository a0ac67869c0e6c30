"""A checked configuration. Equal plans run alike, wherever their lines stand in the file."""

from dataclasses import dataclass, field
from typing import Any


@dataclass(frozen=True)
class Part:
    """A component that has been checked but not started. `type` is its name in the catalog."""

    name: str
    type: str
    factory: Any
    arguments: dict[str, Any]

    def build(self, **more: Any) -> Any:
        return self.factory(**self.arguments, **more)


@dataclass(frozen=True)
class SourcePlan:
    source: Part
    interceptors: list[Part]
    selector: Part
    channels: list[str]


@dataclass(frozen=True)
class SinkPlan:
    sink: Part
    channel: str


@dataclass(frozen=True)
class GroupPlan:
    processor: Part
    sinks: list[str]


@dataclass(frozen=True)
class AgentPlan:
    """Components by name, in the order in which they are listed. Every name used is defined.

    `warnings` are whole messages, with file and line. `text` is the repaired configuration,
    without secrets.
    """

    name: str
    sources: dict[str, SourcePlan]
    channels: dict[str, Part]
    sinks: dict[str, SinkPlan]
    groups: dict[str, GroupPlan]
    warnings: list[str] = field(default_factory=list, compare=False)
    text: str = field(default="", compare=False)
