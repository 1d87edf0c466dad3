"""Note, during a capture, the nodes that each operator adds and the memory that it uses."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, UntypedStorage

from .._compat import cuda, foreign_launches, modes, storages
from .._compat.foreign_launches import Launcher, Uses
from .._core import memory
from .._core.patching import patched
from .._tracing import known_operators
from .._tracing.memory_trace import tensors_in
from .._tracing.storage_log import StorageLog
from .held_memory import HeldMemory
from .spans import Span
from .splitting import run_in_parts

#: Makes a launch that bypasses the dispatcher.
RunForeign = Callable[[Launcher, "functools.partial[Any]"], Any]


@dataclass
class LoggedOperator:
    """One call of an operator under capture, or one launch from Triton or TE."""

    #: The positions of the nodes that it added to the graph.
    nodes: range
    #: The number of the allocator's mark that came just before it.
    mark: int
    #: Whether the tensors below, its allocations and its kernels' parameters are all that it uses.
    is_understood: bool
    #: Whether its results have the same bits on every launch.
    is_deterministic: bool
    #: Whether it hands cuBLAS a workspace, and that workspace if it is one of its arguments.
    is_a_product: bool = False
    workspace: Span | None = None
    reads: list[Span] = field(default_factory=list)
    writes: dict[Span, torch.dtype] = field(default_factory=dict)


def diverting_foreign_launches(run: RunForeign) -> contextlib.ExitStack:
    def diverted(launcher: Launcher, own: Callable[..., Any]) -> Callable[..., Any]:
        @modes.never_compiled
        def stand_in(*args: Any, **kwargs: Any) -> Any:
            return run(launcher, functools.partial(own, *args, **kwargs))

        return stand_in

    stack = contextlib.ExitStack()
    for each in foreign_launches.launchers():
        own = getattr(each.owner, each.name)
        stack.enter_context(patched(each.owner, **{each.name: diverted(each, own)}))
    return stack


class OperatorLog(StorageLog):
    """Sees the operators that go through the dispatcher, and the launches that `run_foreign` is
    given. Other kernels show as unclaimed nodes."""

    def __init__(self, mark: Callable[[], int], held_bytes: int) -> None:
        """The memory that was used last stays allocated, up to `held_bytes`."""
        super().__init__()
        self._mark, self.held, self._foreign_nodes = mark, HeldMemory(held_bytes), 0
        self.operators: list[LoggedOperator] = []
        #: Whether the operators' writes are all that a launch changes. It is set at the end.
        self.is_complete = False
        self._has_compiled_code = modes.has_compiled_code()
        #: While a foreign launch runs: whether it has called only torch's known operators.
        self._is_plain_inside: bool | None = None

    def __exit__(self, *error: Any) -> None:
        super().__exit__(*error)
        if error[0] is None and not self.has_collectives:
            self.is_complete = self._count_nodes() == self._undoable_nodes + self._foreign_nodes

    def run_foreign(self, launcher: Launcher, launch: functools.partial[Any]) -> Any:
        """Inside an operator or on another thread, this log is not among the modes."""
        if self._is_plain_inside is not None or not modes.is_active(self):
            return launch()
        with modes.untraced():
            for buffer in launcher.buffers_of(launch.args):
                self._move(buffer, launch.args)
        mark, first, undoable = self._mark(), self._count_nodes(), self._undoable_nodes
        self._is_plain_inside = True
        try:
            result = launch()
        finally:
            is_plain, self._is_plain_inside = self._is_plain_inside, None
        nodes = range(first, self._count_nodes())
        with modes.untraced():
            uses = launcher.uses_of(launch.args, launch.keywords, result)
            if (
                nodes
                and is_plain
                and uses
                and all(map(_is_on_the_device, (*uses.reads, *uses.writes)))
            ):
                self._foreign_nodes += len(nodes) - (self._undoable_nodes - undoable)
                self.operators.append(self._of_foreign(uses, nodes, mark))
        self._mark()
        return result

    def _of_foreign(self, uses: Uses, nodes: range, mark: int) -> LoggedOperator:
        logged = LoggedOperator(nodes, mark, True, uses.is_deterministic)
        if uses.workspace is not None:
            logged.is_a_product, logged.workspace = True, memory.span_of(uses.workspace)
        for tensors, is_written in ((uses.writes, True), (uses.reads, False)):
            for tensor in tensors:
                storage = tensor.untyped_storage()
                if uses.has_whole_storages and not _fills_its_storage(tensor):
                    tensor = memory.bytes_of(storage)
                self._note(logged, tensor, storage, is_written, is_written)
        return logged

    def _run(self, func: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        if self._is_plain_inside is None:
            return run_in_parts(self._run_part, func, args, kwargs)
        first, result = self._count_nodes(), super()._run(func, args, kwargs)
        self._is_plain_inside &= known_operators.is_known(func) or self._count_nodes() == first
        return result

    def _run_part(self, func: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        is_a_product = known_operators.name_of(func) in known_operators.PRODUCTS
        if is_a_product and "out" in kwargs and foreign_launches.is_called_by_inductor():
            self._move(kwargs["out"], (*args, *kwargs.values()))
        mark = self._mark()
        is_simple = is_a_product or torch.Tag.pointwise in getattr(func, "tags", ())
        freed = None if is_simple else cuda.frees()
        result, nodes = self._captured(func, args, kwargs)
        temporary = 0 if freed is None or not nodes else _only_free_since(freed)
        if temporary or self._has_compiled_code:  # What is allocated next is not this operator's.
            self._mark()
        if temporary:
            self.held.take_temporary(temporary)
        are_plain = all(map(memory.is_plain, tensors_in((*args, *kwargs.values(), result))))
        is_understood = are_plain and known_operators.is_known(func)
        logged = LoggedOperator(nodes, mark, is_understood, known_operators.is_deterministic(func))
        logged.is_a_product = is_a_product
        uses = self._uses(func, args, kwargs, result, nodes)
        for tensor, storage, is_written, is_external in uses:
            if tensor.is_cuda:
                is_an_output = not is_external or tensor is kwargs.get("out")
                self._note(logged, tensor, storage, is_written, is_an_output)
            else:  # A copy to or from pinned memory.
                logged.is_understood &= not (tensor.dim() or tensor.is_pinned())
        self.operators.append(logged)
        return result

    def _note(
        self,
        logged: LoggedOperator,
        tensor: Tensor,
        storage: UntypedStorage,
        is_written: bool,
        is_an_output: bool,
    ) -> None:
        if tensor.numel() and storage.nbytes():
            if is_written:
                logged.writes[memory.span_of(tensor)] = tensor.dtype
            else:
                logged.reads.append(memory.span_of(tensor))
            self.held.note_use(storage, is_an_output)

    def _move(self, buffer: Tensor, arguments: Sequence[Any]) -> None:
        self.held.move(buffer, arguments, storages.number(buffer.untyped_storage()) in self.made)


def _fills_its_storage(tensor: Tensor) -> bool:
    start, end = memory.span_of(tensor)
    return end - start == tensor.nbytes == tensor.untyped_storage().nbytes()


def _only_free_since(earlier: tuple[int, int]) -> int:
    """Return the size of the one block that was freed since, or else 0."""
    count, size = (now - was for now, was in zip(cuda.frees(), earlier, strict=True))
    return size if count == 1 else 0


def _is_on_the_device(tensor: Tensor) -> bool:
    return memory.is_plain(tensor) and (tensor.device.type == cuda.TYPE or not tensor.numel())
