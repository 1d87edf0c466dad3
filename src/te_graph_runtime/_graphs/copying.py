"""Copy a layer's gradients out of its graph with few kernels and few calls from Python."""

from __future__ import annotations

import functools
import itertools
import math
import operator
from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .._compat import torch_private
from .._core import memory

#: Kernels use vector loads only on pointers aligned like this.
ALIGNMENT_BYTES = 16
#: Above this size a launch is lost in the copy, and a joint buffer only strains the allocator.
JOIN_BELOW_BYTES = 64 << 20

#: The shape, strides and offset that ``as_strided`` takes.
View = tuple[tuple[int, ...], tuple[int, ...], int]


class GradLocation(NamedTuple):
    """Where a gradient lies: a view of a chunk, or None for the chunk as it is."""

    chunk: int
    view: View | None


def row_shape(grad: Tensor) -> tuple[int, ...] | None:
    """Return what neighbours must share to be cut from one stack of rows, if this one can be."""
    shape, is_aligned = tuple(grad.shape), grad.nbytes and not grad.nbytes % ALIGNMENT_BYTES
    return shape[1:] if shape and is_aligned and grad.stride() == _strides(shape[1:]) else None


class GradCopier:
    """Joins chunks of one dtype as it copies them, and cuts the gradients out a stack at a time."""

    def __init__(
        self, chunks: Sequence[Tensor], grads: Sequence[Tensor], places: Sequence[GradLocation]
    ) -> None:
        joint: dict[torch.dtype, list[int]] = defaultdict(list)
        packs = {place.chunk for place in places if place.view}
        for number, chunk in enumerate(chunks):
            if number in packs or _is_joinable(chunk):
                joint[chunk.dtype].append(number)
        joined = set().union(*joint.values())
        order = [index for index, place in enumerate(places) if place.chunk not in joined]
        self._apart = [grads[index] for index in order]
        self._joint: list[tuple[Callable[[], Tensor], list[tuple[View, list[int] | None]]]] = []
        for numbers in joint.values():
            flat = [
                chunks[number].as_strided((chunks[number].numel(),), (1,)) for number in numbers
            ]
            starts = dict(
                zip(numbers, itertools.accumulate(map(len, flat), initial=0), strict=False)
            )
            offsets = sorted(
                (starts[chunk] + (view[2] if view else 0), index)
                for index, (chunk, view) in enumerate(places)
                if chunk in starts
            )
            order += [index for _, index in offsets]
            cuts = _cuts([(offset, grads[index]) for offset, index in offsets])
            self._joint.append(
                (flat[0].clone if len(flat) == 1 else functools.partial(torch.cat, flat), cuts)
            )
        positions = sorted(range(len(order)), key=order.__getitem__)
        self._reordered: Any = operator.itemgetter(*positions) if len(order) > 1 else tuple

    def copy(self) -> Sequence[Tensor]:
        grads = [grad.clone() for grad in self._apart]
        with torch_private.untracked_views():
            for copy, cuts in self._joint:
                buffer = copy()
                for view, rows in cuts:
                    if rows is None:
                        grads.append(buffer.as_strided(*view))
                    else:
                        grads += buffer.as_strided(*view).split_with_sizes(rows)
        return self._reordered(grads)  # type: ignore[no-any-return]


@functools.cache
def _strides(row: tuple[int, ...]) -> tuple[int, ...]:
    """Return the strides of a dense stack of such rows."""
    return tuple(math.prod(row[axis:]) for axis in range(len(row) + 1))


def _is_joinable(chunk: Tensor) -> bool:
    size = chunk.nbytes if memory.is_plain(chunk) else JOIN_BELOW_BYTES
    return size < JOIN_BELOW_BYTES and not size % ALIGNMENT_BYTES


def _cuts(placed: Sequence[tuple[int, Tensor]]) -> list[tuple[View, list[int] | None]]:
    """Return views for gradients at these offsets. One with rows is a stack of several."""
    cuts: list[tuple[View, list[int] | None]] = []
    for shape, members in itertools.groupby(placed, lambda item: row_shape(item[1])):
        group = list(members)
        if shape is None or len(group) == 1:
            cuts += [((tuple(g.shape), g.stride(), offset), None) for offset, g in group]
        else:
            rows = [len(grad) for _, grad in group]
            cuts.append((((sum(rows), *shape), _strides(shape), group[0][0]), rows))
    return cuts
