"""The way into a statement: word by word for DDL, and whole for the queries inside it."""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import pairwise
from typing import Any

from sqlglot import exp
from sqlglot.tokenizer_core import TokenType

from pystorm.sql.errors import SqlError
from pystorm.sql.operands import NAMES, Operands
from pystorm.sql.script import Statement

MAX_PARTS = 400
_CLAUSES = {"where": 0, "group": 1, "having": 2, "order": 3, "limit": 4, "offset": 4}


@dataclass(frozen=True)
class Query:
    """A parsed query or expression, ready to bind."""

    tree: exp.Expr
    statement: Statement
    # Every word that could name a column.
    names: tuple[str, ...] = ()


@dataclass(frozen=True)
class Source:
    """Where the WITH and the FROM before an INSERT start. Each branch reads them again."""

    definitions: int | None
    rows: int | None


class Cursor(Operands):
    _source: int | None = None
    _parts = 0

    def query(self, source: Source | None = None) -> Query:
        self._parts, self.mentioned, definitions = 0, [], []
        if source and source.definitions is not None:
            resume = self._index
            self._retreat(source.definitions)
            definitions = self._definitions()
            self._retreat(resume)
        self._source = source.rows if source else None
        tree = self._parse_select()
        tree = exp.With(this=tree, expressions=definitions) if definitions else tree
        return Query(tree, self.statement, tuple(self.mentioned))

    def source(self) -> Source:
        start = self._index
        definitions = start if self._definitions() else None
        if (rows := self._index if self.at("FROM") else None) is not None:
            self._from(exp.Select())
        return Source(definitions, rows)

    def scalar(self) -> Query:
        return Query(self.value(), self.statement)

    def _count_part(self) -> None:
        self._parts += 1
        if self._parts > MAX_PARTS:
            raise self.error(f"A query has {MAX_PARTS} SELECTs and tables at most.")

    def _parse_select(self, *args: Any, parse_set_operation: bool = True, **options: Any) -> Any:
        self._count_part()
        definitions = self._definitions()
        node = self.placed(self._select)
        if parse_set_operation:
            node = self._parse_set_operations(node) or node
        return exp.With(this=node, expressions=definitions) if definitions else node

    def _definitions(self) -> list[exp.Expr]:
        if self.at("WITH", "RECURSIVE"):
            raise self.error("WITH RECURSIVE is not supported.")
        return self.separated(self._definition) if self.accept("WITH") else []

    def _definition(self) -> exp.Expr:
        alias = self._alias(self.name())
        self.expect("AS")
        return exp.CTE(this=self._parse_wrapped(self._parse_select), alias=alias)

    def _select(self) -> exp.Expr:
        if self.at("("):
            return self._modified(exp.Subquery(this=self._parse_wrapped(self._parse_select)))
        if self.accept("VALUES"):
            rows = self.separated(self._row)
            return exp.Subquery(this=exp.Values(expressions=rows))
        select, hive = exp.Select(), self.statement.dialect.is_hive
        if (source := self._source) is not None:
            self._source, resume = None, self._index
            self._retreat(source)
            self._from(select)
            self._retreat(resume)
        elif hive and self.at("FROM"):
            self._from(select)
        if hive and (self.accept("MAP") or self.accept("REDUCE")):
            self._script(select, self.separated(self._item))
        elif hive and self.accept("SELECT", "TRANSFORM"):
            self._script(select, self.listed(self._item))
        else:
            self.expect("SELECT")
            if self.statement.dialect.is_storm:
                self.accept("STREAM")
            select.set("distinct", not self.accept("ALL") and self.accept("DISTINCT"))
            select.set("expressions", self.separated(self._item))
        if self.at("FROM") and not select.args.get("from_"):
            self._from(select)
        return self._modified(select)

    def _row(self) -> exp.Expr:
        self.accept("ROW")
        items = self.listed(self.value) if self.at("(") else [self.value()]
        return exp.Tuple(expressions=items)

    def _modified(self, node: exp.Expr) -> exp.Expr:
        self._parse_query_modifiers(node)
        # sqlglot takes the clauses in any order.
        written = [name for name in node.args if name in _CLAUSES]
        for first, second in pairwise(written):
            if _CLAUSES[first] > _CLAUSES[second]:
                raise (
                    node.args[second]
                    .meta["near"]
                    .error(f"{second.upper()} goes before {first.upper()}.")
                )
        return node

    def _parse_group(self, skip_group_by_token: bool = False) -> exp.Group:
        self.expect("GROUP BY")
        keys = [] if self.accept("(", ")") else self.separated(self.value)
        if self.peek() in ("WITH", "GROUPING", "SETS"):
            raise self.error("ROLLUP, CUBE and GROUPING SETS are not supported. Use UNION ALL.")
        return self.expression(exp.Group(expressions=keys))

    def _parse_ordered(self, parse_method: Any = None) -> exp.Ordered:
        """sqlglot's own would decide where NULLs go, which is for the session to say."""
        value = self.value()
        descending = not self.accept("ASC") and self.accept("DESC")
        side = self.accept("NULLS") and self.choice(("FIRST", "LAST"), "FIRST or LAST")
        return exp.Ordered(
            this=value, desc=descending, nulls_first=side == "FIRST" if side else None
        )

    _parse_ordered_with_all = _parse_ordered

    def _parse_cluster(self) -> exp.Cluster:
        self.expect("CLUSTER BY")
        return exp.Cluster(expressions=self.separated(self._parse_ordered))

    def _parse_field(self, *args: Any, **options: Any) -> exp.Expr:
        return self._parse_type()  # type: ignore[no-any-return]

    def _item(self) -> exp.Expr:
        if self.at("*"):
            star = self.placed(exp.Star)
            self._advance()
            return star
        value = self.value()
        if self.accept("AS") or self._curr.token_type in NAMES:
            value.meta["names"] = self.listed(self.name) if self.at("(") else [self.name()]
        return value

    def _script(self, select: exp.Select, items: list[exp.Expr]) -> None:
        def output() -> tuple[str, Any]:
            return self.name(), self.type() if self._curr.token_type == TokenType.VAR else None

        self._refuse_row_format()
        self.expect("USING")
        command, place, outputs = self.string(), self.place(), []
        if self.accept("AS"):
            outputs = self.listed(output) if self.at("(") else self.separated(output)
        if len({of is None for _, of in outputs}) > 1:
            raise place.error("Give a type to all of a script's columns, or to none.")
        self._refuse_row_format()
        select.set("expressions", items)
        select.meta["script"] = command, outputs

    def _refuse_row_format(self) -> None:
        if self.at("ROW", "FORMAT") or self.peek() in ("RECORDREADER", "RECORDWRITER"):
            raise self.error("ROW FORMAT is not supported here: scripts use tab-separated lines.")

    def _from(self, select: exp.Expr) -> None:
        self.expect("FROM")
        select.set("from_", self._joined())

    def _joined(self) -> exp.Expr:
        """A table, with the joins and lateral views that follow it as a left-deep tree."""
        node: exp.Expr = self._parse_table()
        while True:
            place = self.place()
            step = self._lateral_view() if self.at("LATERAL") else self._parse_join()
            if not step:
                return node
            step.meta.update(at=place, left=node)
            node = step

    def _parse_joins(self, alias_tokens: Any = None) -> Iterator[exp.Join]:
        """sqlglot's search for nested joins doubles its time with each JOIN that has no ON."""
        return iter(())

    def _parse_lateral(self) -> None:
        return None

    def _lateral_view(self) -> exp.Expr:
        self._count_part()
        self.expect("LATERAL", "VIEW")
        outer, call, name = self.accept("OUTER"), self.placed(self._function), self.name()
        columns = self.separated(self.name) if self.accept("AS") else []
        return exp.Lateral(this=call, outer=outer, alias=exp.TableAlias(this=name, columns=columns))

    def _parse_using_identifiers(self) -> list[Any]:
        return self.listed(self._parse_id_var)

    def _parse_table(self, *args: Any, **options: Any) -> Any:
        self._count_part()
        node = self.placed(self._table)
        if self.at("FOR", "SYSTEM_TIME"):
            raise self.error(
                "FOR SYSTEM_TIME is not supported. A plain JOIN looks up a finite table."
            )
        if self.peek() in ("TABLESAMPLE", "MATCH_RECOGNIZE", "PIVOT", "UNPIVOT", "FOR"):
            raise self.error(f"{self.peek()} is not supported after a table.")
        script = self.statement.dialect.is_hive and self.peek() in ("MAP", "REDUCE")
        if self.accept("AS") or (self._curr.token_type in NAMES and not script):
            node.set("alias", self._alias(self.name()))
        return node

    def _alias(self, name: str) -> exp.TableAlias:
        return exp.TableAlias(this=name, columns=self.listed(self.name) if self.at("(") else [])

    def _table(self) -> exp.Expr:
        if self.at("("):
            ahead = next(i for i in range(self._tokens_size + 1) if self.peek(i) != "(")
            if self.at_query(ahead) or self.peek(ahead) in ("MAP", "REDUCE"):
                return exp.Subquery(this=self._parse_wrapped(self._parse_select))
            return exp.Paren(this=self._parse_wrapped(self._joined))
        if self.accept("TABLE", "("):
            node = self._window_function()
            self.expect(")")
            return node
        if self.peek() in ("TUMBLE", "HOP", "SESSION") and self.peek(1) == "(":
            return self._window_function()
        if self.peek(1) == "(" and self.peek() not in ("UNNEST", "LATERAL"):
            raise SqlError("The only table functions are TUMBLE, HOP and SESSION.")
        if self.peek() in ("UNNEST", "LATERAL"):
            raise SqlError(f"{self.peek()} is not supported. Use flatten() or LATERAL VIEW.")
        return self._table_name()

    def _table_name(self) -> exp.Expr:
        if self._curr.token_type not in NAMES:
            raise self.unexpected("a table")
        return exp.Table(this=self.names())

    def _window_function(self) -> exp.Expr:
        kind = self.choice(("TUMBLE", "HOP", "SESSION"), "TUMBLE, HOP or SESSION")
        self.expect("(")
        if self.peek(1) == "=>":
            raise self.error(f"Give {kind} its arguments in order, without names.")
        self.accept("TABLE")
        rows = self.placed(self._table if self.at("(") else self._table_name)
        keys = []
        if self.accept("PARTITION BY"):
            keys = self.listed(self._parse_id_var) if self.at("(") else [self._parse_id_var()]
            while self.at(",") and self.peek(1) != "DESCRIPTOR" and self.accept(","):
                keys.append(self._parse_id_var())
        self.expect(",", "DESCRIPTOR", "(")
        time = self._parse_id_var()
        self.expect(")", ",")
        spans = self.separated(self.value)
        self.expect(")")
        return exp.TableFromRows(this=rows, kind=kind, time=time, keys=keys, spans=spans)
