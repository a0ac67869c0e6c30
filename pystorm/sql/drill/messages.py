"""Messages' values as columns of Python values: only the fields that a query names."""

import json
import pkgutil
import re
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import lru_cache
from itertools import chain
from operator import attrgetter
from typing import Any, NamedTuple

import msgspec
import pyarrow as pa

from pystorm.connectors.kafka.cluster import describe
from pystorm.connectors.kafka.records import Records
from pystorm.sql.drill.options import JSON_READER, READER, SKIP, Options
from pystorm.sql.drill.shapes import MOST_MEMBERS, Clash, by_key
from pystorm.topology.errors import PystormError

_MOST_STRUCT_KEYS = 500
_NEEDS_ESCAPE = re.compile(r'["\\\x00-\x1f]')
_ESCAPE = re.compile(
    r"\\(?:ud[89ab]..\\ud[c-f]..|(ud[89a-f]..)|(?-i:u[0-9a-fA-F]{4}|[\"\\/bfnrt])|(.))", re.I | re.S
)
_BLANK = " \t\r\n"


class Decoded(NamedTuple):
    columns: dict[str, Sequence[Any]]
    rows: pa.BooleanArray
    """Which of the messages are rows."""
    skipped: int


class Decoder:
    """For one run of a partition's messages, in order."""

    def __init__(
        self, options: Options, wanted: frozenset[str] | None, exact: frozenset[str] = frozenset()
    ) -> None:
        """`wanted` has fields' names in lower case; None is all of them. Where a message has one
        in several spellings, that in `exact` counts."""
        self._options, self._wanted, self._exact = options, wanted, exact
        self._float_hook = str if options.all_text else None
        self._strict = msgspec.json.Decoder(dict, float_hook=self._float_hook).decode
        self._custom = None if options.reader == JSON_READER else load_reader(options.reader)
        self._dense = True
        self.keys: dict[str, None] = {}
        """Those met so far, wanted or not, up to some hundreds."""

    def decode(self, messages: Records) -> Decoded:
        if not self._custom:
            with suppress(ValueError, RecursionError):
                return self._all_at_once(messages.values)
        return self._one_by_one(messages)

    def _all_at_once(self, values: list[bytes | None]) -> Decoded:
        """Raises unless each value is empty, or a plain JSON object with nothing new to learn."""
        if not (texts := list(filter(None, values))):
            raise ValueError
        whole = len(texts) == len(values)
        rows = pa.repeat(True, len(values)) if whole else pa.array(list(map(bool, values)))
        b"\n".join(texts).decode()  # msgspec does not check the text that it skips.
        if not self.keys:
            self.keys = dict.fromkeys(self._strict(texts[0]))
        names = tuple(filter(self._is_wanted, self.keys))

        def columns(known: tuple[str, ...] | None) -> dict[str, Sequence[Any]]:
            structs = list(map(_struct_decoder(names, known, self._float_hook).decode, texts))
            return {key: list(map(attrgetter(f"w{at}"), structs)) for at, key in enumerate(names)}

        # Passing over unknown keys is quicker, and safe while each exact spelling has a value.
        complete = self._wanted is not None and len(names) == len(self._wanted)
        if self._dense and complete and self._exact.issuperset(names):
            found = columns(None)
            if all(all(column) or None not in column for column in found.values()):
                return Decoded(found, rows, 0)
            self._dense = False
        return Decoded(columns(tuple(self.keys)), rows, 0)

    def _one_by_one(self, messages: Records) -> Decoded:
        read, found, skipped = self._by_reader if self._custom else self._strict, [], 0
        for index, value in enumerate(messages.values):
            each = None
            try:
                each = read(value or b"")
            except Exception as error:
                if (problem := error if self._custom else None) is None and value:
                    try:
                        each = self._lenient(value)
                    except (ValueError, RecursionError) as again:
                        problem = again
                if problem and not self._options.skip_invalid:
                    raise self._refusal(messages, index, problem) from None
                skipped += problem is not None
            found.append(each)
        objects = [each for each in found if each is not None]
        keys = dict.fromkeys(chain.from_iterable(objects))
        if len(self.keys) <= _MOST_STRUCT_KEYS:
            self.keys |= keys
        names = [key for key in keys if self._is_wanted(key)]
        if len(names) > MOST_MEMBERS:
            raise too_wide(messages.partition[0])
        rows = pa.array([each is not None for each in found])
        try:
            return Decoded(by_key(objects, names, self._exact), rows, skipped)
        except Clash as clash:
            raise PystormError(
                f"A message of {describe(messages.partition)} has two fields named `{clash}` that "
                "differ only in case. Spell one exactly, the same way throughout the query and "
                f"without *, or rename one in a {READER}."
            ) from None

    def _is_wanted(self, key: str) -> bool:
        return self._wanted is None or key.lower() in self._wanted

    def _lenient(self, value: bytes) -> dict[str, Any] | None:
        """It takes all that msgspec takes in a field that it skips, so the path never matters."""
        if not (text := value.decode("utf-8-sig").strip(_BLANK)):
            return None
        found = json.loads(
            _ESCAPE.sub(self._escape, text),
            parse_float=self._float_hook,
            parse_constant=self._constant,
        )
        if not isinstance(found, dict | None):
            raise ValueError("it is not an object")
        return found

    def _escape(self, found: re.Match[str]) -> str:
        half_of_a_pair, other = found.groups()
        if half_of_a_pair and all(digit in "0123456789abcdefABCDEF" for digit in found[0][2:]):
            return "\ufffd"
        return json.dumps(other)[1:-1] if other and self._options.any_escape else found[0]

    def _constant(self, word: str) -> Any:
        if not self._options.nan_inf:
            raise ValueError(f"it holds {word}, and store.kafka.reader.allow_nan_inf is false")
        return word if self._options.all_text else float(word)

    def _by_reader(self, value: bytes | None) -> Any:
        assert self._custom
        if not (value and value.strip()) or (found := self._custom(value)) is None:
            return None
        if not isinstance(found := msgspec.to_builtins(found, str_keys=True), dict):
            raise TypeError(f"it returned a {type(found).__name__}, not a dict")
        return found

    def _refusal(self, messages: Records, index: int, problem: Exception) -> PystormError:
        how = f"cannot be read by {self._options.reader}: {problem!r}"
        return PystormError(
            f"The message at offset {messages.offsets[index]} of {describe(messages.partition)} "
            f"{how if self._custom else f'is not a valid JSON record: {problem}'}. "
            f"To skip such messages, run: ALTER SESSION SET `{SKIP}` = true"
        )


def too_wide(topic: str) -> PystormError:
    return PystormError(
        f"The messages of {topic!r} have over {MOST_MEMBERS} different fields. Name those that you "
        "need in place of *."
    )


def load_reader(name: str) -> Callable[[bytes], Any]:
    try:
        found = pkgutil.resolve_name(name)
        if not callable(found):
            raise TypeError("it is not callable")
    except Exception as error:
        raise PystormError(
            f"{READER} must be '{JSON_READER}' or a Python function's dotted name. "
            f"{name!r} cannot be used: {error}."
        ) from None
    return found  # type: ignore[no-any-return]


@lru_cache(64)
def _struct_decoder(
    wanted: tuple[str, ...], known: tuple[str, ...] | None, float_hook: Any
) -> msgspec.json.Decoder[Any]:
    """Given the `known` keys it refuses others, as one might be a new spelling of a wanted one."""
    names = {f"w{index}": key for index, key in enumerate(wanted)}
    names |= {f"s{index}": key for index, key in enumerate(known or ()) if key not in wanted}
    if (
        len(names) > _MOST_STRUCT_KEYS
        or len(set(map(str.lower, wanted))) < len(wanted)
        or _NEEDS_ESCAPE.search("".join(names.values()))
    ):
        raise ValueError
    fields = [(name, Any if name[0] == "w" else msgspec.Raw, None) for name in names]
    struct = msgspec.defstruct(
        "Message", fields, rename=names, forbid_unknown_fields=known is not None, gc=False
    )
    return msgspec.json.Decoder(struct, float_hook=float_hook)
