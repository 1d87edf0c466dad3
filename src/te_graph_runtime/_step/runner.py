"""Send each call of a step to the fastest tier that gives eager's result. See Note [Steps]."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import gc
import operator
import time
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any

import torch

from .._branches.brancher import Branching
from .._capture import diagnosis
from .._compat import cuda, modes, te, torch_private
from .._core import references, threads
from .._core.fallbacks import FOR_STEPS, Policy, Reporter, Stats
from .._core.log import logger
from .._core.options import is_audited
from .._core.signature import Parameters
from .._core.threads import Unlocked
from .._dispatch import memory_pressure
from .._dispatch.graphed_callable import bypassing, wait_for_turn
from .._first_use.call_kind import Churn
from .._first_use.memory_budget import NO_MEMORY, NO_ROOM
from .._first_use.recurrence import Recurrence
from .._frontends.preflight import OTHER_ALLOCATOR
from ..errors import Cause, Mismatch, Tier
from . import collection
from .arguments import StepCall
from .audit import StepAuditor
from .capture import CaptureSettings, StepCapture
from .gradients import REPLACED
from .host_calls import optimizers_stepped
from .kinds import FINAL, Block, Kinds, StepKind
from .optimizers import CaptureAgain, OptimizerWatch
from .replay import StepGraph
from .survey import StepSurvey
from .units import Units

#: A kind steps down when this many states of its variables wait for a graph at once.
MOST_SURVEYS = 4
#: For this many calls, warm-up calls look out for optimizers. A survey finds later ones.
LOOKOUT = 32
#: In calls: how often it is reviewed whether most are eager for no reason that was reported.
REVIEW_INTERVAL = 256

_NO_CUDA = Mismatch(Cause.NO_CUDA, "there is no CUDA device")
_AGAIN = Mismatch(Cause.WARMUP, "its next capture will leave an optimizer out")
_SELDOM = Mismatch(Cause.WARMUP, "most of its calls are of kinds that recur too seldom")


class StepRunner:
    """All that stands behind one `GraphedStep`."""

    def __init__(
        self, function: Callable[..., Any], driver: Callable[..., Any], options: Mapping[str, Any]
    ) -> None:
        """`options` are the keywords of `graph_step`."""
        self._function, self._parameters = function, Parameters(function)
        self.name = getattr(function, "__name__", type(function).__name__)
        self.reporter = Reporter(Policy.chosen(options["on_fallback"]), FOR_STEPS)
        self._audits = is_audited(options["audit"], by_default=True)
        branching = Branching.chosen(options["branches"], self.reporter, self.name)
        self._watches: dict[Any, OptimizerWatch] = {}
        self._settings = CaptureSettings(self._watches, branching, options["keep_graph"])
        self.kinds = Kinds(options["memory_budget"])
        self.units = Units(driver, {**options, "on_fallback": "silent", "branches": None})
        self.stats, self.tier = Stats(), Tier.EAGER
        #: By cause, the latest reason for a slower tier, and what came of it.
        self.reasons: dict[Cause, tuple[Mismatch, str]] = {}
        self.is_disabled = self._is_reset = self._has_given_back = False
        self.capture_seconds, self.eager_seconds = 0.0, float("inf")
        self._recurrence, self._churn, self._calls = Recurrence(), Churn(), 0
        #: By `StepCall.shapes`, the kinds that stand for all calls whose constants keep changing.
        self._families: dict[Hashable, StepKind] = {}
        self._learning_at_review = 0
        #: What recurs, if the present call is to get a graph.
        self._miss: Hashable = None
        memory_pressure.register(self)

    def __call__(self, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        if self._is_reset or bypassing or cuda.is_capturing() or te.is_capturing():
            return self._function(*args, **kwargs)
        if self.is_disabled or modes.is_intercepted() or _is_watched():
            self.stats.eager[Cause.DISABLED if self.is_disabled else Cause.TRANSFORM] += 1
            if not self.is_disabled:
                return self._function(*args, **kwargs)
            return self._run_eagerly(StepCall(self._parameters, args, kwargs))
        call = StepCall(self._parameters, args, kwargs)
        if not (threads.lock.acquire(False) or wait_for_turn()):
            return self._eager(Cause.THREAD, call)()
        try:
            self._calls += 1
            kind = self.kinds.by_key.get(call.key)
            found = kind.select(call) if kind else None
            if kind and type(found) is StepGraph:
                result = self._serve(kind, found, call)
            else:
                result = self._learn(kind, call, found)  # type: ignore[arg-type]
        finally:
            threads.lock.release()
        del found  # The eager call may need the graph's memory.
        return result() if type(result) is Unlocked else result

    def reset(self) -> None:
        with threads.locked():
            self._is_reset = True
            self.kinds.free(bool)
            for table in (self.kinds.by_key, self._families, self._watches):
                table.clear()
            self.units.reset()

    def _end_loans(self) -> None:
        self.kinds.gradients.recall()

    def _give_back(self) -> None:
        """Once may be chance, so then the graphs are captured again at once."""
        if any(self.kinds):
            for kind in self.kinds.by_key.values() if self._has_given_back else ():
                if graph := next(iter(kind.graphs), None):
                    kind.step_down(memory_pressure.GIVEN_BACK, graph.survey.reachable)
            self.kinds.free(bool)
            self._has_given_back = True

    def forget_the_dropped(self) -> None:
        """Let go of the arguments, optimizers and modules that the program no longer has."""
        dropped = references.kept_only_by(self)
        self.kinds.forget(dropped)
        self.units.forget(dropped)
        for optimizer in [each for each in self._watches if id(each) in dropped]:
            if not any(optimizer in each.survey.updates for each in self.kinds):
                del self._watches[optimizer]
        for family in self._families.values():
            family.forget(dropped)

    def _serve(self, kind: StepKind, graph: StepGraph, call: StepCall) -> Any:
        self.tier = Tier.FORWARD_AND_BACKWARD if graph.eager else Tier.WHOLE_STEP
        if (auditor := kind.graphs[graph]) is None or not auditor.is_due():
            self.stats.replays += 1
            return graph.replay(call)
        if self.kinds.bytes > memory_pressure.FEW_BYTES and self.kinds.bytes > cuda.free_bytes():
            return Unlocked(self._without_graphs, call)
        self.stats.eager[Cause.AUDIT_CALL] += 1
        result, words = auditor.run(call)
        cuda.release_cached_memory()
        if words is not None:
            self.kinds.free(lambda each: each is graph)
            kind.surveys.clear()
            kind.retired += 1
            finding = Mismatch(Cause.AUDIT, f"an audit retired its graph: {words}")
            if kind.retired > 1 or not graph.replays:
                kind.step_down(finding, graph.survey.reachable)
            if graph.replays:
                self._report(finding, "Its last replays may have been wrong")
        return result

    def _without_graphs(self, call: StepCall) -> Any:
        memory_pressure.give_back()
        return self._eager(Cause.MEMORY, call)()

    def _learn(self, kind: StepKind | None, call: StepCall, mismatch: Mismatch | None) -> Any:
        if not cuda.available() or cuda.allocator_backend() != "native":
            reason = OTHER_ALLOCATOR if cuda.available() else _NO_CUDA
            self._report(reason, "It runs eagerly")
            return self._eager(reason.cause, call)
        if call.objects or (mismatch and mismatch.cause is Cause.ATTRIBUTE):
            collection.before_each(self)
        for each in (kind, self._families.get(call.shapes) if self._families else None):
            if each is not None and each.block is not None:
                if each.block.calls_left:
                    return self._stepped_down(each.block, call)
                each.block = None
        self._review()
        if mismatch is not None and mismatch.cause in FINAL:
            self._free_stale_graphs(kind)
        for watch in self._watches.values():
            watch.look(self._calls)
        self._miss = call.key, mismatch and mismatch.cause
        seen = self._recurrence.note(self._miss, self._calls)
        obstacle = call.obstacle()
        if obstacle := obstacle or self._churn.note(call, kind is None, self.stats.replays):
            family = self._families.setdefault(call.shapes, StepKind())
            family.step_down(obstacle, None)
            return self._learn(kind, call, mismatch)
        if not (seen.recurs or (kind and kind.surveys and not kind.graphs)):
            return self._warm_up(call)
        if kind is None and self.kinds.are_about_others(call):
            gc.collect()  # Garbage that refers to the old ones would count as their user.
            self.forget_the_dropped()
        kind = kind or self.kinds.of(call)
        if not self._recurrence.can_afford_a_capture(self._calls, self.stats.replays):
            if mismatch is None or mismatch.cause is Cause.ORDER:
                return self._eager(Cause.CAPTURE_TIME, call)
            return self._give_up(kind, call, mismatch)
        changes = [survey.guard.mismatch() for survey in kind.surveys]
        if None not in changes:
            if sum(not survey.is_captured for survey in kind.surveys) >= MOST_SURVEYS:
                return self._give_up(kind, call, changes[-1])  # type: ignore[arg-type]
            return self._survey(kind, call, None)
        survey = kind.surveys[changes.index(None)]
        return (
            self._capture(kind, call, survey)
            if survey.is_verified
            else self._survey(kind, call, survey)
        )

    def _warm_up(self, call: StepCall) -> Any:
        if self._calls > LOOKOUT:
            return self._eager(Cause.WARMUP, call)
        return Unlocked(self._looking_out, self._eager(Cause.WARMUP, call))

    def _looking_out(self, run: Callable[[], Any]) -> Any:
        with optimizers_stepped() as found:
            result = run()
        with threads.locked():
            self._watch(found)
        return result

    def _watch(self, optimizers: Sequence[Any]) -> bool:
        """Say whether any of them is new."""
        own = filter(torch_private.is_own_optimizer, optimizers)
        new = {each: OptimizerWatch(each) for each in own if each not in self._watches}
        self._watches |= new
        return bool(new)

    def _survey(self, kind: StepKind, call: StepCall, survey: StepSurvey | None) -> Any:
        self.stats.eager[Cause.WARMUP] += 1
        if survey is not None:
            kind.surveys.remove(survey)
            start = time.perf_counter()
            # What the last one has seen change may be another thread's doing.
            with threads.exclusively() if kind.effects else contextlib.nullcontext():
                result = self._run_eagerly(call, survey.verify)
            self.eager_seconds = min(self.eager_seconds, time.perf_counter() - start)
        else:
            result, survey = self._trace(call)
            if self._watch(survey.found) or survey.is_cut_short:
                return result
        if survey.blocker is None:
            kind.surveys = [*kind.surveys[-2 * MOST_SURVEYS :], survey]
        elif survey.may_be_chance and not kind.effects:
            kind.effects += 1
        else:
            kind.step_down(survey.blocker, survey.reachable)
        return result

    def _trace(self, call: StepCall) -> tuple[Any, StepSurvey]:
        if len(self._watches) > 1:
            self.forget_the_dropped()
        survey = StepSurvey(self._function, self._watches)
        return self._run_eagerly(call, survey.trace), survey

    def _capture(self, kind: StepKind, call: StepCall, survey: StepSurvey) -> Any:
        self._recurrence.charge(self._miss)
        start, kinds, failure = time.perf_counter(), self.kinds, None
        pool = kinds.pool()
        try:
            capture = StepCapture(survey, self._settings, pool, kinds.gradients)
            graph = capture.run(self._function, call)
        except torch.OutOfMemoryError:
            failure = NO_MEMORY
        except CaptureAgain:
            logger.debug("The capture of an optimizer of %s failed.", self.name, exc_info=True)
            failure = _AGAIN
        except Exception as error:
            logger.debug("The capture of %s failed.", self.name, exc_info=True)
            cause = Cause.COLLECTIVE if "other ranks" in str(error) else Cause.UNCAPTURABLE
            failure = Mismatch(cause, f"it {diagnosis.summary(error)}")
        self.capture_seconds += (seconds := time.perf_counter() - start)
        if failure is not None:
            pool.retire()
            kinds.free(lambda _: failure is NO_MEMORY)
            if failure is _AGAIN:
                return self._eager(Cause.WARMUP, call)
        elif not kinds.add(
            kind, graph, StepAuditor(graph, self._function) if self._audits else None
        ):
            kinds.free(bool)  # The allocator gives a pool back only as a whole.
            if (branching := self._settings.branching).is_on:
                self._settings.branching = dataclasses.replace(branching, branches=1)
                return self._eager(Cause.WARMUP, call)
            failure = NO_ROOM
        failure = failure or graph.mismatch(call)
        if failure is not None:
            kinds.free(lambda each: each.survey is survey and not each.replays)
            kind.step_down(failure, survey.reachable)
            return self._learn(kind, call, None)
        logger.info("Captured %d graph(s) of %s in %.2f s.", len(graph.parts), self.name, seconds)
        survey.is_captured, kind.effects = True, 0
        if not any(each.block for each in (*kinds.by_key.values(), *self._families.values())):
            self.units.reset()
        self._report_eager_parts(graph)
        return self._serve(kind, graph, call)

    def _report_eager_parts(self, graph: StepGraph) -> None:
        if graph.eager:
            words = "; ".join(f"{name} stays eager, as {why}" for name, why in graph.eager.items())
            is_ddp = all("DDP" in name for name in graph.eager)
            reason = Mismatch(Cause.OVERLAP if is_ddp else Cause.OPTIMIZER, words)
            self._report(reason, "The rest, with the forward and backward, is graphed")

    def _free_stale_graphs(self, kind: StepKind | None) -> None:
        def is_stale(graph: StepGraph) -> bool:
            if (mismatch := graph.lasting_mismatch()) is not None:
                return mismatch.cause in FINAL
            return bool(kind and graph in kind.graphs and graph.gradients.mismatch() is REPLACED)

        for graph in filter(is_stale, self.kinds):
            # An optimizer that has lost its state makes it anew in one more eager call.
            graph.survey.is_verified &= all(any(o.state.values()) for o in graph.survey.updates)
        self.kinds.free(is_stale)
        for each in self.kinds.by_key.values():
            changes = ((survey, survey.guard.mismatch()) for survey in each.surveys)
            each.surveys = [s for s, change in changes if not (change and change.cause in FINAL)]

    def _give_up(self, kind: StepKind, call: StepCall, change: Mismatch) -> Any:
        kind.step_down(Mismatch(change.cause, f"what it uses keeps changing: {change}"), None)
        self.kinds.free(kind.graphs.__contains__)
        return self._learn(kind, call, None)

    def _stepped_down(self, block: Block, call: StepCall) -> Any:
        cause, block.calls_left = block.reason.cause, block.calls_left - 1
        if block.reachable is None:
            self.stats.eager[cause] += 1
            result, survey = self._trace(call)
            block.reachable = survey.reachable
            return result
        obstacle = (
            "nothing is on a GPU" if cause is Cause.NO_CUDA else Units.obstacle(block.reachable)
        )
        self.tier = Tier.EAGER if obstacle else Tier.UNITS
        outcome = f"It runs eagerly, as {obstacle}" if obstacle else "Only its modules are graphed"
        self._report(block.reason, outcome)
        if obstacle:
            return self._eager(cause, call)
        if block.is_new:
            block.is_new = False
            self.units.cover(block.reachable)
        return Unlocked(self.units.run, self._eager(cause, call))

    def _eager(self, cause: Cause, call: StepCall) -> Unlocked:
        self.stats.eager[cause] += 1
        return Unlocked(self._run_eagerly, call)

    def _run_eagerly(self, call: StepCall, watch: Callable[[StepCall], Any] | None = None) -> Any:
        run = functools.partial(watch or operator.methodcaller("run", self._function), call)
        return memory_pressure.run_eagerly(run, lambda: (id(self), call.key), self._is_compiled)

    def _is_compiled(self) -> bool:
        return any(each.compiled for kind in self.kinds.by_key.values() for each in kind.surveys)

    def _report(self, reason: Mismatch, outcome: str) -> None:
        self.reasons[reason.cause] = reason, outcome
        if reason.cause is not Cause.OVERLAP:
            self.stats.fallbacks[reason.cause] += 1
            self.reporter.report(self.name, reason, outcome)

    def _review(self) -> None:
        learning = self.stats.eager[Cause.WARMUP] + self.stats.eager[Cause.CAPTURE_TIME]
        if learning >= self._learning_at_review + REVIEW_INTERVAL:
            self._learning_at_review = learning
            if learning > self.stats.replays:
                self.reasons[Cause.WARMUP] = _SELDOM, "Those run eagerly"
                self.reporter.report(self.name, _SELDOM, "Those run eagerly", may_raise=False)


def _is_watched() -> bool:
    """Say whether something around the call must see its operators or its saved tensors."""
    has_hooks = torch_private.saved_tensor_hooks(False) is not None
    return has_hooks or modes.is_transformed() or torch.is_anomaly_enabled()
