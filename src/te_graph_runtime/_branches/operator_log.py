"""Note, during a capture, the nodes that each operator adds and the memory that it uses."""

from __future__ import annotations

import functools
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import UntypedStorage

from .._compat import modes
from .._core import memory
from .._tracing.memory_trace import tensors_in
from .._tracing.storage_log import StorageLog
from .spans import Span
from .splitting import run_in_parts

#: Their libraries keep buffers or state that no argument shows.
_STATEFUL = re.compile(
    "linalg(?!_vector_norm)|fft|sparse|rnn|lstm|cholesky|solve|geqrf|ormqr|cslt|grouped|nested"
)
#: Their kernels may add with atomics, in any order.
_NONDETERMINISTIC = re.compile(
    "(attention|convolution|pool|upsample|pad|sampler|ctc_loss|embedding_bag).*backward"
    "|index_(put|add|reduce|copy)|scatter|put_?$|bincount|histc|cumsum|nll_loss2d|median|kthvalue"
)


@dataclass
class LoggedOperator:
    """One call of an operator under capture."""

    name: str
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
        return self.is_understood and not _NONDETERMINISTIC.search(self.name)


class OperatorLog(StorageLog):
    """Sees the operators that go through the dispatcher. Other kernels show as unclaimed nodes."""

    def __init__(
        self, count_nodes: Callable[[], int], mark: Callable[[], int], held_bytes: int
    ) -> None:
        """The memory that was used last stays allocated, up to `held_bytes`."""
        super().__init__()
        self._count_nodes, self._mark, self._most_held = count_nodes, mark, held_bytes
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
        mark, first = self._mark(), self._count_nodes()
        result = func(*args, **kwargs)
        name, nodes = modes.schema_of(func).name, range(first, self._count_nodes())
        are_plain = all(map(memory.is_plain, tensors_in((*args, *kwargs.values(), result))))
        logged = LoggedOperator(name, nodes, mark, are_plain and _is_understood(name))
        for tensor, storage, is_written, is_external in self._uses(func, args, kwargs, result):
            if not tensor.is_cuda:  # A copy to or from pinned memory.
                logged.is_understood &= not (tensor.dim() or tensor.is_pinned())
            elif tensor.numel():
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


@functools.cache
def _is_understood(name: str) -> bool:
    return name.startswith("aten::") and not _STATEFUL.search(name)
