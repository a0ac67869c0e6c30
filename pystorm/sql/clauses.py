"""Binds the clauses of one SELECT over the rows that its FROM gives."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace

from sqlglot import exp

from pystorm.sql import plan as p
from pystorm.sql import types as t
from pystorm.sql.errors import SqlError
from pystorm.sql.expr import TRUE, Column, Expr, ref
from pystorm.sql.expressions import Expressions
from pystorm.sql.functions.nested import GENERATORS
from pystorm.sql.scope import Entry, Scope
from pystorm.sql.trees import dotted, only, place_of

ORDERING = ("order", "cluster", "distribute", "sort")
_GROUPED = ("aggregate", "over")


@dataclass(frozen=True)
class Relation:
    """A plan, and the names by which a query reaches its columns."""

    plan: p.Plan
    entries: list[Entry]

    @property
    def visible(self) -> list[Entry]:
        return [entry for entry in self.entries if not entry.assumed]


class Select:
    def __init__(self, node: exp.Expr, source: p.Plan, expressions: Expressions) -> None:
        self._node, self._plan, self._bound = node, source, expressions
        self._context, self._dialect = expressions.context, expressions.dialect
        self._at = place_of(node)

    def bind(self, items: list[exp.Expr]) -> Relation:
        node, bound = self._node, self._bound
        clauses = "from_", "distinct", "where", "group", "having", "limit", "offset", *ORDERING
        only(node, "this", "expressions", "alias", *clauses)
        if where := node.args.get("where"):
            self._filter(bound.condition(where.this, "WHERE"), where)
        outputs: list[Entry] = []
        with bound.within("SELECT", "generator", *_GROUPED):
            for item in items:
                outputs += self._outputs(item, sum(not entry.assumed for entry in outputs))
        visible = [entry for entry in outputs if not entry.assumed]
        bound.aliases = {self._dialect.key(entry.name): entry.value for entry in visible}
        group, having = node.args.get("group"), node.args.get("having")
        keys = [self._key(key, visible) for key in group.expressions] if group else []
        condition = having and bound.condition(having.this, "HAVING", "aggregate")
        order = [] if "script" in node.meta else list(self._order(visible))
        if group or having or bound.aggregates:
            grouped = self._aggregate(keys)
            outputs = [replace(entry, value=grouped(entry.value)) for entry in visible]
            order = [replace(key, value=grouped(key.value)) for key in order]
            bound.generated = [[(grouped(a), c) for a, c in added] for added in bound.generated]
            if having and condition:
                self._filter(grouped(condition), having)
        for added in bound.generated:
            arrays, columns = zip(*added, strict=True)
            self._plan = p.Unnest(self._plan, arrays, False, columns, at=self._at)
        return self._transform(outputs) if "script" in node.meta else self._finish(outputs, order)

    def _transform(self, arguments: list[Entry]) -> Relation:
        """The order and the limit apply to what the script writes."""
        self._project((entry.name, entry.value) for entry in arguments)
        command, declared = self._node.meta["script"]
        named = declared or [("key", None), ("value", None)]
        columns = tuple(self._context.column(name, of or t.VARCHAR) for name, of in named)
        self._plan = p.Transform(self._plan, command, not declared, columns, at=self._at)
        outputs = [Entry((), column.name, ref(column)) for column in columns]
        self._bound.scope, self._bound.aliases = Scope(self._dialect, outputs), {}
        return self._finish(outputs, list(self._order(outputs)))

    def _filter(self, condition: Expr, node: exp.Expr) -> None:
        self._plan = p.Filter(self._plan, condition, at=place_of(node))

    def _outputs(self, item: exp.Expr, position: int) -> list[Entry]:
        names = item.meta.get("names")
        if isinstance(item, exp.Star) or isinstance(item.args.get("expression"), exp.Star):
            if names:
                raise place_of(item).error("* cannot have a name.")
            return self._star(item)
        if isinstance(item, exp.Anonymous) and item.name in GENERATORS:
            with place_of(item):
                columns = self._bound.generate(item)
            values = [ref(column) for column in columns]
            implied = [c.name for c in columns] if self._dialect.is_hive or columns[1:] else []
        else:
            values, implied = [self._bound.bind(item)], self._implied_name(item)
        names = names or implied or [f"{self._dialect.unnamed_prefix}{position}"]
        if len(names) != len(values):
            raise place_of(item).error(f"There are {len(names)} names for {len(values)} columns.")
        return [Entry((), name, value) for name, value in zip(names, values, strict=True)]

    def _implied_name(self, item: exp.Expr) -> list[str]:
        while isinstance(item, exp.Paren):
            item = item.this
        start, members = dotted(item)
        if isinstance(start, exp.Column):
            path = [start.name, *members]
            if not (self._dialect.is_drill and self._bound.scope.resolve(path)[1]):
                return path[-1:]
        return list(members[-1:]) if self._dialect.is_hive else []

    def _star(self, item: exp.Expr) -> list[Entry]:
        start, members = dotted(item)
        table = [start.name, *members[:-1]] if members else []
        scope = self._bound.scope
        found = [entry for entry in scope.entries if scope.belongs(entry, table)]
        if not found or (table and not isinstance(start, exp.Column)):
            cause = f"{'.'.join(table)!r} is not a table in FROM" if table else "there is no FROM"
            raise place_of(item).error(f"* has no columns: {cause}.")
        for entry in found:
            self._bound.places.setdefault(entry.value, place_of(item))
        return [Entry((), entry.name, entry.value, entry.assumed) for entry in found]

    def _numbered(self, node: exp.Expr, outputs: list[Entry]) -> Expr | None:
        """The result column that a bare number stands for."""
        if not (isinstance(node, exp.Literal) and node.meta["value"].type.is_integer):
            return None
        position = node.meta["value"].value
        if not 1 <= position <= len(outputs):
            raise place_of(node).error(
                f"There is no column {position}: the last is {len(outputs)}."
            )
        return outputs[position - 1].value  # type: ignore[no-any-return]

    def _key(self, node: exp.Expr, outputs: list[Entry]) -> Expr:
        bound = self._bound
        with bound.within("GROUP BY"):
            key = self._numbered(node, outputs) or bound.bind(node)
        later = {*bound.aggregates.values(), *(c for added in bound.generated for _, c in added)}
        if key.columns & later or "over" in key.ops:
            raise place_of(node).error("This cannot be grouped by here. Use a sub-query.")
        return key

    def _order(self, outputs: list[Entry]) -> Iterator[p.SortKey]:
        """One sort serves DISTRIBUTE BY and SORT BY: equal keys end up together, in order."""
        clauses = [self._node.args[name] for name in ORDERING if self._node.args.get(name)]
        if len(clauses) > 1 and clauses[0].key != "distribute":
            raise place_of(clauses[1]).error(f"{clauses[0].key.upper()} BY takes no other order.")
        for term in (term for clause in clauses for term in clause.expressions):
            node, key = term.this, self._dialect.key
            named = {
                e.value
                for e in outputs
                if isinstance(node, exp.Column) and key(e.name) == key(node.name)
            }
            if len(named) > 1:
                raise place_of(node).error(
                    f"Column {node.name!r} is ambiguous. Rename one with AS."
                )
            with self._bound.within("ORDER BY", *_GROUPED * ("script" not in self._node.meta)):
                value = (
                    named.pop()
                    if named
                    else self._numbered(node, outputs) or self._bound.bind(node)
                )
            yield self._bound.sort_key(term, value)

    def _aggregate(self, keys: list[Expr]) -> "_Grouping":
        bound = self._bound
        columns = {
            key: key.value
            if key.op == "column" and key.value in self._plan.columns
            else self._context.column(str(key), key.type)
            for key in keys
        }
        grouping = _Grouping(columns, set(self._plan.columns), bound)
        results = (*columns.values(), *bound.aggregates.values())
        at = place_of(self._node.args.get("group") or self._node)
        self._plan = p.Aggregate(
            self._plan, tuple(columns), tuple(bound.aggregates), results, at=at
        )
        return grouping

    def _project(self, named: Iterable[tuple[str, Expr]]) -> tuple[Column, ...]:
        pairs = list(named)
        columns = tuple(self._context.column(name, value.type) for name, value in pairs)
        self._plan = p.Project(self._plan, tuple(v for _, v in pairs), columns, at=self._at)
        return columns

    def _finish(self, outputs: list[Entry], order: list[p.SortKey]) -> Relation:
        node = self._node
        if node.args.get("distinct"):
            outputs = [entry for entry in outputs if not entry.assumed]
        values = [entry.value for entry in outputs]
        hidden = list(dict.fromkeys(key.value for key in order if key.value not in values))
        named = [(entry.name, entry.value) for entry in outputs] + [(str(v), v) for v in hidden]
        columns = self._project(named)
        found = {value: ref(column) for (_, value), column in zip(named, columns, strict=True)}
        if node.args.get("distinct"):
            # A key that is computed from the selected values splits no group.
            rests = (v.rewrite(lambda e: TRUE if e in values else None) for v in hidden)
            if any(rest.columns or rest.ops & {"rand", "over"} for rest in rests):
                raise place_of(node.args.get("order") or node).error(
                    "With DISTINCT, only what is selected can be sorted by."
                )
            self._plan = p.Aggregate(self._plan, tuple(map(ref, columns)), (), columns, at=self._at)
        if order:
            keys = tuple(replace(key, value=found[key.value]) for key in order)
            clause = next(filter(None, map(node.args.get, ORDERING)))
            self._plan = p.Sort(self._plan, keys, at=place_of(clause))
        columns = columns[: len(outputs)]
        self._limit()
        if hidden:
            columns = self._project((column.name, ref(column)) for column in columns)
        entries = [replace(e, value=ref(c)) for e, c in zip(outputs, columns, strict=True)]
        return Relation(self._plan, entries)

    def _limit(self) -> None:
        limit, offset = self._node.args.get("limit"), self._node.args.get("offset")
        if limit or offset:
            count, skipped = _count(limit), _count(offset) or 0
            self._plan = p.Limit(
                self._plan, count, skipped, at=place_of(limit or offset or self._node)
            )


@dataclass
class _Grouping:
    """Rewrites an expression over a group's rows as one over its keys and aggregates."""

    keys: dict[Expr, Column]
    ungrouped: set[Column]
    bound: Expressions

    def __call__(self, value: Expr) -> Expr:
        return value.rewrite(self._part)

    def _part(self, part: Expr) -> Expr | None:
        if not part.columns & self.ungrouped:
            return part
        if part in self.keys:
            return ref(self.keys[part])
        if part.op == "column":
            message = (
                f"Column {part.value.name!r} is not grouped. Add it to GROUP BY, or put it in an "
                "aggregate such as MAX."
            )
            place = self.bound.places.get(part)
            raise place.error(message) if place else SqlError(message)
        return None


def _count(clause: exp.Expr | None) -> int | None:
    if not clause:
        return None
    only(clause, "expression", "count", "direction", "limit_options")
    if options := clause.args.get("limit_options"):
        only(options, "rows")
    node = clause.args.get("expression") or clause.args.get("count")
    if node is None or isinstance(node, exp.Var):
        return None if node else 1
    value = node.meta.get("value")
    if not (value and value.type.is_integer and 0 <= value.value < 2**61):
        raise place_of(node).error("A number of rows is a literal whole number, 0 or more.")
    return int(value.value)
