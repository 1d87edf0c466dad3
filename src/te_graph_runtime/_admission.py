"""Decide whether a graph may serve a call."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

from torch import Tensor

from . import _autograd, _device, _quantization, _torch
from ._module_state import FROZEN
from ._record import Record
from ._signature import UNCAPTURED_TENSOR
from .errors import Mismatch

#: Frameworks that schedule with `_order` rely on these being replayed as if they matched.
_TOLERATED = ("dtype", UNCAPTURED_TENSOR)


class Admission:
    def __init__(self, record: Record) -> None:
        self._record = record
        self._tensors = record.signature.tensors
        self._module_mismatch = record.state.mismatch
        self._caches_weights = record.options.caches_weights
        self._without_grad = [
            i for i, s in enumerate(record.signature.slots) if not s.requires_grad
        ]
        # Dropping an unwanted gradient is autograd's job, so it fails for those that bypass it.
        self._may_freeze = record.wgrad is None and not (record.backward and record.backward.fused)
        #: Whether some parameter that was trainable at capture was frozen at the last call.
        self.has_frozen = False

    def check(
        self, args: Sequence[Any], kwargs: Mapping[str, Any], grad: bool, tolerated: list[Mismatch]
    ) -> Sequence[Tensor] | Mismatch:
        """Return the call's tensors, or the first thing that differs from the capture."""
        record = self._record
        tensors = self._tensors(args, kwargs, tolerated)
        for problem in tolerated:
            if not (record.is_scheduled and problem.cause in _TOLERATED):
                return problem
        for index in self._without_grad:
            # A reentrant checkpoint hides the grad mode that its recomputation will have.
            if tensors[index].requires_grad and (grad or _torch.in_function_forward()):
                if not self._is_dead_end(tensors[index]):
                    detail = "needs a gradient; its sample did not"
                    return Mismatch(
                        "requires_grad", f"`{record.signature.slots[index].path}` {detail}"
                    )
        if record.autocast is not None or _device.is_autocast_enabled():
            if (dtype := _device.autocast_dtype()) != record.autocast:
                was, now = (value or "off" for value in (record.autocast, dtype))
                return Mismatch("autocast", f"autocast was {was} at capture, but is now {now}")
        if record.quantization is not None and (mismatch := record.quantization.mismatch()):
            return mismatch
        if self._caches_weights:
            _quantization.first_microbatch(kwargs)
        mismatch = self._module_mismatch()
        self.has_frozen = mismatch is FROZEN
        if mismatch and not (self.has_frozen and self._may_freeze):
            return mismatch
        return tensors

    def _is_dead_end(self, tensor: Tensor) -> bool:
        """Say whether both graphs are for inference: any backward through them will raise."""
        return self._record.is_for_inference and _autograd.is_from_inference_graph(tensor)
