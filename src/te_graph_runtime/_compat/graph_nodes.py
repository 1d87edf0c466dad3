"""Reach a graph that torch captured through cuda.core and cuda.bindings, both optional."""

from __future__ import annotations

import importlib.util
from collections.abc import Iterable
from typing import Any, NamedTuple

import torch

from . import torch_private


class Node(NamedTuple):
    """One node of a CUDA graph: a kernel, a copy or the like."""

    kind: str
    name: str
    #: The positions of the nodes that this one waits for.
    after: tuple[int, ...]


def is_available() -> bool:
    return torch.cuda.is_available() and _is_installed()


def _is_installed() -> bool:
    return all(importlib.util.find_spec(name) for name in ("cuda", "cuda.core", "cuda.bindings"))


def require() -> None:
    if not _is_installed():
        raise ImportError("This needs cuda.core 1.2: pip install 'te-graph-runtime[cuda-core]'")


def driver(function: str, *args: Any) -> Any:
    """Call the CUDA driver, and return its results without the status."""
    from cuda.bindings import driver

    status, *results = getattr(driver, function)(*args)
    if status != driver.CUresult.CUDA_SUCCESS:
        raise RuntimeError(f"{function} failed: {status.name}")
    return results[0] if len(results) == 1 else results


def new_definition() -> Any:
    require()
    from cuda.core import Device
    from cuda.core.graph import GraphDefinition

    Device(torch.cuda.current_device()).set_current()
    return GraphDefinition()


def add_child(parent: Any, child: Any, after: Iterable[Any] = ()) -> Any:
    """Add a copy of a driver graph to a ``GraphDefinition``. ``embed`` refuses foreign graphs."""
    waits = [node.handle for node in after]
    added = driver("cuGraphAddChildGraphNode", parent.handle, waits or None, len(waits), child)
    return next(node for node in parent.nodes() if int(node.handle) == int(added))


def read(graph: torch.cuda.CUDAGraph) -> list[Node]:
    """Return a graph's nodes in the order in which they were captured."""
    definition = add_child(new_definition(), graph.raw_cuda_graph()).child_graph
    nodes = {int(node.handle): node for node in definition.nodes()}
    handles = driver("cuGraphGetNodes", definition.handle, len(nodes))[0] if nodes else []
    positions = {int(handle): position for position, handle in enumerate(handles)}
    found = []
    for node in map(nodes.__getitem__, positions):
        kind = node.type.name.removeprefix("CU_GRAPH_NODE_TYPE_").lower()
        after = tuple(sorted(positions[int(earlier.handle)] for earlier in node.pred))
        found.append(Node(kind, _kernel_name(node) if kind == "kernel" else kind, after))
    return found


def _kernel_name(node: Any) -> str:
    launch = driver("cuGraphKernelNodeGetParams", node.handle)
    if int(launch.func):
        return torch_private.demangle(driver("cuFuncGetName", launch.func).decode())
    return torch_private.demangle(driver("cuKernelGetName", launch.kern).decode())
