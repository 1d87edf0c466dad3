"""Decide what becomes of the calls of one unit that none of its graphs may serve."""

from __future__ import annotations

import contextlib
import dataclasses
import math
import time
from collections import Counter
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch

from .._compat import cuda
from .._core import threads
from .._core.fallbacks import Reporter
from .._core.log import logger
from .._dispatch.graphed_callable import GraphedCallable
from .._dispatch.memory_pressure import GIVEN_BACK
from .._frontends.preflight import OTHER_ALLOCATOR
from ..errors import Cause, Mismatch
from .blockers import Blockers, of_failure, of_record, trainable_bytes
from .call_kind import CallKind, Churn
from .capture import CallCapturer, needs_backward
from .memory_budget import NO_MEMORY, NO_ROOM, MemoryBudget
from .recurrence import Kind, Recurrence
from .survey import Survey
from .variable_watch import VariableWatch
from .variants import NO_GAIN, Variant, Variants

#: In calls of one unit: how often its graphs are reviewed, how long a blocker is believed without
#: a new look, and how long a kind that was refused a graph stays refused.
REVIEW_INTERVAL, BLOCKER_LIFE, REFUSAL_LIFE = 256, 64, 1024
#: A forward is bound by the GPU if that needs this many times as long as the host.
GPU_BOUND = 1.25

_AWAITED = Mismatch(Cause.ORDER, "more forwards await their backward than it has graphs for")
_COMPUTED = Mismatch(Cause.PARAMETER, "its parameters are computed, as under functional_call")
_MAYBE_WRONG = "Its last replays may have been wrong."
_SELDOM_REPEATS = "most of its calls are of kinds that recur too seldom to repay a capture"


@dataclass
class Shared:
    """What the units of one handle have in common."""

    capturer: CallCapturer
    budget: MemoryBudget
    blockers: Blockers
    reporter: Reporter
    #: The calls of all units that were not covered by another.
    calls: int = 0
    capture_seconds: float = 0
    is_disabled: bool = False


class Route(NamedTuple):
    """With a `cause` the call runs eagerly inside `context`. With a `blocker` it is left to the
    unit's parts. With neither, a graph has just been captured for it."""

    cause: Cause | None = None
    blocker: Mismatch | None = None
    context: contextlib.AbstractContextManager[Any] = contextlib.nullcontext()


class Learner:
    """Takes each kind of call that recurs through a survey and a capture. See Note [Units]."""

    def __init__(self, unit: GraphedCallable, shared: Shared, variants: Variants) -> None:
        self._unit, self._module, self._shared = unit, unit.module, shared
        self.variants = variants
        self._variables = VariableWatch(unit.module, unit.name, unit.original)
        self.calls = 0
        #: By cause, the latest reason for which a call of the unit was not graphed whole.
        self.reasons: dict[Cause, Mismatch] = {}
        self._recurrence, self._churn = Recurrence(), Churn()
        #: By mode and by kind: a reason, and the call at which to reconsider it.
        self._blocked: dict[bool, tuple[Mismatch | None, int]] = {}
        self._refused: dict[Hashable, tuple[Mismatch, float]] = {}
        #: With and without a backward: the size of the smallest call that has not fitted.
        self._too_large = {False: math.inf, True: math.inf}
        self._retaining: set[Hashable] = set()
        self._recomputations, self._has_given_back = 0, False
        self._next_review = REVIEW_INTERVAL
        self._eager_at_review: Counter[str] = Counter()

    def begin_call(self) -> None:
        self.calls += 1
        self._shared.calls += 1
        if gainless := self.variants.gainless:
            for variant in self.variants.free(gainless.__contains__):
                self._refuse(variant.key, NO_GAIN, math.inf)
        if self._unit.eager_calls.recomputations != self._recomputations:
            self._follow_recomputations()
        if self.calls >= self._next_review:
            self._review()

    def route(
        self, mismatch: Mismatch | None, args: Sequence[Any], kwargs: dict[str, Any]
    ) -> Route:
        if obstacle := self._device_obstacle():
            return Route(obstacle.cause)
        if blocker := self._blocker():
            return Route(blocker=blocker)
        call = CallKind(self._module, args, kwargs, mismatch)
        if call.obstacle is not None:
            # Without gradients this is likely generation, for which small graphs would do little.
            self.reasons[call.obstacle.cause] = call.obstacle
            return Route(blocker=call.obstacle) if needs_backward() else Route(call.obstacle.cause)
        refusal, until = self._refused.get(call.key, (NO_ROOM, 0))
        if self.calls < until:
            if refusal is GIVEN_BACK:  # It happened in the middle of someone else's call.
                self._report(refusal, "Such calls run eagerly")
            return Route(refusal.cause)
        kind = self._recurrence.note(call.key_with_state, self.calls)
        if changing := self._churn.note(call, kind.calls == 1, self._unit.stats.replays):
            self._blocked[self._module.training] = changing, self.calls + REFUSAL_LIFE
            self._report(changing, "Only its parts are graphed")
            return Route(blocker=changing)
        if not kind.recurs:
            return Route(Cause.WARMUP, context=self._variables.warming_up())
        if not self._recurrence.can_afford_a_capture(self.calls, self._unit.stats.replays):
            if mismatch is not None and mismatch.cause is Cause.ORDER:
                self.reasons[Cause.ORDER] = _AWAITED
                return Route(Cause.ORDER)
            return Route(Cause.CAPTURE_TIME)
        if kind.survey is not None and not kind.is_due:
            return Route(Cause.WARMUP)
        if blocker := self._blocker(is_urgent=True):
            return Route(blocker=blocker)
        if (survey := kind.survey) is None:
            return Route(Cause.WARMUP, context=self._surveying(call, kind))
        self._recurrence.charge(call.key_with_state)
        return self._capture(call, survey, kind.surveyed_at)

    def follow_audit(self, finding: Mismatch) -> None:
        """Drop the graph that an audit has retired. Its kind of call can then be captured again,
        unless that graph already was: what changes twice will go on changing."""
        retired = [each for each in self.variants if each.replay.guard.obstacle is finding]
        self.variants.free(Variant.is_spent)
        if any(variant.follows_an_audit for variant in retired):
            self._shared.blockers.reveal(self._module, self._module.training, finding)
            self._blocker(is_urgent=True)
            self._report(finding, f"{_MAYBE_WRONG} From now on only its parts are graphed")
        elif finding is not self.reasons.get(Cause.AUDIT):
            self._report(finding, f"{_MAYBE_WRONG} It will be captured again")

    def give_back(self) -> None:
        """Free the graphs for want of memory. Once may be chance, so they are captured again."""
        for variant in (freed := list(self.variants)):
            self.variants.remove(variant.replay)
            if self._has_given_back:
                self._refused[variant.key] = GIVEN_BACK, self.calls + REFUSAL_LIFE
        self._has_given_back |= bool(freed)

    def reject_last_graph(self, mismatch: Mismatch) -> None:
        """A graph that may not serve the very call it was captured for would serve no other."""
        *_, last = self.variants
        self.variants.remove(last.replay)
        self._block(self._module, mismatch)

    def _follow_recomputations(self) -> None:
        """Have the kinds of call that get a second backward captured again, to replay that too."""
        self._recomputations = self._unit.eager_calls.recomputations
        twice = (each for each in self.variants if each.replay.handle.route.has_gone_twice)
        keys = {each.key for each in twice if not each.replay.record.options.retains_graph}
        self._retaining |= keys
        self.variants.free(lambda each: each.key in keys)

    def _device_obstacle(self) -> Mismatch | None:
        weight = next(self._module.parameters(), None)
        if not cuda.available():
            obstacle = Mismatch(Cause.NO_CUDA, "there is no CUDA device")
        elif weight is not None and weight.device.type != cuda.TYPE:
            obstacle = Mismatch(Cause.NO_CUDA, f"it is on {weight.device}, not on a CUDA device")
        elif cuda.allocator_backend() != "native":
            obstacle = OTHER_ALLOCATOR
        else:
            return None
        self.variants.free(Variant.is_spent)
        self._report(obstacle, "It runs eagerly")
        return obstacle

    def _blocker(self, is_urgent: bool = False) -> Mismatch | None:
        blocker, until = self._blocked.get(training := self._module.training, (None, 0))
        if is_urgent or (self.calls >= until and (blocker or not until)):
            if blocker is not None:
                self.reasons.pop(blocker.cause, None)
            blocker = self._shared.blockers.of(self._module)
            self._blocked[training] = blocker, self.calls + BLOCKER_LIFE
            if blocker is not None:
                self.reasons[blocker.cause] = blocker
        return blocker

    def _block(self, culprit: object, blocker: Mismatch) -> Route:
        self._shared.blockers.reveal(culprit, self._module.training, blocker)
        self._blocker(is_urgent=True)
        if blocker.cause is not Cause.COLLECTIVE:
            self._report(blocker, "That stays eager, and only parts around it can be graphed")
        return Route(blocker=blocker)

    def _refuse(self, key: Hashable, reason: Mismatch, calls: float = REFUSAL_LIFE) -> Route:
        self._refused = {k: each for k, each in self._refused.items() if self.calls < each[1]}
        self._refused[key], self.reasons[reason.cause] = (reason, self.calls + calls), reason
        if reason is not NO_GAIN:
            self._report(reason, "Such calls run eagerly")
        return Route(reason.cause)

    def _report(self, reason: Mismatch, outcome: str) -> None:
        self.reasons[reason.cause] = reason
        self._unit.eager_calls.report(reason, outcome)

    @contextlib.contextmanager
    def _surveying(self, call: CallKind, kind: Kind) -> Iterator[None]:
        survey = Survey(self._module)
        # A generator that has moved may be another thread's doing.
        has_drawn = any(place.name is None for place in kind.changes)
        with threads.exclusively() if has_drawn else contextlib.nullcontext(), survey.watching():
            yield
        with threads.locked():
            self._conclude(call, kind, survey)

    def _conclude(self, call: CallKind, kind: Kind, survey: Survey) -> None:
        if found := survey.blocker(kind.changes):
            self._block(*found)
        elif survey.changes.keys() - kind.changes.keys():
            kind.changes |= survey.changes
        elif survey.stopwatch.seconds > GPU_BOUND * survey.stopwatch.host_seconds:
            if kind.seemed_gpu_bound:  # Once may be chance, as when another process has the GPU.
                self._recurrence.forget(call.key_with_state)
                self._refuse(call.key, NO_GAIN)
            kind.seemed_gpu_bound = True
        else:
            self._shared.budget.note_uses(self._shared.calls - 1)
            kind.survey, kind.surveyed_at = survey, self._shared.calls

    def _capture(self, call: CallKind, survey: Survey, surveyed_at: int) -> Route:
        shared, budget, has_backward = self._shared, self._shared.budget, needs_backward()
        if not all(parameter.is_leaf for parameter in self._module.parameters()):
            self._report(_COMPUTED, "Such calls run eagerly")
            return Route(Cause.PARAMETER)
        self.variants.free(Variant.is_spent)
        pool = self.variants.idle_pool()
        budget.note_uses(shared.calls)
        needed = survey.allocated_bytes + has_backward * trainable_bytes(self._module)
        if call.bytes >= self._too_large[has_backward] or not budget.make_room(
            max(needed - pool.bytes, 0), surveyed_at, pool
        ):
            return self._refuse(call.key, NO_ROOM)
        start = time.perf_counter()
        failure: tuple[object, Mismatch] | None = None
        try:
            with self._variables.capturing() as trace:
                record = shared.capturer.capture(
                    *(self._unit, call.arguments, pool, self.variants.precedents()),
                    trace.watching,
                    retains_graph=call.key in self._retaining,
                )
            record.module_guard.of_variables = self._variables.guards[record.training].mismatch
        except torch.OutOfMemoryError:
            failure = self._module, NO_MEMORY
        except Exception as error:
            logger.debug("The capture of %s failed.", self._unit.name, exc_info=True)
            failure = of_failure(self._module, error)
        shared.capture_seconds += time.perf_counter() - start
        if failure is not None:
            pool.takes_captures = False
            if pool.replays:
                budget.measure(pool)
            is_memory = failure[1] is NO_MEMORY
            return self._refuse(call.key, NO_MEMORY) if is_memory else self._block(*failure)
        if record.follows_a_precedent and all(each.key != call.key for each in self.variants):
            self._recurrence.refund()
        record = dataclasses.replace(record, name=self._unit.name)
        variant = self.variants.add(record, pool, call.key, survey.stopwatch.seconds)
        pool.last_used, variant.follows_an_audit = shared.calls, Cause.AUDIT in self.reasons
        if found := of_record(record):
            self.variants.free(lambda each: each is variant)
            return self._block(*found)
        if not budget.make_room(0, surveyed_at, pool):
            self._too_large[has_backward] = call.bytes
            pool.evict()
            return self._refuse(call.key, NO_ROOM)
        return Route()

    def _review(self) -> None:
        self._next_review = self.calls + REVIEW_INTERVAL
        self._shared.budget.note_uses(self._shared.calls)
        self.variants.free(lambda each: each.is_spent() or each.has_stayed_stale())
        eager = self._unit.stats.eager
        recent, self._eager_at_review = eager - self._eager_at_review, eager.copy()
        causes = [Cause.WARMUP, Cause.CAPTURE_TIME, Cause.ORDER]
        if not self._shared.budget.pools:  # These are no news while other parts have graphs.
            causes += Cause.HOOK, Cause.STRUCTURE
        if sum(recent[cause] for cause in causes) > REVIEW_INTERVAL / 2:
            cause = max(causes, key=recent.__getitem__)
            reason = self.reasons.setdefault(cause, Mismatch(cause, _SELDOM_REPEATS))
            self._shared.reporter.report(self._unit.name, reason, "Most calls run eagerly", False)
