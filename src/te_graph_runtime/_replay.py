"""Replay the graphs of one entry. This is the hot path: what can be settled at capture is."""

from __future__ import annotations

import bisect
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from . import _autograd, _device, _memory, _torch, _trees
from ._admission import Admission
from ._autograd import Call
from ._backward import BackwardReplay
from ._record import Record
from ._signature import EVENT, STREAM
from .errors import ReplayError


class Replay:
    def __init__(self, record: Record) -> None:
        self.record = record
        self.name, self.training = record.name, record.training
        self.is_for_inference = record.is_for_inference
        self.pool, self.time = record.forward.pool, record.forward.time
        self.device, self.count = record.device, 0
        self.admission = Admission(record)
        self.backward_replay = BackwardReplay(self, record) if record.backward else None
        position = bisect.bisect_left(self.pool.forwards, self.time)
        self._previous = self.pool.forwards[position - 1] if position else 0
        self._inputs, self._outputs = record.inputs, record.outputs
        self._clones = record.options.clone_outputs
        self._is_bare_output = isinstance(record.output_template, _trees.Slot)
        self._constant_outputs = [i for i, flows in enumerate(record.differentiable) if not flows]
        # A caller can hold a static input only if an output aliases it, or through an export.
        static = {_memory.address(tensor) for tensor in record.inputs} - {0}
        exposed = record.options.keep_graph or static & set(map(_memory.address, record.outputs))
        self._exposed = static if exposed else None
        extras = (self._clones, exposed, record.mutated_inputs, record.quantization, record.stage)
        self._sole_input: Tensor | None = None
        if self._is_bare_output and len(record.inputs) == 1 and not any(extras):
            self._sole_input = _memory.versioned_with(record.outputs[0], record.inputs[0])
        # Stands in for the parameters when they are not inputs of the node.
        self._anchor = torch.empty((), device=_device.TYPE, requires_grad=True)
        self._accumulators: list[Any] = []
        self._raw_stream: int | None = None

    def run(
        self,
        tensors: Sequence[Tensor],
        kwargs: Mapping[str, Any],
        grad: bool,
        raw_stream: int,
        region: Any = None,
    ) -> Any:
        """Replay the forward for an admitted call. `region` is the checkpoint that it is in."""
        record, pool = self.record, self.pool
        if raw_stream != pool.raw_stream:
            pool.switch_stream(self.device, raw_stream)
        if not (grad or kwargs) and self._sole_input is not None and pool.clock == 1:
            if not (_torch.in_function_forward() or _torch.is_profiling()):
                # All that is left of the general path when a graph is alone in its pool.
                self.count += 1
                self._sole_input.copy_(tensors[0])
                record.forward.launch()
                return self._outputs[0].detach()

        if region is not None:
            pool.is_checkpointed = True
        if grad and (record.has_trainable_parameters or any(t.requires_grad for t in tensors)):
            if raw_stream != self._raw_stream:
                self.forget_accumulators()
                self._raw_stream = raw_stream
            outputs = self._run_with_node(tensors, kwargs, region)
        else:
            # No node protects these outputs. So copy them if another graph of the pool could
            # overwrite them, or if autograd or a reentrant checkpoint may save them.
            is_checkpointed = _torch.in_function_forward()
            if is_checkpointed:
                pool.is_checkpointed = True
                if self.backward_replay and self.backward_replay.direct:
                    self.backward_replay.direct.is_unobserved()  # DDP shows only in this pass.
            clones = self._clones or grad or is_checkpointed or len(pool.forwards) > 1
            outputs = self._forward(tensors, kwargs, clones, None)
            if region is not None:
                region.note(self, None)
        return outputs[0] if self._is_bare_output else record.output_template.build(iter(outputs))

    def forget_accumulators(self) -> None:
        """Let the parameters' accumulators die: each is tied to the stream that created it."""
        self._accumulators = []

    def _run_with_node(
        self, tensors: Sequence[Tensor], kwargs: Mapping[str, Any], region: Any
    ) -> tuple[Tensor, ...]:
        call = Call(self, self.name)
        if kwargs:
            call.stream, call.event = kwargs.get(STREAM), kwargs.get(EVENT)
        if region is not None:
            region.note(self, call)
        backward = self.backward_replay
        if backward is None:
            return _autograd.apply(call, kwargs, *tensors, self._anchor)  # type: ignore[no-any-return]

        edges = backward.parameters
        if backward.direct and not self.admission.has_frozen and backward.direct.is_unobserved():
            call.is_direct, edges = True, backward.aliased_parameters
        sources, needs_anchor = {}, call.is_direct
        for index, tensor in enumerate(tensors):
            if tensor.requires_grad:
                needs_anchor = False
                node: Any = tensor.grad_fn
                if type(node) is _autograd.Node:
                    sources[index] = node.call, tensor.output_nr, tensor
        call.sources = sources
        if needs_anchor:
            edges = (*edges, self._anchor)
        outputs: tuple[Tensor, ...] = _autograd.apply(call, kwargs, *tensors, *edges)
        if edges and not self._accumulators:
            # Autograd would otherwise create and destroy one for every parameter on every step.
            nodes = [output.grad_fn for output in outputs if output.grad_fn is not None]
            self._accumulators = [
                n for node in nodes[:1] for n in node.next_functions[len(tensors) :]
            ]
        return outputs

    def forward_in_node(
        self, node: Any, call: Call, kwargs: Mapping[str, Any], tensors: Sequence[Tensor]
    ) -> tuple[Tensor, ...]:
        backward = self.backward_replay
        if backward is not None and backward.rewinds is not None:
            call.rng_position = backward.rewinds.position()
        # An earlier graph of the pool overwrites the outputs, so copy them if one is yet to run.
        pool = self.pool
        is_early = self._previous and pool.last_forward != self._previous
        clones = self._clones or backward is None or pool.is_checkpointed or bool(is_early)
        outputs = self._forward(tensors[: len(self._inputs)], kwargs, clones, call)
        if self._constant_outputs:
            node.mark_non_differentiable(*[outputs[index] for index in self._constant_outputs])
        if backward is not None:
            pending = call.repeats if call.is_recomputation else call
            if pending is not None:
                backward.expect(pending)
        return outputs

    def _forward(
        self, tensors: Sequence[Tensor], kwargs: Mapping[str, Any], clones: bool, call: Call | None
    ) -> tuple[Tensor, ...]:
        record, inputs, pool = self.record, self._inputs, self.pool
        if pool.is_busy:
            pool.clear_for(self.time, self.name)
        pool.last_forward = self.time
        self.count += 1
        if record.quantization is not None:
            has_backward = (
                call is not None and not self.is_for_inference and not call.is_recomputation
            )
            is_first = record.quantization.begin(
                kwargs, record.options.caches_weights, has_backward
            )
            if call is not None:
                call.updates_scales = is_first
        sources = tensors if self._exposed is None else self._unaliased(tensors)
        if (link := record.link) is not None and link.takes(sources[0]):
            inputs, sources = inputs[1:], sources[1:]
        if len(inputs) == 1:
            inputs[0].copy_(sources[0])
        elif inputs:
            _torch.foreach_copy(inputs, sources)  # type: ignore[arg-type]
        if record.stage is not None:
            record.stage()

        if kwargs or _torch.is_profiling():
            record.forward.launch_as(f"{self.name} forward", kwargs.get(STREAM), kwargs.get(EVENT))
        else:
            record.forward.launch()

        for index in record.mutated_inputs:
            tensors[index].copy_(self._inputs[index])
        outputs = self._outputs
        if clones:
            return tuple(map(Tensor.clone, outputs))
        if call is None or not call.is_recomputation:
            _torch.bump_versions(outputs)  # A node that saved an old output will now raise.
        return (
            (outputs[0].detach(),) if self._is_bare_output else tuple(map(Tensor.detach, outputs))
        )

    def _unaliased(self, tensors: Sequence[Tensor]) -> list[Tensor]:
        """Copy the tensors that lie in a static input, which loading the inputs overwrites."""
        assert self._exposed is not None
        return [t.clone() if _memory.address(t) in self._exposed else t for t in tensors]

    def backward(
        self, call: Call, grads: Sequence[Tensor | None], needed: Sequence[bool]
    ) -> tuple[Tensor | None, ...]:
        if self.backward_replay is None:
            state = (
                "was captured in eval mode"
                if self.is_for_inference
                else "was reset before its backward"
            )
            raise ReplayError(
                f"{self.name} {state}, so it has no backward graph. Run the backward before"
                " reset(); to differentiate a module, capture it in train mode or by graph_layers."
            )
        return self.backward_replay.run(call, grads, needed)

    def release(self) -> None:
        """Drop the graphs and their buffers, even if an autograd node still refers to us."""
        self.pool.end_loans()
        self.pool.release(self)
        if self.backward_replay is not None:
            vars(self.backward_replay).clear()
        identity = {
            "name": self.name,
            "is_for_inference": self.is_for_inference,
            "backward_replay": None,
        }
        vars(self).clear()
        vars(self).update(identity)
