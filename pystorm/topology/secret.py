"""A reference to a secret, which is read only where it is used."""

import os
import sys
from dataclasses import dataclass
from pathlib import Path
from typing import Literal
from urllib.parse import quote, quote_plus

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
        if len(value) >= _SHORTEST_REDACTED and value not in _revealed:
            _revealed.update(form for form in _forms(value) if len(form) >= _SHORTEST_REDACTED)
        return value

    def __repr__(self) -> str:
        return f"Secret.{self.source}({self.name!r})"


def _forms(value: str) -> list[str]:
    """As a message may have it: in a `repr`, or in a URL."""
    data = value.encode(errors="surrogateescape")
    quoted = [quote(data), quote(data, safe=""), quote_plus(data)]
    return [value, value.strip(), repr(value)[1:-1], repr(data)[2:-1], *quoted]


def redact(text: str) -> str:
    """Hide every secret that this process has revealed."""
    for value in sorted(_revealed, key=len, reverse=True):
        text = text.replace(value, "[secret]")
    return text
