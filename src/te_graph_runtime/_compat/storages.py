"""Storages that do not own their memory, and moving one to other memory under all its tensors."""

from __future__ import annotations

import ctypes
import functools
import operator
import sys
import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch import UntypedStorage

_C: Any = torch._C
#: A ``DataPtr`` is an address, a deleter and the deleter's argument, and then the device.
_DataPtr = ctypes.c_size_t * 3


def unowned(storage: UntypedStorage) -> UntypedStorage:
    """Return a storage over the same memory that does not keep it allocated."""
    return over(start := storage.data_ptr(), start + storage.nbytes(), storage.device)


def over(start: int, end: int, device: torch.device) -> UntypedStorage:
    """Return such a storage between two addresses."""
    return _C._construct_storage_from_data_pointer(start, device, end - start)  # type: ignore[no-any-return]


def keep_attributes(holder: object, held: list[UntypedStorage]) -> None:
    """Keep the storages that are in this list out of the garbage that `holder` may become.

    On torch 2.8, the collector empties the ``__dict__`` of a storage that only a cycle refers
    to, even while tensors still use it.
    """
    weakref.finalize(holder, held.clear).atexit = False


#: Identifies a storage for as long as it lives.
number: Callable[[UntypedStorage], int] = operator.attrgetter("_cdata")


def use_counter(storage: UntypedStorage) -> Callable[[], int]:
    """Return a function that counts the storage's users. The caller must keep it alive."""
    return functools.partial(_C._storage_Use_Count, storage._cdata)


def reference_counter(held: list[UntypedStorage]) -> Callable[[], object]:
    """Return a function that counts the users of these storages, in torch and in Python."""
    counters = list(map(use_counter, held))
    if len(counters) == 1:
        (count,) = counters
        return lambda: (count(), sys.getrefcount(held[0]))
    return lambda: ([count() for count in counters], [*map(sys.getrefcount, held)])


def _swap_in_place(offset: int, first: UntypedStorage, second: UntypedStorage) -> None:
    one: Any = _DataPtr.from_address(first._cdata + offset)
    other: Any = _DataPtr.from_address(second._cdata + offset)
    one[:], other[:] = other[:], one[:]


def _swap_by_layout() -> Callable[[UntypedStorage, UntypedStorage], None] | None:
    """Do what ``_swap_data_ptr_`` does, on a torch that lacks it, if its storages are laid out as
    expected. Nothing is written before both an owning and an unowned storage have shown that."""
    owner = torch.empty(1, device="cpu").untyped_storage()
    alias, offset = unowned(owner), 2 * ctypes.sizeof(ctypes.c_size_t)
    for storage, argument in ((owner, owner.data_ptr()), (alias, 0)):
        address, *deletion = _DataPtr.from_address(storage._cdata + offset)
        if address != owner.data_ptr() or argument not in deletion:
            return None
    return functools.partial(_swap_in_place, offset)


#: Exchanges the memory of two storages of one size and device. None if this torch cannot.
swap_memory = getattr(UntypedStorage, "_swap_data_ptr_", None) or _swap_by_layout()
