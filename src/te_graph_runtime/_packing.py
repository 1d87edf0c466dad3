"""A layer's parameter gradients, laid out so that few kernels copy them all."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from . import _memory, _torch

#: Packing a gradient costs one more pass over it. Above this size, a launch of its own is cheaper.
PACK_BELOW_BYTES = 4 << 20
#: Kernels use vector loads only on pointers aligned like this.
ALIGNMENT_BYTES = 16


class PackedGradients:
    """Gradients as *chunks*: one flat buffer per dtype for the small ones, and each big one.

    Built inside the backward capture, so that the packing is part of the graph.
    """

    def __init__(self, grads: Sequence[Tensor], keep: Callable[[Tensor], Tensor]) -> None:
        self.chunks: list[Tensor] = []
        places: dict[int, tuple[int, Any]] = {}
        small: dict[torch.dtype, list[int]] = defaultdict(list)
        for index, grad in enumerate(grads):
            if _memory.is_plain(grad) and grad.nbytes < PACK_BELOW_BYTES:
                small[grad.dtype].append(index)
            else:
                places[index] = len(self.chunks), None
                self.chunks.append(keep(grad))
        for dtype, indices in small.items():
            pieces, offset = [], 0
            for index in indices:
                # Autograd makes a gradient dense, with its parameter's strides where it can.
                grad = grads[index]
                places[index] = len(self.chunks), (tuple(grad.shape), grad.stride(), offset)
                pieces.append(grad.as_strided((grad.numel(),), (1,)))
                if padding := -grad.nbytes % ALIGNMENT_BYTES // dtype.itemsize:
                    pieces.append(grad.new_empty(padding))
                offset += grad.numel() + padding
            self.chunks.append(keep(torch.cat(pieces)))
        self._places = [places[index] for index in range(len(grads))]

    def split(self, chunks: Sequence[Tensor]) -> list[Tensor]:
        """Return each gradient as a view of `chunks`, which are the static ones or a copy."""
        return [
            chunks[chunk] if view is None else chunks[chunk].as_strided(*view)
            for chunk, view in self._places
        ]

    def copy(self) -> list[Tensor]:
        """Return the gradients in memory that belongs to the caller."""
        chunks = [chunk.clone() for chunk in self.chunks]
        with _torch.untracked_views():
            return self.split(chunks)
