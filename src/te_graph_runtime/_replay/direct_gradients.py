"""``direct_param_grads``: accumulate a layer's gradients without an autograd edge for each."""

from __future__ import annotations

import itertools
import operator
from collections.abc import Collection, Sequence

import torch
from torch import Tensor

from .._compat import dict_versions, megatron, torch_private
from .._core import memory
from .._graphs.packing import PackedGradients

_grad_of = operator.attrgetter("grad")
_NONES, _MAIN_GRADS = itertools.repeat(None), itertools.repeat(megatron.MAIN_GRAD)


class _Views:
    """Gradients that are views of chunks. The same objects are handed out step after step."""

    def __init__(self, packed: PackedGradients, chunks: Sequence[Tensor]) -> None:
        self._packed, self.chunks = packed, chunks
        self._cut()

    def is_exactly(self, grads: Sequence[Tensor | None]) -> bool:
        return all(map(operator.is_, grads, self._grads)) and self._are_in_place()

    def intact(self) -> list[Tensor]:
        if not self._are_in_place():  # `p.grad.data = ...`
            self._cut()
        return self._grads

    def _cut(self) -> None:
        self._grads = [grad.detach() for grad in self._packed.split(self.chunks)]
        addresses = [grad.data_ptr() for grad in self._grads]
        self._are_in_place = memory.address_check(self._grads, addresses)


class DirectGradients:
    """Moves packed gradients into ``.grad`` or ``main_grad`` in as few passes as it can.

    When no parameter has a gradient yet, the graph's own buffers are *lent* as ``.grad``, which
    takes no pass at all. The pool calls `reclaim` before any replay could overwrite them. See
    Note [Gradient ownership].
    """

    def __init__(self, parameters: Sequence[Tensor], packed: PackedGradients, lends: bool) -> None:
        self._parameters = parameters
        self._attributes = [vars(parameter) for parameter in parameters]
        self._is_told, self._has_main_grads = dict_versions.watch(self._attributes), False
        self._epoch: object = None
        self._packed = packed
        self._lends = lends
        self._static = packed.split(packed.chunks)
        self._lent = _Views(packed, packed.chunks)
        # Where gradients live while microbatches add up.
        self._home: _Views | None = None
        self._was_added_to = False
        self._seen_ddp = False
        self._hooks_registered = -1

    def is_unobserved(self) -> bool:
        """Say whether nothing that can be seen is waiting for these gradients in autograd."""
        # DDP's hooks are invisible from Python, and a recomputation runs outside its forward.
        self._seen_ddp = self._seen_ddp or torch_private.in_ddp_forward()
        if (registered := torch_private.hooks_registered()) != self._hooks_registered:
            getters = torch_private.tensor_hooks_of, torch_private.accumulation_hooks_of
            if any(any(map(getter, self._parameters)) for getter in getters):
                return False
            self._hooks_registered = registered
        return not self._seen_ddp

    def accumulate(self, unused: Collection[int]) -> bool:
        """Add the gradients of the last replay. Return whether the buffers are now on loan."""
        current = list(map(_grad_of, self._parameters))
        was_added_to, self._was_added_to = self._was_added_to, True
        epoch = dict_versions.epoch() if self._is_told else None
        if epoch is None or epoch is not self._epoch:
            self._has_main_grads = any(map(operator.contains, self._attributes, _MAIN_GRADS))
            self._epoch = epoch
        if unused or self._has_main_grads:
            self._accumulate_each(current, unused)
        elif self._home and self._home.is_exactly(current):
            for chunk, static in zip(self._home.chunks, self._packed.chunks, strict=True):
                chunk.add_(static)
        elif any(map(operator.is_not, current, _NONES)):
            self._accumulate_each(current, unused)
        else:
            self._was_added_to = False
            if self._lends and not was_added_to:
                self._home = None
                self._publish(self._lent.intact())
                return True
            # The last step accumulated, so a loan would only end at the next microbatch.
            self._publish(self._copy_home() if self._lends else self._packed.copy())
        return False

    def reclaim(self) -> None:
        """End the loan, giving each parameter that still has a lent buffer a copy instead."""
        current = list(map(_grad_of, self._parameters))
        if not any(map(operator.is_not, current, _NONES)):
            return
        with torch.inference_mode(False), torch.no_grad():
            if self._lent.is_exactly(current):
                self._publish(self._copy_home())
                return
            static = set(map(memory.address, self._packed.chunks))
            for parameter, grad in zip(self._parameters, current, strict=True):
                if grad is not None and memory.address(grad) in static:
                    parameter.grad = grad.clone()

    def _copy_home(self) -> list[Tensor]:
        if self._home is None:
            self._home = _Views(self._packed, [chunk.clone() for chunk in self._packed.chunks])
        else:
            for chunk, static in zip(self._home.chunks, self._packed.chunks, strict=True):
                chunk.copy_(static)
        return self._home.intact()

    def _publish(self, grads: Sequence[Tensor]) -> None:
        for parameter, grad in zip(self._parameters, grads, strict=True):
            parameter.grad = grad

    def _accumulate_each(self, current: Sequence[Tensor | None], unused: Collection[int]) -> None:
        targets, grads = [], []
        for index, (parameter, grad) in enumerate(zip(self._parameters, self._static, strict=True)):
            if id(parameter) in unused:
                continue
            target = megatron.main_grad(parameter)
            if target is None and (target := current[index]) is None:
                parameter.grad = grad.clone()
            else:
                targets.append(target)
                grads.append(grad)
        if targets:
            torch_private.foreach_add(targets, grads)
