"""Graphs that share memory, and which of them may replay while another's data is still needed.

Each graph has a *time*, its position in the pool's capture order. What a forward at time f leaves
for its backward at time b was allocated from f to b, so the graphs in that window avoided it.
Any other graph may have been given the same memory.
"""

from __future__ import annotations

import contextlib
import sys
import weakref
from collections.abc import Hashable, Iterator, MutableMapping
from typing import Any, ClassVar, Protocol

import torch
from torch import Tensor

from . import _memory
from ._links import Courier

_ALWAYS = 0, sys.maxsize


class Holder(Protocol):
    """A call whose data lies in the pool."""

    name: str
    is_owed_a_pass: bool
    overwritten_by: str | None


class Borrower(Protocol):
    def reclaim(self) -> None: ...


class Pool:
    _by_handle: ClassVar[MutableMapping[Hashable, Pool]] = weakref.WeakValueDictionary()
    _replacements: ClassVar[dict[Hashable, Any]] = {}

    def __init__(self, handle: Any) -> None:
        self.handle = handle
        self.transient = False
        self.clock = 0
        #: The times of the forward graphs.
        self.forwards: list[int] = []
        self.last_forward = 0
        #: False until anything has been held or lent, which spares inference two calls.
        self.is_busy = False
        #: Whether a checkpoint has been seen, whose recomputation replays forwards out of turn.
        self.is_checkpointed = False
        self.raw_stream: int | None = None
        self._stream: torch.cuda.Stream | None = None
        #: A static gradient that is on its way to the next backward.
        self.in_transit: Courier | None = None
        # Times in this span are inside every window. Each window remembers the span from before
        # it, so that the usual last-in, first-out order costs no search.
        self._safe = _ALWAYS
        self._windows: dict[Hashable, tuple[int, int, weakref.ref[Holder], tuple[int, int]]] = {}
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
        safe, self.is_busy = self._safe, True
        self._windows.pop(key, None)
        self._windows[key] = start, end, weakref.ref(holder), safe
        self._safe = start if start > safe[0] else safe[0], end if end < safe[1] else safe[1]

    def release(self, key: Hashable) -> None:
        windows = self._windows
        if windows and next(reversed(windows)) is key:
            self._safe = windows.popitem()[1][3]
        else:
            windows.pop(key, None)

    def lend(self, borrower: Borrower, time: int) -> None:
        """Note that buffers written at `time` are in a caller's hands."""
        self._loans[borrower] = time
        if time > self._last_loan:
            self._last_loan = time

    def blocker(self, time: int) -> Holder | None:
        """Return a call that is still owed a pass and whose data a replay could overwrite."""
        if not self._safe[0] < time <= self._safe[1]:
            for start, end, reference, _ in self._windows.values():
                if not start < time <= end and (holder := reference()) and holder.is_owed_a_pass:
                    return holder
        return None

    def clear_for(self, time: int, name: str) -> None:
        """Prepare for a replay: rescue what is in others' hands, and mark what it may overwrite."""
        if self.in_transit is not None:
            self.in_transit.rescue()
            self.in_transit = None
        if time <= self._last_loan:
            self.end_loans(time)
        if not self._safe[0] < time <= self._safe[1]:
            self._overwrite(time, name)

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
        windows, self._windows, self._safe = self._windows, {}, _ALWAYS
        for key, (start, end, reference, _) in windows.items():
            if holder := reference():
                if start < time <= end:
                    self.hold(key, holder, start, end)
                else:
                    holder.overwritten_by = name
