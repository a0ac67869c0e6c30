"""Numbers and times as people read them, and the geometry of charts."""

import json
import math
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from datetime import UTC, datetime
from itertools import pairwise
from unicodedata import east_asian_width

NOTHING = "\N{EN DASH}"
_SPANS = (60, 300, 900, 1800, 3600)
_GAP_FACTOR = 3
_BUNDLE_FOLDER = re.compile(r'(?m)(^|File ")/[^"\n]*/code/[0-9a-f]{64}/project/')


def amount(value: float | None) -> str:
    """Three digits, as in 12.3k."""
    if value is None:
        return NOTHING
    if 0 < abs(value) < 1 or not math.isfinite(value):
        return f"{value:.2g}"
    for suffix in ("", "k", "M", "G", "T"):
        if abs(value) < 999.5 or suffix == "T":
            break
        value /= 1000
    return f"{value:.3g}{suffix}"


def count(value: float | None) -> str:
    return NOTHING if value is None else f"{value:,.0f}"


def rate(value: float | None) -> str:
    return NOTHING if value is None else f"{amount(value)}/s"


def percent(share: float | None) -> str:
    return NOTHING if share is None else f"{share:.0%}"


def size(value: float | None) -> str:
    if value is None:
        return NOTHING
    digits = (text := amount(value)).rstrip("kMGT")
    return f"{digits} {text[len(digits) :]}B"


def duration(secs: float | None) -> str:
    if secs is None:
        return NOTHING
    for large, large_secs, small, small_secs in (
        ("d", 86_400, "h", 3600),
        ("h", 3600, "min", 60),
        ("min", 60, "s", 1),
    ):
        if secs >= large_secs:
            rest = secs % large_secs // small_secs
            return f"{secs // large_secs:.0f} {large}" + f" {rest:.0f} {small}" * bool(rest)
    if 0 < secs < 0.9995:
        return f"{secs * 1e3:.3g} ms" if secs >= 0.9995e-3 else f"{amount(secs * 1e6)} µs"
    return f"{secs:.3g} s"


def moment(at: float | None) -> str:
    if at is None:
        return NOTHING
    try:
        return datetime.fromtimestamp(at, UTC).strftime("%Y-%m-%d %H:%M:%S UTC")
    except (ValueError, OverflowError, OSError):  # An event time is whatever the data says.
        return f"{at:g}"


def plural(number: int, noun: str, many: str = "") -> str:
    return f"{number:,} {noun if number == 1 else many or noun + 's'}"


def shorten(text: str, most: int) -> str:
    """Keeps both ends, as names often differ only in their last letters."""
    if len(text) <= most:
        return text
    return f"{text[: most - most // 3 - 1]}…{text[-(most // 3) :]}"


def narrow(text: str, most: int) -> str:
    """About as wide as `most` small letters. A drawing's text does not wrap."""

    def width(shown: str) -> float:
        return sum(1.6 if east_asian_width(c) in "WF" else 1 + c.isupper() / 3 for c in shown)

    options = (shorten(text, length) for length in range(most, 0, -1))
    return next(each for each in options if width(each) <= most)


def project_paths(text: str) -> str:
    """The folder that a supervisor unpacks to would push a file's name and line out of sight."""
    return _BUNDLE_FOLDER.sub(r"\1", text)


@dataclass(frozen=True)
class Line:
    name: str
    latest: str
    path: str
    """In a box of 1000 by 100."""


@dataclass(frozen=True)
class Chart:
    title: str
    lines: list[Line]
    marks: tuple[str, str]
    """The values at the top and halfway up."""
    span: str


def chart(
    title: str,
    times: Sequence[float],
    series: Mapping[str, Sequence[float | None]],
    show: Callable[[float | None], str],
    now: float,
) -> Chart:
    """A line breaks where nothing was measured."""
    span = next((each for each in _SPANS if not times or now - times[0] <= each), _SPANS[-1])
    known = [value for values in series.values() for value in values if value is not None]
    top = _round_up(max(known, default=0) or 1)
    steps = sorted(later - earlier for earlier, later in pairwise(times))
    longest_step = _GAP_FACTOR * steps[len(steps) // 2] if steps else 0
    lines = []
    for name, values in series.items():
        path, last = [], -math.inf
        for at, value in zip(times, values, strict=True):
            if value is None or at < now - span:
                last = -math.inf
                continue
            point = f"{1000 - (now - at) / span * 1000:.0f},{100 - value / top * 100:.1f}"
            path.append(f"L{point}" if at - last <= longest_step else f"M{point}h0")
            last = at
        if path:
            lines.append(Line(name, show(values[-1]), "".join(path)))
    return Chart(title, lines, (show(top), show(top / 2)), duration(span))


def _round_up(value: float) -> float:
    unit = 10.0 ** math.floor(math.log10(value))
    return next(step * unit for step in (1, 2, 3, 4, 6, 8, 10, 20) if step * unit >= value)


FILTERS: dict[str, Callable[..., str]] = {
    "amount": amount,
    "exact": count,
    "rate": rate,
    "percent": percent,
    "size": size,
    "times": lambda value: NOTHING if value is None else f"{value:.1f}\N{MULTIPLICATION SIGN}",
    "duration": duration,
    "moment": moment,
    "plural": plural,
    "shorten": shorten,
    "narrow": narrow,
    "paths": project_paths,
    "json": lambda value: json.dumps(value, ensure_ascii=False, default=str),
    # Live updates know a row by its id, in which there may be no space.
    "key": lambda value: str(value).encode(errors="replace").hex(),
}
