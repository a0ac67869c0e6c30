"""Regex functions that run in Python, for the patterns and texts that RE2 cannot handle."""

from collections.abc import Callable
from functools import lru_cache
from typing import Any

from pystorm.formats.java_regex import JavaRegex, RegexError

_compiled = lru_cache(256)(JavaRegex)


@lru_cache(256)
def _replacer(pattern: str, replacement: str) -> Callable[[list[str]], list[str]]:
    return _compiled(pattern).replacer(replacement)


def _extract(text: str, pattern: str, group: int) -> list[str | None]:
    """In a list, because DuckDB lets a function return NULL only if it also takes NULL."""
    regex = _compiled(pattern)
    if not 0 <= group <= regex.groups:
        raise RegexError(f"The regex {regex} has no group {group}.")
    found = regex.search(text)
    return [found[group] if found else ""]


# Each has its parameters' and its result's DuckDB types.
FUNCTIONS: dict[str, tuple[Callable[..., Any], Any, Any]] = {
    "java_regex_find": (lambda s, p: bool(_compiled(p).search(s)), ["VARCHAR"] * 2, "BOOLEAN"),
    "java_regex_match": (lambda s, p: bool(_compiled(p).fullmatch(s)), ["VARCHAR"] * 2, "BOOLEAN"),
    "java_regex_split": (lambda s, p: _compiled(p).split(s), ["VARCHAR"] * 2, "VARCHAR[]"),
    "java_regex_replace": (lambda s, p, r: _replacer(p, r)([s])[0], ["VARCHAR"] * 3, "VARCHAR"),
    "java_regex_extract": (_extract, ["VARCHAR", "VARCHAR", "INTEGER"], "VARCHAR[]"),
}
