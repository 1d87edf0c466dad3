"""A layer's parameter gradients, laid out so that few kernels copy them all."""

from __future__ import annotations

import functools
from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from .._core import memory
from .copying import ALIGNMENT_BYTES, GradCopier, GradLocation, row_shape

#: Packing a gradient costs one more pass over it, which above this size is not worth a launch.
PACK_BELOW_BYTES = 4 << 20


class PackedGradients:
    """Gradients as *chunks*: one flat buffer per dtype for the small ones, and each big one.

    Built inside the backward capture, so that the packing is part of the graph.
    """

    def __init__(self, grads: Sequence[Tensor]) -> None:
        self.chunks: list[Tensor] = []
        places: dict[int, GradLocation] = {}
        small: dict[torch.dtype, dict[Any, list[int]]] = defaultdict(lambda: defaultdict(list))
        for index, grad in enumerate(grads):
            if memory.is_plain(grad) and grad.nbytes < PACK_BELOW_BYTES:
                small[grad.dtype][row_shape(grad)].append(index)
            else:
                places[index] = GradLocation(len(self.chunks), None)
                self.chunks.append(grad)
        for dtype, groups in small.items():
            pieces, offset = [], 0
            for index in (index for group in groups.values() for index in group):
                # Autograd makes a gradient dense, with its parameter's strides where it can.
                grad = grads[index]
                places[index] = GradLocation(
                    len(self.chunks), (tuple(grad.shape), grad.stride(), offset)
                )
                pieces.append(grad.as_strided((grad.numel(),), (1,)))
                if padding := -grad.nbytes % ALIGNMENT_BYTES // dtype.itemsize:
                    pieces.append(grad.new_empty(padding))
                offset += grad.numel() + padding
            self.chunks.append(torch.cat(pieces))
        self._places = [places[index] for index in range(len(grads))]
        #: The numbers of the chunks that hold several gradients, and the indices of those.
        self.packs = sorted({place.chunk for place in self._places if place.view})
        self.packed_indices = [index for index, place in enumerate(self._places) if place.view]
        #: Equal for gradients that are packed alike.
        self.layout = (*self._places, *(chunk.dtype for chunk in self.chunks))

    def make_static(self, weak: bool, owner: object) -> None:
        """Keep only aliases of the chunks. Call it last in the capture: the next allocation may be
        given the memory of a weak one."""
        self.chunks = [memory.static_alias(chunk, weak, owner) for chunk in self.chunks]

    def split(self, chunks: Sequence[Tensor]) -> list[Tensor]:
        """Return each gradient as a view of `chunks`, which are the static ones or a copy."""
        return [
            chunks[chunk] if view is None else chunks[chunk].as_strided(*view)
            for chunk, view in self._places
        ]

    @functools.cached_property
    def copy(self) -> Callable[[], Sequence[Tensor]]:
        """Returns the gradients in memory that belongs to the caller."""
        return GradCopier(self.chunks, self.split(self.chunks), self._places).copy
