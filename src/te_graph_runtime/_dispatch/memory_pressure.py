"""Free the graphs before they make an eager call run out of memory.

Note [Memory pressure]
~~~~~~~~~~~~~~~~~~~~~~
Eager code cannot use a pool, although most of it is idle between replays. What an eager call will
need is unknown until one of its kind has run beside the present graphs. So where the pools are not
negligible, the first such call runs under a dispatch mode. If one of its operators finds no memory,
every handle in the process gives its graphs back, and that operator runs again.

The mode cannot see into compiled code, nor what follows the call, such as its backward. For those
the graphs go as soon as little is left.
"""

from __future__ import annotations

import contextlib
import gc
import math
import weakref
from collections.abc import Callable, Hashable
from typing import Any, Protocol

import torch

from .._compat import cuda, dtensors, modes
from .._core import threads
from .._core.fallbacks import Stats
from .._graphs.pool import Pool
from ..errors import Cause, Mismatch

GIVEN_BACK = Mismatch(Cause.MEMORY, "an eager call needed the memory of its graphs")
#: Pools are negligible below this many bytes, or below this share of the free memory.
FEW_BYTES, SMALL_SHARE = 32 << 20, 1 / 32
#: Above this share, they go before compiled code runs.
LARGE_SHARE = 1 / 4
REMEMBERED_KINDS = 4096


class Holder(Protocol):
    """What has graphs."""

    stats: Stats

    def _end_loans(self) -> None:
        """Copy out what callers hold of the pools, which must come before those can go."""

    def _give_back(self) -> None:
        """Free all graphs for which eager calls can stand in."""


class _Known:
    """What holds until the next capture."""

    def __init__(self) -> None:
        self.captures, self.held = Pool.captures, Pool.total_bytes()
        self.fitting: set[Hashable] = set()
        self.least_allocated = math.inf


_holders: weakref.WeakSet[Holder] = weakref.WeakSet()
_known: _Known | None = None


class _Collections:
    """Graphs are in cycles with their model, and Python seldom looks for old cycles. When a sweep
    makes a new handle, the last trial's is probably such garbage."""

    def __init__(self) -> None:
        #: Those of each holder, with its replays at the last collection.
        self.stats: list[tuple[Stats, int]] = []
        #: How many in a row have freed no holder, and how many have been left out since.
        self._in_vain = self._left_out = 0

    def collect_if_due(self) -> None:
        if all(stats.replays == replays for stats, replays in self.stats):
            return
        if self._left_out < 2**self._in_vain // 8:
            self._left_out += 1
            self.stats = [(stats, stats.replays) for stats, _ in self.stats]
            return
        gc.collect()
        is_in_vain = len(_holders) == len(self.stats)
        self._in_vain, self._left_out = self._in_vain + 1 if is_in_vain else 0, 0
        self.stats = [(each.stats, each.stats.replays) for each in list(_holders)]


_collections = _Collections()


def collect_earlier_handles() -> None:
    """Call this before a new handle's holders are made."""
    _collections.collect_if_due()


def register(holder: Holder) -> None:
    _collections.stats.append((holder.stats, 0))
    _holders.add(holder)


def give_back() -> None:
    global _known
    with threads.locked():
        for holder in list(_holders):
            holder._give_back()
        gc.collect()
        torch.cuda.empty_cache()
        _known = None


def run_eagerly(
    run: Callable[[], Any], kind: Callable[[], Hashable], is_compiled: Callable[[], bool]
) -> Any:
    """Make a real eager call. See Note [Memory pressure]."""
    known = _now()
    if known.held < FEW_BYTES or (key := kind()) in known.fitting or cuda.is_capturing():
        return run()
    if len(known.fitting) > REMEMBERED_KINDS:
        known.fitting.clear()
    known.fitting.add(key)
    if known.held < SMALL_SHARE * (free := cuda.free_bytes(known.held / SMALL_SHARE)):
        return run()
    if is_compiled():
        if known.held > LARGE_SHARE * free:
            give_back()
        return run()
    with threads.locked():  # There may be no room for that later.
        for holder in list(_holders):
            holder._end_loans()
    known.least_allocated = min(known.least_allocated, cuda.allocated_bytes())
    with _Retrying():
        result = run()
    if known is _known and 2 * cuda.free_bytes() < cuda.allocated_bytes() - known.least_allocated:
        give_back()
    return result


def _now() -> _Known:
    global _known
    if _known is None or _known.captures != Pool.captures:
        _known = _Known()
    return _known


class _Retrying(modes.TransparentMode):
    def __init__(self) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._had_the_lock = threads.has_the_lock()

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if types and dtensors.are_among(types):
            return NotImplemented
        # An operator that writes to its arguments, or that communicates, may be half done.
        schema, is_in_a_replay = modes.schema_of(func), threads.has_the_lock() > self._had_the_lock
        if not (schema.written or schema.is_collective or is_in_a_replay):
            with contextlib.suppress(torch.OutOfMemoryError):
                return func(*args, **(kwargs or {}))
            give_back()
        return func(*args, **(kwargs or {}))
