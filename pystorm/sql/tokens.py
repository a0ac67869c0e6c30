"""Turns a statement into sqlglot's tokens.

Only the words of the grammar that we support are keywords. That leaves `user`, `date` and
`value` free to name columns, and keeps the parser out of other databases' syntax.
"""

import re
from decimal import Decimal

from sqlglot.tokenizer_core import Token, TokenType

from pystorm.sql.script import Statement, lexemes

MAX_STATEMENT_CHARACTERS = 1_000_000
MAX_NESTING = 64

_KEYWORDS = {
    word.replace("_", " "): TokenType[word]
    for word in re.findall(
        r"\w+",
        """SELECT FROM WHERE GROUP_BY HAVING ORDER_BY LIMIT OFFSET FETCH FIRST NEXT AND OR NOT NULL
        TRUE FALSE UNKNOWN IS IN BETWEEN LIKE ILIKE RLIKE SIMILAR_TO ESCAPE CASE WHEN THEN ELSE END
        DISTINCT ALL JOIN INNER LEFT RIGHT FULL OUTER CROSS SEMI ANTI NATURAL ON USING UNION
        INTERSECT EXCEPT WITH RECURSIVE VALUES EXISTS LATERAL VIEW ASC DESC OVER PARTITION_BY ROW
        ROWS RANGE FILTER DIV INSERT INTO CLUSTER_BY DISTRIBUTE_BY SORT_BY WINDOW QUALIFY""",
    )
} | {"AS": TokenType.ALIAS, "REGEXP": TokenType.RLIKE, "MINUS": TokenType.EXCEPT}
_SYMBOLS = {
    symbol: TokenType[name]
    for symbol, name in re.findall(
        r"(\S+) (\w+)",
        """( L_PAREN  ) R_PAREN  [ L_BRACKET  ] R_BRACKET  { L_BRACE  } R_BRACE  , COMMA  . DOT
        + PLUS  - DASH  * STAR  / SLASH  % MOD  || DPIPE  & AMP  | PIPE  ^ CARET  ~ TILDE  = EQ
        == EQ  <> NEQ  != NEQ  < LT  <= LTE  > GT  >= GTE  <=> NULLSAFE_EQ  ! NOT""",
    )
}
_CURLY_QUOTES = "\u2018\u2019\u201c\u201d"
_ESCAPES = {"0": "\0", "b": "\b", "n": "\n", "r": "\r", "t": "\t", "Z": "\x1a"}
_ESCAPES |= {"%": "\\%", "_": "\\_"}


def tokenize(statement: Statement) -> list[Token]:
    text, dialect = statement.text, statement.dialect
    if len(text) > MAX_STATEMENT_CHARACTERS:
        raise statement.error(
            f"The statement has {len(text):,} characters, and the limit is "
            f"{MAX_STATEMENT_CHARACTERS:,}. Keep long lists of values in a table."
        )
    if broken := re.search("[\ud800-\udfff]", text):
        raise statement.error("This is not a Unicode character. Save as UTF-8.", broken.start())
    tokens: list[Token] = []
    depth = 0
    for match in lexemes(text, dialect):
        value, start = match[0], match.start()
        match match.lastgroup:
            case "string":
                kind = TokenType.STRING
                value = _unescape(value[1:-1]) if dialect.is_hive else _undouble(value)
            case "quoted":
                kind, value = TokenType.IDENTIFIER, _undouble(value)
                if not value or "\0" in value:
                    raise statement.error("A name cannot be empty or hold a NUL.", start)
            case "bytes":
                kind, value = TokenType.HEX_STRING, value[2:-1]
            case "number":
                kind = TokenType.NUMBER
            case "word":
                value = " ".join(value.split())
                kind = _KEYWORDS.get(value.upper(), TokenType.VAR)
                if tokens and tokens[-1].token_type == TokenType.DOT:
                    kind = TokenType.VAR
            case "unclosed":
                what = "comment" if value[0] == "/" else f"quote {value[0]}"
                raise statement.error(f"The {what} that opens here is never closed.", start)
            case _:
                if value in _CURLY_QUOTES:
                    raise statement.error(
                        f"Syntax error: {value} is a curly quote. Retype it as a straight one (').",
                        start,
                    )
                if value in '"`':
                    raise statement.error(
                        f"Syntax error: {value} quotes nothing here. Write 'text' and "
                        f"{dialect.name_quote}name{dialect.name_quote}.",
                        start,
                    )
                # No rule of the grammar takes a BREAK, so a stray symbol is a syntax error.
                kind = _SYMBOLS.get(value, TokenType.BREAK)
                depth += (value in "([{") - (value in ")]}")
                if depth > MAX_NESTING:
                    raise statement.error(f"Brackets nest more than {MAX_NESTING} deep.", start)
        tokens.append(Token(kind, value, start=start, end=match.end() - 1))
    return tokens


def number(text: str) -> int | Decimal | float:
    """Digits alone are an integer, a point makes a decimal and an exponent a float."""
    if "e" in text.lower():
        return float(text)
    return int(text) if text.isdigit() and len(text) < 100 else Decimal(text)


def _undouble(quoted: str) -> str:
    return quoted[1:-1].replace(quoted[0] * 2, quoted[0])


def _unescape(text: str) -> str:
    def character(match: re.Match[str]) -> str:
        if match[1]:
            return chr(int(match[1], 16))
        return chr(int(match[2], 8)) if match[2] else _ESCAPES.get(match[3], match[3])

    text = re.sub(r"\\(?:u([0-9a-fA-F]{4})|([01][0-7]{2})|(.))", character, text, flags=re.DOTALL)
    # Two \u escapes may spell one character.
    return text.encode("utf-16", "surrogatepass").decode("utf-16", "replace")
