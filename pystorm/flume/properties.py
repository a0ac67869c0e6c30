"""The lines of a flume.conf, and the faults that are found in them."""

import os
import re
from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path

import javaproperties

from pystorm.topology.errors import InvalidTopology

MAX_BYTES = 4 << 20
_MAX_ERRORS_SHOWN = 50

# Stands for a backslash that Java would drop. No UTF-8 file can hold it.
_LONE = "\udfff"
_BACKSLASH = re.compile(r"(\\(?:u[0-9a-fA-F]{4}|[tnrf \\=:#!\n]|\Z))|\\")
_REFERENCE = re.compile(r"(\$?)\$\{(?:(env|sys):)?([^{}]+?)(?::-([^{}]*))?\}")
_BLANKS = "".join(map(chr, range(33)))
_ESCAPES = {"\\": r"\\", "\t": r"\t", "\n": r"\n", "\r": r"\r", "\f": r"\f"}
_NAMES = re.compile(r"^(?:[^.]*\.){3}(?:interceptors\.[^.]*\.)?")
_PATTERNS = ("regex", "searchPattern", "replaceString")
_SECRET = r"pass(?:word|wd|phrase)|secret|token|credential|jaas|api[-_.]?key|keystore\.key"
_SECRET_IN_VALUE = re.compile(
    rf"""( (?:{_SECRET})[\w-]{{0,20}} \s*[=:]\s* | -(?:{_SECRET})\s+ | (?:bearer|basic)\s+
         | \s(?:-u|--user)\s+[^\s:]+: | ://[^/\s:@]*:(?=\S{{1,200}}@) )
        (?!\$\{{) ( "[^"]*" | '[^']*' | \S{{1,200}}(?=@) | \S+ )""",
    re.IGNORECASE | re.VERBOSE,
)


@dataclass(frozen=True)
class Setting:
    key: str
    value: str
    line: int
    written: str | None = None
    """The value before `${...}` was filled in, which may have brought a secret."""
    lone_backslash: bool = False

    def __str__(self) -> str:
        """As a line of a configuration, without secrets."""
        value = self.written or self.value
        # Names that users choose, such as a source called `tokens`, say nothing.
        own = _NAMES.sub("", self.key)
        if re.search(_SECRET, own, re.IGNORECASE) and not _REFERENCE.fullmatch(value):
            value = "[secret]"
        elif own not in _PATTERNS:
            value = _SECRET_IN_VALUE.sub(r"\1[secret]", value)
        return f"{_escaped(self.key, ' =:')} = {_escaped(value)}"

    def as_(self, key: str, value: str) -> "Setting":
        """One that this line gives rise to."""
        return Setting(key, value, self.line)


class Report:
    """Gathers all that is wrong with a file, so that one run shows it all."""

    def __init__(self, path: str | os.PathLike[str], strict: bool = False) -> None:
        self.path, self._strict = os.fspath(path), strict
        self._errors: list[tuple[int, str]] = []
        self._warnings: list[tuple[int, str]] = []

    def error(self, line: int, text: str) -> None:
        self._errors.append((line, text))

    def warn(self, line: int, text: str) -> None:
        self._warnings.append((line, text))

    def repair(self, line: int, fault: str, corrected: object) -> None:
        if self._strict:
            self.error(line, f"{fault}. Write: {corrected}")
        else:
            self.warn(line, f"{fault}. Read as: {corrected}")

    @property
    def warnings(self) -> list[str]:
        return self._located(self._warnings)

    def failure(self) -> InvalidTopology:
        lines = self._located(self._errors)
        if (more := len(lines) - _MAX_ERRORS_SHOWN) > 0:
            lines[_MAX_ERRORS_SHOWN:] = [f"And {more:,} more."]
        return InvalidTopology("\n".join(lines))

    def check(self) -> None:
        if self._errors:
            raise self.failure()

    def read(self) -> str:
        """The file's text, with its line ends as LF."""
        try:
            with Path(self.path).open("rb") as file:
                data = file.read(MAX_BYTES + 1)
        except OSError as error:
            raise InvalidTopology(f"{self.path} cannot be read: {error.strerror}.") from None
        if len(data) > MAX_BYTES:
            raise InvalidTopology(f"{self.path} is over {MAX_BYTES >> 20} MB: no configuration is.")
        text = re.sub("\r\n?", "\n", data.decode("utf-8-sig", "surrogateescape"))
        if bad := re.search("[\0\udc80-\udcff]", text):
            line = text.count("\n", 0, bad.start()) + 1
            self.error(line, "this is not UTF-8 text. Save the file as UTF-8.")
            raise self.failure()
        return text

    def _located(self, found: list[tuple[int, str]]) -> list[str]:
        ordered = sorted(dict.fromkeys(found), key=lambda each: each[0])
        return [f"{self.path}, line {line}: {text}" for line, text in ordered]


def parse(text: str) -> list[Setting]:
    """All settings in order, with duplicates and empty ones. Lone backslashes are kept."""
    settings, line = [], 1
    for element in javaproperties.parse(_BACKSLASH.sub(lambda found: found[1] or _LONE, text)):
        if isinstance(element, javaproperties.KeyValue):
            key, value = (each.replace(_LONE, "\\") for each in (element.key, element.value))
            lone = _LONE in element.value
            settings.append(Setting(key, value.strip(_BLANKS), line, lone_backslash=lone))
        line += element.source.count("\n")
    return settings


def substituted(setting: Setting, properties: Mapping[str, str], report: Report) -> Setting:
    """Without `env:` or `sys:`, `${name}` may be a shell's or a regex's, so unknown ones stay."""
    system = {"user.home": str(Path.home()), "user.dir": os.getcwd(), **properties}
    old_style = properties.get("propertiesImplementation", "").endswith("EnvVarResolverProperties")

    def fill(found: re.Match[str]) -> str:
        escaped, scope, name, default = found.groups()
        values = os.environ if scope == "env" or (old_style and not scope) else system
        if not scope and name not in values:
            return found[0]
        if escaped:
            return found[0][1:]
        if (value := values.get(name, default)) is None:
            fix = f"Export {name}" if scope == "env" else f"Pass -D{name}=VALUE"
            report.error(setting.line, f"{found[0]} is not set. {fix} when you start the agent.")
            return found[0]
        return value

    value = _REFERENCE.sub(fill, setting.value).strip(_BLANKS)
    return (
        setting if value == setting.value else replace(setting, value=value, written=setting.value)
    )


def _escaped(text: str, also: str = "") -> str:
    def escape(char: str) -> str:
        if char in _ESCAPES or char in also:
            return _ESCAPES.get(char, f"\\{char}")
        return char if char.isprintable() else javaproperties.escape(char)

    return "".join(map(escape, text))
