"""Writes a plan as one DuckDB query."""

from collections.abc import Callable, Iterable
from dataclasses import replace as changed
from datetime import timedelta

from pystorm.sql import plan as p
from pystorm.sql.errors import SqlError
from pystorm.sql.expr import Column, Expr, call, conjunction, conjuncts, raw, slots
from pystorm.sql.types import BOOLEAN

Replace = Callable[[p.Plan], str | None]


def to_sql(plan: p.Plan, replace: Replace | None = None) -> str:
    """A SELECT whose columns are the plan's, named by id.

    `replace` may give, for any step, what a FROM clause should read in its place.
    """
    return _Writer(replace or (lambda _: None)).query(plan)


def elements(array: Expr, outer: bool) -> Expr:
    """An item of a select list that gives a row for each element; if `outer`, at least one."""
    template = "CASE WHEN len($0) > 0 THEN $0 ELSE [NULL] END" if outer else "$0"
    return call("unnest", array.type, "unnest($0)", call("outer", array.type, template, array))


def _ids(columns: Iterable[Column], *more: str) -> str:
    return ", ".join([*(column.id for column in columns), *more]) or "TRUE AS present"


def _named(values: Iterable[str], columns: Iterable[Column]) -> list[str]:
    return [f"{sql} AS {column.id}" for sql, column in zip(values, columns, strict=True)]


def _micros(span: timedelta) -> int:
    return span // timedelta(microseconds=1)


class _Writer:
    def __init__(self, replace: Replace) -> None:
        self._replace = replace

    def query(self, step: p.Plan) -> str:
        given = self._replace(step)
        return f"SELECT {_ids(step.columns)} FROM {given}" if given else self._select(step)

    def _relation(self, step: p.Plan) -> str:
        return self._replace(step) or f"({self._select(step)})"

    def _sql(self, expression: Expr) -> str:
        def written(part: Expr) -> Expr | None:
            if "subquery" not in part.ops:
                return part
            if part.op != "subquery":
                return None
            # The first argument is the sub-query's SQL, with none of its steps replaced.
            query = raw(self.query(part.value), part.type)
            return changed(part, args=(query, *(arg.rewrite(written) for arg in part.args[1:])))

        return expression.rewrite(written).sql

    def _select(self, step: p.Plan) -> str:
        if isinstance(step, p.Scan):
            return step.select_from(step.table.sql)[1:-1]
        match step:
            case p.Values(rows, columns):
                if not columns:
                    return f"SELECT TRUE AS present FROM range({len(rows)})"
                listed = ", ".join(f"({', '.join(map(self._sql, row))})" for row in rows)
                return f"SELECT * FROM (VALUES {listed}) AS listed({_ids(columns)})"
            case p.Project(source, expressions, columns):
                items = _named(map(self._sql, expressions), columns)
                return f"SELECT {_ids((), *items)} FROM {self._relation(source)}"
            case p.Aggregate(source, keys, calls, columns):
                values = [*keys, *(aggregate.expression() for aggregate in calls)]
                items = _named(map(self._sql, values), columns)
                positions = ", ".join(str(i + 1) for i in range(len(keys))) or "()"
                return (
                    f"SELECT {_ids((), *items)} FROM {self._relation(source)} GROUP BY {positions}"
                )
            case p.SetOperation(left, right, kind, columns):
                both = f"({self.query(left)}) {kind} ({self.query(right)})"
                items = _named((column.id for column in left.columns), columns)
                return f"SELECT {_ids((), *items)} FROM ({both})"
            case p.Unnest(source, arrays, outer, added):
                items = _named((self._sql(elements(a, outer)) for a in arrays), added)
                return f"SELECT {_ids(source.columns, *items)} FROM {self._relation(source)}"
            case p.Windowed():
                return self._windowed(step)
        return f"SELECT {_ids(step.columns)} FROM {self._clauses(step)}"

    def _clauses(self, step: p.Plan) -> str:
        match step:
            case p.Filter(source, condition):
                return f"{self._relation(source)} WHERE {self._condition(condition, source)}"
            case p.Join(left, right, kind, condition):
                return (
                    f"{self._relation(left)} {kind.upper()} JOIN {self._relation(right)} "
                    f"ON {self._condition(condition, step)}"
                )
            case p.Sort(source, keys):
                order = ", ".join(f"{self._sql(key.value)} {key.order}" for key in keys)
                return f"{self._relation(source)} ORDER BY {order}"
            case p.Limit(source, count, offset):
                limit = "" if count is None else f" LIMIT {count}"
                return f"{self._relation(source)}{limit} OFFSET {offset}"
        raise SqlError("A script's output cannot be used here.")

    def _condition(self, condition: Expr, source: p.Plan) -> str:
        """Conjuncts that can fail go last, in their order, where DuckDB leaves them.

        It would move them below a join or a sub-query, so guards of those kinds are repeated.
        """
        parts = conjuncts(condition)
        free = [part for part in parts if not part.fails or _joins(part, source)]
        guarded = [part for part in parts if part.fails and not _joins(part, source)]
        if guarded:
            joined = isinstance(source, p.Join)
            guards = [g for g in free if (joined or "subquery" in g.ops) and not g.volatile]
            *before, last = guards + guarded
            whens = "".join(f"WHEN ${i} IS NOT TRUE THEN FALSE " for i in range(len(before)))
            template = f"CASE {whens}ELSE ${len(before)} END" if before else "$0"
            free.append(call("guard", BOOLEAN, template, *before, last))
        if not free:
            return conjunction([]).sql
        return self._sql(call("and", BOOLEAN, slots(len(free), 0, " AND "), *free))

    def _windowed(self, step: p.Windowed) -> str:
        time, start, end, size = step.time.id, step.start.id, step.end.id, _micros(step.size)
        rows = f"{self._relation(step.input)} WHERE {time} IS NOT NULL"
        kept = _ids(step.input.columns)
        if step.kind == "SESSION":
            keys = _ids(step.partition) if step.partition else "TRUE"
            over = f"OVER (PARTITION BY {keys} ORDER BY {time})"
            gap = f"to_microseconds({size})"
            opens = f"SELECT *, {time} > lag({time}) {over} + {gap} AS opens FROM {rows}"
            runs = f"SELECT *, count(*) FILTER (opens) {over} AS run FROM ({opens})"
            return (
                f"SELECT {kept}, min({time}) OVER one AS {start}, max({time}) OVER one + {gap} "
                f"AS {end} FROM ({runs}) WINDOW one AS (PARTITION BY {keys}, run)"
            )
        slide, at = _micros(step.slide), f"epoch_us({time})"
        first = f"{at} - (({at} - {_micros(step.offset)}) % {slide} + {slide}) % {slide}"
        if step.kind == "HOP":
            first = f"unnest(range({first}, {at} - {size}, -{slide}))"
        return (
            f"SELECT {kept}, make_timestamp(first) AS {start}, make_timestamp(first + {size}) "
            f"AS {end} FROM (SELECT *, {first} AS first FROM {rows})"
        )


def _joins(part: Expr, source: p.Plan) -> bool:
    """Whether this is an equality that a hash join below can use, if it stays in sight."""
    if not isinstance(source, p.Join):
        return False
    if part.op != "=" or not all(side.columns for side in part.args):
        return False
    right = set(source.right.columns)
    if not part.columns & right:
        return _joins(part, source.left)
    return sum(side.columns <= right for side in part.args) == 1
