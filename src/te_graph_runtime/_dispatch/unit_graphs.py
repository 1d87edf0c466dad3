"""The graphs of one unit: their capture from a real call, their pools, and when they go."""

from __future__ import annotations

import dataclasses
import time
from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import dataclass

import torch

from .._branches.brancher import Brancher
from .._core import memory
from .._core.call_key import CallKey
from .._core.log import logger
from .._graphs import diagnosis
from .._graphs.records import CapturedLayer
from .._layers import checkpoint
from .._layers.findings import Findings
from .._layers.forward import ForwardReplay
from .._tracing.python_trace import Refusal
from ..errors import Cause, Mismatch
from .branch_choices import BranchChoices
from .budget import NO_MEMORY, NO_ROOM, BudgetedPool, MemoryBudget
from .call_capture import CallCapturer, needs_backward
from .eager_cost import EagerCost
from .graphed_callable import GraphedCallable

#: How many findings a unit keeps for further shapes to borrow.
KEPT_FINDINGS = 8


@dataclass(eq=False)
class Variant:
    """The graphs for one kind of call."""

    replay: ForwardReplay
    pool: BudgetedPool[Variant]
    key: Hashable
    eager_seconds: float
    #: Whether an audit had retired another graph of the unit before this one was captured.
    follows_an_audit: bool = False
    #: The replays that the choice of branches has been told of.
    noted: int = 0
    _count_when_stale: int | None = None

    @property
    def count(self) -> int:
        return self.replay.count

    @property
    def has_a_backward(self) -> bool:
        return self.replay.record.backward is not None

    @property
    def branchers(self) -> Sequence[Brancher]:
        record = self.replay.record
        return [
            record.forward.brancher,
            *([record.backward.graph.brancher] if record.backward else ()),
        ]

    @property
    def is_in_flight(self) -> bool:
        return self.replay.windows.blocker(self.replay.windows.opened) is not None

    @property
    def static_tensors(self) -> Iterator[torch.Tensor]:
        record = self.replay.record
        yield from record.inputs
        yield from filter(torch.is_tensor, record.backward.grad_outputs if record.backward else ())  # type: ignore[misc]

    @property
    def spared_seconds(self) -> float:
        """The host's time for its replays in eager, where a backward takes as long as a forward."""
        backward = self.replay.handle.backward
        return (self.count + (backward.count if backward else 0)) * self.eager_seconds

    def is_retired(self) -> bool:
        obstacle = self.replay.guard.obstacle
        return obstacle is not None and obstacle.cause is not Cause.SETUP

    def has_stayed_stale(self) -> bool:
        """Say whether the module differed from its capture the last time that this was asked and
        still does, with no replay in between. A setting that comes and goes keeps its graph."""
        record, earlier = self.replay.record, self._count_when_stale
        is_stale = record.training == record.module.training and record.guard.mismatch()
        self._count_when_stale = self.count if is_stale else None
        return bool(is_stale) and earlier == self.count


class UnitGraphs:
    """Keeps a unit's dispatcher, its pools and the budget in step as graphs come and go."""

    def __init__(
        self,
        unit: GraphedCallable,
        capturer: CallCapturer,
        budget: MemoryBudget,
        add: Callable[[CapturedLayer], ForwardReplay],
        discard: Callable[[ForwardReplay], None],
    ) -> None:
        """`add` and `discard` give a graph to the unit, and have it free one."""
        self._unit, self._capturer, self._budget = unit, capturer, budget
        self._add, self._discard = add, discard
        self._variants: list[Variant] = []
        #: By the family of a call, what a capture of other shapes may borrow.
        self._findings: dict[Hashable, Findings] = {}
        #: The kinds of call that get a second backward, or whose shapes take a path of their own.
        self._retaining: set[Hashable] = set()
        #: With and without a backward: the size of the smallest call that has not fitted.
        self._too_large = {False: float("inf"), True: float("inf")}
        self._spared_by_freed = 0.0
        self._choices = BranchChoices(capturer.chooses_branches, budget)

    def __iter__(self) -> Iterator[Variant]:
        return iter(self._variants[:])

    @property
    def pools(self) -> list[BudgetedPool[Variant]]:
        return list(dict.fromkeys(variant.pool for variant in self._variants))

    @property
    def spared_seconds(self) -> float:
        return self._spared_by_freed + sum(variant.spared_seconds for variant in self)

    def before_a_call(self) -> None:
        """Free the graphs that are to get branches, or to lose them."""
        self._choices.before_a_call()
        if (outdated := self._choices.outdated) and not checkpoint.will_replay(self._unit):
            self.free(lambda each: each.key in outdated)

    def after_a_call(self) -> None:
        for variant in self._variants if self._choices.is_on else ():
            if variant.noted != (count := variant.replay.count):
                variant.noted = count
                self._choices.after_a_replay(variant)

    def may_borrow(self, call: CallKey) -> bool:
        return (
            bool(self._findings)
            and call.family in self._findings
            and call.key not in self._retaining
        )

    def capture(self, call: CallKey, cost: EagerCost) -> Variant | Mismatch:
        """Return why there is no memory for the graphs, or raise why there can be none."""
        too_large = dict(self._too_large)
        try:
            outcome = self._capture(call, cost)
        except Exception as error:
            failure = Mismatch(Cause.UNCAPTURABLE, f"it {diagnosis.summary(error)}")
            if not self._choices.give_up(call.key, failure):
                raise
        else:
            if isinstance(outcome, Variant) or not self._choices.give_up(call.key, outcome):
                return outcome
        self._too_large = too_large
        return self._capture(call, cost)

    def _capture(self, call: CallKey, cost: EagerCost) -> Variant | Mismatch:
        budget, has_backward, module = self._budget, needs_backward(), self._unit.module
        self.free_the_spent()
        idle = (pool for pool in self.pools if pool.takes_captures and pool.is_idle)
        pool = next(idle, None) or BudgetedPool(budget, self.remove)
        budget.note_uses(budget.calls)
        size = sum(part.nbytes for tensor in call.tensors for part in memory.parts(tensor))
        needed = cost.held_bytes + (
            0 if pool.members else has_backward * memory.trainable_bytes(module)
        )
        if size >= self._too_large[has_backward] or not budget.make_room(
            max(needed - pool.bytes, 0), cost.call, pool
        ):
            return NO_ROOM
        start = time.perf_counter()
        try:
            record = self._record(call, pool)
        except BaseException as error:
            pool.takes_captures = False
            if pool.members:
                pool.measure()
            if isinstance(error, torch.OutOfMemoryError):
                return NO_MEMORY
            raise
        finally:
            budget.capture_seconds += time.perf_counter() - start
        replay = self._add(dataclasses.replace(record, name=self._unit.name))
        self._variants.append(variant := Variant(replay, pool, call.key, cost.host_seconds))
        pool.add(variant)
        self._choices.note_capture(variant, False)
        if not budget.make_room(0, cost.call, pool):
            self._too_large[has_backward] = size
            pool.evict()
            return NO_ROOM
        return variant

    def _record(self, call: CallKey, pool: BudgetedPool[Variant]) -> CapturedLayer:
        is_plain = self._choices.rules_out(call.key)
        known = self._findings.pop(call.family) if self.may_borrow(call) else None
        if borrowed := known and known.borrowed():
            try:
                record = self._capturer.capture_in_one_pass(
                    self._unit, call, pool, borrowed, is_plain
                )
            except (Refusal, torch.OutOfMemoryError):
                logger.debug("%s needs a warm-up for these shapes.", self._unit.name, exc_info=True)
            else:
                self._findings[call.family] = borrowed
                return record
        record, findings = self._capturer.capture(
            self._unit, call, pool, call.key in self._retaining, is_plain
        )
        if findings.can_be_borrowed and not (record.options.retains_graph or record.stage):
            self._findings[call.family] = findings
            for family in list(self._findings)[:-KEPT_FINDINGS]:
                del self._findings[family]
        return record

    def retain_after_second_backwards(self) -> None:
        """Have the kinds of call that get a second backward captured again, to replay that too."""
        twice = (each for each in self if each.replay.handle.route.has_gone_twice)
        keys = {each.key for each in twice if not each.replay.record.options.retains_graph}
        self._retaining |= keys
        self.free(lambda each: each.key in keys)

    def free_the_spent(self) -> None:
        """Free those that were retired, or that read weights which the module no longer has."""
        guards = {each.replay.record.guard for each in self if not each.replay.record.stage}
        moved = {guard for guard in guards if guard.mismatch() and guard.has_lost_parameters()}
        self.free(lambda each: each.is_retired() or each.replay.record.guard in moved)

    def forget_findings(self) -> None:
        self._findings.clear()

    def free(self, is_needless: Callable[[Variant], bool]) -> Sequence[Variant]:
        """Free and return those for which this holds, unless a backward may still need them."""
        freed = [variant for variant in self if is_needless(variant) and variant.pool.is_idle]
        for variant in freed:
            self.remove(variant)
        return freed

    def remove(self, variant: Variant) -> None:
        self._variants.remove(variant)
        self._spared_by_freed += variant.spared_seconds
        self._discard(variant.replay)
        variant.pool.remove(variant)
