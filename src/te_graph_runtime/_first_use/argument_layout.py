"""What a forward can tell of its tensor arguments, and a copy into a static input would hide.

That is which of them are the same tensor, their class, and the order of their dimensions in memory.
A call in which any of this is unusual gets one more keyword that says so. That is a constant like
any other, so such calls have graphs of their own.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

#: No parameter can have this name.
KEYWORD = "the layout of its arguments"
_PLAIN = Tensor, torch.nn.Parameter


class _SameAs(str):
    """Takes the place of a tensor that came before, at this position among all the arguments."""


def marked(args: Sequence[Any], kwargs: dict[str, Any]) -> tuple[Sequence[Any], dict[str, Any]]:
    """Return the call with the keyword, and without its repeated tensors, if it needs that."""
    values, positions, notes = [*args, *kwargs.values()], {}, []  # type: ignore[var-annotated]
    for position, value in enumerate(values):
        if not isinstance(value, Tensor) or value.layout is not torch.strided:
            continue
        if (first := positions.setdefault(id(value), position)) != position:
            values[position] = _SameAs(first)
            notes.append(f"{position} is {first}")
        elif type(value) not in _PLAIN:
            notes.append(f"{position} is a {type(value).__name__}")
        elif not value.is_contiguous() and (order := _dimension_order(value)) != sorted(order):
            notes.append(f"{position} has the order {order}")
    if not notes:
        return args, kwargs
    names = ", ".join(kwargs)  # The positions depend on their order.
    args, kwargs = _call_of(values, kwargs)
    return args, kwargs | {KEYWORD: f"{'; '.join(notes)} ({names})"}


def unmarked(args: Sequence[Any], kwargs: dict[str, Any]) -> tuple[Sequence[Any], dict[str, Any]]:
    """Undo `marked`."""
    if KEYWORD not in kwargs:
        return args, kwargs
    kwargs = {name: value for name, value in kwargs.items() if name != KEYWORD}
    values = [*args, *kwargs.values()]
    return _call_of([values[int(v)] if type(v) is _SameAs else v for v in values], kwargs)


def _call_of(values: list[Any], kwargs: dict[str, Any]) -> tuple[Sequence[Any], dict[str, Any]]:
    count = len(values) - len(kwargs)
    return tuple(values[:count]), dict(zip(kwargs, values[count:], strict=True))


def _dimension_order(tensor: Tensor) -> list[int]:
    strides = tensor.stride()
    long = (index for index, size in enumerate(tensor.shape) if size > 1 and strides[index])
    return sorted(long, key=lambda index: -strides[index])
