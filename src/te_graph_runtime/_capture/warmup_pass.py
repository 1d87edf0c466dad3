"""Run a warm-up pass as the graph will run it, and learn what its backward needs."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from torch import Tensor

from .._compat import distributed, megatron, torch_private
from .._core import memory, trees
from .._core.autograd_graph import nodes_behind
from .._graphs import module_state, outputs, rng
from .._tracing.attribute_state import AttributeState
from . import side_effects
from .findings import WarmupFindings
from .state_restorer import StateRestorer
from .traced_pass import TracedPass

# Their backward uses what their forward did, and may compile kernels, which a trace would put off.
_LIBRARIES = ("torch.", "transformer_engine.", "megatron.")


class WarmupPass:
    """One eager forward of one entry, and its backward."""

    def __init__(self, findings: WarmupFindings, restorer: StateRestorer) -> None:
        self._findings, self._restorer = findings, restorer

    def forward(self, run: Callable[[], Any], inputs: Sequence[Tensor], picks_inputs: bool) -> Any:
        self._rng, hooks = rng.RngObserver(), torch_private.hooks_registered()
        findings = self._findings
        states = list(map(AttributeState, {path.module: None for path in findings.stored}))
        with self._rng.forward(), distributed.noting_groups(findings.process_groups):
            result = run()
        histories = findings.histories(change for state in states for change in state.changes())
        whole = module_state.with_histories(result, [change.value for change in histories])
        self._has_hooks = hooks != torch_private.hooks_registered()
        self._findings.draws_random_numbers |= bool(self._rng.roles)
        self._findings.generator_roles = set(self._rng.roles)
        self._inputs = inputs
        self._roots = outputs.roots_of(whole, inputs if picks_inputs else ())
        stored = trees.flatten([change.value for change in histories])[0]
        #: What the forward has stored that needs a backward, though the driver does not know it.
        self.stored = [tensor for tensor in stored if tensor.requires_grad]
        return result

    def backward(self, run: Callable[[], None]) -> None:
        findings, roots, inputs = self._findings, self._roots, self._inputs
        is_first, findings.has_run_backward = not findings.has_run_backward, True
        watched = [*roots, *inputs, *findings.lasting_tensors()] if is_first else []
        is_traced = is_first and self._runs_users_code()
        counts = list(map(_reference_count, watched))
        with self._rng.backward(), self._traced() if is_traced else contextlib.nullcontext():
            with distributed.noting_groups(findings.process_groups):
                run()
        for leaf in (*self._inputs, *findings.leaves):
            if leaf.is_leaf and leaf.grad is not None:
                distributed.completed(leaf.grad)
        if is_first:
            # The backward frees what it read.
            freed = [i for i, t in enumerate(watched) if _reference_count(t) < counts[i]]
            findings.saved_outputs = [i for i in freed if i < len(roots)]
            count = len(roots) + len(inputs)
            findings.saved_inputs = [i - len(roots) for i in freed if len(roots) <= i < count]
            findings.saved_tensors = [watched[i] for i in freed if i >= count]
        findings.rng_plan = self._rng.plan
        findings.draws_random_numbers |= bool(self._rng.roles)

    def _runs_users_code(self) -> bool:
        nodes = list(nodes_behind(self._roots))
        if any(map(torch_private.is_compiled_node, nodes)) or not self._findings.is_deep:
            return False
        homes = filter(None, map(torch_private.function_home, nodes))
        return self._has_hooks or any(not home.startswith(_LIBRARIES) for home in homes)

    @contextlib.contextmanager
    def _traced(self) -> Iterator[None]:
        findings, traced = self._findings, TracedPass(self._restorer, is_deep=True)
        with traced.running(list(findings.usage.reads), is_forward=False):
            yield
        traced.keep_only(findings.usage.reads)
        grads = (g for t in findings.leaves for g in (t.grad, megatron.main_grad(t)))
        ignored = memory.storages_of([*self._inputs, *(g for g in grads if g is not None)])
        findings.usage.add(traced.reads, traced.memory, ignored)
        self._restorer.recurrent |= traced.memory.written
        side_effects.classify_backward(findings, self._restorer, traced)


def _reference_count(tensor: Tensor) -> int:
    return torch_private.reference_count(tensor) if memory.is_plain(tensor) else 0
