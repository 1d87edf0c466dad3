"""Let an output that gets no gradient add none.

Autograd skips the branch of such an output, but a graph runs all its kernels, and zeros through a
``sqrt`` at 0 are NaN. So where a branch that only some outputs reach joins the rest, the captured
backward has ``where(any of them has a gradient, gradient, 0)``, with the flags on the device.
"""

from __future__ import annotations

import contextlib
import functools
from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from .._compat import cuda
from .._core import memory
from .._core.autograd_graph import nodes_behind


class GradientMasks:
    """One flag for each differentiable output of a graph. Build it outside the capture."""

    def __init__(self, count: int) -> None:
        self._flags = torch.ones(count, dtype=torch.bool, device=cuda.TYPE)
        self._given = [True] * count

    def set(self, given: list[bool]) -> None:
        """Say before a replay which outputs have a gradient."""
        if given != self._given:
            for flag, was, now in zip(self._flags, self._given, given, strict=True):
                if was != now:
                    flag.fill_(now)
            self._given = given

    @contextlib.contextmanager
    def applied(self, outputs: Sequence[Tensor]) -> Iterator[None]:
        """Mask the joins in the backward of these outputs that the block runs."""
        reached: dict[Any, frozenset[int]] = defaultdict(frozenset)
        for index, output in enumerate(outputs):
            for node in nodes_behind([output]):
                reached[node] |= {index}

        @functools.cache
        def flag_of(indices: frozenset[int]) -> Tensor:
            return functools.reduce(torch.logical_or, (self._flags[i] for i in sorted(indices)))

        def mask(indices: frozenset[int], joins: list[bool], grads: Any, _: Any) -> Any:
            return tuple(
                torch.where(flag_of(indices), grad, 0)
                if is_join and grad is not None and memory.is_plain(grad)
                else grad
                for grad, is_join in zip(grads, joins, strict=False)
            )

        with contextlib.ExitStack() as stack:
            for node, indices in reached.items():
                joins = [reached.get(edge, indices) != indices for edge, _ in node.next_functions]
                if any(joins):
                    hook = functools.partial(mask, indices, joins)
                    stack.enter_context(node.register_hook(hook))
            yield
