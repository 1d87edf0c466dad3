"""The memory that one launch of a graph changes, so that a launch can be undone and compared."""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Iterator, Sequence

import torch
from torch import Tensor

from .._compat import allocator, torch_private
from .._core import memory
from .operator_log import LoggedOperator
from .spans import Span, SpanSet

#: After a kernel that adds in any order, the size of a result may differ by this part. That is
#: wide because some gradients are nothing but rounding. A lost dependency gives zeros.
TOLERANCE = 0.25
_INTEGERS = {1: torch.int8, 2: torch.int16, 4: torch.int32}


class Footprint:
    """What the graph overwrites (`kept`), what it needs nothing of (`scratch`), and its results."""

    def __init__(
        self,
        operators: Sequence[LoggedOperator],
        allocated: Sequence[Sequence[Span]],
        inherited: Iterable[Span],
    ) -> None:
        """`inherited` memory was freed under the capture, and had its contents before that."""
        self.scratch = SpanSet(span for spans in allocated for span in spans)
        written = [span for operator in operators for span in operator.writes]
        kept = [part for span in written for part in self.scratch.outside(span)]
        external = *inherited, *_used_before_allocation(operators, allocated)
        kept += (part for span in external for part in self.scratch.within(span))
        self.kept = SpanSet(kept)
        self.exact: list[tuple[Span, torch.dtype]] = []
        self.inexact: list[tuple[Span, torch.dtype]] = []
        self._find_results(operators, allocated)

    def _find_results(
        self, operators: Sequence[LoggedOperator], allocated: Sequence[Sequence[Span]]
    ) -> None:
        """A result is a tensor that an operator wrote, and that nothing overwrites later."""
        exact_count = position = 0
        for operator in operators:
            is_exact = operator.is_understood and operator.is_deterministic
            if operator.nodes.start > position or (operator.nodes and not is_exact):
                break
            exact_count, position = exact_count + 1, operator.nodes.stop
        covered, later = SpanSet(), len(allocated)
        for index, operator in reversed(list(enumerate(operators))):
            for span in itertools.chain(*allocated[operator.mark + 1 : later]):
                covered.add(span)
            is_result, later = operator.nodes and operator.is_understood, operator.mark + 1
            for span, dtype in operator.writes.items() if operator.nodes else ():
                if not covered.meeting(span):
                    if index < exact_count:
                        self.exact.append((span, dtype))
                    elif is_result and dtype.is_floating_point and dtype.itemsize > 1:
                        self.inexact.append((span, dtype))
                covered.add(span)


def _used_before_allocation(
    operators: Sequence[LoggedOperator], allocated: Sequence[Sequence[Span]]
) -> Iterator[Span]:
    own, known = SpanSet(), 0
    for operator in operators:
        for span in itertools.chain(*allocated[known : operator.mark + 1]):
            own.add(span)
        known = operator.mark + 1
        for span in (*operator.reads, *operator.writes):
            yield from own.outside(span)


class Checkpoint:
    """A copy of all that a graph overwrites, as it is now."""

    def __init__(self, footprint: Footprint) -> None:
        self._targets = [allocator.tensor_at(*span) for span in footprint.kept]
        self._scratch = [allocator.tensor_at(*span) for span in footprint.scratch]
        self._saved = memory.joint_copy(self._targets)
        self._exact = [
            allocator.tensor_at(*span, _INTEGERS[min(dtype.itemsize, 4)])
            for span, dtype in footprint.exact
        ]
        self._inexact: dict[torch.dtype, list[Tensor]] = {}
        for span, dtype in footprint.inexact:
            self._inexact.setdefault(dtype, []).append(allocator.tensor_at(*span, dtype))

    def restore(self) -> None:
        """Also clear the scratch memory, where an earlier launch has left the right answers."""
        if self._scratch:
            torch_private.foreach_zero(self._scratch)
        if self._targets:
            torch_private.foreach_copy(self._targets, self._saved)

    def results(self) -> Results:
        checksums = [tensor.sum(dtype=tensor.dtype) for tensor in self._exact]
        norms = [
            norm
            for dtype, tensors in self._inexact.items()
            for norm in torch_private.foreach_norm(
                tensors, 1, torch.promote_types(dtype, torch.float32)
            )
        ]
        return Results(checksums, norms)


class Results:
    """A checksum of each result that must have the same bits, and a norm of each other one."""

    def __init__(self, checksums: Sequence[Tensor], norms: Sequence[Tensor]) -> None:
        self._checksums, self._norms = (
            torch.stack(list(each)).cpu() if each else torch.zeros(0) for each in (checksums, norms)
        )

    def count_differences(self, other: Results) -> int:
        is_close = self._norms.isclose(other._norms, rtol=TOLERANCE, atol=0, equal_nan=True)
        return int((self._checksums != other._checksums).sum() + (~is_close).sum())
