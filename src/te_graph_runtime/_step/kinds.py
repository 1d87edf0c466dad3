"""What is known of each kind of call of a step, and the graphs of all of them."""

from __future__ import annotations

from collections.abc import Callable, Collection, Hashable, Iterator, Sequence
from dataclasses import dataclass, field

import torch

from .._compat import cuda
from .._core import memory
from .._first_use.memory_budget import MemoryBudget
from .._graphs.pool import Pool
from .._variables.reachable import Reachable
from ..errors import Cause, Mismatch
from .arguments import StepCall
from .audit import StepAuditor
from .gradients import SharedGradients
from .replay import StepGraph
from .survey import StepSurvey

#: A step that has stepped down is surveyed again after this many calls, and then twice as many.
FIRST_RETRY = 128
REMEMBERED_KINDS, GRAPHS_OF_A_KIND = 256, 8
#: After these, a graph will not match again, and it holds on to tensors that were replaced.
FINAL = (Cause.PARAMETER, Cause.BUFFER, Cause.SUBMODULE, Cause.OPTIMIZER, Cause.FP8, Cause.LIBRARY)


@dataclass
class Block:
    """Why some calls are not replayed as a whole."""

    reason: Mismatch
    #: What they use, once a call has been traced.
    reachable: Reachable | None
    calls_left: int
    is_new: bool = True


@dataclass(eq=False)
class StepKind:
    """Calls with one key. Each state of the variables that recurs gets a survey and a graph."""

    #: The arguments that count by their identity.
    objects: Sequence[object] = ()
    graphs: dict[StepGraph, StepAuditor | None] = field(default_factory=dict)
    surveys: list[StepSurvey] = field(default_factory=list)
    block: Block | None = None
    blocks: int = 0
    #: How many surveys in a row have seen an effect, and how many graphs an audit has retired.
    effects: int = 0
    retired: int = 0

    def select(self, call: StepCall) -> StepGraph | Mismatch | None:
        mismatch = None
        for graph in self.graphs:
            if (found := graph.mismatch(call)) is None:
                return graph
            if mismatch is None or found.cause in FINAL:
                mismatch = found
        return mismatch

    def forget(self, dropped: Collection[int], is_gone: bool = False) -> list[StepGraph]:
        """Let go of what uses these objects, or of everything. Return the graphs among that."""

        def is_needless(reachable: Reachable | None) -> bool:
            modules = reachable.modules if reachable else ()
            return is_gone or any(id(module) in dropped for module in modules)

        needless = [graph for graph in self.graphs if is_needless(graph.survey.reachable)]
        self.graphs = {graph: each for graph, each in self.graphs.items() if graph not in needless}
        self.surveys = [survey for survey in self.surveys if not is_needless(survey.reachable)]
        if self.block and is_needless(self.block.reachable):
            self.block.reachable, self.block.is_new = None, True
        return needless

    def step_down(self, reason: Mismatch, reachable: Reachable | None) -> None:
        self.block = Block(reason, reachable, FIRST_RETRY << self.blocks)
        self.blocks, self.effects = self.blocks + 1, 0
        self.surveys.clear()


class Kinds:
    """The graphs lie in one pool. A step leaves nothing there but gradients, which are lent, so its
    graphs may replay in any order."""

    def __init__(self, limit: int | None) -> None:
        self.by_key: dict[Hashable, StepKind] = {}
        self.budget = MemoryBudget(limit)
        self.gradients = SharedGradients()
        self.bytes = 0
        self._handle: Hashable = None

    def __iter__(self) -> Iterator[StepGraph]:
        return (graph for kind in self.by_key.values() for graph in kind.graphs)

    def of(self, call: StepCall) -> StepKind:
        if call.key not in self.by_key and len(self.by_key) >= REMEMBERED_KINDS:
            unused = (each for each, kind in self.by_key.items() if not kind.graphs)
            self.by_key.pop(next(unused, None), None)
        return self.by_key.setdefault(call.key, StepKind(call.objects))

    def are_about_others(self, call: StepCall) -> bool:
        """Say whether other kinds have objects among their arguments, and the call has new ones."""
        known = {id(each) for kind in self.by_key.values() for each in kind.objects}
        return bool(known) and not known.issuperset(map(id, call.objects))

    def forget(self, dropped: Collection[int]) -> None:
        """Drop all that is about objects which no call can use again. It launches nothing."""
        for key, kind in list(self.by_key.items()):
            is_gone = any(id(each) in dropped for each in kind.objects)
            for graph in kind.forget(dropped, is_gone):
                graph.destroy()
            if is_gone:
                del self.by_key[key]
        if not any(self):
            self._handle, self.bytes, self.gradients.lent = None, 0, None

    def pool(self) -> Pool:
        self.budget.make_room(0, 0, None)  # This sets the default limit.
        self._handle = self._handle or torch.cuda.graph_pool_handle()
        return Pool.of(self._handle)

    def add(self, kind: StepKind, graph: StepGraph, auditor: StepAuditor | None) -> bool:
        """Say whether all graphs still fit into the budget."""
        kind.graphs = {graph: auditor, **kind.graphs}
        if len(kind.graphs) > GRAPHS_OF_A_KIND:
            *_, oldest = kind.graphs
            self.free(lambda each: each is oldest)
        self.measure()
        return self.budget.make_room(self.bytes, 0, None)

    def free(self, is_needless: Callable[[StepGraph], bool]) -> None:
        for kind in self.by_key.values():
            for graph in [each for each in kind.graphs if is_needless(each)]:
                self.gradients.recall()
                del kind.graphs[graph]
                graph.destroy()
        if not any(self):
            self._handle, self.bytes = None, 0

    def measure(self) -> None:
        sizes, handles = cuda.pool_sizes(), {each.parts[0].graph.pool.handle for each in self}
        statics = (t for each in self for t in (*each.inputs.tensors, *each.gradients.home_tensors))
        outside = sum(storage.nbytes() for storage in memory.storages_of(statics))
        self.bytes = sum(sizes[handle] for handle in handles) + outside
