"""From operators and their memory to streams and waits. No tensors and no CUDA here."""

from __future__ import annotations

import bisect
import heapq
from collections.abc import Collection, Sequence
from typing import NamedTuple

from .spans import Span

#: How much later a kernel starts when it waits for one on another stream, in seconds.
HANDOVER = 2e-6
#: An edge between streams also slows the kernels at its ends. So a wait takes in all the work that
#: has ended this long before, which saves later waits.
MARGIN = 30e-6


class Access(NamedTuple):
    """The memory that one operator reads and writes."""

    reads: Collection[Span]
    writes: Collection[Span]


class Placement(NamedTuple):
    """An operator runs after those placed before it on its stream, and after those in `waits`."""

    operator: int
    stream: int
    waits: tuple[int, ...]


def dependencies(accesses: Sequence[Access]) -> list[set[int]]:
    """Return for each operator the earlier ones that it must follow to see what it would in
    this order: the last to write what it uses, and those that have since read what it writes."""
    bounds = {bound for access in accesses for spans in access for span in spans for bound in span}
    cells = {bound: cell for cell, bound in enumerate(sorted(bounds))}
    writers, readers = [-1] * len(cells), [list[int]() for _ in cells]
    needs = []
    for index, (reads, writes) in enumerate(accesses):
        needed = set()
        for start, end in reads:
            for cell in range(cells[start], cells[end]):
                needed.add(writers[cell])
                readers[cell].append(index)
        for start, end in writes:
            for cell in range(cells[start], cells[end]):
                needed.update(readers[cell], (writers[cell],))
                writers[cell], readers[cell] = index, []
        needs.append(needed - {-1, index})
    return needs


def followers_of(needs: Sequence[Collection[int]]) -> list[list[int]]:
    followers: list[list[int]] = [[] for _ in needs]
    for index, needed in enumerate(needs):
        for earlier in needed:
            followers[earlier].append(index)
    return followers


def remaining_seconds(needs: Sequence[Collection[int]], seconds: Sequence[float]) -> list[float]:
    """Return for each operator the time of the longest path that starts with it."""
    remaining = list(seconds)
    for index in reversed(range(len(needs))):
        for earlier in needs[index]:
            remaining[earlier] = max(remaining[earlier], seconds[earlier] + remaining[index])
    return remaining


def critical_path(needs: Sequence[Collection[int]], seconds: Sequence[float]) -> list[int]:
    """Return the chain of operators that takes longest. No schedule can be faster."""
    remaining, followers = remaining_seconds(needs, seconds), followers_of(needs)
    path: list[int] = []
    choices: Sequence[int] = range(len(needs))
    while choices:
        path.append(max(choices, key=remaining.__getitem__))
        choices = followers[path[-1]]
    return path


def schedule(
    needs: Sequence[Collection[int]], seconds: Sequence[float], streams: int
) -> list[Placement]:
    """Place each operator, after all that it needs.

    The critical path has stream 0, so that it pays for no handover. Each other operator is placed
    as soon as it is ready, on the stream where it could start first. It may take stream 0 only
    while the critical path would be waiting for it anyway.
    """
    remaining, followers = remaining_seconds(needs, seconds), followers_of(needs)
    upcoming = critical_path(needs, seconds)[::-1]
    timeline, missing = _Timeline(streams), list(map(len, needs))
    ready = [(0.0, -remaining[index], index) for index, count in enumerate(missing) if not count]
    heapq.heapify(ready)
    while ready:
        index = heapq.heappop(ready)[2]
        if upcoming and index == upcoming[-1]:
            choices = range(1)
            upcoming.pop()
        else:
            is_awaited = streams == 1 or not upcoming or index in needs[upcoming[-1]]
            choices = range(0 if is_awaited else 1, streams)
        timeline.place(index, needs[index], seconds[index], choices)
        for follower in followers[index]:
            missing[follower] -= 1
            if not missing[follower]:
                start = max(timeline.ends[earlier] for earlier in needs[follower])
                heapq.heappush(ready, (start, -remaining[follower], follower))
    return timeline.placements


def most_reordered(needs: Sequence[Collection[int]]) -> list[Placement]:
    """Place all on one stream, each as far ahead of its earlier ones as `needs` allows. A
    dependency that is missing then shows for certain, and not only when a race is lost."""
    followers, missing = followers_of(needs), list(map(len, needs))
    ready, placements = sorted(-index for index, count in enumerate(missing) if not count), []
    while ready:
        placements.append(Placement(index := -heapq.heappop(ready), 0, ()))
        for follower in followers[index]:
            missing[follower] -= 1
            if not missing[follower]:
                heapq.heappush(ready, -follower)
    return placements


class _Timeline:
    """When each placed operator ends, and what each stream is already known to follow."""

    def __init__(self, streams: int) -> None:
        self.placements: list[Placement] = []
        self.ends: dict[int, float] = {}
        self._free = [0.0] * streams
        self._streams: dict[int, int] = {}
        self._queues: list[list[int]] = [[] for _ in range(streams)]
        #: By stream and by operator: for each stream, the position of the last placement on it
        #: that is sure to have ended by then.
        self._stream_clocks = [[-1] * streams for _ in range(streams)]
        self._clocks: dict[int, list[int]] = {}

    def place(self, index: int, needed: Collection[int], seconds: float, choices: range) -> None:
        latest: dict[int, int] = {}
        for earlier in sorted(needed, key=self._position):
            latest[self._streams[earlier]] = earlier
        awaited = sorted(latest.values(), key=self._position, reverse=True)
        stream = min(choices, key=lambda s: (self._start(s, awaited), -self._free[s]))
        start = self._start(stream, awaited)
        self.ends[index] = self._free[stream] = start + seconds
        clock, waits = self._stream_clocks[stream], []
        for earlier in awaited:
            if clock[self._streams[earlier]] < self._position(earlier):
                waits.append(self._last_to_end(earlier, start - MARGIN))
                clock[:] = map(max, clock, self._clocks[waits[-1]])
        clock[stream] = len(self.placements)
        self._streams[index], self._clocks[index] = stream, clock[:]
        self._queues[stream].append(index)
        self.placements.append(Placement(index, stream, tuple(waits)))

    def _last_to_end(self, index: int, deadline: float) -> int:
        """Return this operator, or a later one on its stream that ends by the deadline."""
        queue = self._queues[self._streams[index]]
        count = bisect.bisect_right(queue, deadline, key=self.ends.__getitem__)
        return max([index, *queue[count - 1 : count]], key=self._position)

    def _position(self, index: int) -> int:
        return self._clocks[index][self._streams[index]]

    def _start(self, stream: int, awaited: Sequence[int]) -> float:
        ends = (self.ends[each] + HANDOVER * (self._streams[each] != stream) for each in awaited)
        return max([self._free[stream], *ends])
