"""Replay the backward graph of one entry, and hand its gradients over."""

from __future__ import annotations

from collections.abc import Collection, Hashable, Sequence

import torch
from torch import Tensor

from . import _torch
from ._autograd import Call
from ._delayed import WgradReplay
from ._direct import DirectGradients
from ._record import Graph, Record
from .errors import ReplayError


class BackwardReplay:
    def __init__(self, key: Hashable, record: Record) -> None:
        assert record.backward is not None
        self._key, self._record, self._backward = key, record, record.backward
        backward, options = record.backward, record.options
        self._graph, self._pool = backward.graph, backward.graph.pool
        self._grad_outputs = [(i, g) for i, g in enumerate(backward.grad_outputs) if g is not None]
        outputs = [] if options.clone_outputs else [record.outputs[i] for i in record.saved_outputs]
        self._saved = (*outputs, *record.saved_parameters)
        self.rewinds = backward.rewinds if backward.rewinds.spares else None
        self.aliased_parameters = tuple(parameter for parameter, _ in backward.aliased)
        #: The node's inputs after the tensors of the call, in the order of their gradients.
        self.parameters = (*self.aliased_parameters, *backward.owned)
        self.direct: DirectGradients | None = None
        if options.direct_param_grads and backward.owned:
            lends = not (options.reuses_buffers or self._pool.transient)
            self.direct = DirectGradients(backward.owned, backward.packed, lends)
        # Retained activations are never freed, so no later graph of the capture can use them.
        self._is_repeatable = options.retains_graph and not options.reuses_buffers
        self._end = record.horizon if self._is_repeatable else self._graph.time
        self._start = record.forward.time
        self.wgrad = WgradReplay(key, record, record.wgrad) if record.wgrad else None
        self.count = 0

    def expect(self, call: Call) -> None:
        """Note that the pool now holds this call's activations."""
        call.overwritten_by = None
        call.versions = sum(map(_torch.version_of, self._saved))
        self._pool.hold(self._key, call, self._start, self._end)

    def run(
        self, call: Call, grads: Sequence[Tensor | None], needed: Sequence[bool]
    ) -> tuple[Tensor | None, ...]:
        record, backward, pool = self._record, self._backward, self._pool
        self._check(call)
        if pool.in_transit is backward.courier:
            pool.in_transit = None
        pool.clear_for(self._graph.time, record.name)
        unused = self._load(grads)
        if self.rewinds is not None:
            self.rewinds.rewind_to(call.rng_position)
        if record.stage is not None:
            record.stage()
        if call.stream is not None or _torch.is_profiling():
            # The graph may record its event before it has packed the gradients that we copy.
            event = None if backward.owned else call.event
            self._graph.launch_as(f"{record.name} backward", call.stream, event)
        else:
            self._graph.launch()
        self.count += 1
        self._settle(call)

        is_plain = _torch.accumulates_everywhere()
        results: list[Tensor | None] = [None, None]
        for index, static in enumerate(backward.grad_inputs):
            if static is None or not needed[index + 2] or index in unused:
                results.append(None)
            elif is_plain and (source := call.sources.get(index)):
                results.append(self._passed_on(static, *source))
            else:
                results.append(static.clone())
        call.sources = {}
        first_parameter = len(results)
        for _, static in backward.aliased:
            results.append(static.detach())
        if not call.is_direct:
            results += backward.packed.copy()
        elif is_plain:
            assert self.direct is not None
            if self.direct.accumulate(unused):
                pool.lend(self.direct, self._graph.time)
        if unused:
            edges = zip(range(first_parameter, len(results)), self.parameters, strict=False)
            for position, parameter in edges:
                if id(parameter) in unused:
                    results[position] = None
        if len(results) < len(needed):
            results.append(None)  # The anchor.
        return tuple(results)

    def _check(self, call: Call) -> None:
        name = self._record.name
        if torch.is_grad_enabled():
            raise ReplayError(f"{name} cannot be differentiated twice (create_graph=True).")
        if (self.wgrad and self.wgrad.due) or not (call.is_owed_a_pass or self._is_repeatable):
            raise ReplayError(
                f"{name}: a second backward through one forward needs a capture with"
                " retain_graph_in_backward=True, without buffer reuse or a delayed wgrad."
            )
        if call.overwritten_by is not None:
            raise call.overwritten()
        if sum(map(_torch.version_of, self._saved)) != call.versions:
            raise ReplayError(
                f"{name}: a parameter or an output that the backward reads was modified by an"
                " inplace operation after the forward. Step the optimizer after the backward;"
                " to change outputs in place, capture with clone_outputs=True."
            )
        if call.is_direct and self.direct and not self.direct.is_unobserved():
            raise ReplayError(
                f"{name}: a gradient hook was registered between the forward and the backward,"
                " and direct_param_grads would skip it. Register it before the forward."
            )

    def _load(self, grads: Sequence[Tensor | None]) -> Collection[int]:
        """Fill the static output gradients. Return what only undefined ones would have reached."""
        is_partial, link, courier = False, self._backward.link, self._backward.courier
        for index, static in self._grad_outputs:
            grad = grads[index]
            if courier is not None and grad is courier.parcel:
                grad = courier.source
            if link is not None and index == link.index and link.takes(grad):
                continue
            if grad is None:
                static.zero_()
                is_partial = True
            elif grad is not static:
                static.copy_(grad)
        if not is_partial:
            return ()
        reach = self._record.reach
        if all(grad is None for grad in grads):
            return {*range(len(self._record.inputs)), *map(id, self.parameters)}
        given = (reached for reached, grad in zip(reach, grads, strict=True) if grad is not None)
        return frozenset().union(*reach).difference(*given)

    def _settle(self, call: Call) -> None:
        """Do on the host what the modules' own backward would have, and update the pool."""
        record = self._record
        for parameter in self._backward.fused:
            vars(parameter)["grad_added_to_main_grad"] = True
        if call.updates_scales:
            assert record.quantization is not None
            record.quantization.update_backward_scales()
        call.has_received = False
        if self.wgrad is not None:
            self.wgrad.expect(call)
        else:
            call.is_owed_a_pass = False
            if not self._is_repeatable:
                self._pool.release(self._key)

    def _passed_on(self, grad: Tensor, source: Call, index: int, tensor: Tensor) -> Tensor:
        """Leave an input's gradient where the graph that made the input will read it."""
        receiver = source.replay.backward_replay
        if (
            receiver is None
            or source.has_received
            or source.overwritten_by is not None
            or not source.is_owed_a_pass
            or _torch.tensor_hooks_of(tensor)
            # With buffer reuse, any backward in between would write to the same buffer.
            or (receiver._record.options.reuses_buffers and not receiver._follows(self._graph))
        ):
            return grad.clone()
        static, courier = receiver._backward.grad_outputs[index], receiver._backward.courier
        assert static is not None
        if courier is not None and courier.slot == index:
            if courier.source is grad:
                source.has_received, self._pool.in_transit = True, courier
                return courier.parcel
            if courier.source is static:  # The graph that it belongs to may yet write to it.
                return grad.clone()
        source.has_received = True
        return static.copy_(grad)

    def _follows(self, graph: Graph) -> bool:
        return self._pool is graph.pool and self._graph.time == graph.time + 1
