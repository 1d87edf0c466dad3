"""Read the process's own memory, where asking each of many objects would take too long."""

from __future__ import annotations

import ctypes
from collections.abc import Sequence

import torch

from . import modes

WORD, HIGHEST_ADDRESS = ctypes.sizeof(ctypes.c_size_t), 1 << 48


def words(address: int, count: int) -> list[int]:
    return (ctypes.c_size_t * count).from_address(address)[:]


def word(address: int, position: int) -> int:
    return ctypes.c_size_t.from_address(address + WORD * position).value


def after(start: int) -> memoryview:
    """Return all bytes from an address on. Only those that are mapped may be read."""
    return memoryview((ctypes.c_char * HIGHEST_ADDRESS).from_address(start)).cast("B")


_MEMORY = after(WORD)


def _gather(indices: torch.Tensor, target: torch.Tensor) -> None:
    """Index i is for the address 8 * (i + 1). No tensor over all memory may last, as a program that
    lists its tensors would print it."""
    torch.index_select(torch.frombuffer(_MEMORY, dtype=torch.int64), 0, indices, out=target)


#: The addresses of some objects, and the positions of the words to watch in each.
Fields = tuple[Sequence[int], Sequence[int]]


class WordWatch:
    """Says with a few gathers whether thousands of words are still as they are now."""

    def __init__(self, *levels: Sequence[Fields]) -> None:
        """The objects of the first level must outlive it. Those of each further one must live for
        as long as the words of the earlier ones stay the same."""
        self._levels: list[tuple[torch.Tensor, torch.Tensor, bytearray, bytes]] = []
        with modes.untraced(), torch.inference_mode(False):
            for fields in levels:
                indices = torch.cat([_indices(*each) for each in fields])
                now = bytearray(WORD * len(indices))
                target = torch.frombuffer(now, dtype=torch.int64)
                _gather(indices, target)
                self._levels.append((indices, target, now, bytes(now)))

    def holds(self) -> bool:
        if modes.is_intercepted():
            return modes.run_untraced(self._holds, (), {})  # type: ignore[no-any-return]
        return self._holds()

    def renew(self) -> bool:
        """Do as `holds` does, and from now on expect the words as they are. It needs one level."""
        if not (has_held := self.holds()):
            ((indices, target, now, _),) = self._levels
            self._levels = [(indices, target, now, bytes(now))]
        return has_held

    def _holds(self) -> bool:
        with modes.without_torch_function():
            for indices, target, now, expected in self._levels:
                _gather(indices, target)
                if now != expected:
                    return False
        return True


def _indices(addresses: Sequence[int], positions: Sequence[int]) -> torch.Tensor:
    starts, offsets = (
        torch.tensor(each, dtype=torch.int64, device="cpu") for each in (addresses, positions)
    )
    return (starts[:, None] // WORD - 1 + offsets).flatten()
