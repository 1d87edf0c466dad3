"""Aliases of graph memory."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from .._compat import dtensors, modes, storages, torch_private

_data_ptr = Tensor.data_ptr  # A step's capture wraps it.


def is_plain(tensor: Tensor) -> bool:
    """Say whether a tensor is just strides over one storage."""
    return type(tensor) in (Tensor, torch.nn.Parameter) and tensor.layout is torch.strided


def is_plain_locally(tensor: Tensor) -> bool:
    """Say whether it is plain, or a DTensor whose part on this rank is."""
    return is_plain(dtensors.local_of(tensor) if dtensors.is_dtensor(tensor) else tensor)


def parts(tensor: Tensor) -> Iterator[Tensor]:
    """Yield the strided tensors that hold a tensor's data: for most, only itself."""
    if modes.is_wrapper(tensor):
        for inner in modes.inner_tensors(tensor).values():
            yield from parts(inner)
    elif tensor.layout is not torch.strided:
        yield from modes.sparse_parts(tensor)
    elif not (tensor.is_meta or modes.is_symbolic_zero(tensor)):
        yield tensor


def storages_of(tensors: Iterable[Tensor]) -> set[torch.UntypedStorage]:
    return {part.untyped_storage() for tensor in tensors for part in parts(tensor)}


def is_expanded(tensor: Tensor) -> bool:
    """Say whether several elements share an address, so that nothing can be written to them."""
    steps = zip(tensor.shape, tensor.stride(), strict=True)
    return any(size > 1 and not step for size, step in steps)


def may_overlap(first: Tensor, second: Tensor) -> bool:
    """Say whether the stretches of memory that two tensors span have a byte in common."""
    if not (is_plain(first) and is_plain(second) and first.numel() and second.numel()):
        return False
    return first.data_ptr() < span_of(second)[1] and second.data_ptr() < span_of(first)[1]


def any_overlap(tensors: Iterable[Tensor]) -> bool:
    """Say whether any two of these plain tensors `may_overlap`."""
    spans = sorted(map(span_of, filter(Tensor.numel, tensors)))
    return any(first[1] > second[0] for first, second in itertools.pairwise(spans))


def span_of(tensor: Tensor) -> tuple[int, int]:
    """Return the address of a plain tensor's first byte, and the address after its last."""
    start = _data_ptr(tensor)
    if tensor.is_contiguous():
        return start, start + tensor.nbytes
    last = sum((size - 1) * step for size, step in zip(tensor.shape, tensor.stride(), strict=True))
    return start, start + (last + 1) * tensor.element_size()


def same_bits(first: Tensor, second: Tensor) -> bool:
    """Compare two tensors of one shape and dtype. Unlike ``torch.equal``, a NaN equals itself."""
    return torch.equal(first, second) or torch.equal(
        *(tensor.flatten().contiguous().view(torch.uint8) for tensor in (first, second))
    )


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
    return over(storages.unowned(value.untyped_storage()), value, int(value.storage_offset()))


def static_alias(tensor: Tensor, weak: bool, owner: object) -> Tensor:
    """Alias a captured tensor outside autograd. A weak alias keeps `owner` alive, which keeps
    the pool mapped for as long as a caller holds the tensor."""
    if not is_plain(tensor):
        return tensor.detach()
    if not weak:
        return tensor.data
    alias: Tensor = make_weak_ref(tensor)
    vars(alias.untyped_storage())["owner"] = owner
    return alias


def copy_of(storage: torch.UntypedStorage) -> torch.UntypedStorage:
    return bytes_of(storage).clone().untyped_storage()


def bytes_of(storage: torch.UntypedStorage) -> Tensor:
    return torch.empty(0, dtype=torch.uint8, device=storage.device).set_(storage)  # type: ignore[call-overload,no-any-return]


def joint_copy(pieces: Sequence[Tensor]) -> Sequence[Tensor]:
    """Copy flat tensors of one dtype and device into one allocation."""
    return torch.cat(list(pieces)).split(list(map(len, pieces))) if pieces else ()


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


def place_of(tensor: Tensor) -> tuple[Any, ...]:
    """Return what is equal for plain tensors that lie over the same memory in the same way."""
    return tensor.data_ptr(), tensor.shape, tensor.stride()


def places_of(tensors: Sequence[Tensor]) -> tuple[list[Any], ...]:
    """Return a list for each part of `place_of`, which is quicker for many tensors."""
    return tuple([*map(part, tensors)] for part in (_data_ptr, Tensor.size, Tensor.stride))


def place_check(tensors: list[Tensor]) -> Callable[[list[Tensor]], bool]:
    """Return a function that says whether tensors of these shapes lie where these do now. It holds
    none of them."""
    addresses, strides = list(map(_data_ptr, tensors)), list(map(Tensor.stride, tensors))

    def are_in_place(now: list[Tensor]) -> bool:
        try:
            return [*map(_data_ptr, now)] == addresses and [*map(Tensor.stride, now)] == strides
        except RuntimeError:  # One is sparse.
            return False

    return are_in_place


@functools.lru_cache
def _indices(count: int) -> list[int]:
    return list(range(count))


def trainable_bytes(module: torch.nn.Module) -> int:
    parameters = (p for p in module.parameters() if not torch.nn.parameter.is_lazy(p))
    return sum(p.numel() * p.element_size() for p in parameters if p.requires_grad)
