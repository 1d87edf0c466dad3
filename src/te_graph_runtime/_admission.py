"""Decide whether a graph may serve a call.

In a training step, each object of one layer's own is a cache miss. So the usual call reads few.
"""

from __future__ import annotations

import functools
from collections.abc import Mapping, Sequence
from typing import Any

from torch import Tensor

from . import _autograd, _device, _quantization, _torch
from ._record import Record
from ._signature import UNCAPTURED_TENSOR
from .errors import Mismatch

#: Frameworks that schedule with `_order` rely on these being replayed as if they matched.
_TOLERATED = ("dtype", UNCAPTURED_TENSOR)
_FROZEN = Mismatch("parameter", "a parameter was frozen after the capture")


@functools.lru_cache
def _shared(*items: Any) -> tuple[Any, ...]:
    """Return one tuple for all the layers that have these items."""
    return items


class Admission:
    def __init__(self, record: Record) -> None:
        self._record = record
        self._signature, self._state = record.signature, record.state
        self._autocast, self._quantization = record.autocast, record.quantization
        self._caches_weights = record.options.caches_weights
        slots = list(enumerate(record.signature.slots))
        self._arity = len(slots) if record.signature.is_plain else None
        self._slots = _shared(*((i, slot.shape, slot.dtype, slot.device) for i, slot in slots))
        self._without_grad = _shared(*(i for i, slot in slots if not slot.requires_grad))
        # Dropping an unwanted gradient is autograd's job, so it fails for those that bypass it.
        self._may_freeze = record.wgrad is None and not (record.backward and record.backward.fused)
        self._asks_frozen = record.options.direct_param_grads or not self._may_freeze
        #: With direct gradients: whether a parameter had been frozen by the last call.
        self.has_frozen = False

    def check(
        self, args: Sequence[Any], kwargs: Mapping[str, Any], grad: bool, tolerated: list[Mismatch]
    ) -> Sequence[Tensor] | Mismatch:
        """Return the call's tensors, or the first thing that differs from the capture."""
        tensors = None
        if len(args) == self._arity and not kwargs:
            for index, shape, dtype, device in self._slots:
                value = args[index]
                if not (
                    isinstance(value, Tensor)
                    and value.shape == shape
                    and value.dtype is dtype
                    and value.get_device() == device
                ):
                    break
            else:
                tensors = args
        if tensors is None:
            tensors = self._signature.tensors(args, kwargs, tolerated)
            for problem in tolerated:
                if not (self._record.is_scheduled and problem.cause in _TOLERATED):
                    return problem
        for index in self._without_grad:
            # A reentrant checkpoint hides the grad mode that its recomputation will have.
            if tensors[index].requires_grad and (grad or _torch.in_function_forward()):
                if not self._is_dead_end(tensors[index]):
                    name = f"`{self._signature.slots[index].path}`"
                    return Mismatch("requires_grad", f"{name} needs a gradient; its sample did not")
        if self._autocast is not None or _device.is_autocast_enabled():
            if (dtype := _device.autocast_dtype()) != self._autocast:
                was, now = (value or "off" for value in (self._autocast, dtype))
                return Mismatch("autocast", f"autocast was {was} at capture, but is now {now}")
        if self._quantization is not None and (mismatch := self._quantization.mismatch()):
            return mismatch
        if self._caches_weights:
            _quantization.first_microbatch(kwargs)
        if mismatch := self._state.mismatch():
            return mismatch
        if self._asks_frozen:
            self.has_frozen = self._state.pins.has_frozen()
            if self.has_frozen and not self._may_freeze:
                return _FROZEN
        return tensors

    def _is_dead_end(self, tensor: Tensor) -> bool:
        """Say whether both graphs are for inference: any backward through them will raise."""
        return self._record.is_for_inference and _autograd.is_from_inference_graph(tensor)
