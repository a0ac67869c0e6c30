"""Finds out from a component's code which hooks it has, which are async, and what they call."""

import dis
from collections.abc import Callable
from functools import lru_cache
from inspect import getattr_static, iscoroutinefunction, isfunction
from itertools import pairwise
from types import CodeType, FunctionType, MethodType
from typing import Any

from pystorm.topology.code import closed_over, names_in
from pystorm.topology.components import Bolt, Component, Spout, StatefulBolt

_CONSTANTS = {"LOAD_CONST", "LOAD_COMMON_CONSTANT"}


def defines(component: Component, hook: str) -> bool:
    """Whether the user's class or instance replaces a method of `Spout` or `Bolt`."""
    base = Spout if isinstance(component, Spout) else Bolt
    return hook in vars(component) or getattr(type(component), hook) is not getattr(base, hook)


def is_finite(spout: Spout) -> bool:
    """Known before the spout finishes, which it never would behind a bolt that always raises."""
    if spout.finite is not None:
        return bool(spout.finite)
    return mentions(type(spout), "finish")


def mentions(kind: type, name: str) -> bool:
    own = (cls for cls in kind.__mro__ if cls.__module__ != Component.__module__)
    members = (member for cls in own for member in vars(cls).values())
    return any(name in names_in(each) for member in members for each in _layers(member))


def is_async(hook: Any) -> bool:
    return iscoroutinefunction(hook) or any(map(iscoroutinefunction, _layers(hook, _may_hand_on)))


def has_async_hook(component: Component) -> bool:
    hooks = {*vars(Component), *vars(Spout), *vars(Bolt), *vars(StatefulBolt)}
    return any(is_async(getattr_static(component, hook, None)) for hook in hooks if hook[0] != "_")


@lru_cache(maxsize=1024)
def _may_hand_on(code: CodeType) -> bool:
    """Whether a plain function may return the coroutine of one that it calls.

    In doubt it may: a coroutine that no one awaits would lose its tuple in silence.
    """
    names = {*code.co_names, *code.co_freevars}
    if {"asyncio", "run"} <= names or "run_until_complete" in names:
        return False
    return any(
        then.opname == "RETURN_VALUE" and (made.opname not in _CONSTANTS or then.is_jump_target)
        for made, then in pairwise(dis.get_instructions(code))
    )


def _layers(method: Any, opens: Callable[[CodeType], bool] = bool) -> list[FunctionType]:
    """A method's function, and those that decorators may have hidden behind one that `opens`."""
    found: list[FunctionType] = []
    todo = [method if isfunction(method) else getattr_static(method, "__wrapped__", method)]
    while todo:
        each = todo.pop()
        each = each.__func__ if isinstance(each, MethodType) else each
        if isinstance(each, FunctionType) and each not in found:
            found.append(each)
            if not opens(each.__code__):
                continue
            todo.append(vars(each).get("__wrapped__"))
            todo += closed_over(each)
    return found
