"""The surveys and the graphs of one step."""

from __future__ import annotations

import weakref
from collections.abc import Callable, Collection, Hashable, Iterator

from torch import Tensor

from .._core import threads
from .._graphs.pool import Pool
from .._steps.arguments import StepCall
from .._steps.grad_buffers import SharedGradients
from .._steps.gradients import REPLACED
from .._steps.replay import StepGraph
from .._steps.survey import StepSurvey
from ..errors import Cause, Mismatch
from .audit import StepAuditor
from .budget import BudgetedPool, MemoryBudget

GRAPHS_OF_A_KIND, KEPT_SURVEYS = 8, 16
#: After these, a graph will not match again, and it holds on to tensors that were replaced.
FINAL = (Cause.PARAMETER, Cause.BUFFER, Cause.SUBMODULE, Cause.OPTIMIZER, Cause.FP8, Cause.LIBRARY)
_pools: weakref.WeakSet[StepPool] = weakref.WeakSet()


class StepPool:
    """The pool of some steps' graphs. They leave nothing there but gradients, which are lent, so
    they may replay in any order."""

    def __init__(self, budget: MemoryBudget, patience: int = 0) -> None:
        """So many graphs may find their gradients replaced before later ones get homes."""
        self.budget, self.gradients = budget, SharedGradients(patience)
        self._owners: dict[StepGraph, StepGraphs] = {}
        self._renew()
        _pools.add(self)

    def for_a_capture(self, needs_two: bool) -> list[Pool]:
        self.budget.make_room(0, 0, None)  # This sets the default limit.
        early = [Pool.of(self._pool.early_handle)] if needs_two else []
        return [Pool.of(self._pool.handle), *early]

    def add(self, graph: StepGraph, owner: StepGraphs) -> None:
        self._owners[graph] = owner
        self._pool.add(graph)

    def fits(self) -> bool:
        return self.budget.make_room(0, 0, self._pool)

    def evict(self) -> None:
        """Free the graphs of all its steps, so that the allocator can give it back."""
        self._pool.evict()

    def remove(self, graph: StepGraph) -> None:
        del self._owners[graph]
        graph.destroy()
        self._pool.remove(graph)
        if not self._owners:  # The allocator gives a pool back only as a whole.
            self._renew()

    def expect_other_gradients(self) -> None:
        """A graph is about to be captured again, which replaces the gradients that others use."""
        for pool in _pools:
            if pool.budget is self.budget and not pool.gradients.needs_homes:
                pool.gradients.patience += sum(each.gradients.has_fixed for each in pool._owners)

    def forget_loans(self) -> None:
        self.gradients.lent = self.gradients.lent if self._owners else None

    def _renew(self) -> None:
        self._pool = BudgetedPool[StepGraph](self.budget, self._evict)

    def _evict(self, graph: StepGraph) -> None:
        self._owners[graph].free(lambda each: each is graph)


class StepGraphs:
    """Those of one function."""

    def __init__(self, pool: StepPool) -> None:
        #: By the key of a call, a graph for each state of what it reads, the newest first.
        self.by_key: dict[Hashable, dict[StepGraph, StepAuditor | None]] = {}
        self.surveys: list[StepSurvey] = []
        self.pool, self.budget, self.gradients = pool, pool.budget, pool.gradients

    def __iter__(self) -> Iterator[StepGraph]:
        return iter([graph for each in self.by_key.values() for graph in each])

    def leaves(self) -> Iterator[Tensor]:
        return (leaf for graph in self for leaf in graph.survey.leaves)

    def select(self, call: StepCall) -> StepGraph | Mismatch | None:
        mismatch = None
        for graph in self.by_key.get(call.key, ()):
            if (found := graph.mismatch(call.tensors)) is None:
                return graph
            if mismatch is None or found.cause in FINAL:
                mismatch = found
        newest = (each for each in self.surveys if each.key == call.key)
        return mismatch or next((each.mismatch() for each in newest), None)

    def survey_for(self, call: StepCall) -> StepSurvey | None:
        """Return one that holds: of this kind, or else of other shapes."""
        own = (each for each in self.surveys if each.key == call.key)
        others = (s for s in self.surveys if s.can_be_borrowed and s.family == call.family)
        for survey in (*own, *others):
            if current := survey.as_of_now():
                self.surveys[self.surveys.index(survey)] = current
                return current
        return None

    def keep(self, survey: StepSurvey) -> None:
        self.surveys = [survey, *self.surveys[: KEPT_SURVEYS - 1]]

    def add(self, graph: StepGraph, auditor: StepAuditor | None) -> bool:
        """Say whether all graphs still fit into the budget."""
        others = self.by_key.get(graph.key, {})
        self.by_key[graph.key] = {graph: auditor, **others}
        self.pool.add(graph, self)
        self.free(list(others)[GRAPHS_OF_A_KIND - 1 :].__contains__)
        return self.pool.fits()

    def free(self, is_needless: Callable[[StepGraph], bool]) -> None:
        for graph in filter(is_needless, self):
            self.gradients.recall()
            self._remove(graph)

    def reset(self) -> None:
        """Free those that hold a collective, as a process group is about to end."""
        with threads.locked():
            self.free(lambda graph: bool(graph.survey.collectives))
            self.surveys = [each for each in self.surveys if not each.collectives]

    def abandon(self) -> None:
        """Destroy them from another thread, as a process group has failed."""
        for graph in self:
            if graph.survey.collectives:
                graph.destroy()

    def free_the_stale(self, call: StepCall) -> None:
        def is_stale(graph: StepGraph) -> bool:
            if (mismatch := graph.lasting_mismatch()) is not None:
                return mismatch.cause in FINAL
            return graph.key == call.key and graph.gradients.mismatch() is REPLACED

        self.free(is_stale)

    def forget(self, dropped: Collection[int]) -> None:
        """Drop all that is about objects which no call can use again. It launches nothing."""

        def is_needless(survey: StepSurvey) -> bool:
            return any(id(each) in dropped for each in (*survey.behaviour.modules, *survey.objects))

        for graph in (each for each in self if is_needless(each.survey)):
            self._remove(graph)
        self.surveys = [survey for survey in self.surveys if not is_needless(survey)]
        self.pool.forget_loans()

    def _remove(self, graph: StepGraph) -> None:
        del self.by_key[graph.key][graph]
        if not self.by_key[graph.key]:
            del self.by_key[graph.key]
        self.pool.remove(graph)
