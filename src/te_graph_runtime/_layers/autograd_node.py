"""The autograd node of a replay."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor

from .._compat import modes, torch_private
from .._core.autograd_graph import node_of
from .._core.threads import lock
from .context import GraphState, ReplayContext

#: How many arguments of `ReplayFunction` come before the tensors.
LEADING_ARGUMENTS = 3

_acquire, _release, _version_of = lock.acquire, lock.release, torch_private.version_of
_keeps_graph, _records_grad = torch_private.backward_keeps_graph, torch.is_grad_enabled
_is_batched, _in_functorch = modes.is_legacy_batched, modes.in_functorch


class ReplayFunction(torch.autograd.Function):
    """Joins a forward graph and its backward graph to autograd as one node."""

    @staticmethod
    def forward(
        ctx: Any,
        launch: Callable[..., tuple[Tensor, ...]],
        call: ReplayContext,
        kwargs: Mapping[str, Any],
        *tensors: Tensor,
    ) -> Any:
        ctx.call, ctx.materialize_grads = call, False
        return launch(ctx, call, kwargs, tensors)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor | None) -> Any:
        """The first and last backward of a plain call is the hot path, so it is served here."""
        call = ctx.call
        route, backward, grad = call.handle.route, call.handle.backward, grads[0]
        if route.is_plain and backward and grad is not None and _acquire(False):
            try:
                if not (
                    (call.has_replayed or call.has_recomputed or call.is_checkpointed)
                    or (call.overwritten_by or call.freed or route.in_a_row)
                    or (_keeps_graph() or _records_grad() or _is_batched(grad) or _in_functorch())
                    or route.read_versions() != call.lasting_versions
                    or (*map(_version_of, call.saved),) != call.versions
                ):
                    results = backward.run(call, grads, ctx.needs_input_grad)
                    call.has_replayed, call.freed = True, route.outputs
                    call.forget()
                    return results
            finally:
                _release()
        return route.run(ctx, call, grads)


apply: Callable[..., tuple[Tensor, ...]] = torch_private.direct_apply(ReplayFunction)
Node: Any = torch_private.direct_node_type(ReplayFunction)


def is_from_inference_graph(tensor: Tensor) -> bool:
    node = node_of(tensor)
    return type(node) is Node and node.call.handle.state is GraphState.INFERENCE
