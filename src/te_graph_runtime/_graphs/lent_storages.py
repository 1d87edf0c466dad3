"""Storages that point at a graph's buffers, and moving them away. See Note [Output ownership]."""

from __future__ import annotations

import weakref
from collections.abc import Sequence

import torch
from torch import UntypedStorage

from .._compat import exports, storages
from .._core import memory, threads


def over(buffer: UntypedStorage, kept: object, lender: exports.Listener) -> UntypedStorage:
    """`kept` keeps the buffer mapped, for a caller who outlives the graph."""
    storage = storages.unowned(buffer)
    vars(storage)["buffer"] = kept
    exports.listen(storage, weakref.ref(lender))
    return storage


def note_stream(storage: UntypedStorage, stream: torch.cuda.Stream) -> None:
    """The allocator ignores ``record_stream`` for memory that a storage does not own."""
    vars(storage).setdefault("streams", set()).add(stream)


def has_streams(storage: UntypedStorage) -> bool:
    return "streams" in vars(storage)


def move_out(lent: Sequence[UntypedStorage]) -> None:
    """Give these memory of their own, and wait until nothing reads the buffers any more.

    Whoever holds one may have had any stream read it, and may be another thread.
    """
    assert storages.swap_memory is not None
    with torch.cuda.device(lent[0].device), torch.no_grad():
        copies = list(map(memory.copy_of, lent))
        torch.cuda.synchronize()
        for storage, copy in zip(lent, copies, strict=True):
            storages.swap_memory(storage, copy)
            exports.stop_listening(storage)
            for stream in vars(storage).pop("streams", ()):
                memory.bytes_of(storage).record_stream(stream)
        if threads.wait_for_running_calls():
            torch.cuda.synchronize()
    for storage in lent:
        del vars(storage)["buffer"]
