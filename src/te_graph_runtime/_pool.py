"""Graphs that share memory, and which of them may replay while another's data is still needed.

Each graph has a *time*, its position in the pool's capture order. What a forward at time f leaves
for its backward at time b was allocated from f to b, so the graphs in that window avoided it.
Any other graph may have been given the same memory.
"""

from __future__ import annotations

import contextlib
import weakref
from collections.abc import Hashable, Iterator
from typing import Any, Protocol

import torch
from torch import Tensor

from . import _memory


class Holder(Protocol):
    """A call whose data lies in the pool."""

    name: str
    is_owed_a_pass: bool
    overwritten_by: str | None


class Borrower(Protocol):
    def reclaim(self) -> None: ...


class Pool:
    _by_handle: weakref.WeakValueDictionary[Hashable, Pool] = weakref.WeakValueDictionary()
    _replacements: dict[Hashable, Any] = {}  # noqa: RUF012

    def __init__(self, handle: Any) -> None:
        self.handle = handle
        self.transient = False
        self.clock = 0
        #: The times of the forward graphs.
        self.forwards: list[int] = []
        self.last_forward = 0
        #: Whether a checkpoint has been seen, whose recomputation replays forwards out of turn.
        self.is_checkpointed = False
        self.raw_stream: int | None = None
        self._stream: torch.cuda.Stream | None = None
        self._windows: dict[Hashable, tuple[int, int, weakref.ref[Holder]]] = {}
        self._loans: dict[Borrower, int] = {}
        self._last_loan = 0
        self._buffers: dict[Hashable, torch.UntypedStorage] = {}
        self._by_handle[handle] = self

    @classmethod
    def of(cls, handle: Any) -> Pool:
        while handle in cls._replacements:
            handle = cls._replacements[handle]
        return cls._by_handle.get(handle) or cls(handle)

    def retire(self) -> None:
        """Send later captures elsewhere: torch cannot capture into a pool after an abort."""
        self._replacements[self.handle] = torch.cuda.graph_pool_handle()

    @contextlib.contextmanager
    def lending_everything(self) -> Iterator[None]:
        """Make captures *transient*: each leaves all its memory for the next one to use too."""
        self.transient = True
        try:
            yield
        finally:
            self.transient = False
            self._buffers.clear()
            torch.cuda.empty_cache()

    def tick(self) -> int:
        self.clock += 1
        return self.clock

    def buffer(self, key: Hashable, fresh: Tensor) -> Tensor:
        """Return `fresh` or, in a transient pool, the same over an earlier capture's buffer."""
        if not (self.transient and _memory.is_plain(fresh)):
            return fresh
        storage = self._buffers.get(key)
        if storage is not None and storage.nbytes() >= fresh.untyped_storage().nbytes():
            return _memory.over(storage, fresh, 0)
        self._buffers[key] = fresh.untyped_storage()
        return fresh

    def hold(self, key: Hashable, holder: Holder, start: int, end: int) -> None:
        """Note that `holder`, for as long as it lives, needs data that only (start, end] spares."""
        self._windows[key] = start, end, weakref.ref(holder)

    def release(self, key: Hashable) -> None:
        self._windows.pop(key, None)

    def lend(self, borrower: Borrower, time: int) -> None:
        """Note that buffers written at `time` are in a caller's hands."""
        self._loans[borrower] = time
        self._last_loan = max(self._last_loan, time)

    def blocker(self, time: int) -> Holder | None:
        """Return a call that is still owed a pass and whose data a replay could overwrite."""
        for start, end, reference in self._windows.values():
            if not start < time <= end and (holder := reference()) and holder.is_owed_a_pass:
                return holder
        return None

    def clear_for(self, time: int, name: str) -> None:
        """Prepare for a replay: rescue what is on loan, and mark what it may overwrite."""
        if time <= self._last_loan:
            self.end_loans(time)
        for start, end, _ in self._windows.values():
            if not start < time <= end:
                self._overwrite(time, name)
                break

    def end_loans(self, time: int = 0) -> None:
        for borrower in [borrower for borrower, lent in self._loans.items() if time <= lent]:
            borrower.reclaim()
            del self._loans[borrower]
        self._last_loan = max(self._loans.values(), default=0)

    def switch_stream(self, device: int, raw_stream: int) -> None:
        """Order the current stream after the one that last used the static buffers."""
        stream = torch.cuda.current_stream(device)
        if self._stream is not None:
            stream.wait_stream(self._stream)
        self._stream, self.raw_stream = stream, raw_stream

    def _overwrite(self, time: int, name: str) -> None:
        for key, (start, end, reference) in list(self._windows.items()):
            if not start < time <= end:
                del self._windows[key]
                if holder := reference():
                    holder.overwritten_by = name
