"""The tensors that a graph reads in place: each must keep its address and its `requires_grad`."""

from __future__ import annotations

import operator
from collections.abc import Hashable, Iterable, Mapping
from typing import NamedTuple

from torch import Tensor

from . import _memory, _trees
from .errors import Mismatch

_requires_grad = operator.attrgetter("requires_grad")


class _Pin(NamedTuple):
    tensor: Tensor
    cause: str
    name: str
    is_trainable: bool
    #: None for a tensor that may move.
    address: int | None
    #: While the old memory is held, nothing new can take its address.
    storage: object


class Pins:
    def __init__(
        self, tensors: Mapping[Hashable, tuple[Tensor, str, str]], moving: Iterable[Tensor]
    ) -> None:
        """`tensors` has a tensor, a cause and a name for each place. `moving` ones may move."""
        free = set(map(id, moving))
        self._pins = {}
        for place, (tensor, cause, name) in tensors.items():
            address = None if tensor.is_sparse or id(tensor) in free else tensor.data_ptr()
            storage = tensor.untyped_storage() if address and _memory.is_plain(tensor) else None
            self._pins[place] = _Pin(tensor, cause, name, tensor.requires_grad, address, storage)
        self._index()

    def mismatch(self) -> Mismatch | None:
        if not self._are_in_place() or (self._frozen and any(map(_requires_grad, self._frozen))):
            return self._explain()
        return None

    def has_frozen(self) -> bool:
        """Say whether a tensor that was trainable at capture no longer is."""
        return not all(map(_requires_grad, self._trainable))

    def replace(self, place: Hashable, tensor: Tensor) -> None:
        """Watch another tensor over the same memory."""
        self._pins[place] = self._pins[place]._replace(tensor=tensor)
        self._index()

    def _index(self) -> None:
        pins = self._pins.values()
        fixed = [pin for pin in pins if pin.address is not None]
        self._are_in_place = _memory.address_check(
            [pin.tensor for pin in fixed], [pin.address for pin in fixed]
        )
        self._trainable = tuple(pin.tensor for pin in pins if pin.is_trainable)
        self._frozen = tuple(pin.tensor for pin in pins if not pin.is_trainable)

    def _explain(self) -> Mismatch | None:
        for tensor, cause, name, is_trainable, address, _ in self._pins.values():
            if address is not None and tensor.data_ptr() != address:
                now = _trees.describe(tensor)
                return Mismatch(cause, f"{name} moved to other memory after the capture ({now})")
            if tensor.requires_grad and not is_trainable:
                return Mismatch(cause, f"{name} was captured frozen, but now needs a gradient")
        return None
