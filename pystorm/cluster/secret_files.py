"""Finds the files that `Secret.file` names, also in code that has yet to run."""

import ast
import os
import re
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import NamedTuple

from pystorm.topology.secret import NAMED_FILES

_TEST = re.compile(r"test_.*|.*_test|conftest")


class Use(NamedTuple):
    """A `Secret.file` in a source file, which this process has not run."""

    source: Path
    line: int
    path: str | None
    """None if it is computed."""


def uses_to_come(files: Iterable[Path]) -> Iterator[Use]:
    have_run = {(os.path.realpath(source), line) for _, source, line in NAMED_FILES.copy()}
    for source in files:
        nodes, real = _nodes(source), os.path.realpath(source)
        calls = {node.func: node for node in nodes if isinstance(node, ast.Call)}
        aliases = (node for node in nodes if isinstance(node, ast.alias) and node.name == "Secret")
        names = {"Secret", *(each.asname for each in aliases)}
        for node in nodes:
            if isinstance(node, ast.Attribute) and node.attr == "file" and _is(node.value, names):
                whole = calls.get(node, node)
                lines = range(whole.lineno, (whole.end_lineno or 0) + 1)
                path = _literal(whole)
                if path is not None or not (
                    _TEST.fullmatch(source.stem) or any((real, n) in have_run for n in lines)
                ):
                    yield Use(source, node.lineno, path)


def _nodes(source: Path) -> list[ast.AST]:
    try:
        code = source.read_bytes() if source.suffix == ".py" else b""
        return list(ast.walk(ast.parse(code))) if b"Secret" in code and b".file" in code else []
    except (OSError, SyntaxError, ValueError):
        return []  # No worker could run it either.


def _is(node: ast.expr, names: Iterable[str | None]) -> bool:
    return ast.unparse(node).rpartition(".")[2] in names


def _literal(call: ast.expr) -> str | None:
    """The call's one argument, if that is a string or a `Path` of one."""
    match call:
        case (
            ast.Call(args=[given], keywords=[])
            | ast.Call(args=[], keywords=[ast.keyword(value=given)])
        ):
            if isinstance(given, ast.Call) and _is(given.func, ["Path"]):
                return _literal(given)
            if isinstance(given, ast.Constant) and isinstance(given.value, str):
                return given.value.replace("\0", "")
    return None
