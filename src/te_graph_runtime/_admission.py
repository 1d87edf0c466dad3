"""Decide whether a graph may serve a call."""

from __future__ import annotations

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


class Admission:
    def __init__(self, record: Record) -> None:
        self._record = record
        self._signature, self._state = record.signature, record.state
        self._autocast, self._quantization = record.autocast, record.quantization
        self._caches_weights = record.options.caches_weights
        self._without_grad = tuple(
            i for i, slot in enumerate(record.signature.slots) if not slot.requires_grad
        )
        # Dropping an unwanted gradient is autograd's job, so it fails for those that bypass it.
        self._may_freeze = record.wgrad is None and not (record.backward and record.backward.fused)
        self._asks_frozen = record.options.direct_param_grads or not self._may_freeze
        #: With direct gradients: whether a parameter had been frozen by the last call.
        self.has_frozen = False

    def check(
        self, args: Sequence[Any], kwargs: Mapping[str, Any], grad: bool, tolerated: list[Mismatch]
    ) -> Sequence[Tensor] | Mismatch:
        """Return the call's tensors, or the first thing that differs from the capture."""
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
