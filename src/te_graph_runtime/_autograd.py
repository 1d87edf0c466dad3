"""The autograd node of a replay."""

from __future__ import annotations

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from . import _torch
from .errors import ReplayError

if TYPE_CHECKING:
    from ._replay import Replay


class Call:
    """One replayed forward. It lives as long as its autograd node, or while a wgrad is due."""

    #: Whether a backward or wgrad has yet to read what this call left in the pool.
    is_owed_a_pass = True
    overwritten_by: str | None = None
    #: The call that this one repeats for a checkpoint.
    repeats: Call | None = None
    is_recomputation = False
    is_direct = False
    updates_scales = False
    #: Whether a later graph has already written into this one's gradient buffers.
    has_received = False
    rng_position = (0, 0)
    #: The sum of the versions, at the forward, of what the backward reads.
    versions = 0
    #: For inputs that are another replay's output: that call, the output's index and the tensor.
    sources: Mapping[int, tuple[Call, int, Tensor]] = {}
    stream = event = None

    def __init__(self, replay: Replay, name: str) -> None:
        self.replay, self.name = replay, name

    def overwritten(self) -> ReplayError:
        return ReplayError(
            f"{self.name}: {self.overwritten_by}, which shares its memory pool, ran out of the"
            " captured order and may have overwritten what this pass reads. Keep to that order, or"
            " capture the modules in separate calls."
        )


class Graphed(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, call: Call, kwargs: Mapping[str, Any], *tensors: Tensor) -> Any:
        ctx.call, ctx.materialize_grads = call, False
        return call.replay.forward_in_node(ctx, call, kwargs, tensors)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor | None) -> Any:
        call = ctx.call
        return call.replay.backward(call, grads, ctx.needs_input_grad)


apply = _torch.direct_apply(Graphed)
Node: Any = _torch.direct_node_type(Graphed)


def is_from_inference_graph(tensor: Tensor) -> bool:
    node: Any = tensor.grad_fn
    return type(node) is Node and node.call.replay.is_for_inference
