"""Read and set the ``.grad`` of many tensors, with no loop in Python."""

from __future__ import annotations

import itertools
import operator
from collections.abc import Iterable, Iterator
from typing import Any

from torch import Tensor

grad_of = operator.attrgetter("grad")
_NONES, _NAMES = itertools.repeat(None), itertools.repeat("grad")


def set_grads(leaves: Iterable[Tensor], grads: Iterable[Tensor | None] = _NONES) -> None:
    any(map(setattr, leaves, _NAMES, grads))


def are_present(grads: Iterable[Any]) -> Iterator[bool]:
    return map(operator.is_not, grads, _NONES)
