"""Decide what becomes of a call that no graph may serve. No tensors and no clock here.

Note [Life cycle]
~~~~~~~~~~~~~~~~~
A module under `graph_model` and a step under `graph_step` each have one `Learner`. Every kind of
call goes through these stages, and all its calls are real ones::

    NEW        eager; or left to the modules inside, while no kind ever comes twice
    RARE       eager, until it comes often enough to repay a capture
    WARMING    eager and watched: a module's is timed, and a step's is traced
    DUE        captured, and then replayed

A kind whose graph stops matching starts again. One that cannot get a graph is *refused* for a
number of calls that doubles each time, and runs eagerly or is left to the modules inside.

Time is counted in calls, and cost in the time of one eager call. So it makes the same choices
whenever it gets the same calls.
"""

from __future__ import annotations

import enum
import math
from collections import Counter
from collections.abc import Callable, Hashable
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any

from torch import nn

from .._compat import cuda
from .._core.call_key import CallKey
from .._core.fallbacks import Reporter, Stats
from ..errors import Cause, Mismatch

#: What a capture costs, what one costs that borrows another's findings, and what a replay saves.
CAPTURE_COST, BORROWED_COST, REPLAY_SAVING = 9, 3, 0.5
#: What captures may cost beyond what replays have saved: at first, and for each further call.
ADVANCE, ALLOWANCE = 8 * CAPTURE_COST, 0.02
#: A run is taken to go on for as many calls as it has had, and for at least this many.
HORIZON = 432
#: A trainer knows that fewer are left. That counts for all kinds with less than this share.
calls_left, COMMON = ContextVar("calls_left", default=math.inf), 1 / 6
#: Up to this many other kinds are taken for a sign that one has come again by chance.
MOST_RIVALS = 128
REMEMBERED_KINDS = 512
#: In calls: how long a first refusal lasts, and how often the graphs and the share are reviewed.
REFUSAL_LIFE, REVIEW_INTERVAL = 128, 256
#: Something keeps changing once this many more calls have met a change than have replayed.
CHURN_LIMIT = 16
#: So does something that has changed in this many calls in a row.
CHANGES_IN_A_ROW = 4
#: After this many new kinds in a row, the modules inside get the next `TRIAL` of them.
SCATTERED, TRIAL = 8, 24

OTHER_ALLOCATOR = Mismatch(
    Cause.ALLOCATOR, "backend:cudaMallocAsync frees a graph's memory as it runs"
)
NO_CUDA = Mismatch(Cause.NO_CUDA, "there is no CUDA device")
NEVER_TWICE = Mismatch(Cause.WARMUP, "most of its calls have shapes that never recur")
_SELDOM = "most of its calls are of kinds that recur too seldom to repay a capture"
#: The causes that lie in what a call reads. They say which of its states the call has met.
_OF_STATE = (
    *(Cause.PARAMETER, Cause.BUFFER, Cause.SUBMODULE, Cause.MODE, Cause.ATTRIBUTE),
    *(Cause.TENSOR, Cause.HOOK, Cause.GENERATOR),
)


class Stage(enum.Enum):
    """See Note [Life cycle]."""

    NEW = enum.auto()
    RARE = enum.auto()
    WARMING = enum.auto()
    DUE = enum.auto()
    #: It is due, but replays have not paid for another capture yet.
    UNAFFORDABLE = enum.auto()
    #: It is new, like most of late, so it is left to the modules inside.
    SCATTERED = enum.auto()
    REFUSED = enum.auto()


@dataclass
class Refusal:
    """Why some calls get no graph for now."""

    reason: Mismatch
    #: Whether the modules inside may get graphs instead.
    is_for_parts: bool
    until: float
    count: int


@dataclass
class Kind:
    """The calls of one kind that no graph has served since its last capture."""

    key: Hashable
    first_call: int
    calls: int = 0
    stage: Stage = Stage.NEW
    refusal: Refusal | None = None
    #: How many the owner has watched, and what it has found in the last.
    watched: int = 0
    seen: Any = None


class Learner:
    """The policy of one module or step. See Note [Life cycle]."""

    def __init__(
        self, name: str, stats: Stats, reporter: Reporter, parts_replay: Callable[[], bool]
    ) -> None:
        """`parts_replay` says whether any module inside has replayed."""
        self._name, self._stats, self._reporter = name, stats, reporter
        self.parts_replay = parts_replay
        self.calls = 0
        #: Whether each kind has had a call before it comes here.
        self.is_warm = False
        #: By this factor, its captures cost more eager calls than those of a larger module.
        self.overhead = 1
        #: By cause, the latest reason for which a call was not graphed whole.
        self.reasons: dict[Cause, Mismatch] = {}
        self._kinds: dict[Hashable, Kind] = {}
        self._refusals: dict[Hashable, Refusal] = {}
        self._spent, self._has_given_back = 0.0, False
        self._churn = self._in_a_row = self._replays = self._new_in_a_row = self._next_trial = 0
        self._constants: dict[Hashable, dict[str, Hashable]] = {}
        self._next_review, self._eager_at_review = REVIEW_INTERVAL, Counter[str]()

    @property
    def needs_parts(self) -> bool:
        """Whether some calls are left to the modules inside, as things stand."""
        refusals = (each for each in self._refusals.values() if self.calls <= each.until)
        return self._new_in_a_row > SCATTERED // 4 or any(each.is_for_parts for each in refusals)

    def kind_of(self, call: CallKey, mismatch: Mismatch | None, is_cheap: bool) -> Kind:
        """Count a call, and return its kind with the stage that it has come to. Its capture
        `is_cheap` if it can borrow what is known of other shapes."""
        if refusal := self.refusal_of(call.key, call.shapes):
            return Kind(call.key, self.calls, stage=Stage.REFUSED, refusal=refusal)
        state = mismatch if mismatch and mismatch.cause in _OF_STATE else None
        key = call.key, state and str(state)
        kind = self._kinds[key] = self._kinds.pop(key, Kind(key, self.calls, int(self.is_warm)))
        kind.calls += 1
        forget_the_oldest(self._kinds)
        replays, self._replays = self._stats.replays - self._replays, self._stats.replays
        is_new = kind.calls == 1 and state is None
        self._new_in_a_row = (
            self._new_in_a_row + 1 if is_new and not replays else self._new_in_a_row // 2
        )
        if changing := self._note_changes(call, state, kind.calls == 1, replays):
            refusal = self.refuse(call.shapes, changing, is_for_parts=True)
            return Kind(call.key, self.calls, stage=Stage.REFUSED, refusal=refusal)
        kind.stage = self._stage_of(kind, BORROWED_COST if is_cheap else CAPTURE_COST)
        if kind.stage is Stage.UNAFFORDABLE and state:
            self.reasons[Cause.CAPTURE_TIME] = _keeps_changing(state)
        return kind

    def charge(self, kind: Kind, is_cheap: bool) -> None:
        """Pay for a capture. If this kind needs another, it must recur anew."""
        self._spent += BORROWED_COST if is_cheap else CAPTURE_COST
        self.forget(kind)

    def forget(self, kind: Kind) -> None:
        self._kinds.pop(kind.key, None)

    def refuse(self, key: Hashable, reason: Mismatch, is_for_parts: bool = False) -> Refusal:
        """`key` is that of a call, or its `shapes`."""
        count = earlier.count + 1 if (earlier := self._refusals.pop(key, None)) else 0
        refusal = Refusal(reason, is_for_parts, self.calls + (REFUSAL_LIFE << count), count)
        self._refusals[key], self.reasons[reason.cause] = refusal, reason
        forget_the_oldest(self._refusals)
        return refusal

    def refusal_of(self, *keys: Hashable) -> Refusal | None:
        found = (self._refusals.get(key) for key in (keys if self._refusals else ()))
        return next((each for each in found if each and self.calls <= each.until), None)

    def note_freed(self, keys: list[Hashable], reason: Mismatch, is_for_parts: bool) -> None:
        """These graphs had to go for want of memory. Once may be chance."""
        for key in keys if self._has_given_back else ():
            self.refuse(key, reason, is_for_parts)
        self._has_given_back |= bool(keys)

    def report(self, reason: Mismatch, outcome: str) -> None:
        self.reasons[reason.cause] = reason
        self._stats.fallbacks[reason.cause] += 1
        self._reporter.report(self._name, reason, outcome)

    def is_review_due(self) -> bool:
        """Say so every so often, and then warn if most calls are eager with no word about it."""
        if self.calls < self._next_review:
            return False
        self._next_review, eager = self.calls + REVIEW_INTERVAL, self._stats.eager
        recent, self._eager_at_review = eager - self._eager_at_review, eager.copy()
        causes = [Cause.WARMUP, Cause.CAPTURE_TIME, Cause.ORDER, Cause.HOOK, Cause.STRUCTURE]
        causes += [Cause.UNSETTLED]
        if sum(recent[cause] for cause in causes) > REVIEW_INTERVAL / 2 and not self.parts_replay():
            cause = max(causes, key=recent.__getitem__)
            if cause is Cause.WARMUP or cause not in self.reasons:
                self.reasons[cause] = Mismatch(cause, _SELDOM)
            self._reporter.report(self._name, self.reasons[cause], "Most calls run eagerly", False)
        return True

    def _stage_of(self, kind: Kind, cost: float) -> Stage:
        if kind.calls == 1:
            return Stage.SCATTERED if self._is_scattered() else Stage.NEW
        span, rivals = self.calls - kind.first_call, len(self._kinds) - 1
        if is_rare(kind.calls, span, self.calls, cost * self.overhead, rivals):
            return Stage.RARE
        if self._spent + cost > ADVANCE + ALLOWANCE * self.calls + REPLAY_SAVING * self._replays:
            return Stage.UNAFFORDABLE
        return Stage.DUE if kind.stage in (Stage.WARMING, Stage.DUE) else Stage.WARMING

    def _is_scattered(self) -> bool:
        """Parts that gain nothing only cost time, so their trial is then put off."""
        if self._new_in_a_row <= SCATTERED or self.calls < self._next_trial:
            return False
        if not (self._new_in_a_row - SCATTERED) % TRIAL and not self.parts_replay():
            self._next_trial = max(8 * self.calls, 8 * REFUSAL_LIFE)
            return False
        return True

    def _note_changes(
        self, call: CallKey, state: Mismatch | None, is_new: bool, replays: int
    ) -> Mismatch | None:
        """Return a constant or an attribute that changes too often for any graph to last."""
        earlier = self._constants.pop(call.shapes, call.constants)
        self._constants[call.shapes] = call.constants
        forget_the_oldest(self._constants)
        changed = [path for path, key in call.constants.items() if earlier.get(path) != key]
        self._churn = max(self._churn - replays, 0) + bool(is_new and (state or changed))
        self._in_a_row = self._in_a_row + 1 if is_new and (state or changed) and not replays else 0
        if self._churn < CHURN_LIMIT and self._in_a_row < CHANGES_IN_A_ROW:
            return None
        self._churn = self._in_a_row = 0
        if state:
            return _keeps_changing(state)
        return Mismatch(Cause.CONSTANT, f"`{changed[0]}` has a new value on most calls")


def is_rare(count: int, span: int, calls: int, cost: float, rivals: int = 0) -> bool:
    """Say whether a kind that has come so often within a span of all calls would not repay this.
    Among many `rivals`, some come twice in a short span though each of them is rare."""
    share, horizon = (count - 1) / (span + min(rivals, MOST_RIVALS) or 1), max(calls, HORIZON)
    if share < COMMON:
        horizon = min(horizon, calls_left.get())  # type: ignore[assignment]
    return share * horizon * REPLAY_SAVING < cost


def device_obstacle(module: nn.Module | None = None) -> Mismatch | None:
    if not cuda.available():
        return NO_CUDA
    weight = None if module is None else next(module.parameters(), None)
    if weight is not None and weight.device.type != cuda.TYPE:
        return Mismatch(Cause.NO_CUDA, f"its weights are on {weight.device}, not on a CUDA device")
    return OTHER_ALLOCATOR if cuda.allocator_backend() != "native" else None


def _keeps_changing(state: Mismatch) -> Mismatch:
    return Mismatch(state.cause, f"what it uses keeps changing: {state}")


def forget_the_oldest(table: dict[Any, Any]) -> None:
    if len(table) > REMEMBERED_KINDS:
        del table[next(iter(table))]
