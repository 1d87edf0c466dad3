"""The graphs of one unit: their pools, what each saves, and whether it is still of use."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterator
from typing import Any

from torch import nn

from .._compat import cuda
from .._core import memory
from .._graphs.records import CapturedLayer
from .._replay.forward import ForwardReplay
from ..errors import Cause, Mismatch
from .memory_budget import MemoryBudget, UnitPool

#: A graph is kept only if its forward takes at least this much less time than the eager one.
LEAST_GAIN = 0.03
TIMED_REPLAYS = 3
NO_GAIN = Mismatch(Cause.NO_GAIN, "it keeps the GPU busy, so a graph would not make it faster")


class Variant:
    """The graphs for one kind of call. It times their first replays."""

    def __init__(
        self,
        replay: ForwardReplay,
        pool: UnitPool,
        key: Hashable,
        eager_seconds: float,
        gainless: list[Variant],
    ) -> None:
        """It joins `gainless` if its replays turn out to be no faster than `eager_seconds`."""
        self.replay, self.pool, self.key, self._gainless = replay, pool, key, gainless
        self._eager_seconds = eager_seconds
        #: Whether an audit had retired another graph of the unit before this one was captured.
        self.follows_an_audit = False
        self._seconds: list[float] = []
        record = replay.record
        self._addresses = None if record.stage else _addresses(record.module)
        self._count_when_stale: int | None = None
        vars(replay)["run"] = self._timed_run

    @property
    def saved_seconds(self) -> float:
        """An estimate for all replays so far, in which a backward takes the host as long as a
        forward."""
        backward = self.replay.handle.backward
        passes = self.replay.count + (backward.count if backward else 0)
        return passes * (self._eager_seconds - min(self._seconds, default=self._eager_seconds))

    def is_spent(self) -> bool:
        """Say whether it was retired, or reads weights that the module no longer has."""
        obstacle = self.replay.guard.obstacle
        if obstacle is not None and obstacle.cause is not Cause.SETUP:
            return True
        return self._addresses not in (None, _addresses(self.replay.record.module))

    def has_stayed_stale(self) -> bool:
        """Say whether the module differed from its capture the last time that this was asked and
        still does, with no replay in between. A setting that comes and goes keeps its graph."""
        record, earlier = self.replay.record, self._count_when_stale
        is_stale = record.training == record.module.training and record.module_guard.mismatch()
        self._count_when_stale = self.replay.count if is_stale else None
        return bool(is_stale) and earlier == self.replay.count

    def stop_timing(self) -> None:
        vars(self.replay).pop("run", None)

    def _timed_run(self, *details: Any) -> Any:
        with cuda.Stopwatch() as stopwatch:
            result = ForwardReplay.run(self.replay, *details)
        self._seconds.append(stopwatch.seconds)
        if min(self._seconds) <= (1 - LEAST_GAIN) * self._eager_seconds:
            if len(self._seconds) > 1:  # The first launch uploads the graph.
                self.stop_timing()
        elif len(self._seconds) == TIMED_REPLAYS:
            self.stop_timing()
            self._gainless.append(self)
        return result


class Variants:
    """Keeps a unit's dispatcher, its pools and the budget in step as graphs come and go."""

    def __init__(
        self,
        budget: MemoryBudget,
        add: Callable[[CapturedLayer], ForwardReplay],
        discard: Callable[[ForwardReplay], None],
    ) -> None:
        """`add` and `discard` give a graph to the unit, and have it free one."""
        self._budget, self._add, self._discard = budget, add, discard
        self._variants: dict[ForwardReplay, Variant] = {}
        self.pools: list[UnitPool] = []
        self.gainless: list[Variant] = []
        self._saved_by_freed = 0.0

    def __iter__(self) -> Iterator[Variant]:
        return iter(list(self._variants.values()))

    @property
    def saved_seconds(self) -> float:
        return self._saved_by_freed + sum(variant.saved_seconds for variant in self)

    def precedents(self) -> set[Hashable]:
        """Return the paths of the graphs that have replayed, and so have passed any first audit."""
        proven = (each.replay for each in self if each.replay.count and not each.is_spent())
        return {replay.record.path for replay in proven} - {None}

    def idle_pool(self) -> UnitPool:
        """Return a pool whose graphs could replay now, or else a new one."""
        idle = (pool for pool in self.pools if pool.takes_captures and pool.is_idle)
        return next(idle, None) or UnitPool(self.remove)

    def add(
        self, record: CapturedLayer, pool: UnitPool, key: Hashable, eager_seconds: float
    ) -> Variant:
        replay = self._add(record)
        variant = self._variants[replay] = Variant(replay, pool, key, eager_seconds, self.gainless)
        if not pool.replays:
            self.pools.append(pool)
            self._budget.pools.append(pool)
        pool.replays.append(replay)
        self._budget.measure(pool)
        return variant

    def free(self, is_needless: Callable[[Variant], bool]) -> list[Variant]:
        """Free and return those for which this holds, unless a backward may still need them."""
        freed = [variant for variant in self if is_needless(variant) and variant.pool.is_idle]
        for variant in freed:
            self.remove(variant.replay)
        return freed

    def remove(self, replay: ForwardReplay) -> None:
        variant = self._variants.pop(replay)
        self._saved_by_freed += variant.saved_seconds
        variant.stop_timing()
        if variant in self.gainless:
            self.gainless.remove(variant)
        self._discard(replay)
        (pool := variant.pool).replays.remove(replay)
        if not pool.replays:
            self.pools.remove(pool)
            self._budget.pools.remove(pool)


def _addresses(module: nn.Module) -> list[int]:
    return list(map(memory.address, module.parameters()))
