"""The tensors that a graph reads in place: each must keep its address and its `requires_grad`."""

from __future__ import annotations

import operator
from collections.abc import Hashable, Iterable, Mapping
from typing import NamedTuple

from torch import Tensor

from .._core import memory, trees
from ..errors import Cause, Mismatch

_requires_grad = operator.attrgetter("requires_grad")


class _Guarded(NamedTuple):
    """One tensor, as it was at capture."""

    tensor: Tensor
    cause: Cause
    name: str
    is_trainable: bool
    #: None for a tensor that may move.
    address: int | None
    #: While the old memory is held, nothing new can take its address.
    storage: object


class AddressGuard:
    """Notices a tensor that has moved or been unfrozen, and keeps its old memory allocated."""

    def __init__(
        self, tensors: Mapping[Hashable, tuple[Tensor, Cause, str]], moving: Iterable[Tensor]
    ) -> None:
        """`tensors` has a tensor, a cause and a name for each place. `moving` ones may move."""
        free = set(map(id, moving))
        self._guarded = {}
        for place, (tensor, cause, name) in tensors.items():
            address = None if tensor.is_sparse or id(tensor) in free else tensor.data_ptr()
            storage = tensor.untyped_storage() if address and memory.is_plain(tensor) else None
            self._guarded[place] = _Guarded(
                tensor, cause, name, tensor.requires_grad, address, storage
            )
        self._fixed: list[Tensor] = []
        self._trainable: list[Tensor] = []
        self._frozen: list[Tensor] = []
        self._index()
        addresses = [each.address for each in self._guarded.values() if each.address is not None]
        are_in_place, frozen = memory.address_check(self._fixed, addresses), self._frozen

        def hold() -> bool:
            return are_in_place() and not any(map(_requires_grad, frozen))

        #: Quickly says that there is no `mismatch`. It follows a `replace`.
        self.hold = hold if frozen else are_in_place

    def mismatch(self) -> Mismatch | None:
        for tensor, cause, name, is_trainable, address, _ in self._guarded.values():
            if address is not None and tensor.data_ptr() != address:
                now = trees.describe(tensor)
                return Mismatch(cause, f"{name} moved to other memory after the capture ({now})")
            if tensor.requires_grad and not is_trainable:
                return Mismatch(cause, f"{name} was captured frozen, but now needs a gradient")
        return None

    def has_frozen(self) -> bool:
        """Say whether a tensor that was trainable at capture no longer is."""
        return not all(map(_requires_grad, self._trainable))

    def replace(self, place: Hashable, tensor: Tensor) -> None:
        """Watch another tensor over the same memory."""
        self._guarded[place] = self._guarded[place]._replace(tensor=tensor)
        self._index()

    def _index(self) -> None:
        guarded = self._guarded.values()
        self._fixed[:] = [each.tensor for each in guarded if each.address is not None]
        self._trainable[:] = [each.tensor for each in guarded if each.is_trainable]
        self._frozen[:] = [each.tensor for each in guarded if not each.is_trainable]
