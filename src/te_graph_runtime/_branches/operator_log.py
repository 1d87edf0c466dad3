"""Note, during a capture, the nodes that each operator adds and the memory that it uses."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import UntypedStorage

from .._core import memory
from .._tracing import known_operators
from .._tracing.memory_trace import tensors_in
from .._tracing.storage_log import StorageLog
from .spans import Span
from .splitting import run_in_parts


@dataclass
class LoggedOperator:
    """One call of an operator under capture."""

    operator: Any
    #: The positions of the nodes that it added to the graph.
    nodes: range
    #: The number of the allocator's mark that came just before it.
    mark: int
    #: Whether the tensors below, its allocations and its kernels' parameters are all that it uses.
    is_understood: bool
    reads: list[Span] = field(default_factory=list)
    writes: dict[Span, torch.dtype] = field(default_factory=dict)

    @property
    def is_deterministic(self) -> bool:
        return self.is_understood and known_operators.is_deterministic(self.operator)


class OperatorLog(StorageLog):
    """Sees the operators that go through the dispatcher. Other kernels show as unclaimed nodes."""

    def __init__(self, mark: Callable[[], int], held_bytes: int) -> None:
        """The memory that was used last stays allocated, up to `held_bytes`."""
        super().__init__()
        self._mark, self._most_held = mark, held_bytes
        self.operators: list[LoggedOperator] = []
        #: What was used that no operator had made.
        self.external: set[Span] = set()
        self._held: dict[UntypedStorage, int] = {}
        self._held_bytes = 0

    def let_go(self) -> None:
        """Give the allocator back the memory that only this log holds."""
        self._held.clear()
        self._held_bytes = 0

    def _run(self, func: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        return run_in_parts(self._run_part, func, args, kwargs)

    def _run_part(self, func: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        mark = self._mark()
        result, nodes = self._captured(func, args, kwargs)
        are_plain = all(map(memory.is_plain, tensors_in((*args, *kwargs.values(), result))))
        logged = LoggedOperator(func, nodes, mark, are_plain and known_operators.is_known(func))
        uses = self._uses(func, args, kwargs, result, nodes)
        for tensor, storage, is_written, is_external in uses:
            if not tensor.is_cuda:  # A copy to or from pinned memory.
                logged.is_understood &= not (tensor.dim() or tensor.is_pinned())
            elif tensor.numel() and storage.nbytes():
                span = memory.span_of(tensor)
                if is_written:
                    logged.writes[span] = tensor.dtype
                else:
                    logged.reads.append(span)
                if is_external:
                    self.external.add(span)
                else:
                    self._hold(storage)
        self.operators.append(logged)
        return result

    def _hold(self, storage: UntypedStorage) -> None:
        if (size := storage.nbytes()) <= self._most_held // 4:
            self._held_bytes += size - self._held.pop(storage, 0)
            self._held[storage] = size
            while self._held_bytes > self._most_held:
                self._held_bytes -= self._held.pop(next(iter(self._held)))
