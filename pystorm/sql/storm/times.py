"""What the compiler knows of a column of times: when the watermark shows it to be complete."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from datetime import timedelta
from math import gcd

from pystorm.sql.expr import Column, Expr, call, raw, ref
from pystorm.sql.types import BIGINT


@dataclass(frozen=True)
class Time:
    """Every row up to the value t has come once the watermark is at `t + slack`, in microseconds.

    A column that is not `timed` has no watermark, and is complete at the end of the input.
    """

    slack: int = 1
    timed: bool = True
    window: str | None = None
    """For the bounds of a window: a name that they share."""
    grain: int = 1
    """All values are multiples of this."""

    def later(self, delay: int) -> "Time":
        return replace(self, slack=self.slack + delay)

    def due(self, column: Column, delay: int = 0) -> Expr:
        return call("due", BIGINT, f"(epoch_us($0) + {self.slack + delay})", ref(column))


Times = Mapping[Column, Time]


def micros(span: timedelta) -> int:
    return span // timedelta(microseconds=1)


def constant(due: int) -> Expr:
    return raw(f"CAST({due} AS BIGINT)", BIGINT)


def shifted(expression: Expr) -> tuple[Column, int] | None:
    """The column and the microseconds added to it, if the expression is no more than that."""
    if expression.op == "column":
        return expression.value, 0
    if expression.op not in ("+", "-") or len(expression.args) != 2:
        return None
    time, span = expression.args
    if expression.op == "+" and isinstance(time.value, timedelta):
        time, span = span, time
    if not isinstance(span.value, timedelta) or not (found := shifted(time)):
        return None
    return found[0], found[1] + micros(span.value) * (1 if expression.op == "+" else -1)


def time_of(expression: Expr, times: Times) -> Time | None:
    if not (found := shifted(expression)) or not (time := times.get(found[0])):
        return None
    return replace(time, slack=time.slack - found[1], grain=gcd(time.grain, found[1]))


def common(left: Time, right: Time) -> Time:
    """Of a column that has the values of both."""
    window = f"{left.window}|{right.window}" if left.window and right.window else None
    slack, grain = max(left.slack, right.slack), gcd(left.grain, right.grain)
    return Time(slack, left.timed and right.timed, window, grain)
