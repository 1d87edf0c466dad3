"""Send a call's backward to its graph or to a recomputation, or raise where eager would."""

from __future__ import annotations

from collections.abc import Callable, Collection, Sequence
from typing import Any

import torch
from torch import Tensor

from .._compat import megatron, modes, tensor_versions, torch_private
from .._core.threads import LONG_PATIENCE, lock
from .._graphs.records import CapturedLayer
from ..errors import Mismatch, ReplayError
from . import absent_gradients, second_order
from .autograd_node import LEADING_ARGUMENTS
from .context import GraphState, ReplayContext
from .eager_graph import EagerGraph
from .recomputation import Recomputer, because

#: A call that may get a second backward keeps its weights. If they are too large, it is recomputed
#: at its first backward, until this many in a row have had no second.
IN_VAIN = 2
TWICE = because("a second backward goes through one forward")
_SECOND_ORDER = because("its backward has create_graph=True")
_BATCHED = because("its backward is batched, as under vmap")
_INNER = because("the gradient of an output from which it computes others is looked at")
_NO_GRAPH = because("it has no backward graph, as it was captured in eval mode")
_RESET = because("it was reset before its backward")

Grads = Sequence[Tensor | None]


class BackwardRoute:
    """That of one entry. It holds no graph. See Note [Recomputation]."""

    def __init__(self, record: CapturedLayer, parameters: Sequence[Tensor]) -> None:
        """`parameters` are the node's inputs after the call's tensors, unless it is direct."""
        self._name, self._parameters = record.name, parameters
        self._needs = record.without_eager_route
        self._saved = record.saved_tensors
        self._others = record.eager.others if record.eager else ()
        #: They give those of the lasting tensors that the backward reads, and of the others.
        self.read_versions: Callable[[], Sequence[int]] = self._read_the_first_versions
        self.read_other_versions: Callable[[], Sequence[int]] = tuple
        self.recomputer = Recomputer(record) if record.eager else None
        self._reach, self._check_libraries = record.reach, record.check_libraries
        self._quantization, self._fills_main_grad = (
            record.quantization,
            record.options.direct_param_grads,
        )
        # Asking for the option has always been enough for a second backward.
        is_lenient = record.options.retains_graph and not record.has_learnt_to_retain
        self._sharing = {} if is_lenient else record.sharing
        self.outputs = frozenset(i for i, flows in enumerate(record.differentiable) if flows)
        self._frees_all = all(self._sharing.get(i) == self.outputs for i in self.outputs)
        #: Whether the graph has one output, and nothing else to be checked before its backward.
        self.is_plain = self._frees_all and len(record.outputs) == 1 and not record.check_libraries
        self.in_a_row = self.recomputer.in_a_row if self.recomputer else {}
        #: Whether a backward has left some outputs to another, so that it pays to see them die.
        self.watches_outputs = False
        self._in_vain = 0
        #: Whether a call has had a second backward, which a capture that retains could replay.
        self.has_gone_twice = False

    def run(self, node: Any, call: ReplayContext, grads: Grads) -> tuple[Tensor | None, ...]:
        if call.is_checkpointed:
            node.saved_tensors  # noqa: B018  If it has one, this has the checkpoint recompute.
        given = self._given(call, grads) if call.freed or not self._frees_all else None
        if changed := self.changed(call):
            self._refuse_changes(call, grads, changed)
        keeps_graph, backward = torch_private.backward_keeps_graph(), call.handle.backward
        is_held = lock.acquire(True, LONG_PATIENCE)
        try:
            reason = _BATCHED if modes.are_batched(grads) else self._obstacle(call)
            if not keeps_graph:
                call.freed = self.outputs if given is None else self._freed_by(call, given)
            is_last = call.freed == self.outputs
            self.watches_outputs |= not (is_last or keeps_graph)
            if not is_last and self.recomputer is not None:
                self._expect_another(call, self.recomputer, reason)
            if reason is None:
                assert backward is not None
                results: tuple[Tensor | None, ...] = backward.run(
                    call, grads, node.needs_input_grad
                )
                call.has_replayed = True
                if self.recomputer is not None and self.in_a_row:
                    self.recomputer.note_replay(call)
            else:
                results = self._recompute(node, call, grads, reason, not is_last)
        finally:
            if is_held:
                lock.release()
        if self._reach and any(grad is None for grad in grads):
            self._spare_hooks(call, results)
        if is_last:
            call.forget()
        return results  # type: ignore[no-any-return]

    def changed(self, call: ReplayContext) -> list[Tensor]:
        """Return what the call's backward reads that has a new version."""
        lasting = zip(self._saved, call.lasting_versions, self.read_versions(), strict=False)
        own = zip(call.saved, call.versions, map(torch_private.version_of, call.saved), strict=True)
        return [tensor for tensor, was, now in (*lasting, *own) if was != now]

    def note_dead(self, call: ReplayContext, index: int) -> None:
        """No backward can reach this output any more."""
        if index in self.outputs:
            call.freed |= {index}
            if call.freed == self.outputs and call.has_replayed | call.has_recomputed:
                call.forget()

    def passed_back(
        self, call: ReplayContext, index: int, grad: Tensor, inner: Sequence[int]
    ) -> Grads:
        """Return what one output's gradient adds to those of the outputs that it was made from."""
        self._given(call, [grad if each == index else None for each in range(index + 1)])
        recomputer = self._recomputer_for(call, _INNER)
        with recomputer.environment():
            graph = recomputer.graph_of(call, torch.is_grad_enabled())
            with recomputer.undone():  # A checkpoint inside runs once more for this pass.
                return self._tied(call, graph, graph.passed_back(index, grad, inner))

    def _tied(self, call: ReplayContext, graph: EagerGraph, grads: Grads) -> Grads:
        """Have a backward through these gradients reach the call's outputs."""
        if not (graph.is_connected and call.outputs and torch_private.backward_keeps_graph()):
            return grads
        graph.twins = graph.twins or second_order.Twins(graph, call.outputs)
        return second_order.tied(graph, grads)

    def _read_the_first_versions(self) -> Sequence[int]:
        """While they are being captured, the parameters have the counters of their stand-ins."""
        self.read_versions = tensor_versions.reader(self._saved)
        self.read_other_versions = tensor_versions.reader(self._others)
        return self.read_versions()

    def _spare_hooks(self, call: ReplayContext, results: Grads) -> None:
        tensors = zip(reversed((*call.tensors, *call.edges)), reversed(results), strict=False)
        absent_gradients.spare_hooks(tensor for tensor, grad in tensors if grad is None)

    def _given(self, call: ReplayContext, grads: Grads) -> Collection[int]:
        given = [index for index, grad in enumerate(grads) if grad is not None]
        if not call.freed.isdisjoint(given):
            raise ReplayError(
                f"{self._name}: Trying to backward through the graph a second time, after the first"
                " has freed what it saved. Give the first one retain_graph=True."
            )
        return given

    def _freed_by(self, call: ReplayContext, given: Collection[int]) -> frozenset[int]:
        return call.freed.union(*(self._sharing.get(index, ()) for index in given))

    def _obstacle(self, call: ReplayContext) -> Mismatch | None:
        """Say why the graph cannot serve this backward."""
        if (backward := call.handle.backward) is None:
            return _RESET if call.handle.state is GraphState.RESET else _NO_GRAPH
        if torch.is_grad_enabled():
            return _SECOND_ORDER
        if call.has_replayed and not backward.is_repeatable:
            return TWICE
        if call.overwritten_by is not None:
            return because(call.overwritten())
        if call.inner_outputs is not None and call.inner_outputs.totals():
            return _INNER
        return self._check_libraries and self._check_libraries()  # type: ignore[return-value]

    def _expect_another(
        self, call: ReplayContext, recomputer: Recomputer, reason: Mismatch | None
    ) -> None:
        """Keep what a further backward needs, before this one lets the pool overwrite it."""
        backward = call.handle.backward
        if reason is None and backward is not None and not backward.is_repeatable:
            call.set_aside()
            recomputer.keep_weights(call)
            self._in_vain += call.weights is None
            if call.weights is None and self._in_vain <= IN_VAIN and recomputer.can_repeat(call):
                recomputer.graph_of(call, False)

    def _refuse_changes(self, call: ReplayContext, grads: Grads, changed: list[Tensor]) -> None:
        """Raise as eager would, if this backward reads one of the tensors that have changed."""
        reached = [each for each, g in zip(self._reach, grads, strict=False) if g is not None]
        unreached = frozenset().union(*self._reach).difference(*reached)
        # The graph reads its own copy of an input, which eager may not have needed for less work.
        is_whole = not unreached and all(each.requires_grad for each in self._parameters)
        spared = unreached | (set() if is_whole else set(map(id, call.tensors)))
        if not spared.issuperset(map(id, changed)):
            raise ReplayError(
                f"{self._name}: a parameter, an input or an output that the backward reads was"
                " modified by an inplace operation after the forward. Step the optimizer after the"
                " backward; to change outputs in place, capture with clone_outputs=True."
            )

    def _recomputer_for(self, call: ReplayContext, reason: Mismatch) -> Recomputer:
        if self.recomputer is None:
            raise ReplayError(
                f"{self._name}: {reason}, and eager execution cannot stand in for {self._needs}."
                " Keep to one plain backward for each forward in the captured order, or for more"
                " capture with retain_graph_in_backward=True."
            )
        if reason is TWICE:
            self._in_vain, self.has_gone_twice = 0, True
        call.is_owed_a_pass = False
        self.recomputer.note_use(call, reason)
        return self.recomputer

    def _recompute(
        self, node: Any, call: ReplayContext, grads: Grads, reason: Mismatch, keeps_graph: bool
    ) -> tuple[Tensor | None, ...]:
        needed = node.needs_input_grad
        if all(grad is None for grad in grads):
            return (None,) * len(needed)
        recomputer = self._recomputer_for(call, reason)
        if call.has_received:  # It is a graph's. Any other keeps its strides, which choose kernels.
            grads = [grad if grad is None else grad.clone() for grad in grads]
        graph = recomputer.graph_of(call, torch.is_grad_enabled())
        totals = call.inner_outputs.totals() if call.inner_outputs else ()
        keys = [*range(len(call.tensors)), *map(id, call.edges)]
        edges = zip(keys, node.next_functions, strict=False)
        unwanted = {key for key, (edge, _) in edges if not torch_private.is_wanted(edge)}
        with recomputer.environment():
            of_inputs, by_id = graph.gradients(grads, totals, unwanted, keeps_graph)
        if call.updates_scales and self._quantization is not None:
            self._quantization.update_backward_scales()
        if call.is_direct and torch_private.accumulates_everywhere():
            for parameter in (each for each in self._parameters if id(each) not in keys):
                self._accumulate(parameter, by_id.get(id(parameter)))
        call.sources, call.has_received = {}, False
        results = *[None] * LEADING_ARGUMENTS, *of_inputs, *(by_id.get(id(p)) for p in call.edges)
        pairs = zip(results, needed, strict=True)
        return tuple(self._tied(call, graph, [g if wanted else None for g, wanted in pairs]))

    def _accumulate(self, parameter: Tensor, grad: Tensor | None) -> None:
        """Do for a parameter that is no input of the node what its writer would have."""
        main_grad = megatron.main_grad(parameter) if self._fills_main_grad else None
        if grad is not None and main_grad is not None and not megatron.is_under_ddp(parameter):
            main_grad.add_(grad)
        elif grad is not None:
            torch.autograd.backward(parameter, grad, create_graph=torch.is_grad_enabled())
