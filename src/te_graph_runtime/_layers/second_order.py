"""Show a call's outputs the part of a second-order gradient that goes through them.

With ``create_graph=True``, a gradient is computed from the tensors of a recomputation. Among those
are twins of the call's outputs, where eager has the outputs themselves. So what a later backward
brings to a twin is sent on to the output, and only from there to the inputs.
"""

from __future__ import annotations

import functools
import weakref
from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import BackwardCFunction
from torch.autograd.graph import GradientEdge

from .._compat import torch_private
from .._core.autograd_graph import node_of, nodes_behind
from .eager_graph import EagerGraph, Grads

#: Up to this many gradients get a node each, so that a backward from one reaches no other.
FEW = 8


class Outputs:
    """Those that one call has returned with a history. It keeps none of them alive."""

    def __init__(self, outputs: Sequence[Tensor]) -> None:
        ours = {i: t for i, t in enumerate(outputs) if isinstance(t.grad_fn, BackwardCFunction)}
        self._tensors = {index: weakref.ref(each) for index, each in ours.items()}
        #: By the index of each: its node, and its place there.
        self.places: dict[int, tuple[Callable[[], Any], int]] = {
            index: (weakref.ref(each.grad_fn), each.output_nr) for index, each in ours.items()
        }

    def alive(self) -> dict[int, Tensor]:
        """Return those that still exist as the call has returned them."""
        found = ((i, tensor(), self.places[i][0]()) for i, tensor in self._tensors.items())
        return {i: t for i, t, node in found if t is not None and node and node_of(t) is node}

    def get(self, index: int) -> Tensor | None:
        return self._tensors[index]() if index in self._tensors else None


def note_move(old: Tensor, new: Tensor) -> None:
    """The contents of a tensor have been moved to another object. If it is an output, that object
    is the one to watch."""
    outputs = getattr(getattr(node_of(new), "call", None), "outputs", None)
    if type(outputs) is Outputs:
        outputs._tensors |= {i: weakref.ref(new) for i, t in outputs._tensors.items() if t() is old}


class Twins:
    """The outputs of a recomputation through which a further gradient flows."""

    def __init__(self, graph: EagerGraph, outputs: Outputs) -> None:
        self.outputs, self._graph = outputs, weakref.ref(graph)
        #: By a backward and the index of an output, what a `_Tied` has sent there.
        self.sent: dict[tuple[int, int], list[Tensor]] = defaultdict(list)
        with torch_private.uncounted_hooks():
            for index in outputs.places:
                if (node := (twin := graph.roots[index]).grad_fn) is not None:
                    node.register_prehook(functools.partial(self._arrive, index, twin.output_nr))

    def _arrive(self, index: int, position: int, grads: Grads) -> Grads | None:
        graph, (node, place) = self._graph(), self.outputs.places[index]
        if (grad := grads[position]) is None or (graph is not None and graph.is_running):
            return None
        if sent := self.sent.pop((torch_private.backward_id(), index), None):
            grad = functools.reduce(torch.sub, sent, grad)
        elif node() is not None:  # This runs the output's hooks, and nothing else.
            edge, is_recorded = GradientEdge(node(), place), torch.is_grad_enabled()
            (grad,) = torch.autograd.grad([edge], [edge], [grad], True, is_recorded)
        return *grads[:position], grad, *grads[position + 1 :]


def tied(graph: EagerGraph, grads: Grads) -> Grads:
    """Return gradients that a graph has given, with edges to the outputs that they depend on."""
    flowing = {id(grad): grad for grad in grads if grad is not None and grad.requires_grad}
    outputs, found = graph.twins.outputs.alive(), dict[int, Tensor]()
    groups = [[each] for each in flowing.values()] if len(flowing) <= FEW else [[*flowing.values()]]
    for group in groups if outputs else ():
        behind = set(nodes_behind(group))
        if indices := [index for index in outputs if graph.roots[index].grad_fn in behind]:
            results = _Tied.apply((graph, indices), *group, *map(outputs.get, indices))  # type: ignore[no-untyped-call]
            found |= zip(map(id, group), results, strict=True)
    return [found.get(id(grad), grad) for grad in grads]


class _Tied(torch.autograd.Function):
    """Its tensors are some gradients, and then the outputs whose indices end the `details`."""

    @staticmethod
    def forward(ctx: Any, details: tuple[Any, ...], *tensors: Tensor) -> Any:
        ctx.details, ctx.materialize_grads = details, False
        return tuple(each.detach() for each in tensors[: -len(details[-1])])

    @staticmethod
    def backward(ctx: Any, *grads: Tensor | None) -> Any:
        graph, indices = ctx.details
        pairs = zip(ctx.next_functions, grads, strict=False)
        given = {GradientEdge(*edge): grad for edge, grad in pairs if grad is not None}
        if graph.is_tracing_twins or not given:  # What lies behind this node is its own to send.
            return (None,) * (1 + len(grads) + len(indices))
        parts = tied(graph, graph.at_twins(given, indices))
        for index, part in zip(indices, parts, strict=True):
            if part is not None and torch_private.is_wanted(graph.roots[index].grad_fn):
                graph.twins.sent[torch_private.backward_id(), index].append(part)
        return None, *grads, *parts
