"""Interceptors: each makes a batch of events of another. Several threads may call one at once."""

import pkgutil
import re
import runpy
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from datetime import datetime
from functools import lru_cache
from itertools import repeat
from typing import Any

from pystorm.flume import host
from pystorm.flume.events import Events, Headers
from pystorm.flume.keys import BadArgument, Key, Keys, utf8
from pystorm.formats.java_regex import JavaRegex, RegexError, bytes_of, text_of


def _regex(argument: str, pattern: str) -> JavaRegex:
    try:
        return JavaRegex(pattern)
    except RegexError as error:
        raise BadArgument(argument, f"is wrong. {error}") from None


class Timestamp:
    keys = Keys(header=Key("headerName", also="header"), preserve="preserveExisting")

    def __init__(self, header: str = "timestamp", preserve: bool = False) -> None:
        self._header, self._preserve = header, preserve

    def __call__(self, events: Events) -> Events:
        return events.with_headers({self._header: str(time.time_ns() // 10**6)}, self._preserve)


class Host:
    keys = Keys(header="hostHeader", use_ip="useIP", preserve="preserveExisting")

    def __init__(self, header: str = "host", use_ip: bool = True, preserve: bool = False) -> None:
        self._header, self._use_ip, self._preserve = header, use_ip, preserve

    def __call__(self, events: Events) -> Events:
        value = host.address() if self._use_ip else host.full_name()
        return events.with_headers({self._header: value}, self._preserve)


class Static:
    keys = Keys(key="key", value="value", preserve="preserveExisting")

    def __init__(self, key: str = "key", value: str = "value", preserve: bool = True) -> None:
        self._added, self._preserve = {key: value}, preserve

    def __call__(self, events: Events) -> Events:
        return events.with_headers(self._added, self._preserve)


class RemoveHeader:
    keys = Keys(
        name="withName",
        names="fromList",
        separator=Key("fromListSeparator", regex=True),
        matching=Key("matching", regex=True),
    )

    def __init__(
        self, name: str = "", names: str = "", separator: str = r"\s*,\s*", matching: str = ""
    ) -> None:
        self._names = {name, *_regex("separator", separator).split(names)} - {""}
        self._matching = _regex("matching", matching) if matching else None

    def __call__(self, events: Events) -> Events:
        each = events.headers if isinstance(events.headers, list) else [events.headers]
        present = list(set().union(*each))
        found = self._matching.fullmatch_all(present) if self._matching else repeat(None)
        gone = {key for key, hit in zip(present, found, strict=False) if hit or key in self._names}
        if not gone:
            return events
        kept: list[Headers] = [{k: v for k, v in own.items() if k not in gone} for own in each]
        return Events(events.bodies, kept if isinstance(events.headers, list) else kept[0])


class RegexFilter:
    keys = Keys(regex=Key("regex", regex=True), exclude="excludeEvents")

    def __init__(self, regex: str = ".*", exclude: bool = False) -> None:
        self._regex, self._exclude = _regex("regex", regex), exclude

    def __call__(self, events: Events) -> Events:
        found = self._regex.search_all(map(text_of, events.bodies))
        return events.where([not each for each in found] if self._exclude else found)


class RegexExtractor:
    """Groups become headers. `settings` has `<serializer>.name` for each of `serializers`."""

    keys = Keys(regex=Key("regex", regex=True), serializers="serializers", settings="serializers.*")

    def __init__(self, regex: str, serializers: Sequence[str], settings: Mapping[str, str]) -> None:
        self._regex = _regex("regex", regex)
        if len(serializers) > self._regex.groups:
            problem = f"lists {len(serializers)}, but the regex has {self._regex.groups} groups."
            raise BadArgument("serializers", problem)
        unused = dict(settings)
        self._fields = [_field(each, unused) for each in serializers]
        if unused:
            problem = (
                f"has no use for serializers.{min(unused)}. List its serializer, or remove it."
            )
            raise BadArgument("serializers", problem)

    def __call__(self, events: Events) -> Events:
        matches = self._regex.search_all(map(text_of, events.bodies))
        # Events with the same groups share their headers, which later steps then look at once.
        made: dict[tuple[int, tuple[str | None, ...]], Headers] = {}
        headers = []
        for own, found in zip(events.each_headers(), matches, strict=True):
            if found:
                key = id(own), found.groups()
                own = made.get(key) or made.setdefault(key, self._with(own, key[1]))
            headers.append(own)
        return Events(events.bodies, headers)

    def _with(self, own: Headers, groups: tuple[str | None, ...]) -> Headers:
        headers = dict(own)
        for (name, convert), group in zip(self._fields, groups, strict=False):
            if group is not None:
                headers[name] = convert(group)
        return headers


def _field(serializer: str, settings: dict[str, str]) -> tuple[str, Callable[[str], str]]:
    name, kind = (settings.pop(f"{serializer}.{key}", "") for key in ("name", "type"))
    if not name:
        raise BadArgument("serializers", f"lists {serializer}. Add serializers.{serializer}.name.")
    if kind.lower() in ("", "default") or kind.endswith("PassThroughSerializer"):
        return name, _as_header
    if kind.endswith("MillisSerializer"):
        return name, _millis_by(settings.pop(f"{serializer}.pattern", ""))
    raise BadArgument("serializers", f"lists {serializer}, whose type {kind} is not supported.")


def _as_header(group: str) -> str:
    """A header is text, so a byte that is not UTF-8 is replaced there. The body keeps it."""
    return group if group.isascii() else bytes_of(group).decode(errors="replace")


_JODA = {
    "yyyy": "%Y",
    "YYYY": "%Y",
    "yy": "%y",
    "MMMM": "%B",
    "MMM": "%b",
    "MM": "%m",
    "M": "%m",
    "dd": "%d",
    "d": "%d",
    "EEEE": "%A",
    "EEE": "%a",
    "HH": "%H",
    "H": "%H",
    "hh": "%I",
    "h": "%I",
    "a": "%p",
    "mm": "%M",
    "ss": "%S",
    "SSS": "%f",
    "SSSSSS": "%f",
    "Z": "%z",
    "ZZ": "%z",
}


def _millis_by(pattern: str) -> Callable[[str], str]:
    """A reader of times in Joda's notation. Without an offset they are local."""
    layout = ""
    for quoted, run, _, other in re.findall(r"'([^']+)'|(([a-zA-Z])\3*)|(.)", pattern):
        if run and run not in _JODA:
            raise BadArgument("serializers", f"has a pattern with {run}, which is not supported.")
        layout += _JODA[run] if run else (quoted or other).replace("%", "%%")
    if not re.search("%[Yy]", layout):
        raise BadArgument("serializers", "needs a pattern with a year, such as yyyy-MM-dd HH:mm.")
    return lru_cache(4096)(
        lambda text: str(round(datetime.strptime(text, layout).timestamp() * 1000))
    )


class SearchReplace:
    keys = Keys(
        pattern=Key("searchPattern", regex=True),
        replacement=Key("replaceString", regex=True),
        charset=Key("charset", utf8),
    )

    def __init__(self, pattern: str, replacement: str = "", charset: str = "UTF-8") -> None:
        try:
            self._replace = _regex("pattern", pattern).replacer(replacement)
        except RegexError as error:
            raise BadArgument("replacement", f"is wrong. {error}") from None

    def __call__(self, events: Events) -> Events:
        texts = self._replace(map(text_of, events.bodies))
        return Events(list(map(bytes_of, texts)), events.headers)


@dataclass(slots=True)
class Event:
    """What a Python interceptor is given. It is a copy, which the function may change."""

    headers: dict[str, str]
    body: bytes


class Python:
    """Calls `file.py:function` or `module:function` with each `Event`.

    It returns an event, or a list of them. Dropping one takes an empty list rather than `None`,
    so that a forgotten `return` loses nothing.
    """

    keys = Keys(function="function")

    def __init__(self, function: str | Callable[[Event], Any]) -> None:
        self._function = _load(function) if isinstance(function, str) else function

    def __call__(self, events: Events) -> Events:
        made: list[Any] = []
        for headers, body in events:
            result = self._function(Event(dict(headers), body))
            if type(result) is list:
                made += result
            else:
                made.append(result)
        if not all(type(event) is Event and type(event.body) is bytes for event in made):
            raise TypeError("The function must return an event whose body is bytes, or [] to drop.")
        if not all(type(k) is type(v) is str for event in made for k, v in event.headers.items()):
            raise TypeError("The function must leave only strings in the headers.")
        return Events([event.body for event in made], [event.headers for event in made])


def _load(reference: str) -> Callable[[Event], Any]:
    path, _, name = reference.rpartition(":")
    function: Callable[[Event], Any]
    try:
        if path.endswith(".py"):
            function = runpy.run_path(path).get(name)  # type: ignore[assignment]
        else:
            function = pkgutil.resolve_name(reference)
    except Exception as error:
        problem = f"cannot be loaded ({type(error).__name__}: {error})."
        raise BadArgument("function", f"{problem} Write file.py:name or module:name.") from None
    if not callable(function):
        raise BadArgument("function", "names no function. Write file.py:name or module:name.")
    return function
