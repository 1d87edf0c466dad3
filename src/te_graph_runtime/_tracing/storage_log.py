"""Note, during a capture, the memory that operators use without having made it."""

from __future__ import annotations

import weakref
from collections.abc import Callable, Iterator, MutableMapping, MutableSet, Sequence
from typing import Any

from torch import Tensor, UntypedStorage

from .._compat import cuda, dtensors, modes, storages
from .._core import memory
from . import known_operators
from .collectives import Collective
from .memory_trace import LibraryUse, tensors_in


class StorageLog(modes.TransparentMode):
    """Unlike a `MemoryTrace`, it leaves compiled code its kernels, and so sees only some of it."""

    def __init__(self) -> None:
        """Build it once the capture has begun."""
        super().__init__()  # type: ignore[no-untyped-call]
        #: The numbers of the storages that operators made. One that lasts can have none of them.
        self.made: set[int] = set()
        #: All other storages, and whether each was written.
        self.used: MutableMapping[UntypedStorage, bool] = weakref.WeakKeyDictionary()
        #: Those that went to an operator whose footprint is not known.
        self.maybe_written: MutableSet[UntypedStorage] = weakref.WeakSet()
        #: Those written by an operator on lists, which under a mode may leave versions as they are.
        self.written_in_bulk: MutableSet[UntypedStorage] = weakref.WeakSet()
        #: Those on the host, which the graph's copies read when it is launched.
        self.pinned: list[UntypedStorage] = []
        self.libraries = LibraryUse()
        self.has_collectives = self.has_foreign_operators = False
        #: Is told of each just before it is captured.
        self.on_collective: Callable[[Collective], object] = bool
        #: Is told of each that an operator raises, even if the caller then catches it.
        self.on_error: Callable[[Exception], object] = bool
        #: Whether all that a launch changes is among the storages above. It is set at the end.
        self.is_undoable = False
        self._count_nodes, self._undoable_nodes = cuda.node_counter(), 0

    def __exit__(self, *error: Any) -> None:
        super().__exit__(*error)  # type: ignore[no-untyped-call]
        if error[0] is None:
            is_complete = self._count_nodes() == self._undoable_nodes
            self.is_undoable = is_complete and not self.has_collectives

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if types and dtensors.are_among(types):
            return NotImplemented
        schema, kwargs = modes.schema_of(func), kwargs or {}
        if schema.is_view or not schema.names or modes.is_faking():
            return func(*args, **kwargs)
        if schema.is_collective and (collective := Collective.of(func, args, kwargs)):
            self.has_collectives = True
            self.on_collective(collective)
        self.libraries.note(func)
        self.has_foreign_operators |= not schema.name.startswith(known_operators.TORCHS)
        with modes.without_torch_function():
            try:
                return self._run(func, args, kwargs)
            except Exception as error:
                self.on_error(error)
                raise

    def _run(self, func: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        result, nodes = self._captured(func, args, kwargs)
        for _ in self._uses(func, args, kwargs, result, nodes):
            pass
        return result

    def _captured(
        self, func: Any, args: Sequence[Any], kwargs: dict[str, Any]
    ) -> tuple[Any, range]:
        """Return an operator's result, and the positions of the nodes that it has added."""
        first = self._count_nodes()
        result = func(*args, **kwargs)
        return result, range(first, self._count_nodes())

    def _uses(
        self, func: Any, args: Sequence[Any], kwargs: dict[str, Any], result: Any, nodes: range
    ) -> Iterator[tuple[Tensor, UntypedStorage, bool, bool]]:
        """Note and yield each strided tensor of a call with its storage, and whether that may be
        written and whether it was there before the capture."""
        schema, made, inputs = modes.schema_of(func), self.made, set()
        is_unknown = bool(nodes) and not known_operators.is_known(func)
        # Only torch's own operators are sure to change nothing but what they are given.
        is_undoable = known_operators.name_of(func) is not None
        for key, value in (*zip(schema.names, args, strict=False), *kwargs.items(), (None, result)):
            for tensor in (value,) if isinstance(value, Tensor) else tensors_in((value,)):
                is_undoable &= not modes.is_wrapper(tensor)
                for part in memory.parts(tensor):
                    number = storages.number(storage := part.untyped_storage())
                    is_written = key in schema.written
                    if key is not None:
                        inputs.add(number)
                    elif number in inputs:
                        continue
                    else:
                        made.add(number)
                        is_written = True
                    if is_external := number not in made:
                        self.used[storage] = is_written or self.used.get(storage, False)
                        if is_written and tensor is not value:
                            self.written_in_bulk.add(storage)
                        if is_unknown:
                            self.maybe_written.add(storage)
                    if part.is_cpu and cuda.TYPE != "cpu" and part.is_pinned():
                        self.pinned.append(storage)
                        is_undoable &= not (is_written or is_unknown)
                    yield part, storage, is_written or is_unknown, is_external
        self._undoable_nodes += len(nodes) * is_undoable
