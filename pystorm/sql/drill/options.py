"""What `ALTER SESSION` and `ALTER SYSTEM` set."""

import json
from collections.abc import Mapping
from typing import Any

import msgspec

from pystorm.storage.folder import Folder
from pystorm.topology.errors import PystormError, did_you_mean
from pystorm.topology.settings import home

READER = "store.kafka.record.reader"
JSON_READER = "org.apache.drill.exec.store.kafka.decoders.JsonMessageReader"
ALL_TEXT = "store.kafka.all_text_mode"
UNION = "exec.enable_union_type"
SKIP = "store.kafka.reader.skip_invalid_records"
_VERSION = 1


class Options(msgspec.Struct, frozen=True):
    reader: str = msgspec.field(default=JSON_READER, name=READER)
    poll_ms: int = msgspec.field(default=200, name="store.kafka.poll.timeout")
    all_text: bool = msgspec.field(default=False, name=ALL_TEXT)
    doubles: bool = msgspec.field(default=False, name="store.kafka.read_numbers_as_double")
    unions: bool = msgspec.field(default=False, name=UNION)
    skip_invalid: bool = msgspec.field(default=False, name=SKIP)
    nan_inf: bool = msgspec.field(default=True, name="store.kafka.reader.allow_nan_inf")
    any_escape: bool = msgspec.field(default=False, name="store.kafka.reader.allow_escape_any_char")


DEFAULTS: dict[str, Any] = msgspec.to_builtins(Options())
_KINDS = {bool: "true or false", int: "a whole number from 1 up", str: "text in single quotes"}


def known(name: str) -> str:
    if name.lower() not in DEFAULTS:
        hint = did_you_mean(name, DEFAULTS) or f" There are {', '.join(DEFAULTS)}."
        raise PystormError(f"The option {name!r} does not exist.{hint}")
    return name.lower()


def checked(name: str, value: Any) -> Any:
    """Text that spells a value will do, as that is all that Drill's REST clients send."""
    kind = type(DEFAULTS[name])
    try:
        value = msgspec.convert(value, kind, strict=False)
    except msgspec.ValidationError:
        pass
    else:
        if kind is not int or 0 < value < 1 << 31:
            return value
    raise PystormError(f"The option {name!r} must be {_KINDS[kind]}, not {value}.")


class SystemOptions:
    """Each has a file to itself, so that two sessions never undo each other's changes."""

    def __init__(self) -> None:
        self._folder = Folder(home() / "drill-options")

    def read(self) -> dict[str, Any]:
        present = self._folder.entries()
        return {name: self._read(name) for name in DEFAULTS if f"{name}.json" in present}

    def __setitem__(self, name: str, value: Any) -> None:
        stored = {"version": _VERSION, "value": value}
        self._folder.write(f"{name}.json", json.dumps(stored).encode())

    def reset(self, name: str) -> None:
        self._folder.delete(f"{name}.json")

    def overlaid(self, session: Mapping[str, Any]) -> Options:
        return msgspec.convert(self.read() | dict(session), Options)

    def _read(self, name: str) -> Any:
        try:
            stored = json.loads(self._folder.read(f"{name}.json"))
            if stored["version"] == _VERSION:
                return checked(name, stored["value"])
        except (ValueError, KeyError, TypeError):
            pass
        raise PystormError(
            f"{self._folder.path / name}.json is damaged, or from a later pystorm. Delete it."
        )
