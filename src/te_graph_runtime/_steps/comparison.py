"""Compare the numbers of a launch that is undone with those of an eager step."""

from __future__ import annotations

import math
import numbers
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn

from .._compat import cuda, torch_private
from .._core import memory, threads, trees
from .._tracing import generators
from .arguments import StepCall
from .replay import StepGraph

#: The part of a norm, and of the largest of its sort, that rounding may explain.
TOLERANCE, FLOOR = 0.05, 0.01

#: By sort, such as "gradient": the norm of each tensor, or a number itself.
Norms = dict[str, dict[Any, float]]


@threads.exclusively()
def rehearsed(graph: StepGraph, call: StepCall) -> Norms | None:
    """Launch the graph and undo that, if that can be undone."""
    if graph.state is None:
        return None
    modules = graph.survey.behaviour.modules
    if any(isinstance(each, nn.RNNBase) and each.dropout for each in modules):
        return None  # cuDNN's generator cannot be set back.
    graph.prepare(call.tensors)
    state = [memory.bytes_of(storage) for storage in graph.state]
    try:
        saved = memory.joint_copy(state)
    except torch.OutOfMemoryError:
        return None
    rewinders = list(map(generators.rewinder, (cuda.default_generator(), *graph.generators)))
    try:
        graph.parts[0].brancher.launch_serially()
        return _norms(graph, graph.gradients.after_a_launch(), graph.realized(graph.result))
    finally:
        if state:
            torch_private.foreach_copy(state, saved)
        for rewind in rewinders:
            rewind()


def of_an_eager_step(graph: StepGraph, result: Any) -> Norms:
    gradients = {id(p): p.grad for p in graph.survey.leaves if p.grad is not None}
    return _norms(graph, gradients, result)


def _norms(graph: StepGraph, gradients: dict[int, Tensor], result: Any) -> Norms:
    updated = {id(tensor): tensor for tensor in graph.written_tensors}
    norms = {"gradient": _norms_of(gradients), "tensor that it updates": _norms_of(updated)}
    for index, value in enumerate(_numbers_in(result)):
        is_tensor = isinstance(value, Tensor)
        norms[f"result {index}"] = _norms_of({0: value}) if is_tensor else {0: float(value)}
    return norms


def _numbers_in(value: Any) -> Iterator[Any]:
    if isinstance(value, (Tensor, numbers.Real)):
        yield value
    for child in (trees.split(value) or (None, ()))[1]:
        yield from _numbers_in(child)


def _norms_of(tensors: dict[int, Tensor]) -> dict[Any, float]:
    found: dict[Any, float] = {}
    alike: dict[Any, dict[int, Tensor]] = {}
    for key, tensor in tensors.items():
        if memory.is_plain(tensor) and tensor.is_floating_point() and tensor.dtype.itemsize > 1:
            alike.setdefault((tensor.dtype, tensor.device), {})[key] = tensor
    with torch.no_grad():
        for (dtype, _), group in alike.items():
            wide = torch.promote_types(dtype, torch.float32)
            norms = torch_private.foreach_norm(list(group.values()), 2, wide)
            found.update(zip(group, torch.stack(norms).tolist(), strict=True))
    return found


def difference(replayed: Norms, eager: Norms) -> str | None:
    for sort in replayed.keys() & eager.keys():
        largest = max(filter(math.isfinite, map(abs, eager[sort].values())), default=0)
        for key in replayed[sort].keys() & eager[sort].keys():
            ours, theirs = replayed[sort][key], eager[sort][key]
            slack = TOLERANCE * max(abs(theirs), FLOOR * largest) + 1e-6 * sort.startswith("result")
            if math.isfinite(theirs) and not abs(ours - theirs) <= slack:
                return (
                    f"a replay's {sort} has the norm {ours:.6g} and eager's {theirs:.6g}, as when a"
                    " kernel has escaped the capture"
                )
    return None
