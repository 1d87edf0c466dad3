"""Walk autograd's graph."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from typing import Any

from torch import Tensor


def nodes_behind(outputs: Iterable[Tensor]) -> Iterator[Any]:
    """Yield once each node that the outputs' gradients reach."""
    pending: list[Any] = [output.grad_fn for output in outputs]
    seen = {None}
    while pending:
        if (node := pending.pop()) not in seen:
            seen.add(node)
            yield node
            pending += [following for following, _ in node.next_functions]
