"""A call with OVER: its partitions, their order and its frame."""

import math

from sqlglot import exp

from pystorm.sql.errors import SqlError
from pystorm.sql.expr import Expr, slots
from pystorm.sql.plan import AggregateCall, SortKey
from pystorm.sql.trees import only

_SIDES = {"PRECEDING": -1, "FOLLOWING": 1}


def over(
    function: AggregateCall, keys: list[Expr], order: list[SortKey], frame: exp.Expr | None
) -> Expr:
    first = len(function.args) + bool(function.filter)
    clauses = [f"PARTITION BY {slots(len(keys), first)}"] if keys else []
    if order:
        sorts = (f"${i} {key.order}" for i, key in enumerate(order, first + len(keys)))
        clauses.append(f"ORDER BY {', '.join(sorts)}")
    if frame:
        only(frame, "kind", "start", "start_side", "end", "end_side")
        (start, opens), (end, closes) = (_end(frame, name, order) for name in ("start", "end"))
        if opens > closes or opens == math.inf or closes == -math.inf:
            raise SqlError("This frame ends before it starts.")
        clauses.append(f"{frame.args['kind'].upper()} BETWEEN {start} AND {end}")
    operands = *keys, *(key.value for key in order)
    return function.expression("over", f" OVER ({' '.join(clauses)})", *operands)


def _end(frame: exp.Expr, name: str, order: list[SortKey]) -> tuple[str, float]:
    """One end's SQL, and a number that is less the earlier that end lies."""
    bound = frame.args.get(name) or "CURRENT ROW"
    side = str(frame.args.get(f"{name}_side") or "").upper()
    if (bound == "CURRENT ROW") == (side in _SIDES):
        raise SqlError("A frame's end is CURRENT ROW, or else PRECEDING or FOLLOWING it.")
    if isinstance(bound, str):
        return f"{bound} {side}", _SIDES[side] * math.inf if side else 0
    size: Expr | None = bound.meta.get("value")
    if not size or size.value is None or not _measures(size, frame.args["kind"].upper(), order):
        raise SqlError("A frame reaches a literal number of rows, or a range of its one sort key.")
    return f"{size.sql} {side}", _SIDES[side]


def _measures(size: Expr, kind: str, order: list[SortKey]) -> bool:
    if not (size.type.is_integer or size.type.is_interval) or size.value < size.value * 0:
        return False
    if kind != "RANGE":
        return size.type.is_integer
    keys = [key.value.type for key in order]
    return len(keys) == 1 and (keys[0].is_numeric if size.type.is_integer else keys[0].is_dated)
