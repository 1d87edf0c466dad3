"""The code that an object may run without any traced line naming it."""

from __future__ import annotations

import enum
import functools
from collections.abc import Iterator
from types import CodeType, FunctionType, MethodType
from typing import Any

from torch import nn

from .._compat import modes
from .._core import attachment
from .python_trace import is_traced

_WRAPPED = ("__func__", "__self__", "func", "fget")


class Uses(enum.IntEnum):
    """How much is known about what was used of an object."""

    TRACED, BY_NAME, UNSEEN = range(3)


def code_in(value: Any) -> Iterator[tuple[Any, Uses]]:
    """Yield the functions that may run when this object is used, though no line names them."""
    if (compiled := modes.compiled_callable(value)) is not None:
        yield compiled, Uses.UNSEEN
    if isinstance(value, (MethodType, functools.partial, property, staticmethod, classmethod)):
        yield from ((getattr(value, name, None), Uses.TRACED) for name in _WRAPPED)
    elif attachment.is_ours(value):
        yield getattr(value, "__wrapped__", None), Uses.TRACED
    elif isinstance(value, type):
        members = (each for base in value.__mro__ for each in vars(base).values())
        for member in members if is_traced(value.__module__) else ():
            function = getattr(member, "__func__", member) if callable(member) else None
            if isinstance(function, FunctionType) and function.__closure__:
                yield function, Uses.TRACED
    else:
        yield type(value), Uses.TRACED


def nested_code(code: CodeType) -> Iterator[CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from nested_code(constant)


@functools.cache
def forward_methods(kind: type[nn.Module]) -> list[FunctionType]:
    """Return a class's forward, and the methods whose names can be reached from it."""
    names, methods = ["forward"], []
    for name in names:
        if isinstance(method := getattr(kind, name, None), FunctionType):
            methods.append(method)
            inner = getattr(method, "__wrapped__", method)
            names += set(getattr(inner, "__code__", method.__code__).co_names).difference(names)
    return methods
