"""Check a step's graphs against real eager calls, for what no guard can see."""

from __future__ import annotations

import itertools
import math
import numbers
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from .._auditing.auditor import next_audit
from .._compat import cuda, torch_private
from .._core import memory, threads, trees
from .._tracing import generators
from .._tracing.operator_trace import Operator, OperatorTrace, first_difference
from .._variables.python_trace import PythonTrace
from .arguments import StepCall
from .host_calls import HostCall, Method
from .replay import StepGraph
from .survey import observing, tracing

#: The part of a norm, and of the largest of its sort, that rounding may explain.
TOLERANCE, FLOOR = 0.05, 0.01

#: By sort, such as "gradient": the norm of each tensor, or a number itself.
Norms = dict[str, dict[Any, float]]


class StepAuditor:
    """The first call's numbers are compared with those of a launch that is undone. Calls 9, 35, 133
    and so on have their operators compared with the first call's."""

    def __init__(self, graph: StepGraph, function: Callable[..., Any]) -> None:
        self._graph, self._function = graph, function
        self._calls, self._due = 0, 1
        self._operators: Sequence[Operator] | None = None

    def is_due(self) -> bool:
        """Count a call that could replay, and say whether it is one to audit."""
        self._calls += 1
        if self._calls < self._due:
            return False
        self._due = next_audit(next_audit(self._due))
        return True

    def run(self, call: StepCall) -> tuple[Any, str | None]:
        """Make the call eagerly. Return its result, and in words how the graph differs from it."""
        graph, survey = self._graph, self._graph.survey
        replayed = self._rehearse(call) if self._calls == 1 else None
        eager: list[Norms] = []
        host_calls = itertools.count(1)
        operators, lines = OperatorTrace(), PythonTrace()

        def handle(host_call: HostCall) -> Any:
            known = len(operators.operators)
            if next(host_calls) == graph.first_break and replayed:
                eager.append(self._norms(self._eager_gradients(), ()))
            result = host_call.run()
            if host_call.method is not Method.DDP:
                del operators.operators[known:]
            return result

        if survey.compiled:  # A mode would have it compiled again.
            with tracing(lines, handle, survey.optimizers):
                result = call.run(self._function)
            is_same = lines.compiled == survey.compiled and not lines.is_cut_short
            words = None if is_same else "it runs other compiled code now"
        else:
            with observing(handle, survey.optimizers), operators:
                result = call.run(self._function)
            self._operators = self._operators or operators.operators
            words = first_difference(self._operators, operators.operators)
        if replayed and not words:
            expected = eager[0] if eager else self._norms(self._eager_gradients(), result)
            words = _difference(replayed, expected)
        return result, words

    @threads.exclusively()
    def _rehearse(self, call: StepCall) -> Norms | None:
        """Launch the first part and undo that, if that can be undone."""
        graph, modules = self._graph, self._graph.survey.reachable.modules
        if graph.state is None:
            return None
        # cuDNN's generator cannot be set back, and DDP's gradients need the other ranks.
        for module in modules:
            is_ddp = isinstance(module, nn.parallel.DistributedDataParallel)
            if is_ddp or (isinstance(module, nn.RNNBase) and module.dropout):
                return None
        graph.prepare(call)
        state = [memory.bytes_of(storage) for storage in graph.state]
        try:
            saved = memory.joint_copy(state)
        except torch.OutOfMemoryError:
            return None
        sources = cuda.default_generator(), *graph.generators
        rewinders = list(map(generators.rewinder, sources))
        try:
            graph.parts[0].graph.brancher.launch_serially()
            result = graph.realized_result() if graph.has_result_after_a_launch else ()
            return self._norms(graph.gradients.after_first_part(), result)
        finally:
            if state:
                torch_private.foreach_copy(state, saved)
            for rewind in rewinders:
                rewind()

    def _eager_gradients(self) -> dict[int, Tensor]:
        return {id(p): p.grad for p in self._graph.survey.leaves if p.grad is not None}

    def _norms(self, gradients: dict[int, Tensor], result: Any) -> Norms:
        state = self._graph.written_tensors
        sorts = {"gradient": gradients, "tensor that it updates": {id(t): t for t in state}}
        norms = {sort: _norms_of(tensors) for sort, tensors in sorts.items()}
        for index, value in enumerate(_numbers_in(result)):
            is_tensor = isinstance(value, Tensor)
            norms[f"result {index}"] = _norms_of({0: value}) if is_tensor else {0: float(value)}
        return norms


def _numbers_in(value: Any) -> Iterator[Any]:
    if isinstance(value, (Tensor, numbers.Real)):
        yield value
    for child in (trees.split(value) or (None, ()))[1]:
        yield from _numbers_in(child)


def _norms_of(tensors: dict[int, Tensor]) -> dict[Any, float]:
    found: dict[Any, float] = {}
    alike: dict[Any, dict[int, Tensor]] = {}
    for key, tensor in tensors.items():
        if memory.is_plain(tensor) and tensor.is_floating_point() and tensor.dtype.itemsize > 1:
            alike.setdefault((tensor.dtype, tensor.device), {})[key] = tensor
    with torch.no_grad():
        for (dtype, _), group in alike.items():
            wide = torch.promote_types(dtype, torch.float32)
            norms = torch_private.foreach_norm(list(group.values()), 2, wide)
            found.update(zip(group, torch.stack(norms).tolist(), strict=True))
    return found


def _difference(replayed: Norms, eager: Norms) -> str | None:
    for sort in replayed.keys() & eager.keys():
        largest = max(filter(math.isfinite, map(abs, eager[sort].values())), default=0)
        for key in replayed[sort].keys() & eager[sort].keys():
            ours, theirs = replayed[sort][key], eager[sort][key]
            slack = TOLERANCE * max(abs(theirs), FLOOR * largest) + 1e-6 * sort.startswith("result")
            if math.isfinite(theirs) and not abs(ours - theirs) <= slack:
                return (
                    f"a replay's {sort} has the norm {ours:.6g} and eager's {theirs:.6g}, as when a"
                    " kernel has escaped the capture"
                )
    return None
