"""Run a warm-up pass as the graph will run it, and learn what its backward needs."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from .._compat import distributed, dtensors, megatron
from .._core import memory, trees
from .._core.autograd_graph import freed_by_a_backward
from .._graphs import module_state, outputs, rng
from .._tracing import ledger
from .._tracing.behaviour import Behaviour
from .._tracing.ledger import Ledger, Store
from .._tracing.traced_pass import TracedPass
from .._tracing.undo import StateRestorer
from ..errors import Cause, Mismatch
from .findings import Findings


class WarmupPass:
    """One eager forward of one entry, and its backward."""

    def __init__(self, findings: Findings, restorer: StateRestorer) -> None:
        self._findings, self._restorer = findings, restorer
        self._traced: TracedPass | None = None

    def forward(self, run: Callable[[], Any], inputs: Sequence[Tensor], picks_inputs: bool) -> Any:
        findings, self._rng = self._findings, rng.RngObserver()
        stores = Ledger(findings.changes)
        with contextlib.ExitStack() as stack:
            stack.enter_context(self._rng.forward())
            stack.enter_context(distributed.noting_groups(findings.process_groups))
            if findings.has_own_backward and not (
                findings.has_run_backward or findings.stays_eager
            ):
                # The backward's trace must know which closures and objects the forward has made.
                self._traced = TracedPass(self._restorer, {}, findings.behaviour.reads)
                stack.enter_context(self._traced.python.watching())
            result = run()
        histories = [change.value for change in findings.histories(stores.changes())]
        whole = module_state.with_histories(result, histories)
        findings.draws_random_numbers |= bool(self._rng.roles)
        findings.generator_roles = set(self._rng.roles)
        self._inputs = inputs
        self._roots = outputs.roots_of(whole, inputs if picks_inputs else ())
        #: What the forward has stored that needs a backward, though the driver does not know it.
        self.stored = [tensor for tensor in trees.flatten(histories)[0] if tensor.requires_grad]
        return result

    def backward(self, run: Callable[[], None]) -> None:
        findings, roots, inputs = self._findings, self._roots, self._inputs
        is_first, findings.has_run_backward = not findings.has_run_backward, True
        watched = [*roots, *inputs, *findings.lasting_tensors()] if is_first else []
        with freed_by_a_backward(watched) as freed, self._rng.backward():
            with self._tracing(self._traced), distributed.noting_groups(findings.process_groups):
                run()
        for position, first in enumerate(findings.aliases or ()):
            if inputs[position].grad is None and inputs[first].grad is not None:
                inputs[position].grad = torch.zeros_like(inputs[position])  # It is not unused.
        for leaf in (*inputs, *findings.leaves):
            if leaf.is_leaf and leaf.grad is not None:
                dtensors.completed(leaf.grad)
        if is_first:
            findings.reached = [leaf for leaf in findings.leaves if leaf.grad is not None]
            findings.note_saved(freed, len(roots), len(inputs))
            findings.saved_tensors = [watched[i] for i in freed if i >= len(roots) + len(inputs)]
        findings.rng_plan = self._rng.plan
        findings.draws_random_numbers |= bool(self._rng.roles)

    @contextlib.contextmanager
    def _tracing(self, traced: TracedPass | None) -> Iterator[None]:
        if traced is None:
            yield
            return
        findings, restorer = self._findings, self._restorer
        python, forward = traced.python, findings.behaviour
        python.restart(forward.reads)
        restorer.ledgers.append(python.ledger)
        with traced.running(()):
            yield
        backward = Behaviour(python, loads_state=True)
        forward.extend(backward)
        grads = (g for t in findings.leaves for g in (t.grad, megatron.main_grad(t)))
        ignored = memory.storages_of([*self._inputs, *(g for g in grads if g is not None)])
        findings.usage.add(traced.memory, ignored)
        findings.may_escape |= backward.may_escape
        findings.backward_changes = backward.changes
        restorer.recurrent |= traced.memory.written
        restorer.places.update(change.place for change in traced.changes)
        for change in traced.changes:
            if change.place in backward.state and change.how is Store.ASSIGN:
                ledger.declare_state(change.place)
        carried = (
            p.name for p, is_read in backward.state.items() if is_read or forward.state.get(p)
        )
        words = next((f"its backward carries `{name}` from call to call" for name in carried), None)
        findings.obstacle = backward.obstacle or (
            Mismatch(Cause.SIDE_EFFECT, words) if words else None
        )
        if findings.obstacle is not None:
            restorer.undone.add(python.ledger)
            findings.changes = findings.backward_changes = ()
            findings.carried, findings.required, findings.aliases = [], [], None
