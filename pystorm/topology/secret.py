"""A reference to a secret, which is read only where it is used."""

import json
import os
import re
import sys
from base64 import b64encode
from dataclasses import dataclass
from functools import cache
from itertools import groupby
from pathlib import Path
from typing import Literal

from pystorm.topology.errors import PystormError

_SHORTEST_REDACTED = 4
_revealed: set[str] = set()
NAMED_FILES: set[tuple[str, str, int]] = set()
"""Each path that `Secret.file` has been given, with the source file and line of the call."""


@dataclass(frozen=True, repr=False)
class Secret:
    """Names an environment variable or a file on the worker. It never holds the value."""

    source: Literal["env", "file"]
    name: str

    @classmethod
    def env(cls, name: str) -> "Secret":
        return cls("env", name)

    @classmethod
    def file(cls, path: str | os.PathLike[str]) -> "Secret":
        name, caller = os.fspath(path), sys._getframe(1)
        NAMED_FILES.add((name, caller.f_code.co_filename, caller.f_lineno))
        return cls("file", name)

    def reveal(self) -> str:
        """Read the value now. A file's final line break is not part of it."""
        try:
            if self.source == "env":
                value = os.environ[self.name]
            else:
                value = Path(self.name).expanduser().read_text("utf-8-sig").rstrip("\r\n")
        except KeyError:
            raise PystormError(f"{self} is not set. Export it where the worker runs.") from None
        except OSError as error:
            raise PystormError(f"{self} cannot be read: {error.strerror}.") from None
        except UnicodeDecodeError:
            raise PystormError(f"{self} is not UTF-8 text.") from None
        if len(value) >= _SHORTEST_REDACTED:
            _revealed.add(value)
        return value

    def __repr__(self) -> str:
        return f"Secret.{self.source}({self.name!r})"


def redact(text: str) -> str:
    """Hide every secret that this process has revealed."""
    for value in sorted(_revealed, key=len, reverse=True):
        for pattern in _patterns(value):
            text = pattern.sub("[secret]", text)
    return text


@cache
def _patterns(value: str) -> list[re.Pattern[str]]:
    """Each library escapes other characters, so each character may be in any of its spellings."""
    data = _encoded(value)
    forms = dict.fromkeys([value, value.strip(), *(_in_base64(data, skip) for skip in range(3))])
    return [
        re.compile("".join(_spellings(char, len(list(run))) for char, run in groupby(form)))
        for form in forms
        if len(form) >= _SHORTEST_REDACTED
    ]


def _spellings(char: str, times: int) -> str:
    """A pattern for a run of this character: in a URL, in a `repr` or in JSON."""
    if char.isascii() and char.isalnum():
        return char * times
    data = _encoded(char)
    in_url = "".join(f"%(?:25)?(?i:{byte:02x})" for byte in data)
    # Escaped text may be escaped again, as in the repr of an error that quotes JSON.
    if char == "\\":
        return rf"(?:\\|{in_url}){{{times},{4 * times}}}"
    written = {char, repr(char)[1:-1], repr(data)[2:-1], json.dumps(char)[1:-1]}
    written |= {"+"} if char == " " else {f"\\{char}"} if char in "'/" else set()
    longest_first = sorted(written, key=len, reverse=True)
    escaped = (re.escape(each).replace(r"\\", r"\\{1,4}") for each in longest_first)
    return f"(?:{'|'.join([in_url, *escaped])}){{{times}}}"


def _in_base64(data: bytes, skip: int) -> str:
    """The part that these bytes alone decide after so many others, as in a Basic header."""
    return b64encode(bytes(skip) + data).decode()[-(-skip * 4 // 3) : (skip + len(data)) * 4 // 3]


def _encoded(text: str) -> bytes:
    return text.encode(errors="surrogateescape")
