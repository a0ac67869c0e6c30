"""Questions about sqlglot's parse trees."""

from collections.abc import Sequence

from sqlglot import exp

from pystorm.sql.script import Place


def place_of(node: exp.Expr) -> Place:
    """Where a node starts."""
    for part in node.dfs():
        if "at" in part.meta:
            return part.meta["at"]  # type: ignore[no-any-return]
    while "near" not in node.meta and "at" not in node.meta and node.parent:
        node = node.parent
    return node.meta.get("near") or node.meta["at"]  # type: ignore[no-any-return]


def only(node: exp.Expr, *allowed: str) -> None:
    """Refuse whatever else sqlglot has read into a node, so that nothing is passed over."""
    for name, value in node.args.items():
        if name not in allowed and value:
            first = value[0] if isinstance(value, list) else value
            part = first if isinstance(first, exp.Expr) else node
            words = {"windows": "WINDOW", "alias": "A named window", "expressions": "BY"}
            what = words.get(name) or name.replace("_", " ").strip().upper()
            raise place_of(part).error(f"{what} is not supported here.")


def dotted(node: exp.Expr) -> tuple[exp.Expr, Sequence[str]]:
    """What a chain of dots starts with, and the names that follow."""
    members = []
    while isinstance(node, exp.Dot):
        members.append(node.expression.name)
        node = node.this
    return node, members[::-1]
