"""Gives meaning to a parsed expression. A node that has no rule here is refused."""

import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from itertools import count

from sqlglot import exp

from pystorm.sql import types as t
from pystorm.sql.analysis import free_columns
from pystorm.sql.casts import cast
from pystorm.sql.dialects import Dialect
from pystorm.sql.errors import SqlError
from pystorm.sql.expr import Column, Expr, literal, raw, ref, slots
from pystorm.sql.functions import FUNCTIONS, Function, apply
from pystorm.sql.functions.aggregates import AGGREGATES, ANALYTICS, aggregate, analytic
from pystorm.sql.functions.conditions import comparable, condition
from pystorm.sql.functions.nested import GENERATORS, generator, member
from pystorm.sql.lowering import to_sql
from pystorm.sql.over import over
from pystorm.sql.plan import AggregateCall, Plan, Project, SortKey, Transform, UserFunction
from pystorm.sql.scope import Scope
from pystorm.sql.script import Place
from pystorm.sql.trees import dotted, only, place_of
from pystorm.topology.errors import PystormError, did_you_mean

Functions = Mapping[str, UserFunction | Function]

_OPERATORS: dict[type[exp.Expr], str] = {
    exp.Add: "+",
    exp.Sub: "-",
    exp.Mul: "*",
    exp.Div: "/",
    exp.Mod: "%",
    exp.IntDiv: "DIV",
    exp.BitwiseAnd: "&",
    exp.BitwiseOr: "|",
    exp.BitwiseXor: "^",
    exp.EQ: "=",
    exp.NEQ: "<>",
    exp.LT: "<",
    exp.LTE: "<=",
    exp.GT: ">",
    exp.GTE: ">=",
    exp.NullSafeEQ: "IS NOT DISTINCT FROM",
    exp.NullSafeNEQ: "IS DISTINCT FROM",
    exp.Like: "LIKE",
    exp.ILike: "ILIKE",
    exp.SimilarTo: "SIMILAR TO",
    exp.RegexpLike: "RLIKE",
}
# Long runs of these are common in generated queries, and are bound without recursion.
_CHAINS: dict[type[exp.Expr], str] = {exp.And: "AND", exp.Or: "OR", exp.DPipe: "||"}
_INSTEAD = {
    "JSON_VALUE": " Use GET_JSON_OBJECT(text, '$.key').",
    "SPLIT_INDEX": " Use SPLIT_PART, which counts from 1.",
    "TO_TIMESTAMP_LTZ": " Use CAST(milliseconds AS TIMESTAMP).",
}
_MAX_RECURSION = 300
# A view's terms count each time that it is used, and so do the columns of each `*`.
MAX_TERMS = 300_000


@dataclass
class Context:
    """What the parts of one statement share."""

    dialect: Dialect
    functions: Functions
    numbers: Iterator[int] = field(default_factory=count)
    depth: int = 0
    terms: int = 0

    def count_term(self) -> None:
        self.terms += 1
        if self.terms > MAX_TERMS:
            raise SqlError(f"Written out, the query has over {MAX_TERMS:,} columns and terms.")

    def column(self, name: str, of: t.SqlType) -> Column:
        self.count_term()
        return Column(f"c{next(self.numbers)}", name, of)


class Expressions:
    """Binds the expressions of one SELECT, and gathers its aggregates and generators."""

    def __init__(
        self, context: Context, scope: Scope, subquery: Callable[[exp.Expr, Scope], Plan]
    ) -> None:
        self.context, self.dialect, self.scope = context, context.dialect, scope
        self.aggregates: dict[AggregateCall, Column] = {}
        self.generated: list[list[tuple[Expr, Column]]] = []
        # Where each column is first named, for messages.
        self.places: dict[Expr, Place] = {}
        self.aliases: dict[str, Expr] = {}
        self._subquery = subquery
        self._clause = "this place"
        self._allowed: Sequence[str] = ()

    @contextmanager
    def within(self, clause: str, *allowed: str) -> Iterator[None]:
        """`allowed` has any of "aggregate", "over" and "generator"."""
        before = self._clause, self._allowed
        self._clause, self._allowed = clause, allowed
        yield
        self._clause, self._allowed = before

    def condition(self, node: exp.Expr, clause: str, *allowed: str) -> Expr:
        with self.within(clause, *allowed), place_of(node):
            return condition(self.bind(node), self.dialect, clause)

    def sort_key(self, node: exp.Expr, value: Expr) -> SortKey:
        descending, nulls_first = bool(node.args.get("desc")), node.args.get("nulls_first")
        if value.type == t.ANY:
            raise place_of(node).error("ANY values have no order. CAST them to a number or text.")
        if nulls_first is None:
            nulls_first = descending == self.dialect.nulls_last
        return SortKey(value, descending, nulls_first)

    def bind(self, node: exp.Expr) -> Expr:
        self.context.depth += 1
        try:
            if self.context.depth > _MAX_RECURSION:
                raise SqlError("This expression is nested too deeply. Use a sub-query.")
            self.context.count_term()
            return self._bind(node)
        except PystormError as error:
            if isinstance(error, SqlError) and error.line is not None:
                raise
            raise place_of(node).error(str(error)) from None
        finally:
            self.context.depth -= 1

    def _apply(self, name: str, *nodes: exp.Expr) -> Expr:
        return apply(name, self.dialect, *map(self.bind, nodes))

    def _bind(self, node: exp.Expr) -> Expr:
        kind = type(node)
        if kind is exp.Escape and isinstance(node.this, exp.Like | exp.ILike | exp.SimilarTo):
            return self._operator(node.this, node.expression)
        if kind in _OPERATORS:
            return self._operator(node)
        if kind in _CHAINS:
            operands = []
            while type(node) is kind:
                operands.append(node.expression)
                node = node.this
            return self._apply(_CHAINS[kind], node, *reversed(operands))
        match node:
            case exp.Literal() if "value" in node.meta:
                return node.meta["value"]  # type: ignore[no-any-return]
            case exp.Paren():
                return self.bind(node.this)
            case exp.Column() | exp.Dot():
                return self._reference(node)
            case exp.Cast():
                return cast(self.bind(node.this), node.meta["type"], self.dialect)
            case exp.Not():
                return self._apply("NOT", node.this)
            case exp.Is():
                null = isinstance(node.expression, exp.Null)
                test = "IS NULL" if null else f"IS {str(node.expression.this).upper()}"
                return self._negated(node, self._apply(test, node.this))
            case exp.Between():
                ends = [node.args["low"], node.args["high"]]
                name = "BETWEEN SYMMETRIC" if node.args.get("symmetric") else "BETWEEN"
                return self._apply(name, node.this, *ends)
            case exp.In() if node.args.get("query"):
                return self._query(node.args["query"].this, "in", self.bind(node.this))
            case exp.In() if node.expressions:
                return self._apply("IN", node.this, *node.expressions)
            case exp.In():
                raise SqlError("IN takes a list or a query, in brackets.")
            case exp.Exists() | exp.Subquery():
                return self._query(node.this, node.key)
            case exp.Anonymous() | exp.Filter():
                return self._call(node)
            case exp.Window():
                return self._over(node)
        words = re.sub("(?<=.)([A-Z])", r" \1", kind.__name__).upper()
        raise SqlError(f"{words} is not supported.")

    def _operator(self, node: exp.Expr, *more: exp.Expr) -> Expr:
        operands = node.this, node.expression, *more
        return self._negated(node, self._apply(_OPERATORS[type(node)], *operands))

    def _negated(self, node: exp.Expr, value: Expr) -> Expr:
        return apply("NOT", self.dialect, value) if node.args.get("negate") else value

    def _reference(self, node: exp.Expr) -> Expr:
        start, members = dotted(node)
        if "*" in members and isinstance(node.expression, exp.Star):
            raise SqlError("* stands only by itself in a SELECT list, or in COUNT(*).")
        if not isinstance(start, exp.Column):
            value = self.bind(start)
        else:
            path = [start.name, *members]
            alias = self.aliases.get(self.dialect.key(start.name))
            if alias and not members and not self.scope.find((), start.name):
                return alias
            entry, members = self.scope.resolve(path)
            value = entry.value
            self.places.setdefault(value, place_of(node))
        for name in members:
            if value.type == t.ANY and self.dialect.is_storm:
                raise SqlError("A JSON key keeps its case, so write it as x['key'].")
            value = member(self.dialect, value, name)
        return value

    def _query(self, node: exp.Expr, kind: str, value: Expr | None = None) -> Expr:
        plan = self._subquery(node, self.scope)
        operands, result, template = [], t.BOOLEAN, "EXISTS ($0)"
        if kind != "exists":
            if len(plan.columns) != 1:
                raise SqlError(f"This sub-query must give one column, not {len(plan.columns)}.")
            found = ref(plan.columns[0])
            result, template = found.type, "($0)"
            if value:
                value, found = comparable("IN", self.dialect, value, found)
                plan = Project(plan, (found,), (self.context.column("value", found.type),))
                operands, result, template = [value], t.BOOLEAN, "($1 IN ($0))"
        outer = map(ref, sorted(free_columns(plan), key=lambda column: column.id))
        # A script has no SQL until it has run.
        written = to_sql(plan, lambda step: "script" if isinstance(step, Transform) else None)
        args = raw(written, result), *operands, *outer
        return Expr("subquery", result, args, plan, template, at=place_of(node))

    def _permit(self, what: str, name: str) -> None:
        if what not in self._allowed:
            advice = "Use HAVING" if (what, self._clause) == ("aggregate", "WHERE") else ""
            raise SqlError(
                f"{name} is not allowed in {self._clause}. {advice or 'Use a sub-query'}."
            )

    def _aggregate(self, node: exp.Expr, *allowed: str) -> AggregateCall:
        """`allowed` is what its arguments may hold."""
        if isinstance(node, exp.Filter):
            found = self._aggregate(node.this, *allowed)
            kept = self.condition(node.expression.this, "FILTER", *allowed)
            safe = (
                apply("IF", self.dialect, kept, a, literal(None)) if a.fails else a
                for a in found.args
            )
            return replace(found, args=tuple(safe), filter=kept)
        if not isinstance(node, exp.Anonymous) or node.name not in (*AGGREGATES, *ANALYTICS):
            raise SqlError(f"OVER and FILTER follow only {', '.join(AGGREGATES + ANALYTICS)}.")
        with self.within(f"an argument of {node.name}", *allowed):
            args = [self.bind(arg) for arg in node.expressions]
        if node.name in AGGREGATES:
            return aggregate(node.name, self.dialect, args, bool(node.meta.get("distinct")))
        if not isinstance(node.parent, exp.Window) or node.meta.get("distinct"):
            raise SqlError(f"{node.name} needs OVER (...), and takes no DISTINCT or FILTER.")
        return analytic(node.name, self.dialect, args)

    def _call(self, node: exp.Expr) -> Expr:
        name = node.name if isinstance(node, exp.Anonymous) else node.this.name
        own = self.context.functions.get(name)
        if isinstance(node, exp.Filter) or (not own and name in (*AGGREGATES, *ANALYTICS)):
            found = self._aggregate(node)
            self._permit("aggregate", name)
            used = found.expression().columns
            if used and not any(used & entry.value.columns for entry in self.scope.entries):
                raise SqlError(f"{name} uses only the outer query's columns. Compute it there.")
            if found not in self.aggregates:
                self.aggregates[found] = self.context.column(found.function, found.type)
            return ref(self.aggregates[found])
        if node.meta.get("distinct"):
            raise SqlError(f"{name} is not an aggregate, so it takes no DISTINCT.")
        if not own and name in GENERATORS:
            first, *others = self.generate(node)
            if others:
                raise SqlError(f"{name} gives two columns here, so it must stand by itself.")
            return ref(first)
        if not own and name not in FUNCTIONS:
            known = [*self.context.functions, *FUNCTIONS, *AGGREGATES, *ANALYTICS, *GENERATORS]
            hint = _INSTEAD.get(name) or did_you_mean(name, known)
            if name.startswith(("TUMBLE", "HOP", "SESSION")):
                hint = " Write FROM TABLE(TUMBLE(TABLE t, DESCRIPTOR(ts), INTERVAL '1' MINUTE))."
            raise SqlError(f"Function {name} is not supported.{hint}")
        overloads = [_python(own) if isinstance(own, UserFunction) else own] if own else None
        return apply(name, self.dialect, *map(self.bind, node.expressions), overloads=overloads)

    def generate(self, node: exp.Expr) -> list[Column]:
        """The columns of a call that gives a row for each element."""
        self._permit("generator", node.name)
        arrays = generator(node.name, self.dialect, *map(self.bind, node.expressions))
        added = [(a, self.context.column(name, a.type.parts[0])) for name, a in arrays]
        self.generated.append(added)
        return [column for _, column in added]

    def _over(self, node: exp.Expr) -> Expr:
        self._permit("over", "OVER")
        only(node, "this", "partition_by", "order", "spec", "over")
        found = self._aggregate(node.this, "aggregate")
        with self.within("OVER", "aggregate"):
            keys = [self.bind(key) for key in node.args.get("partition_by") or ()]
            terms = node.args["order"].expressions if node.args.get("order") else ()
            order = [self.sort_key(term, self.bind(term.this)) for term in terms]
        return replace(over(found, keys, order, node.args.get("spec")), at=place_of(node))


def _python(function: UserFunction) -> Function:
    def build(_: Dialect, *args: Expr) -> Expr:
        template = f"${len(args)}({slots(len(args))})"
        name = raw(function.sql, t.NULL)
        return Expr("python", function.result, (*args, name), function.name, template, True)

    return Function(function.parameters, build)
