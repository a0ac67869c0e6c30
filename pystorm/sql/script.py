"""Cuts a script into statements, and a statement into words that know their place."""

import re
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cache

from pystorm.sql.dialects import Dialect
from pystorm.sql.errors import SqlError

_EXCERPT_MARGIN = 60


@dataclass(frozen=True)
class Statement:
    """One statement without its `;`, and where it starts in its script."""

    text: str
    dialect: Dialect
    line: int = 1
    column: int = 1

    def error(self, message: str, offset: int = 0) -> SqlError:
        """An error that points at a character of the text."""
        *above, before = self.text[:offset].split("\n")
        after = self.text[offset : offset + _EXCERPT_MARGIN].partition("\n")[0]
        shown = before[-_EXCERPT_MARGIN:]
        line = "".join(c if c.isprintable() else " " for c in shown + after)
        return SqlError(
            message,
            self.line + len(above),
            len(before) + (1 if above else self.column),
            f"  {line}\n  {' ' * len(shown)}^",
        )


@dataclass(frozen=True)
class Place:
    """A character of a statement. In a `with` block, it is given to errors that have none."""

    statement: Statement
    offset: int

    def error(self, message: str) -> SqlError:
        return self.statement.error(message, self.offset)

    def __enter__(self) -> None:
        pass

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        if isinstance(error, SqlError) and error.line is None:
            raise self.error(error.message) from None


@cache
def _lexer(hive: bool, name_quote: str) -> re.Pattern[str]:
    strings = r"""'(?:[^'\\]++|\\.)*+'|"(?:[^"\\]++|\\.)*+["]""" if hive else r"'(?:[^']++|'')*+'"
    suffix = "(?:BD|[YSLD])?" if hive else ""
    return re.compile(
        rf"""(?P<blank>[\s\ufeff]+|--[^\n]*|/\*.*?\*/)
        |(?P<string>{strings})
        |(?P<bytes>x'[^']*+')
        |(?P<quoted>{name_quote}(?:[^{name_quote}]++|{name_quote}{name_quote})*+{name_quote})
        |(?P<number>(?>(?:[0-9]+\.?[0-9]*|\.[0-9]+)(?:e[-+]?[0-9]+)?){suffix}(?![\w$]))
        |(?P<word>(?:(?:GROUP|ORDER|PARTITION|CLUSTER|DISTRIBUTE|SORT)\s+BY|SIMILAR\s+TO)\b
            |\w[\w$]*)
        |(?P<unclosed>(?:['{name_quote}{'"' if hive else ""}]|/\*).*)
        |(?P<symbol><=>|<>|!=|<=|>=|==|=>|\|\||.)""",
        re.VERBOSE | re.DOTALL | re.IGNORECASE,
    )


def lexemes(text: str, dialect: Dialect) -> Iterator[re.Match[str]]:
    """Everything but blanks and comments. A match's `lastgroup` is its kind."""
    found = _lexer(dialect.is_hive, dialect.name_quote).finditer(text)
    return (match for match in found if match.lastgroup != "blank")


def statements(text: str, dialect: Dialect) -> list[Statement]:
    """A statement ends at `;` or, in Storm SQL, before a line that starts the next."""
    text = re.sub("\r\n?", "\n", text.removeprefix("\ufeff"))
    spans: list[list[int]] = []
    ended = True
    for match in lexemes(text, dialect):
        if match[0] == ";":
            ended = True
        elif ended or (
            dialect.is_storm
            and match[0].upper() in ("CREATE", "INSERT")
            and "\n" in text[spans[-1][1] : match.start()]
        ):
            spans.append(list(match.span()))
            ended = False
        else:
            spans[-1][1] = match.end()
    found, line, counted, line_end = [], 1, 0, -1
    for start, end in spans:
        line += text.count("\n", counted, start)
        line_end, counted = max(line_end, text.rfind("\n", counted, start)), start
        found.append(Statement(text[start:end], dialect, line, start - line_end))
    return found


def is_complete(text: str, dialect: Dialect) -> bool:
    """Whether a shell has been given a final `;`, outside quotes and comments."""
    return [match[0] for match in lexemes(text, dialect)][-1:] == [";"]
