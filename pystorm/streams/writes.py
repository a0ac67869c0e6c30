"""Tells from a function's code whether it may change its argument in place.

A wrong yes costs a copy of the items. So any write counts, whatever it is to.
"""

import dis
from collections.abc import Iterator
from functools import partial
from inspect import getattr_static
from operator import methodcaller
from types import (
    BuiltinFunctionType,
    CodeType,
    FunctionType,
    MethodDescriptorType,
    MethodType,
    WrapperDescriptorType,
)
from typing import Any

from pystorm.topology.code import closed_over, codes_in, names_in

_STORES = {"STORE_SUBSCR", "STORE_SLICE", "STORE_ATTR", "DELETE_SUBSCR", "DELETE_ATTR"}
_WRITERS = {
    *("add", "append", "appendleft", "clear", "discard", "extend", "extendleft", "insert"),
    *("pop", "popitem", "popleft", "remove", "reverse", "rotate", "setdefault", "sort"),
    *("update", "difference_update", "intersection_update", "symmetric_difference_update"),
    *("setitem", "delitem", "setattr", "delattr", "__setitem__", "__delitem__", "__setattr__"),
    *("heapify", "heappop", "heappush", "heappushpop", "heapreplace", "insort"),
}
_COMPILED = BuiltinFunctionType, MethodDescriptorType, WrapperDescriptorType
_MOST_FOLLOWED = 1000


def may_write(function: Any) -> bool:
    """It looks at the functions that this one names too, but not at an item's own methods."""
    todo, seen = [function], {}
    while todo:
        each = todo.pop()
        # A method is a new object each time that it is looked up.
        key = (id(each.__func__), id(each.__self__)) if isinstance(each, MethodType) else id(each)
        if key in seen:
            continue
        seen[key] = each
        if isinstance(each, FunctionType):
            if any(map(_writes, codes_in(each.__code__))):
                return True
        elif isinstance(each, methodcaller) or (
            isinstance(each, _COMPILED) and each.__name__ in _WRITERS
        ):
            return True
        todo += filter(callable, _reached_from(each))
        if len(seen) + len(todo) > _MOST_FOLLOWED:
            return True
    return False


def _writes(code: CodeType) -> bool:
    return not _WRITERS.isdisjoint(code.co_names) or any(
        op.opname in _STORES or (op.opname == "BINARY_OP" and op.argrepr.endswith("="))
        for op in dis.get_instructions(code)
    )


def _reached_from(called: Any) -> Iterator[Any]:
    if isinstance(called, partial):
        yield called.func
        yield from _members([*called.args, *called.keywords.values()], called.func)
    elif isinstance(called, MethodType):
        yield called.__func__
        yield from _members([called.__self__], called.__func__)
    elif isinstance(called, FunctionType):
        named = [*map(called.__globals__.get, names_in(called)), *closed_over(called)]
        yield from _members([*named, *(called.__defaults__ or ())], called)
    elif isinstance(call := getattr_static(type(called), "__call__"), FunctionType):
        yield MethodType(call, called)
    else:
        yield getattr_static(called, "__wrapped__", None)


def _members(values: list[Any], user: Any) -> Iterator[Any]:
    """The values, and what the function `user` could take out of them to call."""
    names = names_in(user) if isinstance(user, FunctionType) else set()
    todo, seen = list(values), set()
    while todo:
        if id(value := todo.pop()) not in seen:
            seen.add(id(value))
            yield value
            for member in (getattr_static(value, name, None) for name in names):
                if isinstance(member, FunctionType):
                    yield MethodType(member, value)
                elif isinstance(member, classmethod | staticmethod):
                    yield MethodType(member.__func__, value)
                else:
                    todo.append(member)
            if isinstance(value, dict | list | tuple):
                yield from list(value.values() if isinstance(value, dict) else value)
