"""The autograd node of a replay."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor

from .._compat import torch_private
from .context import GraphState, ReplayContext

#: How many arguments of `ReplayFunction` come before the tensors.
LEADING_ARGUMENTS = 3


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
        return ctx.call.handle.route.run(ctx, ctx.call, grads)


apply: Callable[..., tuple[Tensor, ...]] = torch_private.direct_apply(ReplayFunction)
Node: Any = torch_private.direct_node_type(ReplayFunction)


def is_from_inference_graph(tensor: Tensor) -> bool:
    node: Any = tensor.grad_fn
    return type(node) is Node and node.call.handle.state is GraphState.INFERENCE
