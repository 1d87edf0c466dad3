"""Check graphs against eager calls from time to time, as a second line behind the guards."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from .._compat import cuda, megatron, torch_private
from .._graphs.records import next_audit
from .._layers.comparison import Comparison
from .._layers.forward import ForwardReplay
from .._steps import comparison
from .._steps.arguments import StepCall
from .._steps.replay import StepGraph
from .._steps.survey import observing, tracing
from .._tracing.operator_trace import Operator, OperatorTrace, first_difference
from .._tracing.python_trace import PythonTrace
from ..errors import Cause, Mismatch
from .budget import NO_MEMORY


class Auditor:
    """Audits some of the calls 1, 4, 9, 18, 35 and so on of one graph.

    The first audit compares numbers, with runs that are undone. Later ones compare the torch
    functions of a real eager call with those that the graph stands for.
    """

    def __init__(self, first: int, goes_on: bool, operators: Sequence[Operator] = ()) -> None:
        self._calls, self._due, self._goes_on = 0, first, goes_on
        self.operators, self._audits = operators, 0

    def is_due(self) -> bool:
        """Count a call that could replay, and say whether it is one to audit."""
        self._calls += 1
        if self._calls != self._due:
            return False
        self._due, self._audits = self._goes_on * self._after(self._due), self._audits + 1
        return True

    def hurry(self) -> None:
        """Audit the next call, and go on at short intervals."""
        if self._goes_on:
            self._calls, self._due = 3, 4

    def _after(self, call: int) -> int:
        return next_audit(call)

    def _difference(self, operators: Sequence[Operator], fixed: set[int]) -> str | None:
        self.operators = self.operators or operators
        return first_difference(self.operators, operators, fixed)


def finding(words: str | None) -> Mismatch | None:
    return Mismatch(Cause.AUDIT, f"an audit retired its graph: {words}") if words else None


class LayerAuditor(Auditor):
    """Retires a layer's graph on a difference."""

    def __init__(self, replay: ForwardReplay) -> None:
        self._replay, self._record = replay, (record := replay.record)
        super().__init__(record.first_audit, record.options.audits, record.operators)

    def needs_a_real_call(self) -> bool:
        """Not where an eager call would give something else than a replay."""
        record = self._record
        is_first = self._audits == 1 and not record.has_collectives
        if is_first or record.without_eager_route or record.is_compiled or not self._goes_on:
            return False
        if torch_private.in_function_forward():  # A reentrant checkpoint hides the grad mode.
            return False
        owned = record.backward.owned if record.backward else ()
        return not any(megatron.main_grad(parameter) is not None for parameter in owned)

    def watch(self, run: Callable[[], Any]) -> tuple[Any, Mismatch | None]:
        with OperatorTrace() as trace:
            result = run()
        return result, self._retire(finding(self._difference(trace.operators, self._fixed())))

    def compare(
        self,
        original: Callable[..., Any],
        call: tuple[Sequence[Any], Mapping[str, Any]],
        tensors: Sequence[Tensor],
        keywords: Mapping[str, Any],
    ) -> Mismatch | None:
        """`call` is for the `original` forward, and `tensors` and `keywords` for the replay."""
        record = self._record
        # Another rank might not run collectives as often, and effects were reported already.
        if record.has_collectives or record.obstacle is not None:
            return None
        try:
            both = Comparison(self._replay, original, call, tensors, keywords)
            words = self._difference(both.trace(), self._fixed())
            if words is None and self._audits == 1:
                words = both.replay_and_compare()
        except torch.OutOfMemoryError:
            if record.without_eager_route:
                raise
            return self._retire(Mismatch(NO_MEMORY.cause, "its audit ran out of memory"))
        return self._retire(finding(words))

    def _fixed(self) -> set[int]:
        record = self._record
        owned = record.backward.owned if record.backward and record.eager else ()
        return {id(guard.tensor()) for guard in record.guard.loose} | set(map(id, owned))

    def _retire(self, reason: Mismatch | None) -> Mismatch | None:
        self._replay.guard.obstacle = reason or self._replay.guard.obstacle
        return reason


class StepAuditor(Auditor):
    """Audits half as often, since an audited step is an eager one."""

    def __init__(
        self,
        graph: StepGraph,
        function: Callable[..., Any],
        goes_on: bool,
        operators: Sequence[Operator],
    ) -> None:
        """`operators` are those of the graph that this one replaces, so that a change which no
        guard has seen is reported all the same."""
        super().__init__(graph.first_audit, goes_on, operators)
        self._graph, self._function = graph, function

    def _after(self, call: int) -> int:
        return next_audit(next_audit(call))

    def run(self, call: StepCall) -> tuple[Any, Mismatch | None]:
        """Make the call eagerly. Return its result, and how the graph differs from it."""
        graph, survey = self._graph, self._graph.survey
        replayed = comparison.rehearsed(graph, call) if self._audits == 1 else None
        if replayed:  # Or the step's tensors would come to lie in the memory of its copy.
            cuda.release_cached_memory()
        operators = OperatorTrace()

        def handle(optimizer: Any, step: Callable[[], Any]) -> Any:
            known = len(operators.operators)
            result = step()
            del operators.operators[known:]
            return result

        if compiled := survey.behaviour.compiled:  # A mode would have it compiled again.
            lines = PythonTrace({})
            lines.known_compiled = compiled
            with tracing(lines, handle, survey.optimizers):
                result = call.run(self._function)
            # Dynamo compiles the context manager of DDP's forward at first, and skips it later.
            gone = {c for c in compiled - lines.compiled if c.co_filename != contextlib.__file__}
            words = "it runs other compiled code now" if gone or lines.compiled - compiled else None
        else:
            with observing(handle, survey.optimizers), operators:
                result = call.run(self._function)
            words = self._difference(operators.operators, set())
        if replayed and not words:
            words = comparison.difference(replayed, comparison.of_an_eager_step(graph, result))
        return result, finding(words)
