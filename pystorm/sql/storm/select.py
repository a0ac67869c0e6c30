"""The stateless step: filters and expressions over Arrow batches, evaluated by DuckDB.

A row on which an expression fails is taken out, and its neighbours go on. The steps run just as
they are written, so which rows fail never depends on what else is in their batch.
"""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, field
from functools import cached_property
from time import monotonic
from typing import TYPE_CHECKING, Any, NamedTuple

import pyarrow as pa
import pyarrow.compute as pc

from pystorm.sql.errors import EvaluationError
from pystorm.sql.types import quote_name
from pystorm.topology.arrow_values import to_columns

if TYPE_CHECKING:
    from pystorm.sql.database import Database
    from pystorm.sql.storm.functions import PythonFunction

BadRow = tuple[Sequence[Any], str]
"""An input row's values, and what went wrong."""

_INPUT = "$input"
_AS_WRITTEN = "filter_pushdown,filter_pullup,unused_columns,reorder_filter"
# It takes a query to learn why a row has failed, so that is done for some each second.
_EXPLANATION_SECS, _EXPLAINED_AT_ONCE = 0.05, 100


class Expr(NamedTuple):
    sql: str
    """For DuckDB, over the quoted names of the input's columns."""
    text: str
    """What a dead letter calls it."""


class Select(NamedTuple):
    columns: Mapping[str, Expr]
    where: Sequence[Expr] = ()
    """Each is evaluated only for the rows that have passed those before it."""

    def sql(self, source: str) -> str:
        columns = ", ".join(f"{e.sql} AS {quote_name(name)}" for name, e in self.columns.items())
        if not self.where:
            return f"SELECT {columns} FROM {source}"
        *guards, condition = (each.sql for each in self.where)
        for guard in reversed(guards):
            condition = f"CASE WHEN {guard} THEN {condition} END"
        return f"SELECT {columns} FROM {source} WHERE {condition}"


@dataclass
class Environment:
    """What a task needs to evaluate a script's expressions."""

    functions: "list[PythonFunction]" = field(default_factory=list)


class Evaluator:
    def __init__(self, environment: Environment) -> None:
        self._stops: list[Exception] = []
        self._calls = [(each, each.prepare(self._stops)) for each in environment.functions]
        self._explained_until = 0.0
        self._opened = ExitStack()
        self.database = self._open(volatile=True)

    def close(self) -> None:
        self._opened.close()

    def _open(self, volatile: bool) -> "Database":
        from pystorm.sql.database import Database

        database = Database(threads=1, disabled_optimizers=_AS_WRITTEN)
        self._opened.callback(database.close)
        for function, call in self._calls:
            function.register(database.connection, call, volatile)
        return database

    @cached_property
    def _trying(self) -> "Database":
        """For TRY, which refuses a volatile function."""
        return self._open(volatile=False) if self._calls else self.database

    def run(self, selects: Sequence[Select], batch: Any) -> tuple[Any, list[BadRow]]:
        """The table that comes of a batch or a table, and the rows that were left out of it."""
        table = pa.table(batch)
        try:
            return self._chain(selects, table), []
        except EvaluationError:
            return self._carefully(selects, table)

    def _chain(self, selects: Sequence[Select], table: Any) -> Any:
        source = quote_name(_INPUT)
        sql = None
        for select in selects:
            if sql is None and (picked := _picked(select, table)) is not None:
                table = picked
            else:
                sql = select.sql(f"({sql})" if sql else source)
        # DuckDB would rename columns that differ only in case.
        return self._query(sql, table).rename_columns(list(selects[-1].columns)) if sql else table

    def _query(self, sql: str, table: Any, trying: bool = False) -> Any:
        with self.raising_outages():
            return (self._trying if trying else self.database).again(sql, _INPUT, table)

    @contextmanager
    def raising_outages(self) -> Iterator[None]:
        """DuckDB would make a NULL, or a row's fault, of a function's lost connection."""
        try:
            yield
        finally:
            if self._stops:
                outage, self._stops[:] = self._stops[0], []
                raise outage

    def _carefully(self, selects: Sequence[Select], given: Any) -> tuple[Any, list[BadRow]]:
        table, origins = given, pa.array(range(len(given)), pa.int32())
        reasons: dict[int, str] = {}

        def sift(expr: Expr, condition: bool = False) -> None:
            nonlocal table, origins
            keep = self._outcomes(f"({expr.sql}) IS TRUE" if condition else expr.sql, table)
            failed = keep.is_null()
            places = pc.indices_nonzero(failed).to_pylist()
            for at, origin in zip(places, origins.filter(failed).to_pylist(), strict=True):
                why = self._why(expr, table, at)
                reasons[origin] = f"{expr.text} fails{f': {why}' if why else ' on this row.'}"
            keep = pc.struct_field(keep, 0) if condition else keep.is_valid()
            table, origins = table.filter(keep), origins.filter(keep)

        for select in selects:
            for condition in select.where:
                sift(condition, condition=True)
            projection = [select._replace(where=())]
            try:
                table = self._chain(projection, table)
            except EvaluationError:
                plain = _places(table)
                for expr in select.columns.values():
                    if expr.sql not in plain:
                        sift(expr)
                table = self._chain(projection, table)
        rows = sorted(reasons)
        values = zip(*to_columns(given.take(pa.array(rows, pa.int32()))), strict=True)
        return table, list(zip(values, map(reasons.get, rows), strict=True))  # type: ignore[arg-type]

    def _outcomes(self, sql: str, table: Any) -> Any:
        """Each row's value in a struct, which is NULL where the expression fails."""
        value, source = f"struct_pack(v := {sql})", quote_name(_INPUT)

        def halving(rows: Any) -> list[Any]:
            with suppress(EvaluationError):
                return self._query(f"SELECT {value} FROM {source}", rows)[0].chunks  # type: ignore[no-any-return]
            half = len(rows) // 2
            return halving(rows[:half]) + halving(rows[half:]) if half else [pa.nulls(1)]

        with suppress(EvaluationError):
            query = f"SELECT TRY({value}) FROM {source}"
            return self._query(query, table, trying=True)[0].combine_chunks()
        # It has RAND(), or an error that TRY lets through.
        parts = halving(table) if len(table) else []
        usual = pa.struct([("v", pa.bool_())])
        kind = next((each.type for each in parts if each.type != pa.null()), usual)
        return pa.chunked_array([each.cast(kind) for each in parts], kind).combine_chunks()

    def _why(self, expr: Expr, table: Any, at: int) -> str:
        now = monotonic()
        if self._explained_until > now + _EXPLAINED_AT_ONCE * _EXPLANATION_SECS:
            return ""
        self._explained_until = max(self._explained_until, now) + _EXPLANATION_SECS
        try:
            self._query(f"SELECT {expr.sql} FROM {quote_name(_INPUT)}", table.slice(at, 1))
        except EvaluationError as error:
            return str(error)
        return ""


def _places(table: Any) -> dict[str, int]:
    """Of its columns, by the SQL that names them. The planner's own names have no quotes."""
    names = table.column_names
    bare = {name: at for at, name in enumerate(names) if name[0] == "c" and name[1:].isdigit()}
    return {quote_name(name): at for at, name in enumerate(names)} | bare


def _picked(select: Select, table: Any) -> Any:
    """If it only chooses and renames columns, which needs no query."""
    places = _places(table)
    chosen = [places.get(expr.sql) for expr in select.columns.values()]
    if select.where or None in chosen:
        return None
    return table.select(chosen).rename_columns(list(select.columns))
