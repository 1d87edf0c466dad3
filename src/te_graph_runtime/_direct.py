"""``direct_param_grads``: accumulate a layer's gradients without an autograd edge for each."""

from __future__ import annotations

import itertools
import operator
import weakref
from collections.abc import Collection, Sequence

from torch import Tensor

from . import _torch
from ._packing import PackedGradients

_grad_of = operator.attrgetter("grad")
_address_of = Tensor.data_ptr
_NONES = itertools.repeat(None)


class DirectGradients:
    """Moves packed gradients into ``.grad`` or ``main_grad`` in as few passes as it can.

    When no parameter has a gradient yet, the graph's own buffers are *lent* as ``.grad``, which
    takes no pass at all. The pool calls `reclaim` before any replay could overwrite them.
    """

    def __init__(self, parameters: Sequence[Tensor], packed: PackedGradients, lends: bool) -> None:
        self._parameters = parameters
        self._attributes = [vars(parameter) for parameter in parameters]
        self._packed = packed
        self._lends = lends
        self._static = packed.split(packed.chunks)
        self._static_addresses = list(map(_address_of, self._static))
        self._lent = [grad.detach() for grad in self._static]
        # The last copy that was published, known only for as long as the caller keeps it.
        self._copy: list[weakref.ref[Tensor]] = []
        self._copy_addresses: list[int] = []
        self._seen_ddp = False
        self._hooks_registered = -1

    def is_unobserved(self) -> bool:
        """Say whether nothing that can be seen is waiting for these gradients in autograd."""
        # DDP's hooks are invisible from Python, and a recomputation runs outside its forward.
        self._seen_ddp = self._seen_ddp or _torch.in_ddp_forward()
        if (registered := _torch.hooks_registered()) != self._hooks_registered:
            getters = _torch.tensor_hooks_of, _torch.accumulation_hooks_of
            if any(any(map(getter, self._parameters)) for getter in getters):
                return False
            self._hooks_registered = registered
        return not self._seen_ddp

    def accumulate(self, unused: Collection[int]) -> bool:
        """Add the gradients of the last replay. Return whether the buffers are now on loan."""
        current = list(map(_grad_of, self._parameters))
        if unused or any(map(operator.contains, self._attributes, itertools.repeat("main_grad"))):
            self._accumulate_each(current, unused)
        elif all(map(operator.is_, current, _NONES)):
            if self._lends:
                self._lend()
                return True
            self._publish_copy(range(len(current)))
        elif chunks := self._published_chunks(current):
            for chunk, static in zip(chunks, self._packed.chunks, strict=True):
                chunk.add_(static)
        else:
            self._accumulate_each(current, unused)
        return False

    def reclaim(self) -> None:
        """End the loan, giving each parameter that still has a lent buffer a copy instead."""
        held = list(map(operator.is_, map(_grad_of, self._parameters), self._lent))
        if any(held):
            pairs = zip(held, self._lent, self._static_addresses, strict=True)
            self._publish_copy(
                [i for i, (has, lent, at) in enumerate(pairs) if has and lent.data_ptr() == at]
            )

    def _lend(self) -> None:
        if list(map(_address_of, self._lent)) != self._static_addresses:  # `p.grad.data = ...`
            self._lent = [grad.detach() for grad in self._static]
        for parameter, grad in zip(self._parameters, self._lent, strict=True):
            parameter.grad = grad

    def _publish_copy(self, indices: Sequence[int]) -> None:
        chunks = [chunk.clone() for chunk in self._packed.chunks]
        grads = self._packed.split(chunks)
        for index in indices:
            self._parameters[index].grad = grads[index]
        self._copy = [weakref.ref(chunk) for chunk in chunks]
        self._copy_addresses = list(map(_address_of, grads))

    def _published_chunks(self, current: Sequence[Tensor | None]) -> list[Tensor]:
        """Return the chunks of the last copy if the gradients are still exactly its views."""
        chunks = [chunk for reference in self._copy if (chunk := reference()) is not None]
        intact = (
            len(chunks) == len(self._copy)
            and not any(map(operator.is_, current, _NONES))
            and list(map(_address_of, current)) == self._copy_addresses  # type: ignore[arg-type]
        )
        return chunks if intact else []

    def _accumulate_each(self, current: Sequence[Tensor | None], unused: Collection[int]) -> None:
        targets, grads = [], []
        for index, (parameter, grad) in enumerate(zip(self._parameters, self._static, strict=True)):
            if id(parameter) in unused:
                continue
            target = getattr(parameter, "main_grad", None)
            if target is None and (target := current[index]) is None:
                parameter.grad = grad.clone()
            else:
                targets.append(target)
                grads.append(grad)
        if targets:
            _torch.foreach_add(targets, grads)
