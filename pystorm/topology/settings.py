"""Storm's configuration keys: which ones mean something here, and what values they take."""

import logging
import os
from collections.abc import Mapping
from functools import cache
from pathlib import Path
from typing import Annotated, Any, Literal

import msgspec
from msgspec import Meta, Struct, field

from pystorm.topology.errors import InvalidTopology, nearest
from pystorm.topology.secret import Secret

Count = Annotated[int, Meta(ge=1, description="a whole number from 1 up")]
Secs = Annotated[float, Meta(gt=0, description="a number of seconds above 0")]
Flag = Annotated[bool, Meta(description="true or false")]
Text = Annotated[str, Meta(description="text")]
Whole = Annotated[int, Meta(ge=0, description="a whole number from 0 up")]
Level = Annotated[
    Literal["debug", "info", "warning", "error", "critical"],
    Meta(description="debug, info, warning, error or critical"),
]


class Settings(Struct, frozen=True):
    """The settings that the engine reads, each under its Storm key."""

    workers: Count | None = field(default=None, name="topology.workers")
    tasks: Count | None = field(default=None, name="topology.tasks")
    max_tasks: Count | None = field(default=None, name="topology.max.task.parallelism")
    ackers: Whole | None = field(default=None, name="topology.acker.executors")
    timeout_secs: Secs = field(default=30, name="topology.message.timeout.secs")
    timeouts: Flag = field(default=True, name="topology.enable.message.timeouts")
    max_pending: Count | None = field(default=None, name="topology.max.spout.pending")
    tick_secs: Secs | None = field(default=None, name="topology.tick.tuple.freq.secs")
    exact_shuffle: Flag = field(default=False, name="topology.disable.loadaware.messaging")
    debug: Flag = field(default=False, name="topology.debug")
    guarantee: Annotated[Literal["at-least-once"], Meta(description="at-least-once")] = field(
        default="at-least-once", name="topology.guarantee"
    )
    name: Text | None = field(default=None, name="topology.name")
    state_url: Text | None = field(default=None, name="storm.state.url")
    log_level: Level = field(default="info", name="pystorm.log.level")

    @property
    def patience_secs(self) -> float:
        """How long a tuple may stay unanswered."""
        return self.timeout_secs if self.timeouts else float("inf")

    @property
    def state_folder(self) -> Path:
        if self.state_url is None:
            return home() / "state"
        path = self.state_url.removeprefix("file://")
        if "://" in path:
            raise InvalidTopology("Setting 'storm.state.url' must be a local folder.")
        return Path(path).expanduser().absolute()


_FIELDS = {info.encode_name: info for info in msgspec.structs.fields(Settings)}
_STORM_PREFIXES = ("topology.", "storm.", "nimbus.", "supervisor.", "worker.", "ui.", "drpc.")
# Real Storm keys that are spelled much like one of ours, and so are not typos.
_LOOK_ALIKES = {
    "topology.subprocess.timeout.secs",
    "topology.worker.timeout.secs",
    "topology.eventlogger.executors",
    "topology.flush.tuple.freq.millis",
    "pystorm.log.file",
}


def home() -> Path:
    return Path(os.environ.get("PYSTORM_HOME") or "~/.pystorm").expanduser().absolute()


def check_config(config: Mapping[str, Any] | None, where: str) -> dict[str, Any]:
    """Return a copy with known keys' values in their proper types. Other keys are the user's."""
    if config is None:
        return {}
    if not isinstance(config, Mapping) or not all(isinstance(key, str) for key in config):
        raise InvalidTopology(f"The settings of {where} must map key names to values.")
    checked = dict(config)
    unused = []
    for key, value in config.items():
        if key in _FIELDS:
            checked[key] = value if isinstance(value, Secret) else _convert(key, value, where)
        elif key not in _LOOK_ALIKES and (near := nearest(key.lower(), _FIELDS, cutoff=0.87)):
            raise InvalidTopology(f"Unknown setting {key!r} in {where}. Did you mean {near!r}?")
        elif key.startswith(_STORM_PREFIXES):
            unused.append(key)
    if unused:
        _notice_unused(tuple(unused))
    return checked


def read_settings(conf: Mapping[str, Any]) -> Settings:
    values = {}
    for key in conf.keys() & _FIELDS.keys():
        value = conf[key]
        if isinstance(value, Secret):
            value = _convert(key, value.reveal(), repr(value), shown=False)
        values[_FIELDS[key].name] = value
    return Settings(**values)


def with_defaults(conf: Mapping[str, Any]) -> dict[str, Any]:
    defaults = {key: info.default for key, info in _FIELDS.items() if info.default is not None}
    return defaults | dict(conf)


def _convert(key: str, value: Any, where: str, shown: bool = True) -> Any:
    info = _FIELDS[key]
    if value is None:
        return info.default
    plain = os.fspath(value) if isinstance(value, os.PathLike) else value
    try:
        converted = msgspec.convert(plain, info.type, strict=False)
    except msgspec.ValidationError:
        annotated = info.type.__args__[0] if info.default is None else info.type
        expected = annotated.__metadata__[0].description
        given = f", not {value!r}" if shown else ""
        raise InvalidTopology(f"Setting {key!r} in {where} must be {expected}{given}.") from None
    return plain if type(plain) is int and type(converted) is float else converted


@cache
def _notice_unused(keys: tuple[str, ...]) -> None:
    logging.getLogger("pystorm").warning("These settings have no effect: %s", ", ".join(keys))
