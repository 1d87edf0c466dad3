"""Walk autograd's graph."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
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


def feeds(outputs: Sequence[Tensor]) -> dict[int, list[int]]:
    """Return, by the index of each output from which others are computed, the indices of those."""
    edges = {(t.grad_fn, t.output_nr): i for i, t in enumerate(outputs) if t.grad_fn is not None}
    found: dict[int, list[int]] = {}
    for later in edges.values() if len(edges) > 1 else ():
        reached = {edge for node in nodes_behind([outputs[later]]) for edge in node.next_functions}
        for edge in edges.keys() & reached:
            found.setdefault(edges[edge], []).append(later)
    return found
