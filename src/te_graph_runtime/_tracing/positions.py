"""Know on the host the integers that follow from ``torch.arange`` alone.

A model may test its own positions, as transformers does to find packed sequences. That waits for
the GPU, but gives the same answer in every call of one kind, so a graph can do without the test.
"""

from __future__ import annotations

import weakref
from collections.abc import MutableMapping, Sequence
from typing import Any

import torch
from torch import Tensor, UntypedStorage

from .._compat import cuda, modes
from .._core import memory, trees
from . import known_code, known_operators
from .memory_trace import tensors_in

#: On integers and booleans, these give the same on every device.
_EXACT = frozenset(
    """
    add all amax amin any arange bitwise_and bitwise_not bitwise_or cat clone cumsum diff eq ge gt
    le logical_and logical_not logical_or lt mul ne rsub sub sum
    """.split()
)
_READS = "_local_scalar_dense", "is_nonzero"
_DTYPES = torch.bool, torch.int32, torch.int64
MOST_BYTES = 1 << 20


class Positions(modes.TransparentMode):
    """Repeats such operators on the CPU. No other mode sees a read of their results.

    It cannot see what kernels from outside torch write, so its caller must rule those out.
    """

    def __init__(self, may_wait: bool) -> None:
        """If it `may_wait`, a read gets the device's value. Otherwise it gets the CPU's."""
        super().__init__()  # type: ignore[no-untyped-call]
        self._may_wait = may_wait
        #: The lines of those reads, and whether the two values were equal at each.
        self.lines: list[str] = []
        self.were_right = True
        self._twins: MutableMapping[UntypedStorage, UntypedStorage] = weakref.WeakKeyDictionary()

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, name = kwargs or {}, known_operators.name_of(func)
        if not (self._twins or name == "arange"):
            return func(*args, **kwargs)
        with modes.without_torch_function():
            if name in _READS and self._knows(args[0]):
                return self._read(func, args[0])
            tensors, schema = [*tensors_in((*args, *kwargs.values()))], modes.schema_of(func)
            is_exact = name in _EXACT and not schema.written
            if schema.written or not (schema.is_view or known_operators.is_known(func)):
                for storage in memory.storages_of(tensors) if not is_exact else ():
                    self._twins.pop(storage, None)
            result = func(*args, **kwargs)
            if is_exact and _is_small(result) and all(map(self._knows, tensors)):
                self._repeat(func, args, kwargs, result)
        return result

    def _knows(self, tensor: Tensor) -> bool:
        return _is_small(tensor) and tensor.untyped_storage() in self._twins

    def _twin_of(self, value: Any) -> Any:
        if not isinstance(value, Tensor):
            return NotImplemented
        storage, twin = (
            self._twins[value.untyped_storage()],
            torch.empty(0, dtype=value.dtype, device="cpu"),
        )
        return twin.set_(storage, value.storage_offset(), value.shape, value.stride())  # type: ignore[call-overload]

    def _repeat(self, func: Any, args: Sequence[Any], kwargs: Any, result: Tensor) -> None:
        if any(isinstance(each, float) for each in (*args, *kwargs.values())):
            return
        with modes.untraced():
            args, kwargs = trees.replaced((args, kwargs), self._twin_of)
            values = func(
                *args,
                **(kwargs | {"device": torch.device("cpu")} if "device" in kwargs else kwargs),
            )
            storage = result.untyped_storage()
            self._twins[storage] = UntypedStorage(storage.nbytes(), device="cpu")
            self._twin_of(result).copy_(values)

    def _read(self, func: Any, tensor: Tensor) -> Any:
        self.lines.append(known_code.present_line())
        with modes.untraced():
            known = func(self._twin_of(tensor))
            value = func(tensor) if self._may_wait else known
        self.were_right &= value == known
        return value


def _is_small(value: Any) -> bool:
    if type(value) is not Tensor or not memory.is_plain(value) or value.is_nested:
        return False
    is_exact = value.dtype in _DTYPES and value.device.type == cuda.TYPE
    return is_exact and 0 < value.untyped_storage().nbytes() <= MOST_BYTES
