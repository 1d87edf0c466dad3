"""Aliases of graph memory."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from .._compat import torch_private


def is_plain(tensor: Tensor) -> bool:
    """Say whether a tensor is just strides over one storage."""
    return type(tensor) in (Tensor, torch.nn.Parameter) and tensor.layout is torch.strided


def is_sole_user(tensor: Tensor) -> bool:
    return is_plain(tensor) and torch_private.storage_users(tensor) == 1


def over(storage: torch.UntypedStorage, like: Tensor, offset: int) -> Tensor:
    """Return a tensor with the dtype, shape and strides of `like` over another storage."""
    alias = torch.empty(0, dtype=like.dtype, device=like.device)
    return alias.set_(storage, offset, like.shape, like.stride())  # type: ignore[call-overload,no-any-return]


def make_weak_ref(value: Any) -> Any:
    """Alias a tensor, or a tuple of them, without keeping the allocator from reusing the memory.

    A graph writes to the same address on every replay, so the alias is right until a graph that
    was given the same memory replays.
    """
    if isinstance(value, (tuple, list)):
        return type(value)(map(make_weak_ref, value))
    if not isinstance(value, Tensor):
        return value
    if not is_plain(value) or not value.numel() or value.is_conj() or value.is_neg():
        return value.detach()
    return over(torch_private.unowned_storage(value), value, int(value.storage_offset()))


def static_alias(tensor: Tensor, weak: bool, owner: object) -> Tensor:
    """Alias a captured tensor outside autograd. A weak alias keeps `owner`, its graph, alive:
    that keeps the pool mapped for as long as a caller holds the tensor."""
    if not is_plain(tensor):
        return tensor.detach()
    if not weak:
        return tensor.data
    alias: Tensor = make_weak_ref(tensor)
    vars(alias.untyped_storage())["graph"] = owner
    return alias


def versioned_with(other: Tensor, tensor: Tensor) -> Tensor | None:
    """Alias a tensor so that a write to the alias also counts as a new version of `other`."""
    if not (is_plain(other) and is_plain(tensor)):
        return None
    alias = other.detach()
    alias.data = tensor
    return alias


def address(tensor: Tensor) -> int:
    """Identify a plain tensor's storage; 0 for any other."""
    return tensor.untyped_storage().data_ptr() if is_plain(tensor) else 0


def address_check(tensors: list[Tensor], addresses: list[Any]) -> Callable[[], bool]:
    """Return a function that says whether the tensors then in the list have these addresses."""
    if torch_private.addresses_equal and all(map(is_plain, tensors)):
        return functools.partial(
            torch_private.addresses_equal, tensors, addresses, _indices(len(tensors))
        )
    return lambda: [tensor.data_ptr() for tensor in tensors] == addresses


@functools.lru_cache
def _indices(count: int) -> list[int]:
    return list(range(count))
