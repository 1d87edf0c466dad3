"""Add a backward's packed gradients to Megatron-Core's ``main_grad`` inside its graph."""

from __future__ import annotations

from collections.abc import Sequence

import torch
from torch import Tensor

from .._compat import cuda, megatron, torch_private
from .packing import PackedGradients


class MainGradAddition:
    """Kernels at the end of a backward graph, which a flag on the device switches on.

    Whether a call may bypass autograd shows only at replay. While the flag is off they add zeros.
    """

    def __init__(self) -> None:
        """Build it outside the capture."""
        self._flag, self._is_on = torch.zeros((), dtype=torch.bool, device=cuda.TYPE), False
        #: The indices of the gradients that it adds: those that are small enough to be packed.
        self.indices: set[int] = set()

    def capture(self, parameters: Sequence[Tensor], packed: PackedGradients) -> None:
        targets = [grad for grad in map(megatron.main_grad, parameters) if grad is not None]
        if len(targets) < len(parameters) or len({target.dtype for target in targets}) != 1:
            return
        chunks = list(packed.chunks)
        for number in packed.packs:
            # With mixed dtypes, torch's foreach operators would launch a kernel for each tensor.
            chunks[number] = torch.where(self._flag, chunks[number], 0).to(targets[0].dtype)
        grads, indices = packed.split(chunks), packed.packed_indices
        if indices:
            torch_private.foreach_add([targets[i] for i in indices], [grads[i] for i in indices])
        self.indices = set(indices)

    def switch(self, is_on: bool) -> None:
        if is_on is not self._is_on:
            self._flag.fill_(is_on)
            self._is_on = is_on
