"""Turns a parsed query into a plan: finds its tables, joins them and checks every name."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from datetime import timedelta

from sqlglot import exp

from pystorm.sql import plan as p
from pystorm.sql import types as t
from pystorm.sql.analysis import prune
from pystorm.sql.casts import unify
from pystorm.sql.clauses import Relation, Select
from pystorm.sql.cursor import Query
from pystorm.sql.errors import SqlError
from pystorm.sql.expr import Column, Expr, conjunction, literal, ref
from pystorm.sql.expressions import Context, Expressions, Functions
from pystorm.sql.functions import apply
from pystorm.sql.functions.nested import GENERATORS
from pystorm.sql.scope import Entry, Scope
from pystorm.sql.trees import only, place_of
from pystorm.topology.errors import did_you_mean

# Views and WITH queries count each time that they are used.
MAX_RELATIONS = 1000
MAX_WINDOWS_PER_ROW = 10_000


@dataclass(frozen=True)
class View:
    query: Query
    names: Sequence[str] = ()


Tables = Callable[[tuple[str, ...]], p.Table | View]


@dataclass(frozen=True)
class _Frame:
    """What surrounds a query: the WITH queries in reach, and an outer SELECT's columns."""

    definitions: Mapping[str, tuple[exp.Expr, "_Frame"]]
    outer: Scope | None = None


def bind(query: Query, tables: Tables, functions: Functions | None = None) -> p.Plan:
    binder = _Binder(query, tables, functions or {})
    with place_of(query.tree):
        return binder.result(query.tree, _Frame({}))


def bind_expression(
    query: Query, columns: Iterable[Column], functions: Functions | None = None
) -> Expr:
    def refuse(node: exp.Expr, _: Scope) -> p.Plan:
        raise SqlError("A sub-query is not allowed here.")

    context = Context(query.statement.dialect, functions or {})
    scope = Scope(context.dialect, (Entry((), column.name, ref(column)) for column in columns))
    return Expressions(context, scope, refuse).bind(query.tree)


class _Binder:
    def __init__(self, query: Query, tables: Tables, functions: Functions) -> None:
        self._dialect, self._tables, self._mentioned = query.statement.dialect, tables, query.names
        self._context = Context(self._dialect, functions)
        self._relations = 0

    def result(self, node: exp.Expr, frame: _Frame) -> p.Plan:
        relation = self._query(node, frame)
        names = [entry.name for entry in relation.visible]
        if self._dialect.is_drill:
            names = _distinct_names(names)
        plan = relation.plan
        if names != [column.name for column in plan.columns]:
            plan = self._project(plan, names, [entry.value for entry in relation.visible])
        return prune(plan, set(plan.columns))

    def _project(self, plan: p.Plan, names: Sequence[str], values: Sequence[Expr]) -> p.Plan:
        columns = (self._context.column(n, v.type) for n, v in zip(names, values, strict=True))
        return p.Project(plan, tuple(values), tuple(columns), at=plan.at)

    def _expressions(self, entries: list[Entry], frame: _Frame) -> Expressions:
        scope = Scope(self._dialect, entries, frame.outer)
        return Expressions(
            self._context, scope, lambda node, outer: self.result(node, replace(frame, outer=outer))
        )

    def _query(self, node: exp.Expr, frame: _Frame) -> Relation:
        self._relations += 1
        if self._relations > MAX_RELATIONS:
            raise SqlError(
                f"With its views written out, the statement has over {MAX_RELATIONS:,} queries."
            )
        if isinstance(node, exp.With):
            for definition in node.expressions:
                name = self._dialect.key(definition.args["alias"].this)
                frame = replace(frame, definitions={**frame.definitions, name: (definition, frame)})
            return self._query(node.this, frame)
        if isinstance(node, exp.Values):
            return self._values(node, frame)
        if isinstance(node, exp.Select):
            source = self._from(node.args.get("from_"), frame)
            items = node.expressions
        else:
            combined = isinstance(node, exp.SetOperation)
            source = self._set_operation(node, frame) if combined else self._query(node.this, frame)
            clauses = {
                k: v
                for k, v in node.args.items()
                if k not in ("this", "expression", "distinct", "alias") and v
            }
            if not clauses:
                return source
            star, at = exp.Star(), place_of(node)
            node, items = exp.Select(), [star]
            node.args.update(clauses)
            node.meta["at"] = star.meta["at"] = at
        return Select(node, source.plan, self._expressions(source.entries, frame)).bind(items)

    def _values(self, node: exp.Expr, frame: _Frame) -> Relation:
        bound = self._expressions([], frame)
        rows = [[bound.bind(item) for item in row.expressions] for row in node.expressions]
        for row, written in zip(rows, node.expressions, strict=True):
            if len(row) != len(rows[0]):
                raise place_of(written).error(
                    f"This row has {len(row)} values, not {len(rows[0])}."
                )
        with place_of(node):
            values = [unify(column, self._dialect) for column in zip(*rows, strict=True)]
        prefix = self._dialect.unnamed_prefix
        columns = (self._context.column(f"{prefix}{i}", v[0].type) for i, v in enumerate(values))
        return _whole(p.Values(tuple(zip(*values, strict=True)), tuple(columns), at=place_of(node)))

    def _set_operation(self, node: exp.Expr, frame: _Frame) -> Relation:
        kind = node.key.upper() + " ALL" * (not node.args["distinct"])
        sides = [self._query(side, frame) for side in (node.this, node.expression)]
        with (at := place_of(node.expression)):
            left, right = ([entry.value for entry in side.visible] for side in sides)
            if len(left) != len(right):
                raise SqlError(f"{kind} has {len(left)} columns on one side and {len(right)} here.")
            pairs = [unify(pair, self._dialect) for pair in zip(left, right, strict=True)]
        names = [entry.name for entry in sides[0].visible]
        first, second = (
            self._project(side.plan, names, values)
            for side, values in zip(sides, zip(*pairs, strict=True), strict=True)
        )
        columns = (
            self._context.column(n, pair[0].type) for n, pair in zip(names, pairs, strict=True)
        )
        return _whole(p.SetOperation(first, second, kind, tuple(columns), at=at))

    def _from(self, node: exp.Expr | None, frame: _Frame) -> Relation:
        if node is None:
            return Relation(p.Values(((),)), [])
        with place_of(node):
            if isinstance(node, exp.Join):
                return self._join(self._from(node.meta["left"], frame), node, frame)
            if isinstance(node, exp.Lateral):
                return self._lateral(self._from(node.meta["left"], frame), node, frame)
            if isinstance(node, exp.Table):
                relation = self._table(node, frame)
            elif isinstance(node, exp.Paren):
                relation = self._from(node.this, frame)
            elif isinstance(node, exp.TableFromRows):
                relation = self._windowed(node, frame)
            else:
                relation = self._query(node.this, frame)
            alias = node.args.get("alias")
            return _renamed(relation, (alias.this,), alias.args["columns"]) if alias else relation

    def _table(self, node: exp.Expr, frame: _Frame) -> Relation:
        path: tuple[str, ...] = node.this
        if len(path) == 1 and (known := frame.definitions.get(self._dialect.key(path[0]))):
            definition, around = known
            names = definition.args["alias"].args["columns"]
            return _renamed(self._query(definition.this, around), path, names)
        try:
            table = self._tables(path)
        except SqlError as error:
            hint = did_you_mean(self._dialect.key(path[-1]), frame.definitions)
            if not hint or "Did you mean" in error.message:
                raise
            raise SqlError(error.message + hint) from None
        if isinstance(table, View):
            return _renamed(self._query(table.query.tree, _Frame({})), path, table.names)
        fields = (*table.fields, *self._assumed(table))
        columns = tuple(self._context.column(field.name, field.type) for field in fields)
        entries = [
            Entry(path, column.name, ref(column), assumed=i >= len(table.fields))
            for i, column in enumerate(columns)
        ]
        return Relation(p.Scan(table, fields, columns, at=place_of(node)), entries)

    def _assumed(self, table: p.Table) -> list[p.Field]:
        """Each name in the statement may be a field of an open table."""
        if not table.open:
            return []
        key = self._dialect.key
        names = {key(name): name for name in reversed(self._mentioned)}
        for field in table.fields:
            names.pop(key(field.name), None)
        return [p.Field(name, t.NULL, "NULL") for name in reversed(names.values())]

    def _join(self, left: Relation, node: exp.Expr, frame: _Frame) -> Relation:
        only(node, "this", "on", "using", "side", "kind", "method")
        right = self._from(node.this, frame)
        side, kind = (str(node.args.get(name) or "").lower() for name in ("side", "kind"))
        if (
            (kind in ("semi", "anti") and side not in ("", "left"))
            or (kind in ("inner", "cross") and side)
            or (kind == "outer" and not side)
        ):
            raise SqlError(f"{side.upper()} {kind.upper()} JOIN is not supported.".strip())
        kind = kind if kind in ("semi", "anti") else side or "inner"
        key = self._dialect.key
        tables = [{tuple(map(key, e.table)) for e in s.entries if e.table} for s in (left, right)]
        for table in tables[0] & tables[1]:
            raise place_of(node.this).error(f"{table[-1]!r} is in FROM twice. Rename one with AS.")
        entries = left.entries + right.entries
        names = [name.name for name in node.args.get("using") or ()]
        if node.args.get("method"):
            theirs = {key(entry.name) for entry in right.visible}
            names = [e.name for e in left.visible if key(e.name) in theirs and not e.merged]
        if on := node.args.get("on"):
            condition = self._expressions(entries, frame).condition(on, "ON")
        elif names or kind == "inner":
            condition, entries = self._using(left, right, names, kind)
        else:
            raise SqlError(f"{kind.upper()} JOIN needs ON or USING.")
        plan = p.Join(left.plan, right.plan, kind, condition, at=place_of(node))
        return Relation(plan, left.entries if kind in ("semi", "anti") else entries)

    def _using(
        self, left: Relation, right: Relation, names: list[str], kind: str
    ) -> tuple[Expr, list[Entry]]:
        scopes = [Scope(self._dialect, side.entries) for side in (left, right)]
        pairs = [[scope.resolve([name])[0] for scope in scopes] for name in names]
        shared, used = [], [entry for pair in pairs for entry in pair]
        for a, b in pairs:
            value = b.value if kind == "right" else a.value
            if kind == "full":
                value = apply("COALESCE", self._dialect, a.value, b.value)
            shared.append(Entry((), a.name, value))
        others = [replace(e, merged=True) if e in used else e for e in left.entries + right.entries]
        equal = conjunction(apply("=", self._dialect, a.value, b.value) for a, b in pairs)
        return equal, shared + others

    def _lateral(self, left: Relation, node: exp.Expr, frame: _Frame) -> Relation:
        call, alias = node.this, node.args["alias"]
        if not isinstance(call, exp.Anonymous) or call.name not in GENERATORS:
            raise SqlError("LATERAL VIEW takes explode(...) or posexplode(...).")
        bound = self._expressions(left.entries, frame)
        with bound.within("LATERAL VIEW", "generator"), place_of(call):
            columns = bound.generate(call)
        plan = left.plan
        for added in bound.generated:
            arrays, new = zip(*added, strict=True)
            plan = p.Unnest(plan, arrays, node.args["outer"], new, at=place_of(node))
        entries = [Entry((), column.name, ref(column)) for column in columns]
        view = _renamed(Relation(plan, entries), (alias.this,), alias.args["columns"])
        return Relation(plan, left.entries + view.entries)

    def _windowed(self, node: exp.Expr, frame: _Frame) -> Relation:
        source, kind = self._from(node.this, frame), node.args["kind"]
        bound = self._expressions(source.entries, frame)

        def column(name: exp.Expr) -> Column:
            with place_of(name):
                value = bound.scope.resolve([name.name])[0].value
            return value.value  # type: ignore[no-any-return]

        time, keys = column(node.args["time"]), tuple(map(column, node.args["keys"]))
        if time.type != t.TIMESTAMP:
            raise place_of(node.args["time"]).error(
                f"{time.name} must be a TIMESTAMP, not {time.type}."
            )
        if keys and kind != "SESSION":
            raise SqlError(f"{kind} takes no PARTITION BY. Add the keys to GROUP BY.")
        size, slide, offset = _spans(kind, [bound.bind(span).value for span in node.args["spans"]])
        names = [self._dialect.fold(f"window_{name}", False) for name in ("start", "end", "time")]
        start, end = (self._context.column(name, t.TIMESTAMP) for name in names[:2])
        last = apply("-", self._dialect, ref(end), literal(timedelta(milliseconds=1)))
        plan = p.Windowed(
            source.plan, kind, time, size, slide, offset, keys, start, end, at=place_of(node)
        )
        table = source.entries[0].table
        added = [
            Entry(table, n, v) for n, v in zip(names, (ref(start), ref(end), last), strict=True)
        ]
        # A window over windows replaces their bounds.
        return Relation(plan, [e for e in source.entries if e.name not in names] + added)


def _spans(kind: str, given: list[object]) -> tuple[timedelta, timedelta, timedelta]:
    """A window's size, slide and offset."""
    usage = {"TUMBLE": "size[, offset]", "HOP": "slide, size[, offset]", "SESSION": "gap"}[kind]
    spans, required = [s for s in given if isinstance(s, timedelta)], 1 + (kind == "HOP")
    if spans != given or not required <= len(spans) <= required + (kind != "SESSION"):
        raise SqlError(f"{kind} ends with {usage}, each written like INTERVAL '10' SECOND.")
    slide, size, offset = spans[0], spans[required - 1], [*spans, timedelta()][required]
    if min(slide, size) <= timedelta() or size > slide * MAX_WINDOWS_PER_ROW:
        raise SqlError(
            f"{kind} needs positive intervals, and at most {MAX_WINDOWS_PER_ROW:,} windows a row."
        )
    return size, slide, offset


def _whole(plan: p.Plan) -> Relation:
    return Relation(plan, [Entry((), column.name, ref(column)) for column in plan.columns])


def _renamed(relation: Relation, table: tuple[str, ...], names: Sequence[str]) -> Relation:
    entries = [entry for entry in relation.entries if not entry.merged]
    if names:
        entries = [entry for entry in entries if not entry.assumed]
        if len(names) != len(entries):
            raise SqlError(f"{table[-1]!r} names {len(names)} columns, but has {len(entries)}.")
        entries = [replace(entry, name=name) for entry, name in zip(entries, names, strict=True)]
    return Relation(relation.plan, [replace(entry, table=table) for entry in entries])


def _distinct_names(names: list[str]) -> list[str]:
    """Drill numbers a repeated name: `id`, `id0`, `id1`."""
    found: dict[str, str] = {}
    for name in names:
        options = (name + str(n) * (n >= 0) for n in range(-1, len(names)))
        free = next(option for option in options if option.lower() not in found)
        found[free.lower()] = free
    return list(found.values())
