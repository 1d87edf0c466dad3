"""Show a call's outputs the part of a second-order gradient that goes through them.

With ``create_graph=True``, a gradient is computed from the tensors of a recomputation. Among those
are twins of the call's outputs, where eager has the outputs themselves. So what a later backward
brings to a twin is sent on to the output, and only from there to the inputs.
"""

from __future__ import annotations

import functools
import weakref
from collections import defaultdict
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor
from torch.autograd.graph import GradientEdge

from .._compat import torch_private
from .eager_graph import EagerGraph, Grads

#: By the index of an output: its node, and its place there.
Places = Mapping[int, tuple[Callable[[], Any], int]]


class Twins:
    """The outputs of a recomputation through which a further gradient flows."""

    def __init__(self, graph: EagerGraph, places: Places) -> None:
        self._places, self._graph = places, weakref.ref(graph)
        #: By a backward and the index of an output, what a `_Tied` has sent there.
        self.sent: dict[tuple[int, int], list[Tensor]] = defaultdict(list)
        with torch_private.uncounted_hooks():
            for index in places:
                if (node := (twin := graph.roots[index]).grad_fn) is not None:
                    node.register_prehook(functools.partial(self._arrive, index, twin.output_nr))

    def _arrive(self, index: int, position: int, grads: Grads) -> Grads | None:
        graph, (node, place) = self._graph(), self._places[index]
        if (grad := grads[position]) is None or (graph is not None and graph.is_running):
            return None
        if sent := self.sent.pop((torch_private.backward_id(), index), None):
            grad = functools.reduce(torch.sub, sent, grad)
        elif node() is not None:  # This runs the output's hooks, and nothing else.
            edge, is_recorded = GradientEdge(node(), place), torch.is_grad_enabled()
            (grad,) = torch.autograd.grad([edge], [edge], [grad], True, is_recorded)
        return *grads[:position], grad, *grads[position + 1 :]


def tied(graph: EagerGraph, grads: Grads, alive: Callable[[], Mapping[int, Tensor]]) -> Grads:
    """Return gradients that a graph has given, with edges to the outputs that are `alive`."""
    flowing = {id(grad): grad for grad in grads if grad is not None and grad.requires_grad}
    outputs = {index: each for index, each in alive().items() if graph.roots[index].requires_grad}
    if not (flowing and outputs):
        return grads
    results = _Tied.apply((graph, alive, [*outputs]), *flowing.values(), *outputs.values())  # type: ignore[no-untyped-call]
    by_id = dict(zip(flowing, results, strict=True))
    return [by_id.get(id(grad), grad) for grad in grads]


class _Tied(torch.autograd.Function):
    """Its tensors are some gradients, and then the outputs whose indices end the `details`."""

    @staticmethod
    def forward(ctx: Any, details: tuple[Any, ...], *tensors: Tensor) -> Any:
        ctx.details, ctx.materialize_grads = details, False
        return tuple(each.detach() for each in tensors[: -len(details[-1])])

    @staticmethod
    def backward(ctx: Any, *grads: Tensor | None) -> Any:
        graph, alive, indices = ctx.details
        pairs = zip(ctx.next_functions, grads, strict=False)
        given = {GradientEdge(*edge): grad for edge, grad in pairs if grad is not None}
        if graph.is_tracing_twins or not given:  # What lies behind this node is its own to send.
            return (None,) * (1 + len(grads) + len(indices))
        parts = tied(graph, graph.at_twins(given, indices), alive)
        for index, part in zip(indices, parts, strict=True):
            if part is not None and torch_private.is_wanted(graph.roots[index].grad_fn):
                graph.twins.sent[torch_private.backward_id(), index].append(part)
        return None, *grads, *parts
