"""The values of numbers, dates and intervals as SQL writes them."""

import math
import re
from datetime import date, datetime, time, timedelta
from decimal import Decimal

from pystorm.sql import types
from pystorm.sql.dialects import Dialect
from pystorm.sql.errors import SqlError
from pystorm.sql.expr import Expr, literal
from pystorm.sql.types import SqlType

MONTHS_IN = {"YEAR": 12, "QUARTER": 3, "MONTH": 1}
MICROS_IN = {
    "WEEK": 604_800_000_000,
    "DAY": 86_400_000_000,
    "HOUR": 3_600_000_000,
    "MINUTE": 60_000_000,
    "SECOND": 1_000_000,
    "MILLISECOND": 1000,
    "MICROSECOND": 1,
}
_SUFFIXES = {"Y": types.TINYINT, "S": types.SMALLINT, "L": types.BIGINT}
_SPANS = ("YEAR MONTH", "DAY HOUR MINUTE SECOND")
_DATE = r"(\d{4})-(\d\d?)-(\d\d?)"
_TIME = r"(\d\d?):(\d\d?):(\d\d?)(?:\.(\d{1,9}))?"
_MOMENTS = {
    "DATE": (_DATE, date, "2020-07-09"),
    "TIME": (_TIME, time, "01:02:03"),
    "TIMESTAMP": (f"{_DATE}(?:[ T]{_TIME})?", datetime, "2020-07-09 01:02:03"),
}


def number_literal(text: str, dialect: Dialect) -> Expr:
    digits = text.rstrip("YSLBD")
    suffix = text[len(digits) :]
    if suffix == "D" or ("E" in digits and not suffix):
        if math.isinf(float(digits)):
            raise SqlError(f"{text} is too large for a DOUBLE.")
        return literal(float(digits))
    if len(digits) > 100 or abs(Decimal(digits).adjusted()) > 100:
        raise SqlError(f"This number has more than {types.MAX_PRECISION} digits.")
    whole = digits.lstrip("-").isdigit()
    if suffix in _SUFFIXES:
        if not (whole and fits(int(digits), _SUFFIXES[suffix])):
            raise SqlError(f"{digits} is not a {_SUFFIXES[suffix]}.")
        return literal(int(digits), _SUFFIXES[suffix])
    if dialect.is_hive and "." in digits and "E" not in digits:
        digits = digits.rstrip("0") + "0" * digits.rstrip("0").endswith(("-.", "."))
        digits = digits.removesuffix(".0") if digits.strip("-.0") else "0"
    return literal(int(digits) if whole and not suffix else Decimal(digits))


def fits(value: int, of: SqlType) -> bool:
    bound = 1 << (8 << list(types.INTEGER_DIGITS).index(of.kind)) - 1
    return -bound <= value < bound


def moment_literal(text: str, of: SqlType) -> Expr:
    pattern, build, example = _MOMENTS[of.kind]
    try:
        match = re.fullmatch(pattern, text.strip(), re.ASCII)
        if not match:
            raise ValueError(f"write it like '{example}'")
        parts = list(match.groups("0"))
        if of != types.DATE:
            parts[-1] = parts[-1].ljust(6, "0")[:6]
        return literal(build(*map(int, parts)))
    except ValueError as error:
        raise SqlError(f"{text!r} is not a {of}: {error}.") from None


def interval_literal(text: str, first: str, last: str) -> Expr:
    """`text` has a number for each unit from `first` to `last`, as in `1 02:03`."""
    units = [first]
    if last != first:
        span = next((re.search(f"{first}.*{last}", s) for s in _SPANS if first in s), None)
        if not span:
            raise SqlError(f"There is no interval from {first} to {last}.")
        units = span[0].split()
    fraction = r"(?:\.\d{1,9})?" * (last == "SECOND")
    pattern = "[-: ]".join([r"(\d{1,12})"] * (len(units) - 1) + [rf"(\d{{1,12}}{fraction})"])
    match = re.fullmatch(rf"\s*([-+]?){pattern}\s*", text, re.ASCII)
    if not match:
        raise SqlError(f"{text!r} is not an interval: expected a number for {', '.join(units)}.")
    sizes = MONTHS_IN if first in MONTHS_IN else MICROS_IN
    total = int(sum(Decimal(n) * sizes[u] for n, u in zip(match.groups()[1:], units, strict=True)))
    if total > 10_000 * (12 if sizes is MONTHS_IN else 366 * MICROS_IN["DAY"]):
        raise SqlError("An interval spans 10,000 years at most.")
    total *= -1 if match[1] == "-" else 1
    if sizes is MONTHS_IN:
        return literal(total, types.MONTHS)
    return literal(timedelta(microseconds=total))
