"""The grammar of operands. Operators and predicates are left to sqlglot.

Every call, whatever its syntax, becomes an `Anonymous` node, so that the table of functions
alone decides what exists. Each node has its place in `meta`, and a constant its value.
"""

from collections.abc import Callable
from typing import Any, TypeVar

from sqlglot import exp
from sqlglot.parser import IsPredicatePrecedence, Parser
from sqlglot.tokenizer_core import TokenType

from pystorm.sql import literals
from pystorm.sql.errors import SqlError
from pystorm.sql.expr import Expr, literal
from pystorm.sql.reader import Reader
from pystorm.sql.script import Place, Statement
from pystorm.sql.tokens import MAX_NESTING
from pystorm.sql.types import BOOLEAN, SqlType

E = TypeVar("E", bound=exp.Expr)

NAMES = {
    TokenType[name]
    for name in ("VAR", "IDENTIFIER", "FIRST", "NEXT", "ROW", "ROWS", "RANGE", "FILTER", "VIEW")
}
_COLUMN_NAMES = NAMES | {TokenType.OFFSET, TokenType.WINDOW, TokenType.SEMI, TokenType.ANTI}
_FUNCTION_NAMES = NAMES | {TokenType.LEFT, TokenType.RIGHT, TokenType.INSERT, TokenType.ILIKE}
_CLOCKS = ("CURRENT_DATE", "CURRENT_TIME", "CURRENT_TIMESTAMP", "LOCALTIME", "LOCALTIMESTAMP")
_INTERVAL_UNITS = [*literals.MONTHS_IN, *literals.MICROS_IN]
_UNITS = [*_INTERVAL_UNITS, "DECADE", "CENTURY", "MILLENNIUM", "DOW", "DOY", "ISODOW", "EPOCH"]
# The words that may stand between a call's arguments, in their order.
_SEPARATORS = {
    "SUBSTRING": ("FROM", "FOR"),
    "OVERLAY": ("PLACING", "FROM", "FOR"),
    "POSITION": ("IN", "FROM"),
}


def constant(value: Expr) -> exp.Expr:
    node = exp.Literal(this="", is_string=False)
    node.meta["value"] = value
    return node


class Operands(Reader):
    ID_VAR_TOKENS = ALIAS_TOKENS = TABLE_ALIAS_TOKENS = NAMES
    IS_PREDICATE_PRECEDENCE = IsPredicatePrecedence.EQUALITY
    WINDOW_ALIAS_TOKENS = {TokenType.VAR, TokenType.IDENTIFIER}
    UNARY_PARSERS = {
        **Parser.UNARY_PARSERS,
        TokenType.DASH: lambda self: self._negated(),
        TokenType.PLUS: lambda self: self._call("POSITIVE", self._parse_unary()),
    }

    def __init__(self, statement: Statement) -> None:
        super().__init__(statement)
        self.dialect.INTERSECT_BINDS_TIGHTER_THAN_UNION_AND_EXCEPT = not statement.dialect.is_hive
        self.mentioned: list[str] = []
        self._operand_end, self._depth = -1, 0

    def at_query(self, ahead: int = 0) -> bool:
        return self.peek(ahead) in ("SELECT", "WITH", "VALUES", "FROM")

    def expression(self, instance: E, *args: Any, **options: Any) -> E:
        instance.meta.setdefault("near", Place(self.statement, self._prev.start))
        return super().expression(instance, *args, **options)

    def placed(self, read: Callable[[], E]) -> E:
        place = self.place()
        with place:
            node = read()
        node.meta.setdefault("at", place)
        return node

    def value(self) -> exp.Expr:
        node = self._parse_disjunction()
        assert node
        return node

    def _parse_csv(self, parse_method: Callable[[], Any], sep: Any = TokenType.COMMA) -> list[Any]:
        """sqlglot's own passes over missing items."""
        return self.separated(lambda: parse_method() or self.raise_error("Expected an item"))

    def _parse_id_var(self, any_token: bool = True, tokens: Any = None) -> exp.Expr | None:
        if any_token or self._curr.token_type in (tokens or NAMES):
            node = self.placed(lambda: exp.Identifier(this=self.name()))
            self.mentioned.append(node.name)
            return node
        return None

    def _parse_select_or_expression(self, alias: bool = False) -> exp.Expr | None:
        return self._parse_select() if self.at_query() else self.value()

    def _parse_is_rhs(self, distinct: bool = False) -> exp.Expr | None:
        if distinct:
            return self._parse_bitwise()
        word = self.choice(("NULL", "TRUE", "FALSE", "UNKNOWN"), "NULL, TRUE, FALSE or DISTINCT")
        return exp.Null() if word in ("NULL", "UNKNOWN") else exp.Boolean(this=word == "TRUE")

    def _parse_escape(self, this: exp.Expr | None) -> exp.Expr | None:
        if not self.accept("ESCAPE"):
            return this
        return self.expression(exp.Escape(this=this, expression=self._parse_type()))

    def _parse_type(self, parse_interval: bool = True, fallback_to_identifier: bool = False) -> Any:
        # sqlglot lets the THEN of a CASE and the AND of a BETWEEN go missing.
        if self._index == self._operand_end:
            raise self.unexpected("an operator or a keyword")
        node = self.placed(self._operand)
        for _ in range(MAX_NESTING):
            if self.accept("."):
                member = exp.Star() if self.accept("*") else self._parse_id_var()
                node = exp.Dot(this=node, expression=member)
            elif self.accept("["):
                node = self._call("ITEM", node, self.value())
                self.expect("]")
            else:
                self._operand_end = self._index
                return node
        raise self.error(f"A path has more than {MAX_NESTING} steps.")

    def _parse_unary(self) -> exp.Expr | None:
        self._depth += 1
        if self._depth > 2 * MAX_NESTING:
            raise self.error("This expression is nested too deeply. Use a sub-query.")
        node = super()._parse_unary()
        self._depth -= 1
        return node

    def _negated(self) -> exp.Expr:
        if self._curr.token_type == TokenType.NUMBER:
            return self.placed(lambda: self._number("-"))
        return self._call("NEGATIVE", self._parse_unary())

    def _number(self, sign: str = "") -> exp.Expr:
        text = sign + self.peek()
        self._advance()
        self._operand_end = self._index
        return constant(literals.number_literal(text, self.statement.dialect))

    def _call(self, name: str, *args: exp.Expr | None) -> exp.Expr:
        return exp.Anonymous(this=name, expressions=list(args))

    def _operand(self) -> exp.Expr:
        kind, word, following = self._curr.token_type, self.peek(), self._next.token_type
        if kind == TokenType.NUMBER:
            return self._number()
        if kind in (TokenType.STRING, TokenType.TRUE, TokenType.FALSE, TokenType.NULL):
            return constant(literal(self.literal()))
        if self._match(TokenType.HEX_STRING):
            try:
                return constant(literal(bytes.fromhex(self._prev.text)))
            except ValueError:
                raise SqlError("A binary literal has pairs of hexadecimal digits.") from None
        if self.accept("UNKNOWN"):
            return constant(literal(None, BOOLEAN))
        if self.accept("CASE"):
            subject = None if self.at("WHEN") else self.value()
            return self._case(subject)
        if self.accept("EXISTS"):
            return exp.Exists(this=self._parse_wrapped(self._parse_select))
        if word == "(" and self.at_query(1):
            return exp.Subquery(this=self._parse_wrapped(self._parse_select))
        if word == "(":
            items = self.listed(self.value)
            return exp.Paren(this=items[0]) if len(items) == 1 else self._call("ROW", *items)
        if self.accept("{", "FN"):
            node = self._function() if self.peek(1) == "(" else self._call(self.name().upper())
            self.expect("}")
            return node
        if word in ("DATE", "TIME", "TIMESTAMP") and following == TokenType.STRING:
            self._advance()
            return constant(literals.moment_literal(self.string(), SqlType(word)))
        if word == "INTERVAL" and (
            following in (TokenType.STRING, TokenType.NUMBER)
            or (following == TokenType.DASH and self.peek(3).removesuffix("S") in _INTERVAL_UNITS)
            or (following == TokenType.DASH and not self.peek(2))
        ):
            self._advance()
            return constant(self._interval())
        if word in ("ARRAY", "MAP") and self.peek(1) == "[":
            self._advance()
            return self._call(word, *self.listed(self.value, "[", "]"))
        if following == TokenType.L_PAREN and kind in _FUNCTION_NAMES:
            node = self.placed(self._function)
            if self.peek(1) == "NULLS" and self.peek() in ("IGNORE", "RESPECT"):
                raise self.error(f"{self.peek()} NULLS is not supported.")
            return self._parse_window(node) or node
        if word in _CLOCKS:
            self._advance()
            return self._call(word)
        if kind in _COLUMN_NAMES:
            return exp.Column(this=self._parse_id_var())
        raise self.unexpected("an expression")

    def _case(self, subject: exp.Expr | None) -> exp.Expr:
        branches: list[exp.Expr] = []
        while not branches or self.at("WHEN"):
            self.expect("WHEN")
            condition = self.value()
            self.expect("THEN")
            branches += [condition, self.value()]
        default = self.value() if self.accept("ELSE") else constant(literal(None))
        self.expect("END")
        return self._call(
            "CASE OF" if subject else "CASE", *[subject] * bool(subject), *branches, default
        )

    def _interval(self) -> Expr:
        sign = "-" * self.accept("-")
        text = (sign + str(self.literal())).replace("--", "")
        first = last = self._unit(_INTERVAL_UNITS)
        if self.at("("):
            self.listed(self.integer)
        if self.accept("TO"):
            last = self._unit(_INTERVAL_UNITS)
            if self.at("("):
                self.listed(self.integer)
        return literals.interval_literal(text, first, last)

    def _unit(self, units: list[str] = _UNITS) -> str:
        unit = self.peek().removeprefix("SQL_TSI_").removesuffix("S")
        unit = unit.replace("FRAC_SECOND", "MICROSECOND")
        if unit not in units:
            raise self.unexpected("a unit of time", units)
        self._advance()
        return unit

    def _function(self) -> exp.Expr:
        name = self.name() if self._curr.token_type == TokenType.IDENTIFIER else self.name().upper()
        name = name if self.statement.dialect.is_storm else name.upper()
        self.expect("(")
        node = self._call(name)
        if name == "CAST":
            node = exp.Cast(this=self.value())
            self.expect("AS")
            node.meta["type"] = self.type()
        elif name == "TRY_CAST":
            raise SqlError("TRY_CAST is not supported. Use CAST, in a CASE that checks the value.")
        elif name in ("ANY", "SOME") or (self.at_query() and not self.at("FROM")):
            raise SqlError(f"{name} over a sub-query is not supported. Use IN, EXISTS or a join.")
        elif not (self.at(")") or (name == "COUNT" and self.accept("*"))):
            node.meta["distinct"] = not self.accept("ALL") and self.accept("DISTINCT")
            node.set("expressions", self._arguments(name))
        if not self.accept(")"):
            raise self.unexpected("',' or ')'")
        return node

    def _arguments(self, name: str) -> list[Any]:
        if name in ("EXTRACT", "TIMESTAMPADD", "TIMESTAMPDIFF"):
            unit = constant(literal(self._unit()))
            self.expect("FROM" if name == "EXTRACT" else ",")
            return [unit, *self.separated(self.value)]
        if name == "TRIM":
            return self._trim_arguments()
        args = [self._parse_bitwise() if name == "POSITION" else self.value()]
        if name in ("FLOOR", "CEIL", "CEILING") and self.accept("TO"):
            return [*args, constant(literal(self._unit()))]
        for word in _SEPARATORS.get(name, ()):
            if not self.accept(word):
                break
            args.append(self.value())
        return [*args, *self.separated(self.value)] if self.accept(",") else args

    def _trim_arguments(self) -> list[exp.Expr]:
        """The text, the characters and the side."""
        side = next((word for word in ("BOTH", "LEADING", "TRAILING") if self.accept(word)), "BOTH")
        first = second = constant(literal(" "))
        if not self.at("FROM"):
            first = self.value()
        if self.accept("FROM"):
            first, second = self.value(), first
        elif self.accept(","):
            second = self.value()
        return [first, second, constant(literal(side))]
