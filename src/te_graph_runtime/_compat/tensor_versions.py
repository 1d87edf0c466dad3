"""Read the versions of many tensors in one step.

Every replay compares those of a layer's parameters twice. Asking each tensor would add a tenth to
its time on the host, so the counters are read where they lie, if this torch shows where that is.
"""

from __future__ import annotations

import ctypes
import functools
import operator
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from . import host_memory
from .torch_private import bump_versions, version_of


def reader(tensors: Sequence[Tensor]) -> Callable[[], tuple[int, ...]]:
    """Return a function that gives the tensors' versions, and that keeps their counters alive."""
    if len(tensors) > 1 and (layout := _layout()) is not None:
        if all(type(each) in (Tensor, torch.nn.Parameter) for each in tensors):
            counters = [_words(each._cdata)[layout[0]] for each in tensors]
            if all(0 < counter < host_memory.HIGHEST_ADDRESS - 64 for counter in counters):
                pick = operator.itemgetter(*(each // 4 + layout[1] - 1 for each in counters))
                read = functools.partial(pick, _all_memory())
                vars(read)["owners"] = [each.detach() for each in tensors]
                return read
    return (lambda: tuple(map(version_of, tensors))) if tensors else tuple


def _words(address: int) -> Sequence[int]:
    return host_memory.words(address, 12)


@functools.cache
def _all_memory() -> memoryview:
    """Its item i is the 32-bit number at the address 4 * (i + 1)."""
    return host_memory.after(4).cast("I")


@functools.cache
def _layout() -> tuple[int, int] | None:
    """Return which word of a tensor points to its counter, and which number there is the version.

    ``detach()`` shares the counter and ``data`` does not, which shows the word before it is used.
    """
    with torch.inference_mode(False):
        tensor = torch.empty(1, device="cpu")
        others = tensor.detach(), tensor.data
    own, shared, other = (_words(each._cdata) for each in (tensor, *others))
    found = [at for at, word in enumerate(own) if word == shared[at] != other[at] and word >> 16]
    if len(found) != 1 or host_memory.WORD != 8:
        return None
    numbers = (ctypes.c_uint32 * 6).from_address(own[found[0]])
    for _ in range(11):
        bump_versions((tensor,))
    places = [at for at, number in enumerate(numbers) if number == version_of(tensor)]
    return (found[0], places[0]) if len(places) == 1 else None
