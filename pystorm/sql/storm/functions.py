"""Python functions in SQL. Their annotations give their types."""

import inspect
import typing
from collections.abc import Callable
from dataclasses import dataclass
from datetime import date, datetime, time
from decimal import Decimal
from pkgutil import resolve_name
from types import NoneType, UnionType
from typing import Any

import msgspec

from pystorm.formats.typed import Column, fitter
from pystorm.sql import types
from pystorm.sql.errors import SqlError
from pystorm.sql.types import SqlType
from pystorm.topology.errors import Halt, did_you_mean
from pystorm.topology.retry import Retry

_TYPES: dict[Any, SqlType] = {
    bool: types.BOOLEAN,
    int: types.BIGINT,
    float: types.DOUBLE,
    str: types.VARCHAR,
    bytes: types.BINARY,
    Decimal: types.decimal(38, 18),
    date: types.DATE,
    time: types.TIME,
    datetime: types.TIMESTAMP,
    **dict.fromkeys([Any, object, dict, list], types.ANY),
}
_is_outage = Retry().is_outage


class Failure(Exception):
    """Of a function, on one row."""


@dataclass(frozen=True)
class PythonFunction:
    name: str
    sql: str
    """What DuckDB knows it as."""
    function: Callable[..., Any]
    parameters: tuple[SqlType, ...]
    required: tuple[int, ...]
    """The parameters that take no None."""
    result: SqlType
    zone: str

    def prepare(self, stops: list[Exception]) -> Callable[..., Any]:
        """For DuckDB to call. What it raises and no row is to blame for is put in `stops`."""
        function, required, label = self.function, self.required, f"its result type {self.result}"
        function = function().evaluate if isinstance(function, type) else function
        json = [at for at, each in enumerate(self.parameters) if each == types.ANY]
        column = Column(
            "", self.result.arrow, label, None, self.result == types.ANY, zone=self.zone
        )
        natural, fit = column.natural, fitter(column)

        def call(*values: Any) -> Any:
            if stops or (None in values and any(values[at] is None for at in required)):
                return None
            if json:
                values = tuple(
                    msgspec.json.decode(value) if at in json and value is not None else value
                    for at, value in enumerate(values)
                )
            try:
                result = function(*values)
            except Exception as error:
                if _is_outage(error) or isinstance(error, Halt):
                    stops.append(error)
                    return None
                raise Failure(f"{type(error).__name__}: {error}") from None
            if result is None or type(result) is natural:
                return result
            try:
                return fit(result)
            except ValueError as error:
                raise Failure(f"it returned {result!r:.80}, which {error}") from None

        call.__signature__ = inspect.Signature(  # type: ignore[attr-defined]
            [
                inspect.Parameter(f"a{at}", inspect.Parameter.POSITIONAL_ONLY)
                for at in range(len(self.parameters))
            ]
        )
        return call

    def register(self, connection: Any, call: Callable[..., Any], volatile: bool) -> None:
        """Unless it is `volatile`, rows with the same arguments may share one call."""
        kinds, result = [each.duckdb for each in self.parameters], self.result.duckdb
        connection.create_function(
            self.sql, call, kinds, result, null_handling="special", side_effects=volatile
        )


def load_function(name: str, path: str, sql: str, zone: str) -> PythonFunction:
    """`path` names a function, or a class that has `evaluate`."""
    found = target = _imported(path)
    if isinstance(found, type):
        if not hasattr(found, "evaluate"):
            raise SqlError(f"The class {path} has no method named evaluate.")
        target = found.evaluate
    needs_instance = isinstance(found, type) and inspect.isfunction(
        inspect.getattr_static(found, "evaluate")
    )
    if not callable(target) or inspect.iscoroutinefunction(target):
        raise SqlError(f"{path} must be a plain function, or a class with an evaluate method.")
    try:
        signature = inspect.signature(target, eval_str=True)
    except Exception as error:
        raise SqlError(f"The annotations of {path} cannot be read: {error}.") from None
    parameters, required = list[SqlType](), []
    for each in list(signature.parameters.values())[needs_instance:]:
        if each.kind in (each.POSITIONAL_ONLY, each.POSITIONAL_OR_KEYWORD):
            kind, optional = _type_of(each.annotation, f"The parameter {each.name!r} of {path}")
            required += [] if optional else [len(parameters)]
            parameters.append(kind)
        elif each.kind is not each.VAR_KEYWORD and each.default is each.empty:
            raise SqlError(f"{path} must take a fixed number of arguments, by position.")
    result, _ = _type_of(signature.return_annotation, f"The result of {path}")
    function = found if needs_instance else target
    return PythonFunction(name, sql, function, tuple(parameters), tuple(required), result, zone)


def _imported(path: str) -> Any:
    try:
        return resolve_name(path)
    except AttributeError as error:
        if error.obj is not None and f".{error.name}" in path:
            hint = did_you_mean(str(error.name), dir(error.obj))
            raise SqlError(
                f"There is no {error.name!r} in {path.rpartition(f'.{error.name}')[0]}.{hint}"
            ) from None
        problem: Exception = error
    except Exception as error:
        problem = error
    if isinstance(problem, ModuleNotFoundError) and path.startswith(f"{problem.name}."):
        raise SqlError(
            f"There is no Python module {problem.name!r}. Name a function as 'module.function', "
            "with module.py beside the script. Java classes cannot be used."
        )
    raise SqlError(f"{path} cannot be imported: {type(problem).__name__}: {problem}")


def _type_of(annotation: Any, what: str) -> tuple[SqlType, bool]:
    """And whether it allows None."""
    is_union = typing.get_origin(annotation) in (typing.Union, UnionType)
    options = set(typing.get_args(annotation)) if is_union else {annotation}
    kinds = {_TYPES.get(typing.get_origin(each) or each) for each in options - {NoneType}}
    if len(kinds) != 1 or (kind := kinds.pop()) is None:
        known = ", ".join(each.__name__ for each in _TYPES)
        raise SqlError(f"{what} needs an annotation with one type: {known}, each perhaps `| None`.")
    return kind, NoneType in options or annotation in (Any, object)
