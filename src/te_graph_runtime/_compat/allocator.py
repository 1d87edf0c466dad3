"""What torch's caching allocator knows: which addresses it hands out, and when."""

from __future__ import annotations

import bisect
import contextlib
import functools
from collections.abc import Iterator
from typing import Any

import torch

from . import storages

_C: Any = torch._C
#: A mark is an allocation of this many bytes on a stream of its own.
_MARK_SIZE = 509


@functools.cache
def _mark_stream(device: int) -> torch.cuda.Stream:
    return torch.cuda.Stream(device)


class AllocationLog:
    """The addresses that were allocated in a graph's pool between one `mark` and the next.

    That includes an operator's temporaries, which no dispatch mode sees. It leaves out what other
    threads allocate meanwhile, and the seeds that torch keeps for the graph.
    """

    def __init__(self) -> None:
        self._device = torch.cuda.current_device()
        self._stream, self._marks = _mark_stream(self._device).cuda_stream, 0
        #: For each mark, what was allocated after it. It is empty if the log was cut short.
        self.allocated: list[list[tuple[int, int]]] = []
        #: What was freed without having been allocated since the first mark.
        self.inherited: list[tuple[int, int]] = []
        #: What was allocated, and was still in use at the end.
        self.lasting: set[tuple[int, int]] = set()

    @contextlib.contextmanager
    def recording(self, graph: torch.cuda.CUDAGraph) -> Iterator[None]:
        """The block captures `graph`. This begins with a mark, and leaves a user's history on."""
        was_on = _C._cuda_isHistoryEnabled()
        if not was_on:
            torch.cuda.memory._record_memory_history("all", context=None, stacks="python")
        try:
            self.mark()
            yield
            self._read(torch.cuda.memory._snapshot(), graph.pool())
        finally:
            if not was_on:
                torch.cuda.memory._record_memory_history(None)

    def mark(self) -> int:
        """Return the number of the new mark."""
        address = _C._cuda_cudaCachingAllocator_raw_alloc(_MARK_SIZE, self._stream)
        _C._cuda_cudaCachingAllocator_raw_delete(address)
        self._marks += 1
        return self._marks - 1

    def _read(self, snapshot: dict[str, Any], pool: Any) -> None:
        history = snapshot["device_traces"][self._device]
        segments = (each for each in snapshot["segments"] if tuple(each["segment_pool_id"]) == pool)
        bounds = sorted(s["address"] + offset for s in segments for offset in (0, s["total_size"]))
        events = [event for event in history if event["action"] in ("alloc", "free_requested")]
        marks = [i for i, e in enumerate(events) if self._is_mark(e) and e["action"] == "alloc"]
        if len(marks) < self._marks:
            return
        for event in events[marks[-self._marks] :]:
            span, is_new = (
                (event["addr"], event["addr"] + event["size"]),
                event["action"] == "alloc",
            )
            if self._is_mark(event):
                self.allocated += [[]] if is_new else []
            elif bisect.bisect_right(bounds, span[0]) % 2 == 0:
                continue
            elif is_new:
                self.allocated[-1].append(span)
                self.lasting.add(span)
            elif span in self.lasting:
                self.lasting.remove(span)
            else:
                self.inherited.append(span)

    def _is_mark(self, event: dict[str, Any]) -> bool:
        return bool(event["size"] == _MARK_SIZE and event["stream"] == self._stream)


def tensor_at(start: int, end: int, dtype: torch.dtype = torch.uint8) -> torch.Tensor:
    """Return a flat tensor over memory of this device that it does not keep allocated."""
    device = torch.device("cuda", torch.cuda.current_device())
    storage = storages.over(start, end, device)
    return torch.empty(0, dtype=dtype, device=device).set_(storage)
