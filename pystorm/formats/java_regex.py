"""Java's regular expressions, as Flume's and Hive's users write them.

A pattern is translated or refused with the cause; it is never read in another way. The methods
run it on the `regex` package under a time limit. For whole columns there is `re2`, the same
pattern for DuckDB and pyarrow, which cannot backtrack at all.
"""

import re
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from functools import cached_property

import regex

from pystorm.formats.java_syntax import Translation
from pystorm.topology.errors import PystormError

TIMEOUT_SECS = 2.0
MAX_LENGTH = 50_000

Match = regex.Match[str]
Replacement = list[str | int]
"""Literal text and the numbers of groups."""

_REPLACEMENT = re.compile(r"\\(.)|\$\{([a-zA-Z0-9]+)\}|\$([0-9]+)|([^\\$]+)|(.)", re.DOTALL)


class RegexError(PystormError, ValueError):
    """A pattern or a replacement is wrong, or uses something that we cannot translate."""


class RegexTimeout(PystormError):
    """Not a `TimeoutError`, which would be tried again: the same text would fail again."""


def text_of(body: bytes) -> str:
    """Bytes as text to match. Those that are not UTF-8 come back unchanged from `bytes_of`."""
    return body.decode("utf-8", "surrogateescape")


def bytes_of(text: str) -> bytes:
    return text.encode("utf-8", "surrogateescape")


class JavaRegex:
    """`flags` are Java's letters, such as `"is"` for any case and a `.` that matches anything.

    `re2` is `None` if RE2 cannot express the pattern, and `beyond_re2` then says why. RE2's `$`
    and `\\b` are Java's on most texts only: `re2_unless`, if set, is an RE2 pattern that finds the
    others, which must go through the methods. Groups keep their numbers in every form.
    """

    def __init__(self, pattern: str, flags: str = "") -> None:
        self.pattern = pattern
        try:
            if len(pattern) > MAX_LENGTH:
                raise ValueError(f"it is longer than {MAX_LENGTH:,} characters")
            translation = Translation(pattern, flags)
        except ValueError as error:
            raise RegexError(f"The regex {self} cannot be used: {error}.") from None
        self.groups, self.names = translation.groups, translation.names
        self.may_match_nothing = translation.whole.nullable
        self.beyond_re2 = translation.beyond_re2
        self.re2 = None if self.beyond_re2 else translation.whole.re2
        self.re2_unless = "|".join(sorted(translation.re2_differs)) or None
        self._python, self.tree = translation.whole.python, translation.whole.tree

    def __str__(self) -> str:
        return f"'{self.pattern[:200]}{'...' * (len(self.pattern) > 200)}'"

    @cached_property
    def _compiled(self) -> regex.Pattern[str]:
        return regex.compile(self._python)

    def search(self, text: str) -> Match | None:
        """Java's `find`."""
        return self.search_all([text])[0]

    def fullmatch(self, text: str) -> Match | None:
        """Java's `matches`."""
        return self.fullmatch_all([text])[0]

    def search_all(self, texts: Iterable[str]) -> list[Match | None]:
        return self._each(self._compiled.search, texts)

    def fullmatch_all(self, texts: Iterable[str]) -> list[Match | None]:
        return self._each(self._compiled.fullmatch, texts)

    def finditer(self, text: str) -> Iterator[Match]:
        """Successive matches. After an empty one Java moves on by a character; Python does not."""
        at = 0
        with self._limited():
            while at <= len(text) and (
                found := self._compiled.search(text, at, concurrent=False, timeout=TIMEOUT_SECS)
            ):
                yield found
                at = found.end() + (found.end() == found.start())

    def split(self, text: str) -> list[str]:
        """Java's `split(text, -1)`: empty pieces at the end are kept."""
        pieces, at = [], 0
        for found in self.finditer(text):
            if found.end():
                pieces.append(text[at : found.start()])
                at = found.end()
        return [*pieces, text[at:]]

    def replacement(self, written: str) -> Replacement:
        """Read a replacement string, with its `$1`, `${name}` and `\\$`."""
        parts: Replacement = []
        for escaped, name, digits, text, stray in _REPLACEMENT.findall(written):
            size = 1
            while size < len(digits) and int(digits[: size + 1]) <= self.groups:
                size += 1
            if stray or (name and name not in self.names) or int(digits[:1] or 0) > self.groups:
                cause = (
                    f"has a {stray} on its own. Write \\{stray} for the character"
                    if stray
                    else f"uses group {name or digits[0]}, which the regex {self} does not have"
                )
                raise RegexError(f"The replacement '{written}' {cause}.")
            if digits or name:
                parts.append(int(digits[:size]) if digits else self.names[name])
            if literal := escaped + text + digits[size:]:
                parts.append(literal)
        return parts

    def re2_replacement(self, written: str) -> str | None:
        """The replacement for RE2's global replace, or `None` if that would not act as Java's."""
        parts = self.replacement(written)
        beyond = any(isinstance(part, int) and part > 9 for part in parts)
        if self.re2 is None or self.may_match_nothing or beyond:
            return None
        return _template(parts, "\\{}")

    def replacer(self, written: str) -> Callable[[Iterable[str]], list[str]]:
        """Java's `replaceAll`, as a function of many texts."""
        template = _template(self.replacement(written), "\\g<{}>")

        def stepwise(text: str) -> str:
            pieces, at = [], 0
            for found in self.finditer(text):
                pieces.append(text[at : found.start()] + found.expand(template))
                at = found.end()
            return "".join([*pieces, text[at:]])

        def replace(texts: Iterable[str]) -> list[str]:
            if self.may_match_nothing:
                return list(map(stepwise, texts))
            sub = self._compiled.sub
            with self._limited():
                return [sub(template, text, 0, None, None, False, TIMEOUT_SECS) for text in texts]

        return replace

    def _each(self, run: Callable[..., Match | None], texts: Iterable[str]) -> list[Match | None]:
        # Giving up the interpreter lock for each text would cost far more than the match.
        with self._limited():
            return [run(text, concurrent=False, timeout=TIMEOUT_SECS) for text in texts]

    @contextmanager
    def _limited(self) -> Iterator[None]:
        try:
            yield
        except TimeoutError:
            raise RegexTimeout(
                f"The regex {self} was stopped after backtracking for {TIMEOUT_SECS:g} s on one "
                "text. Rewrite repeats that overlap, such as (a+)+ or (.*)*."
            ) from None


def _template(parts: Replacement, group: str) -> str:
    return "".join(
        group.format(part) if isinstance(part, int) else part.replace("\\", "\\\\")
        for part in parts
    )
