"""Note, during a capture, the memory that operators use without having made it."""

from __future__ import annotations

import weakref
from collections.abc import Iterator, MutableMapping, Sequence
from typing import Any

from torch import Tensor, UntypedStorage

from .._compat import cuda, modes, storages
from .._core import memory
from ..errors import CaptureError
from .memory_trace import tensors_in


class StorageLog(modes.TransparentMode):
    """Unlike a `MemoryTrace`, it leaves compiled code its kernels, and so sees only some of it."""

    def __init__(self) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        #: The numbers of the storages that operators made. One that lasts can have none of them.
        self.made: set[int] = set()
        #: All other storages, and whether each was written.
        self.used: MutableMapping[UntypedStorage, bool] = weakref.WeakKeyDictionary()
        #: Those on the host, which the graph's copies read when it is launched.
        self.pinned: list[UntypedStorage] = []
        self.has_collectives, self.allows_collectives = False, True
        #: The first that an operator raised, even if the caller has caught it.
        self.error: Exception | None = None

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        schema = modes.schema_of(func)
        if schema.is_view or not schema.names:
            return func(*args, **(kwargs or {}))
        if schema.is_collective:
            if not self.allows_collectives:
                raise CaptureError("It communicates with other ranks.")
            self.has_collectives = True
        with modes.without_torch_function():
            try:
                return self._run(func, args, kwargs or {})
            except Exception as error:
                self.error = self.error or error
                raise

    def _run(self, func: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        result = func(*args, **kwargs)
        for _ in self._uses(func, args, kwargs, result):
            pass
        return result

    def _uses(
        self, func: Any, args: Sequence[Any], kwargs: dict[str, Any], result: Any
    ) -> Iterator[tuple[Tensor, UntypedStorage, bool, bool]]:
        """Note and yield each strided tensor of a call with its storage, and whether that is
        written and whether it was there before the capture."""
        schema, made, inputs = modes.schema_of(func), self.made, set()
        for key, value in (*zip(schema.names, args, strict=False), *kwargs.items(), (None, result)):
            for tensor in (value,) if isinstance(value, Tensor) else tensors_in((value,)):
                for part in (tensor,) if memory.is_plain(tensor) else memory.parts(tensor):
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
                    if part.is_cpu and cuda.TYPE != "cpu" and part.is_pinned():
                        self.pinned.append(storage)
                    yield part, storage, is_written, is_external
