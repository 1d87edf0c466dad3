"""Read a function's parameters and lines, and a class's subclasses."""

from __future__ import annotations

import dis
import functools
import inspect
import re
import sys
from collections.abc import Callable
from typing import Any


def parameters_of(function: Callable[..., Any]) -> list[inspect.Parameter]:
    """Leave the annotations unevaluated: they may name what only a type checker imports."""
    if sys.version_info >= (3, 14):
        import annotationlib

        signature = inspect.signature(function, annotation_format=annotationlib.Format.STRING)
    else:
        signature = inspect.signature(function)
    return list(signature.parameters.values())


def line_of(function: Any, pattern: str | None = None) -> str:
    """Return " at FILE:LINE" for the first name in a function that matches, or else nothing.
    Without a `pattern` it is the line at which the function starts."""
    while isinstance(function, functools.partial):
        function = function.func
    if (code := getattr(function, "__code__", None)) is None:
        return ""
    if pattern is None:
        return f" at {code.co_filename}:{code.co_firstlineno}"
    for instruction in dis.get_instructions(code):
        if instruction.opcode in dis.hasname + dis.hasfree and instruction.opname != "MAKE_CELL":
            if re.search(pattern, str(instruction.argval)):
                lines = (
                    n for start, end, n in code.co_lines() if start <= instruction.offset < end
                )
                return f" at {code.co_filename}:{next(lines)}"
    return ""


def family_of(base: type) -> set[type]:
    """Return a class and all that derive from it."""
    return {base}.union(*map(family_of, base.__subclasses__()))
