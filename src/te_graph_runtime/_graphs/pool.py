"""Graphs that share memory, and what must happen before one of them replays."""

from __future__ import annotations

import weakref
from collections.abc import Hashable, MutableMapping
from typing import Any, ClassVar

import torch

from .chaining import SharedGradient
from .loans import Loans
from .windows import Windows


class Pool:
    """One memory pool of torch's allocator. It numbers its graphs and orders their replays.

    `windows` and `loans` say whose data lies in it. See Note [Pool windows].
    """

    _by_handle: ClassVar[MutableMapping[Hashable, Pool]] = weakref.WeakValueDictionary()
    _replacements: ClassVar[dict[Hashable, Any]] = {}

    def __init__(self, handle: Any) -> None:
        self.handle = handle
        self.windows, self.loans = Windows(), Loans()
        #: The capture index of the latest graph. The first has 1.
        self.last_index = 0
        #: The stream of the latest replay.
        self.raw_stream: int | None = None
        self._stream: torch.cuda.Stream | None = None
        self._in_transit: SharedGradient | None = None
        self._by_handle[handle] = self

    @classmethod
    def of(cls, handle: Any) -> Pool:
        while handle in cls._replacements:
            handle = cls._replacements[handle]
        return cls._by_handle.get(handle) or cls(handle)

    def retire(self) -> None:
        """Send later captures elsewhere: torch cannot capture into a pool after an abort."""
        self._replacements[self.handle] = torch.cuda.graph_pool_handle()

    def next_index(self) -> int:
        self.last_index += 1
        return self.last_index

    def send(self, gradient: SharedGradient) -> None:
        """Note that a static gradient is on its way through autograd. See Note [Chaining]."""
        self._in_transit = gradient

    def prepare(self, index: int, name: str, receives: SharedGradient | None = None) -> None:
        """Before the graph at `index` replays: copy out what is in others' hands, and mark the
        passes whose data it may overwrite."""
        if self._in_transit is not None:
            if self._in_transit is not receives:
                self._in_transit.copy_out()
            self._in_transit = None
        if index <= self.loans.latest:
            self.loans.end(index)
        if endangered := self.windows.endangered(index):
            self.windows.overwrite(endangered, name)

    def switch_stream(self, device: int, raw_stream: int) -> None:
        """Order the current stream after the one that last used the static buffers."""
        stream = torch.cuda.current_stream(device)
        if self._stream is not None:
            stream.wait_stream(self._stream)
        self._stream, self.raw_stream = stream, raw_stream
