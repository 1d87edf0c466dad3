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
        self._fixed: list[Tensor] = []
        self._trainable: list[Tensor] = []
        self._frozen: list[Tensor] = []
        self._index()
        addresses = [pin.address for pin in self._pins.values() if pin.address is not None]
        are_in_place, frozen = _memory.address_check(self._fixed, addresses), self._frozen

        def hold() -> bool:
            return are_in_place() and not any(map(_requires_grad, frozen))

        #: Quickly says that there is no `mismatch`. It follows a `replace`.
        self.hold = hold if frozen else are_in_place

    def mismatch(self) -> Mismatch | None:
        for tensor, cause, name, is_trainable, address, _ in self._pins.values():
            if address is not None and tensor.data_ptr() != address:
                now = _trees.describe(tensor)
                return Mismatch(cause, f"{name} moved to other memory after the capture ({now})")
            if tensor.requires_grad and not is_trainable:
                return Mismatch(cause, f"{name} was captured frozen, but now needs a gradient")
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
        self._fixed[:] = [pin.tensor for pin in pins if pin.address is not None]
        self._trainable[:] = [pin.tensor for pin in pins if pin.is_trainable]
        self._frozen[:] = [pin.tensor for pin in pins if not pin.is_trainable]
