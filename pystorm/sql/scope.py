"""The names that one SELECT can see."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from pystorm.sql.dialects import Dialect
from pystorm.sql.errors import SqlError
from pystorm.sql.expr import Expr
from pystorm.topology.errors import nearest


@dataclass(frozen=True)
class Entry:
    """`table` is the path that may qualify the name, such as `("kafka", "clicks")`."""

    table: tuple[str, ...]
    name: str
    value: Expr
    # A name that an open table may or may not have. It yields to any other, and `*` omits it.
    assumed: bool = False
    # One side's copy of a USING column, which only its qualified name reaches.
    merged: bool = False


class Scope:
    def __init__(self, dialect: Dialect, entries: Iterable[Entry], outer: "Scope | None" = None):
        self.dialect, self.entries, self.outer = dialect, list(entries), outer
        self._by_key: dict[str, list[Entry]] = {}
        for entry in self.entries:
            self._by_key.setdefault(dialect.key(entry.name), []).append(entry)

    def belongs(self, entry: Entry, table: Sequence[str]) -> bool:
        if not table:
            return not entry.merged
        key = self.dialect.key
        return [*map(key, entry.table[-len(table) :])] == [*map(key, table)]

    def find(self, table: Sequence[str], name: str, assumed: bool = False) -> Entry | None:
        """The column of this SELECT's own tables, among the known names or the `assumed`."""
        found = [
            entry
            for entry in self._by_key.get(self.dialect.key(name), ())
            if entry.assumed == assumed and self.belongs(entry, table)
        ]
        if len(found) > 1 and (exact := [e for e in found if e.name == name]):
            found = exact if len({e.table for e in found}) == 1 else found
        if len({entry.value for entry in found}) > 1:
            options = dict.fromkeys(".".join([*e.table[-1:], e.name]) for e in found)
            advice = f"Write {' or '.join(options)}" if len(options) > 1 else "Rename one with AS"
            raise SqlError(f"Column {name!r} is ambiguous. {advice}.")
        return found[0] if found else None

    def resolve(self, path: Sequence[str]) -> tuple[Entry, Sequence[str]]:
        """The column that a dotted name starts with, and the members that follow it."""
        scopes = [self]
        while scopes[-1].outer:
            scopes.append(scopes[-1].outer)
        # A table's name wins over a column's, and an inner SELECT over an outer one.
        for split in reversed(range(min(len(path), 3))):
            for scope in scopes:
                for assumed in (False, True):
                    if entry := scope.find(path[:split], path[split], assumed):
                        return entry, path[split + 1 :]
        raise self._unknown(path, [entry for scope in scopes for entry in scope.entries])

    def _unknown(self, path: Sequence[str], entries: list[Entry]) -> SqlError:
        inside = [entry for entry in entries if len(path) > 1 and self.belongs(entry, path[:1])]
        if inside:
            names = [entry.name for entry in inside]
            return SqlError(f"{path[0]!r} has no column {path[1]!r}.{self._advice(path[1], names)}")
        names = [entry.name for entry in entries if not entry.assumed]
        if len(path) > 1:
            names = [entry.table[-1] for entry in entries if entry.table] + names
        what = "Column" if len(path) == 1 else "Table or column"
        return SqlError(f"{what} {path[0]!r} does not exist.{self._advice(path[0], names)}")

    def _advice(self, name: str, names: list[str]) -> str:
        folded = {known.lower(): known for known in names}
        if near := nearest(name.lower(), folded):
            spelled = folded[near]
            if self.dialect.fold(spelled, False) != spelled:
                spelled = f'"{spelled}"'
            return f" Did you mean {spelled}?"
        listed = ", ".join(list(folded.values())[:20])
        return f" There are: {listed}{', ...' * (len(folded) > 20)}." if names else ""
