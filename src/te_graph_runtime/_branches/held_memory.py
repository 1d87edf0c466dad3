"""Keep a capture from using memory again too soon.

The allocator would give a tensor's memory to the very next one, and Inductor writes a result over
one that it no longer needs. Either way the new tensor would wait for all readers of the old.
"""

from __future__ import annotations

import weakref
from collections.abc import MutableMapping, MutableSet, Sequence
from typing import Any

from torch import Tensor, UntypedStorage

from .._compat import cuda, storages
from .._tracing.memory_trace import tensors_in


class HeldMemory:
    """Holds on to the memory that was used last, up to so many bytes."""

    def __init__(self, most_bytes: int) -> None:
        self._most, self._largest, self._bytes = most_bytes, most_bytes // 4, 0
        self._held: dict[UntypedStorage, int] = {}
        #: By each storage that was used, whether it was an output at first. Compiled code allocates
        #: past the dispatcher, so only that tells its results from the model's weights.
        self._are_outputs: MutableMapping[UntypedStorage, bool] = weakref.WeakKeyDictionary()
        #: Those that Inductor has filled first, and so has allocated.
        self._buffers: MutableSet[UntypedStorage] = weakref.WeakSet()

    def note_use(self, storage: UntypedStorage, is_an_output: bool) -> None:
        if self._are_outputs.setdefault(storage, is_an_output):
            self._hold(storage)

    def take_temporary(self, size: int) -> None:
        """Hold the block that an operator has just freed, which the allocator gives out again."""
        if size <= self._largest:
            self._hold(UntypedStorage(size, device=cuda.TYPE))

    def move(self, buffer: Tensor, arguments: Sequence[Any], is_made: bool) -> None:
        """Give other memory to a buffer of Inductor's, which a call with these arguments is about
        to fill. It `is_made` if an operator has returned it."""
        storage = buffer.untyped_storage()
        if storage not in self._are_outputs:
            self._buffers.add(storage)
        if (is_made or storage in self._buffers) and storage in self._held and storages.swap_memory:
            users = [each for each in tensors_in(arguments) if each.untyped_storage() is storage]
            if len(users) == 1 and buffer.nbytes == storage.nbytes():
                other = UntypedStorage(storage.nbytes(), device=storage.device)
                storages.swap_memory(storage, other)
                self._hold(other)

    def let_go(self) -> None:
        """Give the allocator back the memory that nothing else holds."""
        self._held.clear()
        self._bytes = 0

    def _hold(self, storage: UntypedStorage) -> None:
        if (size := storage.nbytes()) <= self._largest:
            self._bytes += size - self._held.pop(storage, 0)
            self._held[storage] = size
            while self._bytes > self._most:
                self._bytes -= self._held.pop(next(iter(self._held)))
