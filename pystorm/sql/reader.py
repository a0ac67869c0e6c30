"""Reads a statement word by word: names, literals and types."""

from collections.abc import Callable, Iterable
from decimal import Decimal
from typing import NoReturn, TypeVar

from sqlglot.parser import SENTINEL_NONE, Parser
from sqlglot.tokenizer_core import Token, TokenType

from pystorm.sql import types
from pystorm.sql.errors import SqlError
from pystorm.sql.script import Place, Statement
from pystorm.sql.tokens import MAX_NESTING, number, tokenize
from pystorm.sql.types import SqlType
from pystorm.topology.errors import did_you_mean, nearest

T = TypeVar("T")

_QUOTED = (TokenType.STRING, TokenType.IDENTIFIER, TokenType.HEX_STRING)
_TYPE_ALIASES = {
    "INTEGER": "INT",
    "REAL": "FLOAT",
    "STRING": "VARCHAR",
    "CHARACTER": "CHAR",
    "VARBINARY": "BINARY",
    "NUMERIC": "DECIMAL",
    "DEC": "DECIMAL",
}
_TYPES = [
    *("BOOLEAN", *types.INTEGER_DIGITS, "FLOAT", "DOUBLE", "DECIMAL", "CHAR", "VARCHAR", "BINARY"),
    *("DATE", "TIME", "TIMESTAMP", "ANY", "ARRAY", "MAP", "STRUCT", *_TYPE_ALIASES),
]
_DEFAULT_PRECISION = {"storm": 19, "drill": 38, "hive": 10}
_CLAUSES = ("SELECT", "FROM", "WHERE", "GROUP", "ORDER", "HAVING", "LIMIT", "JOIN", "DISTINCT")


class Reader(Parser):
    """sqlglot's parser holds the position, so that its rules and ours can alternate."""

    def __init__(self, statement: Statement) -> None:
        super().__init__()
        self.statement = statement
        self._tokens = tokenize(statement)
        self._tokens_size = len(self._tokens)
        self._advance(0)

    @property
    def done(self) -> bool:
        return self._index >= self._tokens_size

    def peek(self, ahead: int = 0) -> str:
        """A coming word in upper case, or a symbol. Empty if it is quoted or past the end."""
        index = self._index + ahead
        if index >= self._tokens_size or self._tokens[index].token_type in _QUOTED:
            return ""
        return self._tokens[index].text.upper()

    def at(self, *words: str) -> bool:
        return all(self.peek(i) == word.upper() for i, word in enumerate(words))

    def accept(self, *words: str) -> bool:
        if found := self.at(*words):
            self._advance(len(words))
        return found

    def expect(self, *words: str) -> None:
        for word in words:
            if not self.accept(word):
                raise self.unexpected(word if word[0].isalpha() else repr(word))

    def choice(self, words: Iterable[str], what: str) -> str:
        """Whichever of `words` comes next."""
        word = self.peek()
        if word not in words:
            raise self.unexpected(what, words)
        self._advance()
        return word

    def end(self) -> None:
        if not self.done:
            raise self.unexpected("the end of the statement")

    def name(self) -> str:
        token = self._curr
        quoted = token.token_type == TokenType.IDENTIFIER
        is_word = self.peek().replace("$", "_").isidentifier() or token.token_type == TokenType.VAR
        if not (quoted or is_word):
            raise self.unexpected("a name")
        self._advance()
        return self.statement.dialect.fold(token.text, quoted)

    def names(self) -> tuple[str, ...]:
        return tuple(self.separated(self.name, "."))

    def string(self) -> str:
        """Adjacent strings join, as Hive has it and as standard SQL does across lines."""
        if not self._match(TokenType.STRING):
            raise self.unexpected("a 'quoted' string")
        parts = [self._prev.text]
        while self._curr.token_type == TokenType.STRING and (
            self.statement.dialect.is_hive
            or "\n" in self.statement.text[self._prev.end : self._curr.start]
        ):
            parts.append(self._curr.text)
            self._advance()
        return "".join(parts)

    def integer(self) -> int:
        text = self.peek()
        if not (text.isascii() and text.isdigit() and len(text) < 19):
            raise self.unexpected("a whole number")
        self._advance()
        return int(text)

    def literal(self) -> str | int | Decimal | float | bool | None:
        if self._curr.token_type == TokenType.STRING:
            return self.string()
        for word, value in (("TRUE", True), ("FALSE", False), ("NULL", None)):
            if self.accept(word):
                return value
        sign = -1 if self.accept("-") else 1
        if not self._match(TokenType.NUMBER):
            raise self.unexpected("a number, a 'quoted' string, TRUE or FALSE")
        return sign * number(self._prev.text.upper().rstrip("YSLBD"))

    def separated(self, read: Callable[[], T], separator: str = ",") -> list[T]:
        items = [read()]
        while self.accept(separator):
            items.append(read())
        return items

    def listed(self, read: Callable[[], T], opening: str = "(", closing: str = ")") -> list[T]:
        self.expect(opening)
        items = self.separated(read)
        if not self.accept(closing):
            raise self.unexpected(f"',' or {closing!r}")
        return items

    def type(self, depth: int = 0) -> SqlType:
        with self.place():
            if depth > MAX_NESTING:
                raise SqlError(f"Types nest more than {MAX_NESTING} deep.")
            written = self.choice(_TYPES, "a type")
            kind = _TYPE_ALIASES.get(written, written)
            if kind in ("ARRAY", "MAP", "STRUCT"):
                return self._nested_type(kind, depth + 1)
            if kind == "DOUBLE":
                self.accept("PRECISION")
            elif kind in ("CHAR", "BINARY") and self.accept("VARYING"):
                kind = kind.replace("CHAR", "VARCHAR")
            elif written == "FLOAT" and self.statement.dialect.is_storm:
                kind = "DOUBLE"
            sized = kind in ("DECIMAL", "CHAR", "VARCHAR", "BINARY", "TIME", "TIMESTAMP")
            sizes = self.listed(self.integer) if sized and self.at("(") else []
            if len(sizes) > 1 + (kind == "DECIMAL"):
                raise SqlError(f"{written} has too many sizes.")
            if kind == "DECIMAL":
                sizes = sizes or [_DEFAULT_PRECISION[self.statement.dialect.name]]
                return types.decimal(*[*sizes, 0][:2])
            if kind.startswith("TIME"):
                return SqlType(kind)
            if kind == "CHAR" and not 0 < (sizes := sizes or [1])[0] <= 65_536:
                raise SqlError("CHAR holds 1 to 65,536 characters. Use VARCHAR.")
            return SqlType(kind, length=sizes[0] if sizes else None)

    def _nested_type(self, kind: str, depth: int) -> SqlType:
        def member() -> tuple[str, SqlType]:
            name = self.name()
            self.accept(":")
            found = name, self.type(depth)
            if self.accept("COMMENT"):
                self.string()
            return found

        if kind == "STRUCT":
            return types.struct(self.listed(member, "<", ">"))
        parts = self.listed(lambda: self.type(depth), "<", ">")
        if len(parts) != 1 + (kind == "MAP"):
            raise SqlError("Write ARRAY<element> or MAP<key, value>.")
        return types.array(*parts) if kind == "ARRAY" else types.map_of(*parts)

    def mark(self) -> int:
        return len(self.statement.text) if self.done else self._curr.start

    def place(self) -> Place:
        return Place(self.statement, self.mark())

    def error(self, message: str, at: int | None = None) -> SqlError:
        return self.statement.error(message, self.mark() if at is None else at)

    def unexpected(self, expected: str, options: Iterable[str] = ()) -> SqlError:
        written = self.statement.text[self._curr.start : self._curr.end + 1][:40]
        found = "the statement ends" if self.done else f"found {written}"
        message = f"Syntax error: expected {expected}, but {found}."
        if hint := did_you_mean(self.peek(), options or [expected] * expected.isupper()):
            return self.error(message + hint)
        # A mistyped keyword is taken for a name, so the trouble shows a word or two later.
        for token in reversed(self._tokens[max(self._index - 2, 0) : self._index + 1]):
            word = token.text.upper()
            if token.token_type == TokenType.VAR and (near := nearest(word, _CLAUSES, 0.75)):
                near += " BY" * (near in ("GROUP", "ORDER"))
                return self.error(f"{message} Did you mean {near} for {token.text}?", token.start)
        return self.error(message)

    def raise_error(self, message: str, token: Token = SENTINEL_NONE) -> NoReturn:
        if message.startswith(("Expecting ", "Expected ")):
            raise self.unexpected(message.partition(" ")[2].rstrip("."))
        if message.startswith("Required"):
            raise self.unexpected("the rest of the clause")
        raise self.error(f"Syntax error: {message}.", token.start if token else None)
