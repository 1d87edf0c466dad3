"""Run a pass under stream capture, and write down what its replays will need."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from .._compat import cuda, megatron, torch_private
from .._core import memory, trees
from .._graphs import chaining, rng
from .._graphs.packing import PackedGradients
from .._graphs.records import CapturedBackward, CapturedGraph, CapturedLayer
from ..errors import CaptureError
from . import tensor_attributes
from .findings import WarmupFindings, leaves_behind
from .plan import CapturePlan


class LayerRecorder:
    """Runs the passes of one entry under capture. Each leaves a new, fuller `record`."""

    record: CapturedLayer

    def __init__(
        self, plan: CapturePlan, name: str, entry: int, findings: WarmupFindings, flags: Tensor
    ) -> None:
        """`flags` are the switches of the in-graph copies of the forward and the backward."""
        self._plan, self._name, self._entry, self._findings = plan, name, entry, findings
        self._flags, self._options = flags, plan.options
        #: Whether later graphs may be given the memory of the static outputs and gradients.
        self._is_weak = plan.options.reuses_buffers or plan.shared_buffers is not None
        #: The entry whose output is likely to be this one's input.
        self.feeder: LayerRecorder | None = None
        #: The addresses of the input gradients whose memory no other tensor uses.
        self.shareable: set[int] = set()

    def forward(
        self,
        graph: CapturedGraph,
        run: Callable[[], Any],
        inputs: Sequence[Tensor],
        previous: LayerRecorder | None,
    ) -> Any:
        """`previous` is the entry whose forward was captured directly before."""
        plan, findings = self._plan, self._findings
        input_copy = self._chain_forward(inputs, previous) if previous else None
        versions = list(map(torch_private.version_of, inputs))
        with (
            rng.RecomputeRng([]).captured(findings.draws_random_numbers),
            tensor_attributes.written_back(findings.homes, findings.stored),
        ):
            result = run()
        outputs = trees.flatten(result)[0]
        template = trees.template("output", result)
        _refuse_opaque_outputs(template, findings)

        self._inputs, self._leaves = inputs, findings.leaves
        staging = plan.staging.get(findings.module)
        self.record = CapturedLayer(
            name=self._name,
            module=findings.module,
            options=self._options,
            training=findings.module.training,
            is_for_inference=not plan.has_backward,
            is_scheduled=plan.is_scheduled,
            has_capture_hooks=plan.has_capture_hooks,
            shares_buffers=plan.shared_buffers is not None,
            signature=findings.signature,
            module_guard=findings.guard(
                moving=staging.parameters if staging else (),
                managed=plan.is_scheduled or plan.has_capture_hooks,
            ),
            autocast=cuda.autocast_dtype(),
            device=torch.cuda.current_device(),
            forward=graph,
            inputs=[memory.static_alias(tensor, False, None) for tensor in inputs],
            input_copy=input_copy,
            mutated_inputs=[
                i for i, t in enumerate(inputs) if torch_private.version_of(t) != versions[i]
            ],
            outputs=tuple(memory.static_alias(o, self._is_weak, graph.cuda_graph) for o in outputs),
            output_template=template,
            differentiable=[
                o.requires_grad if plan.has_backward else o.is_floating_point() for o in outputs
            ],
            saved_outputs=findings.saved_outputs,
            saved_parameters=findings.saved_parameters[:1],
            reach=_reach(inputs, outputs),
            has_trainable_parameters=bool(self._leaves),
            draws_random_numbers=findings.draws_random_numbers,
            draws_on_the_host=findings.draws_on_the_host,
            stage=staging.load if staging else None,
        )
        return result

    def backward(
        self,
        graph: CapturedGraph,
        recompute_rng: rng.RecomputeRng,
        run: Callable[[Sequence[Tensor]], None],
        grad_outputs: Sequence[Tensor],
        previous: LayerRecorder | None,
    ) -> None:
        """`previous` is the entry whose backward was captured directly before."""
        options = self._options
        if buffers := self._plan.shared_buffers:
            keys = ((self._entry, "grad", index) for index in range(len(grad_outputs)))
            grad_outputs = list(map(buffers.take, keys, grad_outputs))
        given = iter(grad_outputs)
        aligned = [next(given) if flows else None for flows in self.record.differentiable]
        grad_copy, shared_grad = self._chain_backward(aligned, previous)
        for leaf in self._leaves:
            leaf.grad = None
        with recompute_rng.captured(self._findings.draws_random_numbers):
            run([grad for grad in aligned if grad is not None])

        def keep(tensor: Any) -> Tensor:
            return memory.static_alias(tensor.grad, self._is_weak, graph.cuda_graph)

        owned, aliased = self._by_ownership()
        # Gradients that are copied out right after each replay need no memory of their own.
        is_lasting = (options.direct_param_grads or options.keep_graph) and not self._is_weak
        packed = PackedGradients(
            [leaf.grad for leaf in owned],
            lambda chunk: memory.static_alias(chunk, not is_lasting, graph.cuda_graph),
        )
        for leaf in owned:
            leaf.grad = None
        grads = [t.grad for t in self._inputs if t.requires_grad and t.grad is not None]
        # Hooks are shown the buffers, and may keep them.
        if not (self._is_weak or self._plan.has_capture_hooks):
            self.shareable = {memory.address(g) for g in grads if memory.is_sole_user(g)}
        backward = CapturedBackward(
            graph=graph,
            grad_outputs=aligned,
            grad_inputs=[
                keep(t) if t.requires_grad and t.grad is not None else None for t in self._inputs
            ],
            owned=owned,
            packed=packed,
            aliased=[(leaf, keep(leaf)) for leaf in aliased],
            fused=list(filter(megatron.has_placeholder_grad, aliased)),
            recompute_rng=recompute_rng,
            grad_copy=grad_copy,
            shared_grad=shared_grad,
        )
        self.record = dataclasses.replace(self.record, backward=backward)

    def _by_ownership(self) -> tuple[list[Any], list[Any]]:
        """Split the leaves with a gradient into those whose caller will own it, and the rest."""
        reached = [leaf for leaf in self._leaves if leaf.grad is not None]
        owned: list[Any] = []
        aliased: list[Any] = []
        for leaf, is_owned in zip(reached, self._plan.owns_gradients(reached), strict=True):
            is_owned = is_owned or self._options.direct_param_grads
            (owned if is_owned and not megatron.has_placeholder_grad(leaf) else aliased).append(
                leaf
            )
        return owned, aliased

    def _chain_forward(
        self, inputs: Sequence[Tensor], previous: LayerRecorder
    ) -> chaining.InGraphCopy | None:
        """See Note [Chaining]."""
        # Outputs that are copied are no static tensors, and an export must stand alone.
        if not self._plan.has_backward or self._options.clone_outputs or self._options.keep_graph:
            return None
        if not (pair := chaining.likely_pair(inputs, previous.record.outputs)):
            return None
        self.feeder = previous
        return chaining.in_graph_copy(pair, self._flags[0])

    def _chain_backward(
        self, grad_outputs: list[Tensor | None], previous: LayerRecorder | None
    ) -> tuple[chaining.InGraphCopy | None, chaining.SharedGradient | None]:
        """Put the previous graph's input gradient among `grad_outputs`, or else copy it there."""
        if not (previous and previous.feeder is self and previous.record.backward):
            return None, None
        if not (pair := chaining.likely_pair(grad_outputs, previous.record.backward.grad_inputs)):
            return None, None
        shared = chaining.SharedGradient(pair.position, pair.source)
        is_free = memory.address(pair.source) in previous.shareable
        if is_free and pair.source.stride() == pair.target.stride():
            grad_outputs[pair.position] = pair.source
            return None, shared
        copy = chaining.in_graph_copy(pair, self._flags[1])
        return copy, shared if copy else None


def _refuse_opaque_outputs(template: trees.Template, findings: WarmupFindings) -> None:
    passed_in = {id(constant.value) for constant in findings.signature.objects}
    for leaf in template.leaves():
        if isinstance(leaf, trees.Constant) and leaf.is_opaque and id(leaf.value) not in passed_in:
            raise CaptureError(
                f"Its `{leaf.path}` is a {type(leaf.value).__name__}, which a replay cannot"
                " rebuild. Return tensors and constants in tuples, lists, dicts or dataclasses."
            )


def _reach(inputs: Sequence[Tensor], outputs: Sequence[Tensor]) -> list[frozenset[int]]:
    if sum(output.requires_grad for output in outputs) < 2:
        return []
    indices = {id(tensor): index for index, tensor in enumerate(inputs)}
    return [
        frozenset(indices.get(id(leaf), id(leaf)) for leaf in leaves_behind([output]))
        for output in outputs
    ]
