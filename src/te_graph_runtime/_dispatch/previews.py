"""Answer a read in the middle of a segment, in a way that can be undone. See Note [Previews]."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Sequence
from typing import NamedTuple

from torch import Tensor

from .._core import threads
from .._steps.replay import StepGraph
from .._tape.binding import Binding
from .._tape.entries import Entry, Ref
from .._tape.program import Program, Values

REMEMBERED_TURNS = 64


class Plan(NamedTuple):
    """A graph whose early parts lead to some reads."""

    program: Program
    binding: Binding
    graph: StepGraph


class Forecast:
    """Which graph will follow a read. It learns cycles, such as those of gradient accumulation."""

    def __init__(self) -> None:
        self._last: Plan | None = None
        self._in_a_row = 0
        #: By a graph and its launches in a row, the other one that has followed.
        self._turns: dict[Hashable, Plan] = {}

    def next(self) -> Plan | None:
        last = self._last
        return self._turns.get((last.graph, self._in_a_row), last) if last and self._turns else last

    def note(self, plan: Plan) -> None:
        last = self._last
        if last is not None and last.graph is plan.graph:
            if self._turns:
                self._turns.pop((last.graph, self._in_a_row), None)
            self._in_a_row += 1
            return
        if len(self._turns) >= REMEMBERED_TURNS:
            self._turns.clear()
        if last is not None:
            self._turns[last.graph, self._in_a_row] = plan
        self._last, self._in_a_row = plan, 1


class Preview:
    """What has been launched of the pending calls. Eager calls do it unless there is a `plan`."""

    def __init__(self, plan: Plan | None) -> None:
        self.plan = plan
        #: The last read that it has answered, and how many reads and inputs it has passed.
        self._read: Entry | None = None
        self.reads = self.inputs = 0
        self._restorers: list[Callable[[], None]] = []
        self._values: Values = {}
        self._done = 0

    def can_reach(self, read: Entry, externals: Sequence[Tensor]) -> bool:
        if self.plan is None:
            return True
        program, binding, graph = self.plan
        if graph.is_freed or read not in program.reads:
            return False
        tensors = [externals[ref.index] for ref in program.externals[: program.reads[read]]]
        self._given = binding.inputs_among(tensors)
        return binding.holds(tensors) and graph.early_mismatch(self._given, not self.reads) is None

    def value_at(
        self, read: Entry, externals: Sequence[Tensor], wanted: Callable[[], Sequence[Ref]]
    ) -> Tensor:
        """`wanted` gives the results that later calls may still use."""
        stages, entry = [], read
        while entry is not self._read:
            stages.append(entry.stage)
            entry = entry.stage.earlier
        for stage in stages:
            self._restorers += stage.saved(externals)
        self._read, first, self.reads = read, self.reads, self.reads + len(stages)
        if self.plan is None:
            return self._evaluate(read, externals, wanted())
        loaded, self.inputs = self.inputs, len(self._given)
        with threads.lock:
            return self.plan.graph.preview(self._given, loaded, range(first, self.reads))

    def undo(self) -> None:
        self._values.clear()
        while self._restorers:
            self._restorers.pop()()

    def _evaluate(self, read: Entry, externals: Sequence[Tensor], wanted: Sequence[Ref]) -> Tensor:
        program, values = Program(read, wanted, (), externals), self._values
        values.update((ref, externals[ref.index]) for ref in program.externals)
        program.evaluate(values, wanted, self._done)
        self._done = len(program.entries)
        return values[read.call.refs[0]].detach()
