"""Checks one component's settings against the keys that its class declares."""

import inspect
import re
from dataclasses import replace
from fnmatch import fnmatchcase
from typing import Any, get_type_hints

from pystorm.flume.catalog import TYPES, class_of, type_named
from pystorm.flume.keys import BadArgument, Key, Keys, reader_of
from pystorm.flume.plan import Part
from pystorm.flume.properties import Report, Setting
from pystorm.flume.sections import Section
from pystorm.topology.errors import PystormError, did_you_mean, nearest

_WIRING = {
    "source": ["channels", "interceptors", "interceptors.*", "selector.*"],
    "sink": ["channel"],
}
# Whatever the type, someone who writes these believes that they protect something.
_PROTECTION = ["ssl", "ipFilter", "kerberos*"]
_COMMENT = re.compile(r"\s#")
_QUOTED = re.compile("\"[^\"]*\"|'[^']*'")
_NO_COMMENT = "A # starts a comment only at the start of a line."


def part_of(
    kind: str, section: Section, report: Report, batch_limit: tuple[int, str] | None = None
) -> Part | None:
    """`batch_limit` is a channel's transactionCapacity, and its name. None means a fault."""
    if not (name := _type_of(kind, section, report)):
        return None
    reading = _Reading(kind, name, section, report)
    for key, setting in section.settings.items():
        if key != "type":
            reading.take(key, setting)
    reading.require()
    if batch_limit:
        reading.limit_batch(*batch_limit)
    return reading.part()


def _type_of(kind: str, section: Section, report: Report) -> str | None:
    ours = f"one of {', '.join(TYPES[kind])}"
    if not (setting := section.settings.get("type")):
        if near := nearest("type", [key for key in section.settings if "." not in key], 0.5):
            setting = section.settings[near]
            report.error(setting.line, f"{setting.key} is misspelt. Write {section.prefix}.type.")
        else:
            report.error(section.line, f"{section.prefix}.type is missing. Set it to {ours}.")
        return None
    if not (name := type_named(kind, setting.value)):
        hint = did_you_mean(setting.value.lower(), TYPES[kind])
        if _COMMENT.search(setting.value):
            hint = f" {_NO_COMMENT}"
        elif kind == "interceptor":
            hint = hint or " Code of your own can run as a Python function."
        report.error(setting.line, f"{setting}: there is no such {kind} here. Use {ours}.{hint}")
    return name


class _Reading:
    def __init__(self, kind: str, type: str, section: Section, report: Report) -> None:
        self._kind, self._type, self._section, self._report = kind, type, section, report
        self._factory = class_of(kind, type)
        self._keys: Keys = getattr(self._factory, "keys", Keys())
        self._parameters = inspect.signature(self._factory).parameters
        self._hints = get_type_hints(self._factory.__init__)
        self._spellings = {
            name: argument
            for argument, key in self._keys.arguments.items()
            for name in (key.name, *key.also.split())
        }
        self._line = section.settings["type"].line
        self._arguments: dict[str, Any] = {}
        self._origins: dict[str, Setting] = {}
        self._faulty = False

    def take(self, key: str, setting: Setting) -> None:
        families = [name for name in self._spellings if name[-1] == "*" and fnmatchcase(key, name)]
        family = max(families, key=len, default="")

        def among(patterns: list[str]) -> bool:
            return any(fnmatchcase(key, each) and len(each) > len(family) for each in patterns)

        if key in self._spellings and key not in families:
            self._read(self._spellings[key], None, setting)
        elif among([*self._keys.unsupported, *_PROTECTION]):
            if setting.value.lower() != "false":
                self._error(
                    setting.line, f"{setting.key} is not supported. Remove it to go without."
                )
        elif among(self._keys.tuning) and not nearest(key, self._spellings, 0.94):
            self._report.warn(setting.line, f"{setting.key} tunes Flume, and has no effect here.")
        elif family:
            self._read(self._spellings[family], key[len(family) - 1 :], setting)
        elif meant := self._meant(key):
            self._origins.setdefault(self._spellings.get(meant, ""), setting)
            self._error(setting.line, f"{setting.key} is misspelt. Write {self._full(meant)}.")
        else:
            self._report.warn(
                setting.line,
                f"{setting.key} is no key of the {self._type} {self._kind}, and is ignored.",
            )

    def require(self) -> None:
        for argument, key in self._keys.arguments.items():
            required = self._parameters[argument].default is inspect.Parameter.empty
            if required and argument not in self._origins:
                name = self._full(key.name.replace("*", "<name>"))
                self._error(self._line, f"the {self._type} {self._kind} needs {name}. Add it.")

    def limit_batch(self, most: int, channel: str) -> None:
        """One that is not set needs no check, as no take is larger than a transaction."""
        if self._arguments.get("batch_size", 0) > most:
            setting = self._origins["batch_size"]
            self._error(
                setting.line,
                f"{setting} is more than the transactionCapacity of {channel}, which is {most}. "
                "Lower the one or raise the other.",
            )

    def part(self) -> Part | None:
        if self._faulty:
            return None
        part = Part(self._section.name, self._type, self._factory, self._arguments)
        try:
            part.build()
        except BadArgument as error:
            name = self._keys.arguments[error.argument].name.replace("*", error.member or "*")
            origin = self._origins.get(name if error.member else error.argument)
            line = origin.line if origin else self._line
            self._error(line, f"{self._full(name)} {error.problem}")
        except (PystormError, ValueError) as error:
            self._error(self._line, f"{self._section.prefix}: {error}")
        return None if self._faulty else part

    def _read(self, argument: str, member: str | None, setting: Setting) -> None:
        key: Key = self._keys.arguments[argument]
        earlier = self._origins.get(argument)
        self._origins[argument] = setting
        if setting.lone_backslash and key.regex:
            self._report.repair(setting.line, "Flume would drop the single backslashes", setting)
        elif setting.lone_backslash:
            self._error(setting.line, f"a single backslash would vanish. Write: {setting}")
        try:
            value = (key.read or reader_of(self._hints[argument]))(setting.value)
        except ValueError as error:
            hint = f" {_NO_COMMENT}" if _COMMENT.search(setting.value) else ""
            self._error(setting.line, f"{setting}: it {str(error).removesuffix('.')}.{hint}")
            return
        if _COMMENT.search(setting.value) and not key.regex and argument != "command":
            self._report.warn(setting.line, f"all of the line is the value. {_NO_COMMENT}")
        elif _QUOTED.fullmatch(setting.value) and not key.regex and argument != "value":
            fix = replace(setting, value=setting.value[1:-1], written=(setting.written or "")[1:-1])
            self._error(setting.line, f"quotes would be part of the value. Write: {fix}")
        if member is not None:
            self._origins[key.name.replace("*", member)] = setting
            self._arguments.setdefault(argument, {})[member] = value
        elif self._arguments.setdefault(argument, value) != value and earlier:
            self._error(setting.line, f"{setting.key} contradicts line {earlier.line}. Remove one.")

    def _meant(self, key: str) -> str | None:
        """The key that an unknown one is a slip for."""
        words, known = key.split("."), {}
        for name in (*_WIRING.get(self._kind, ()), *self._spellings):
            if not name.endswith("*"):
                known[name.lower()] = name
            elif rest := ".".join(words[name.count(".") :]):
                # What the user adds to a family's name must not count as likeness.
                written = ".".join(words[: name.count(".")])
                if nearest(written.lower(), [name[:-2].lower()], 0.85):
                    return name[:-1] + rest
        leaves = {name.rpartition(".")[2]: spelt for name, spelt in known.items()}
        if near := nearest(key.lower(), known, 0.94):
            return known[near]
        # Nor must a shared prefix, such as `hdfs.`.
        prefix, _, leaf = key.lower().rpartition(".")
        near = nearest(leaf, leaves, 0.8 if len(leaf) > 5 else 0.75)
        right = leaves[near].lower().rpartition(".")[0] if near else ""
        if near and (not prefix or not right or nearest(prefix, [right])):
            return leaves[near]
        return None

    def _full(self, key: str) -> str:
        return f"{self._section.prefix}.{key}"

    def _error(self, line: int, text: str) -> None:
        self._faulty = True
        self._report.error(line, text)
