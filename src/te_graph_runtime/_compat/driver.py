"""The CUDA driver's calls for reading, rewiring and launching a captured graph.

torch has already loaded the driver, so ctypes reaches it with no further package.
"""

from __future__ import annotations

import ctypes
import enum
import functools
import itertools
from collections.abc import Iterable, Iterator, Sequence
from ctypes import byref, c_size_t, c_uint, c_void_p
from typing import Any, NamedTuple

#: The first driver that tells the size of a kernel's parameters, that of CUDA 12.4.
_OLDEST = 12040
_BUFFER_POINTER, _BUFFER_SIZE = 1, 2
_MEMCPY_PARAMETERS_SIZE = 200
_NON_BLOCKING = 1
#: The kinds of node that NCCL adds beside its kernels.
HOST_AND_EVENT_NODES = 3, 6, 7


class NodeType(enum.IntEnum):
    """The kinds of ``CUgraphNodeType`` that only work on memory."""

    KERNEL, MEMCPY, MEMSET, EMPTY = 0, 1, 2, 5


class Edge(NamedTuple):
    """`end` waits for `start`. `data` is a ``CUgraphEdgeData``, which is 0 for a plain edge."""

    start: int
    end: int
    data: int = 0


class _KernelParameters(ctypes.Structure):
    _fields_ = (
        ("function", c_void_p),
        ("dimensions", c_uint * 7),
        ("parameters", ctypes.POINTER(c_void_p)),
        ("extra", ctypes.POINTER(c_void_p)),
        ("kernel", c_void_p),
        ("context", c_void_p),
    )


@functools.cache
def _library() -> Any:
    return ctypes.CDLL("libcuda.so.1")


def _try(function: str, *args: Any) -> int:
    """Return the status of a call. Each ``int`` is passed as a handle or a size."""
    return int(getattr(_library(), function)(*(c_void_p(a) if type(a) is int else a for a in args)))


def _call(function: str, *args: Any) -> None:
    if status := _try(function, *args):
        raise RuntimeError(f"{function} failed with CUDA error {status}")


def _get(function: str, *args: Any, kind: Any = c_void_p) -> Any:
    """Return what a function writes to its first argument."""
    _call(function, byref(result := kind()), *args)
    return result.value


def _array(values: Sequence[int]) -> Any:
    return (ctypes.c_uint64 * len(values))(*values)


def is_new_enough() -> bool:
    return bool(_get("cuDriverGetVersion", kind=ctypes.c_int) >= _OLDEST)


def new_stream() -> int:
    """Return a stream that does not wait for the default one."""
    return int(_get("cuStreamCreate", _NON_BLOCKING))


def graph_being_captured(stream: int) -> int:
    status, graph = c_uint(), c_void_p()
    _call("cuStreamGetCaptureInfo_v2", stream, byref(status), None, byref(graph), None, None)
    return graph.value or 0


def node_count(graph: int) -> int:
    _call("cuGraphGetNodes", graph, None, byref(count := c_size_t()))
    return count.value


def nodes(graph: int) -> list[int]:
    """Return the nodes in the order in which they were captured."""
    found = _array([0] * (count := node_count(graph)))
    if count:
        _call("cuGraphGetNodes", graph, found, byref(c_size_t(count)))
    return list(found)


def edges(graph: int) -> list[Edge]:
    _call("cuGraphGetEdges_v2", graph, None, None, None, byref(count := c_size_t()))
    columns = [_array([0] * count.value) for _ in Edge._fields]
    if count.value:
        _call("cuGraphGetEdges_v2", graph, *columns, byref(count))
    return list(map(Edge, *columns))


def set_edges(graph: int, wanted: Sequence[Edge]) -> None:
    """Replace all of a graph's edges."""
    for action, changed in (("Remove", edges(graph)), ("Add", wanted)):
        # The driver gives all edges of one call the data of the first.
        for data in sorted({edge.data for edge in changed}, reverse=True):
            alike = [edge for edge in changed if edge.data == data]
            columns = map(_array, zip(*alike, strict=True))
            _call(f"cuGraph{action}Dependencies_v2", graph, *columns, len(alike))


def node_type(node: int) -> int:
    _call("cuGraphNodeGetType", node, byref(kind := c_uint()))
    return kind.value


def kernel_name(node: int) -> str:
    """Return the mangled name."""
    kernel = _kernel(node)
    return _name(kernel.function, kernel.kernel)


def parameter_words(node: int) -> set[int]:
    """Return each aligned 64-bit word of a node's parameters. Its pointers are among them."""
    kind, buffers = node_type(node), []
    if kind == NodeType.KERNEL:
        buffers = list(_parameter_bytes(_kernel(node)))
    elif kind in (NodeType.MEMCPY, NodeType.MEMSET):
        buffer = ctypes.create_string_buffer(_MEMCPY_PARAMETERS_SIZE)
        _call(f"cuGraph{NodeType(kind).name.title()}NodeGetParams", node, buffer)
        buffers = [buffer.raw]
    return set().union(*(memoryview(each[: len(each) // 8 * 8]).cast("Q") for each in buffers))


def allocation_at(address: int) -> int | None:
    """Return the start of the driver's allocation that holds an address, if any does."""
    base = c_void_p()
    return None if _try("cuMemGetAddressRange_v2", byref(base), None, address) else base.value


def _kernel(node: int) -> _KernelParameters:
    _call("cuGraphKernelNodeGetParams_v2", node, byref(kernel := _KernelParameters()))
    return kernel


@functools.cache
def _name(function: int | None, kernel: int | None) -> str:
    getter = "cuFuncGetName" if function else "cuKernelGetName"
    return str(_get(getter, function or kernel, kind=ctypes.c_char_p).decode())


@functools.cache
def _parameter_sizes(function: int | None, kernel: int | None) -> list[int]:
    getter, offset, size = "cuFunc" if function else "cuKernel", c_size_t(), c_size_t()
    sizes = []
    for index in itertools.count():
        if _try(f"{getter}GetParamInfo", function or kernel, index, byref(offset), byref(size)):
            break
        sizes.append(size.value)
    return sizes


def _parameter_bytes(kernel: _KernelParameters) -> Iterator[bytes]:
    if kernel.parameters:
        for index, size in enumerate(_parameter_sizes(kernel.function, kernel.kernel)):
            yield ctypes.string_at(kernel.parameters[index], size)
    elif kernel.extra:
        extra = {kernel.extra[key]: kernel.extra[key + 1] for key in (0, 2)}
        size = c_size_t.from_address(extra[_BUFFER_SIZE]).value
        yield ctypes.string_at(extra[_BUFFER_POINTER], size)


class KernelNode:
    """A copy of a kernel node's `parameters`, which can be changed and written back."""

    def __init__(self, node: int) -> None:
        self._node, self._kernel = c_void_p(node), _kernel(node)
        values = list(_parameter_bytes(self._kernel)) if self._kernel.parameters else []
        padded = [value + bytes(-len(value) % 16) for value in values]
        #: One after the other, each aligned for any scalar.
        self.parameters = bytearray().join(padded)
        self._memory = (ctypes.c_char * len(self.parameters)).from_buffer(self.parameters)
        starts = itertools.accumulate(map(len, padded), initial=ctypes.addressof(self._memory))
        self._pointers = (c_void_p * (len(values) + 1))(*starts)
        self._kernel.parameters = self._pointers

    def write_back(self, executable: int) -> None:
        """Change both the graph and what was instantiated from it. Earlier launches stay."""
        _call("cuGraphKernelNodeSetParams_v2", self._node, byref(self._kernel))
        _call("cuGraphExecKernelNodeSetParams_v2", executable, self._node, byref(self._kernel))


class Executable:
    """A copy of a graph with other edges, ready to launch. It can also time groups of nodes."""

    def __init__(
        self, graph: int, wanted: Iterable[Edge], timed: Sequence[Sequence[int]] = ()
    ) -> None:
        """`timed` are groups of nodes that are to run one after the other, between events."""
        self._events = [_get("cuEventCreate", 0) for _ in range(len(timed) + 1 if timed else 0)]
        clone = _get("cuGraphClone", graph)
        try:
            twins = {node: _get("cuGraphNodeFindInClone", node, clone) for node in nodes(graph)}
            wiring = [Edge(twins[start], twins[end], data) for start, end, data in wanted]
            marks = [_get("cuGraphAddEventRecordNode", clone, None, 0, e) for e in self._events]
            for group, (before, after) in zip(timed, itertools.pairwise(marks), strict=True):
                chain = before, *map(twins.__getitem__, group), after
                wiring += itertools.starmap(Edge, itertools.pairwise(chain))
            set_edges(clone, wiring)
            self._handle = _get("cuGraphInstantiateWithFlags", clone, 0)
        finally:
            _call("cuGraphDestroy", clone)

    def launch(self, stream: int) -> None:
        _call("cuGraphLaunch", self._handle, stream)

    def group_seconds(self) -> list[float]:
        """Return the time of each timed group in the last launch, which must have finished."""
        pairs = itertools.pairwise(self._events)
        return [_get("cuEventElapsedTime", *pair, kind=ctypes.c_float) / 1e3 for pair in pairs]

    def close(self) -> None:
        _call("cuGraphExecDestroy", self._handle)
        for event in self._events:
            _call("cuEventDestroy_v2", event)
