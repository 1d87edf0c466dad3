"""Stretches of device memory, and sets of them."""

from __future__ import annotations

import bisect
from collections.abc import Iterable, Iterator

#: The address of the first byte, and the address after the last.
Span = tuple[int, int]


class SpanSet:
    """A set of bytes. Spans that only touch stay apart, as they may lie in two allocations."""

    def __init__(self, spans: Iterable[Span] = ()) -> None:
        self._starts: list[int] = []
        self._ends: list[int] = []
        for span in sorted(spans):
            self.add(span)

    def __iter__(self) -> Iterator[Span]:
        return zip(self._starts, self._ends, strict=True)

    def __contains__(self, address: int) -> bool:
        return bool(self.within((address, address + 1)))

    def add(self, span: Span) -> None:
        met = self._meeting(span)
        self._starts[met] = [min([span[0], *self._starts[met]])]
        self._ends[met] = [max([span[1], *self._ends[met]])]

    def meeting(self, span: Span) -> list[Span]:
        """Return the set's spans that have a byte in common with this one."""
        met = self._meeting(span)
        return list(zip(self._starts[met], self._ends[met], strict=True))

    def within(self, span: Span) -> list[Span]:
        """Return the parts of a span that are in the set."""
        return [(max(start, span[0]), min(end, span[1])) for start, end in self.meeting(span)]

    def outside(self, span: Span) -> list[Span]:
        """Return the parts of a span that are not."""
        bounds = [span[0], *(bound for part in self.within(span) for bound in part), span[1]]
        return [(a, b) for a, b in zip(bounds[::2], bounds[1::2], strict=True) if a < b]

    def _meeting(self, span: Span) -> slice:
        first = bisect.bisect_right(self._ends, span[0])
        return slice(first, max(first, bisect.bisect_left(self._starts, span[1])))
