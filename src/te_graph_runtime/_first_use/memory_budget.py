"""The memory pools of all units, and the limit on their size.

Real calls come in any order, so no two graphs of a pool may be in flight together. Each unit has a
pool for all its kinds of call, and one more for each further forward that comes before a backward.
The allocator gives a pool's memory back only as a whole, so pools are what is evicted.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator

import torch

from .._compat import cuda
from .._core import memory
from .._graphs.pool import Pool
from .._graphs.shared_buffers import SharedBuffers
from .._replay.forward import ForwardReplay
from ..errors import Cause, Mismatch

NO_ROOM = Mismatch(Cause.MEMORY, "its graphs would not fit into the memory budget")
NO_MEMORY = Mismatch(Cause.MEMORY, "its capture ran out of memory")

#: By default, a handle fills all handles' pools up to this share of the memory that tensors leave
#: at its first capture.
DEFAULT_SHARE = 0.5


class UnitPool:
    """Graphs of one unit that lie over the same memory. See Note [Pool windows]."""

    def __init__(self, discard: Callable[[ForwardReplay], None]) -> None:
        """`discard` has the unit free a graph, which takes it out of `replays`."""
        self.handle, self.buffers = torch.cuda.graph_pool_handle(), SharedBuffers()
        self.replays: list[ForwardReplay] = []
        self._discard = discard
        #: False after a failed capture, which may have left the allocator's pool unusable.
        self.takes_captures = True
        self.bytes = self.last_used = self._launches = 0

    @property
    def is_idle(self) -> bool:
        """Whether no forward that it holds the activations of awaits its backward."""
        return not any(each.windows.blocker(each.windows.opened) for each in self.replays[:1])

    def note_use(self, now: int) -> None:
        if (launches := sum(replay.count for replay in self.replays)) != self._launches:
            self._launches, self.last_used = launches, now

    def evict(self) -> None:
        for replay in self.replays[:]:
            self._discard(replay)


class MemoryBudget:
    """Adds up the pools' sizes, and makes room by evicting those that have gone unused longest."""

    def __init__(self, limit: int | None) -> None:
        self.limit = limit
        self.pools: list[UnitPool] = []

    @property
    def used(self) -> int:
        return sum(pool.bytes for pool in self.pools)

    def note_uses(self, now: int) -> None:
        for pool in self.pools:
            pool.note_use(now)

    def make_room(self, needed: int, unused_since: int, spared: UnitPool | None) -> bool:
        """Say whether `needed` more bytes fit. A pool that is still in use is not evicted, since
        its graphs would only come back and evict another."""
        if self.limit is None:
            others = Pool.total_bytes()
            self.limit = int(DEFAULT_SHARE * (cuda.free_bytes() + others)) - others
        victims = [
            pool
            for pool in sorted(self.pools, key=lambda pool: pool.last_used)
            if pool is not spared and pool.last_used < unused_since and pool.is_idle
        ]
        if self.used + needed - sum(pool.bytes for pool in victims) > self.limit:
            return False
        while self.used + needed > self.limit:
            victims.pop(0).evict()
        return True

    def measure(self, pool: UnitPool) -> None:
        """Count the allocator's pool, and the static tensors that lie outside it."""
        static = sum(storage.nbytes() for storage in memory.storages_of(_static_inputs(pool)))
        pool.bytes = cuda.pool_sizes()[pool.handle] + static


def _static_inputs(pool: UnitPool) -> Iterator[torch.Tensor]:
    for record in (replay.record for replay in pool.replays):
        yield from record.inputs
        grads = record.backward.grad_outputs if record.backward else ()
        yield from (grad for grad in grads if grad is not None)
