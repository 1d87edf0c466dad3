"""Change a number that a captured kernel got by value, with no new capture.

Note [Kernel scalars]
~~~~~~~~~~~~~~~~~~~~~
``p.add_(grad, alpha=-lr)`` bakes the rate into the kernel's parameters. Reading it from a tensor
instead would take other kernels, which round differently. So the operator is captured with a
*placeholder*, a number whose bits occur nowhere else, and those bits show where the number lies::

    captured   add_(grad, alpha=0.2500311)    parameters: ... 0x3e800413 ...
    replay     write({0.2500311: -0.001})     parameters: ... 0xba83126f ...

The kernel is then the very one that an eager call launches, with the very same parameters.
"""

from __future__ import annotations

import ctypes
import itertools
import math
import struct
from collections import defaultdict
from collections.abc import Callable, Collection, Iterator, Mapping

import torch

from . import driver

_numbers = itertools.count(1)


def _single(value: float) -> bytes:
    return bytes(ctypes.c_float(value))


def _double(value: float) -> bytes:
    return struct.pack("d", value)


def _inverse(value: float) -> float:
    return 1 / value if value else math.copysign(math.inf, value)


def _inverse_of_single(value: float) -> bytes:
    return _single(_inverse(ctypes.c_float(value).value))


def _single_of_inverse(value: float) -> bytes:
    return _single(_inverse(value))


#: The forms in which torch hands a scalar to a kernel. It subtracts by adding the negative, and
#: divides by multiplying with the inverse.
_ENCODINGS: tuple[Callable[[float], bytes], ...] = (
    *(_single, _double, _inverse_of_single, _single_of_inverse),
    lambda value: _double(_inverse(value)),
    lambda value: _single(-value),
    lambda value: _double(-value),
)


def are_supported() -> bool:
    return hasattr(torch.cuda.CUDAGraph, "raw_cuda_graph_exec") and driver.is_new_enough()


def new_placeholder() -> float:
    """Return a number whose encodings all differ, and that are odd, unlike an address."""
    while True:
        value = 0.25 + next(_numbers) * math.pi * 1e-7 % 0.125
        forms = [encode(value) for encode in _ENCODINGS]
        singles = (form for form in forms if len(form) == 4 and form != _single_of_inverse(value))
        if len(set(forms)) == len(forms) and all(form[0] % 2 for form in singles):
            return value


class KernelScalars:
    """The places of placeholders in a graph that keeps its nodes. See Note [Kernel scalars]."""

    def __init__(
        self, graph: torch.cuda.CUDAGraph, positions: range, placeholders: Collection[float]
    ) -> None:
        """`positions` are those of the nodes that may have one."""
        self._graph = graph
        self._places: dict[float, list[_Place]] = defaultdict(list)
        nodes = driver.nodes(graph.raw_cuda_graph())[positions.start : positions.stop]
        forms = [(each, encode, encode(each)) for each in placeholders for encode in _ENCODINGS]
        for node in (each for each in nodes if driver.node_type(each) == driver.NodeType.KERNEL):
            kernel = driver.KernelNode(node)
            for placeholder, encode, form in forms:
                if offsets := list(_offsets(kernel.parameters, form)):
                    self._places[placeholder].append((kernel, encode, offsets))
        #: Those that no kernel has in a known form.
        self.missing = set(placeholders) - self._places.keys()

    def write(self, values: Mapping[float, float]) -> None:
        """Put a value in the place of each of these placeholders, for all later launches."""
        changed = set()
        for placeholder, value in values.items():
            for kernel, encode, offsets in self._places[placeholder]:
                form, parameters = encode(value), kernel.parameters
                for offset in offsets:
                    parameters[offset : offset + len(form)] = form
                changed.add(kernel)
        executable = self._graph.raw_cuda_graph_exec() if changed else 0
        for kernel in changed:
            kernel.write_back(executable)


_Place = tuple[driver.KernelNode, Callable[[float], bytes], list[int]]


def _offsets(data: bytearray, form: bytes) -> Iterator[int]:
    offset = -1
    while (offset := data.find(form, offset + 1)) >= 0:
        if not offset % len(form):
            yield offset
