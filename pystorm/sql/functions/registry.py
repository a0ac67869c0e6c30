"""The table of functions, and the checking of their arguments."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

from pystorm.sql.casts import coerce
from pystorm.sql.dialects import Dialect
from pystorm.sql.errors import SqlError
from pystorm.sql.expr import Expr, call
from pystorm.sql.types import SqlType

Build = TypeVar("Build", bound=Callable[..., Expr])


@dataclass(frozen=True)
class Function:
    """`build` takes the dialect and the arguments. A parameter of `None` takes any type.

    The last `optional` parameters may be left out. If `variadic`, the last one repeats.
    """

    parameters: tuple[SqlType | None, ...]
    build: Callable[..., Expr]
    optional: int = 0
    variadic: bool = False

    def arguments(self, args: Sequence[Expr], dialect: Dialect) -> list[Expr] | None:
        """The arguments in the parameters' types, if they fit."""
        extra = len(args) - len(self.parameters)
        if extra < -self.optional or (extra > 0 and not self.variadic):
            return None
        wanted = zip(args, self.parameters + self.parameters[-1:] * extra, strict=False)
        fitted = [arg if of is None else coerce(arg, of, dialect) for arg, of in wanted]
        return [arg for arg in fitted if arg] if all(fitted) else None

    def usage(self, name: str, dialect: Dialect) -> str:
        names = [dialect.type_name(of) if of else "value" for of in self.parameters]
        required = len(names) - self.optional
        names[required:] = [f"[{name}]" for name in names[required:]]
        return f"{name}({', '.join(names + ['...'] * self.variadic)})"


FUNCTIONS: dict[str, list[Function]] = {}


def function(
    names: str, *parameters: SqlType | None, optional: int = 0, variadic: bool = False
) -> Callable[[Build], Build]:
    """Add an overload under each of the comma-separated `names`. The first that fits is used."""

    def register(build: Build) -> Build:
        for name in names.split(", "):
            FUNCTIONS.setdefault(name, []).append(Function(parameters, build, optional, variadic))
        return build

    return register


def define(
    names: str, parameters: Sequence[SqlType], result: SqlType, template: str, raises: bool = False
) -> None:
    """Add a function that is the same in every dialect."""
    op = names.partition(",")[0].lower()
    function(names, *parameters)(lambda _, *args: call(op, result, template, *args, raises=raises))


def apply(
    name: str, dialect: Dialect, *args: Expr, overloads: Sequence[Function] | None = None
) -> Expr:
    overloads = overloads or FUNCTIONS[name]
    for overload in overloads:
        if (fitted := overload.arguments(args, dialect)) is not None:
            return overload.build(dialect, *fitted)
    usage = " or ".join(overload.usage(name, dialect) for overload in overloads)
    raise mismatch(name, dialect, *args, advice=f"Write {usage}, with a CAST if need be.")


def mismatch(name: str, dialect: Dialect, *args: Expr, advice: str = "Add a CAST.") -> SqlError:
    given = ", ".join(dialect.type_name(arg.type) for arg in args)
    return SqlError(f"{name} cannot be applied to ({given}). {advice}")


def constant(arg: Expr, what: str) -> Any:
    if arg.op != "literal" or arg.value is None:
        raise SqlError(f"{what} must be a literal, and not NULL.")
    return arg.value
