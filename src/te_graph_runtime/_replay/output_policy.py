"""Decide whether a replay's outputs are copied, or alias the graph's buffers."""

from __future__ import annotations

import bisect
import weakref
from collections.abc import MutableMapping

from .._graphs.pool import Pool
from .._graphs.records import CapturedLayer


class _PoolForwards:
    """The forward graphs of one pool, and how they have been replayed."""

    def __init__(self) -> None:
        self.indices: list[int] = []
        self.last_replayed = 0
        self.has_met_a_checkpoint = False


_forwards: MutableMapping[Pool, _PoolForwards] = weakref.WeakKeyDictionary()


class OutputPolicy:
    """Copies an entry's outputs only if something is known to overwrite them too early."""

    def __init__(self, record: CapturedLayer) -> None:
        self._always, self._index = record.options.clone_outputs, record.forward.capture_index
        self._has_backward = record.backward is not None
        self._pool = _forwards.setdefault(record.forward.pool, _PoolForwards())
        bisect.insort(self._pool.indices, self._index)
        self._previous: int | None = None

    def copies(self, has_node: bool, grad: bool, is_checkpointed: bool) -> bool:
        """Answer for the replay that is about to be launched."""
        pool = self._pool
        last, pool.last_replayed = pool.last_replayed, self._index
        if is_checkpointed:  # Its recomputation replays forwards out of turn.
            pool.has_met_a_checkpoint = True
        if not has_node:
            # Nothing protects these outputs from another graph, and autograd may save them.
            return self._always or grad or is_checkpointed or len(pool.indices) > 1
        if self._previous is None:
            self._previous = max((i for i in pool.indices if i < self._index), default=0)
        # An earlier graph of the pool overwrites the outputs, so copy them if one is yet to run.
        is_early = 0 != self._previous != last
        return self._always or is_early or pool.has_met_a_checkpoint or not self._has_backward
