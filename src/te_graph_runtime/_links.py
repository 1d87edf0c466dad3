"""Load a graph's input inside the graph when it is the previous graph's output.

A small copy costs the host several times what it costs the GPU. Whether two layers are chained
only shows at replay, so the graph starts with a copy that a flag on the device switches on. It
reads the source at launch, and so sees any change made to it in place.

A backward usually needs no link. No caller holds its static gradients, so two graphs can share one.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from . import _memory

#: Above this size the switched copy takes the GPU longer than a plain one takes the host.
LINK_BELOW_BYTES = 1 << 20


class Pair(NamedTuple):
    """A graph's static input, its place among the others, and what is likely to be loaded."""

    slot: int
    target: Tensor
    source: Tensor


class Link:
    def __init__(self, pair: Pair, flag: Tensor) -> None:
        """Capture the switched copy. `flag` holds False, and lies outside the pool."""
        index, target, source = pair
        self.index, self.source, self._flag, self._is_on = index, source, flag, False
        self._address, self._strides, self._dtype = source.data_ptr(), source.stride(), source.dtype
        torch.where(flag, source, target.data, out=target.data)

    def takes(self, tensor: Tensor | None) -> bool:
        """Switch the copy on if `tensor` is the source. If not, the caller loads the target."""
        is_source = tensor is self.source or (
            tensor is not None
            and tensor.data_ptr() == self._address
            and tensor.stride() == self._strides
            and tensor.dtype is self._dtype
        )
        if is_source is not self._is_on:
            self._flag.fill_(is_source)
            self._is_on = is_source
        return is_source


class Courier:
    """Carries a static gradient through autograd, uncopied, to the graph that reads it in place."""

    def __init__(self, slot: int, source: Tensor) -> None:
        self.slot, self.source, self.parcel = slot, source, source.data

    def rescue(self) -> None:
        """Move the parcel that autograd holds to memory of its own."""
        with torch.inference_mode(False):
            self.parcel.data = self.parcel.clone()
            self.parcel = self.source.data


def likely_pair(targets: Sequence[Tensor | None], sources: Sequence[Tensor | None]) -> Pair | None:
    """Pair the first target with the first source that looks like it, if there is one."""
    slot, target = next(((i, t) for i, t in enumerate(targets) if t is not None), (0, None))
    if target is None or not (_memory.is_plain(target) and target.is_floating_point()):
        return None
    for source in sources:
        if source is not None and _memory.address(source) not in (0, _memory.address(target)):
            if (source.shape, source.dtype) == (target.shape, target.dtype):
                return Pair(slot, target, source)
    return None


def link(pair: Pair, flag: Tensor) -> Link | None:
    is_worth_it = 0 < pair.target.nbytes <= LINK_BELOW_BYTES and pair.target.element_size() > 1
    return Link(pair, flag) if is_worth_it else None
