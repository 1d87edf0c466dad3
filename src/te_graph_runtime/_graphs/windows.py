"""Which graphs of a pool may replay while another's data is still needed. No tensors here.

Note [Pool windows]
~~~~~~~~~~~~~~~~~~~
The graphs of a pool reuse each other's memory. Each has a *capture index*, its position in the
pool's capture order. What the graph at `start` leaves for the graph at `end` was allocated for
all of that time, so the graphs in the *window* (start, end] were given other memory. Any graph
outside the window may have been given the same, and so may overwrite it.

Two layers that are captured together have four graphs, and two windows::

    capture index     1          2          3           4
    graph             A forward  B forward  B backward  A backward
    A's activations              (-------------------------------]    (1, 4]
    B's activations                         (---------]               (2, 3]

A replay of A's forward opens (1, 4]. B's forward is inside that, so it may replay, and it opens
(2, 3]. Until B's backward has closed that window again:

- A second forward of A or of B is outside it. A forward can run eagerly, so it is *blocked*, and
  falls back with the cause "order".
- A's backward is outside it too. It replays all the same, and marks B's pass as *overwritten*. If
  B's backward comes after all, it recomputes its forward. See Note [Recomputation].

The same rule covers pipelines, several shapes in one pool, and a delayed wgrad, whose window
starts at the backward that leaves its inputs.
"""

from __future__ import annotations

import weakref
from collections import defaultdict
from collections.abc import Iterator
from typing import Protocol


class PendingPass(Protocol):
    """A call whose data lies in the pool. Its window counts only for as long as it lives."""

    is_owed_a_pass: bool

    @property
    def name(self) -> str: ...

    def overwrite(self, name: str) -> None:
        """Take note that the graph of this name is about to replay."""


class Windows:
    """The windows of one pool. A window is named by its start, and sets of them are bit masks, so
    that a check is one ``&`` however many layers and microbatches are in flight."""

    def __init__(self) -> None:
        self._ends: dict[int, int] = {}
        self._passes: dict[int, weakref.ref[PendingPass]] = {}
        #: The windows that are open. It is 0 when any graph may replay.
        self.opened = 0
        #: For each capture index, the windows that it is outside of.
        self._outside: list[int] = []

    def declare(self, start: int, end: int) -> None:
        self._ends[start] = end
        self._outside = []

    def open(self, start: int, pending: PendingPass) -> None:
        self._passes[start] = weakref.ref(pending)
        self.opened |= 1 << start

    def close(self, start: int) -> None:
        self.opened &= ~(1 << start)

    def endangered(self, index: int) -> int:
        """Return the open windows whose data the graph at `index` may overwrite."""
        try:
            return self.opened & self._outside[index]
        except IndexError:
            self._tabulate(index)
            return self.opened & self._outside[index]

    def blocker(self, endangered: int) -> PendingPass | None:
        """Return a call in these windows that is still owed a pass."""
        for start in _members(endangered):
            if (pending := self._passes[start]()) and pending.is_owed_a_pass:
                return pending
        return None

    def overwrite(self, endangered: int, name: str) -> None:
        """Close these windows, and tell their calls that the graph `name` has replayed."""
        self.opened &= ~endangered
        for start in _members(endangered):
            if pending := self._passes[start]():
                pending.overwrite(name)

    def _tabulate(self, at_least: int) -> None:
        ending: dict[int, int] = defaultdict(int)
        for start, end in self._ends.items():
            ending[end] |= 1 << start
        outside, self._outside = sum(ending.values()), []
        for index in range(max(at_least, max(self._ends, default=0)) * 2 + 1):
            self._outside.append(outside)
            outside = outside & ~(1 << index) | ending.get(index, 0)


def _members(mask: int) -> Iterator[int]:
    while mask:
        lowest = mask & -mask
        yield lowest.bit_length() - 1
        mask ^= lowest
