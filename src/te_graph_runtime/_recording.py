"""Run a pass under stream capture, and write down what its replays will need."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from . import _device, _fsdp, _held, _links, _memory, _ownership, _rng, _torch, _trees
from ._module_state import ModuleState
from ._options import Options
from ._packing import PackedGradients
from ._record import Backward, Graph, Record
from ._traits import Traits, leaves_behind
from ._watchlist import Watchlist
from .errors import CaptureError


class Recording:
    """The captured passes of one entry."""

    record: Record

    def __init__(
        self, name: str, entry: int, traits: Traits, options: Options, flags: Tensor
    ) -> None:
        """`flags` are the switches for the links of the forward and the backward."""
        self._name, self._entry, self._traits, self._options = name, entry, traits, options
        self._flags = flags
        #: The entry whose output is likely to be this one's input.
        self.feeder: Recording | None = None
        #: The addresses of the input gradients whose memory no other tensor uses.
        self.shareable: set[int] = set()

    def forward(
        self,
        graph: Graph,
        run: Callable[[], Any],
        inputs: Sequence[Tensor],
        previous: Recording | None,
        *,
        training: bool,
        is_scheduled: bool,
        has_hooks: bool,
    ) -> Any:
        """`previous` is the entry whose forward was captured directly before."""
        traits, options, link = self._traits, self._options, None
        # Outputs that are copied are no static tensors, and an export must stand alone.
        if previous and training and not (options.clone_outputs or options.keep_graph):
            if pair := _links.likely_pair(inputs, previous.record.outputs):
                self.feeder, link = previous, _links.link(pair, self._flags[0])
        versions = list(map(_torch.version_of, inputs))
        with (
            _rng.Rewinds([]).captured(traits.draws_random_numbers),
            _held.written_back(traits.homes, traits.stored),
        ):
            result = run()
        outputs = _trees.flatten(result)[0]
        template = _trees.template("output", result)
        _refuse_opaque_outputs(template, traits)

        self._inputs, self._leaves = inputs, traits.leaves
        self._is_weak = self._options.reuses_buffers or graph.pool.transient
        self._has_hooks = has_hooks
        staging = _fsdp.staging_of(traits.module)
        if traits.state is None or traits.state.mismatch() or traits.state.pins.has_frozen():
            watchlist = Watchlist(
                traits.module,
                traits.attributes,
                foreign=traits.foreign,
                objects=traits.signature.objects,
                stored={held.place for held in traits.stored},
                moving=staging.parameters if staging else (),
                managed=is_scheduled or has_hooks,
            )
            traits.state = ModuleState(watchlist)
        self.record = Record(
            name=self._name,
            options=self._options,
            training=traits.module.training,
            is_for_inference=not training,
            is_scheduled=is_scheduled,
            signature=traits.signature,
            state=traits.state,
            autocast=_device.autocast_dtype(),
            device=torch.cuda.current_device(),
            forward=graph,
            inputs=[_memory.static_alias(tensor, False, None) for tensor in inputs],
            link=link,
            mutated_inputs=[i for i, t in enumerate(inputs) if _torch.version_of(t) != versions[i]],
            outputs=tuple(_memory.static_alias(o, self._is_weak, graph.cuda) for o in outputs),
            output_template=template,
            differentiable=[
                o.requires_grad if training else o.is_floating_point() for o in outputs
            ],
            saved_outputs=traits.saved_outputs,
            saved_parameters=traits.saved_parameters[:1],
            reach=_reach(inputs, outputs),
            has_trainable_parameters=bool(self._leaves),
            draws_random_numbers=traits.draws_random_numbers,
            stage=staging.load if staging else None,
        )
        return result

    def backward(
        self,
        graph: Graph,
        rewinds: _rng.Rewinds,
        run: Callable[[Sequence[Tensor]], None],
        grad_outputs: Sequence[Tensor],
        previous: Recording | None,
        owned_slots: Callable[[Sequence[Tensor], Sequence[Tensor]], Sequence[bool]],
    ) -> None:
        """`previous` is the entry whose backward was captured directly before."""
        options, link, courier = self._options, None, None
        grad_outputs = [
            graph.pool.buffer((self._entry, "grad", i), grad) for i, grad in enumerate(grad_outputs)
        ]
        given = iter(grad_outputs)
        aligned = [next(given) if flows else None for flows in self.record.differentiable]
        if previous and previous.feeder is self and previous.record.backward:
            pair = _links.likely_pair(aligned, previous.record.backward.grad_inputs)
            is_free = pair and _memory.address(pair.source) in previous.shareable
            if pair and is_free and pair.source.stride() == pair.target.stride():
                aligned[pair.slot] = pair.source
            elif pair:
                link = _links.link(pair, self._flags[1])
            if pair and (link or aligned[pair.slot] is pair.source):
                courier = _links.Courier(pair.slot, pair.source)
        for leaf in self._leaves:
            leaf.grad = None
        with rewinds.captured(self._traits.draws_random_numbers):
            run([grad for grad in aligned if grad is not None])

        reached = [leaf for leaf in self._leaves if leaf.grad is not None]
        fused = [leaf for leaf in reached if _ownership.is_placeholder(leaf)]
        marks = (
            [True] * len(reached) if options.direct_param_grads else owned_slots(reached, reached)
        )
        owned: list[Any] = []
        aliased: list[Any] = []
        for leaf, is_owned in zip(reached, marks, strict=True):
            (owned if is_owned and not _ownership.is_placeholder(leaf) else aliased).append(leaf)

        def keep(grad: Tensor, weak: bool = self._is_weak) -> Tensor:
            return _memory.static_alias(grad, weak, graph.cuda)

        # Gradients that are copied out right after each replay need no memory of their own.
        is_lasting = (options.direct_param_grads or options.keep_graph) and not self._is_weak
        packed = PackedGradients([leaf.grad for leaf in owned], lambda g: keep(g, not is_lasting))
        for leaf in owned:
            leaf.grad = None
        grads = [t.grad for t in self._inputs if t.requires_grad and t.grad is not None]
        # Hooks are shown the buffers, and may keep them.
        if not (self._is_weak or self._has_hooks):
            self.shareable = {_memory.address(g) for g in grads if _memory.is_sole_user(g)}
        self.record.backward = Backward(
            graph=graph,
            grad_outputs=aligned,
            grad_inputs=[
                keep(t.grad) if t.requires_grad and t.grad is not None else None
                for t in self._inputs
            ],
            owned=owned,
            packed=packed,
            aliased=[(leaf, keep(leaf.grad)) for leaf in aliased],
            fused=fused,
            rewinds=rewinds,
            link=link,
            courier=courier,
        )


def _refuse_opaque_outputs(template: _trees.Template, traits: Traits) -> None:
    passed_in = {id(constant.value) for constant in traits.signature.objects}
    for leaf in template.leaves():
        if isinstance(leaf, _trees.Constant) and leaf.is_opaque and id(leaf.value) not in passed_in:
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
