"""Outputs from which the forward computed other outputs, such as hidden states.

In eager, the gradient of such an *inner* output includes what flows back from those others. In a
backward graph that part stays inside. So each output that was computed from others gets a node of
its own, with an edge to each of them::

    x --> replay --> hidden ---------+
                 +-> (raw logits) --> Fed --> logits

Mostly that node sends nothing along those edges. If a hook, ``retain_grad()`` or
``torch.autograd.grad`` may look at an inner output, it sends eager's part, which it gets from a
recomputation. See Note [Recomputation].
"""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from .._compat import node_hooks, torch_private
from . import absent_gradients
from .second_order import Outputs

# Their hooks only tell them that the backward has come this far.
_FRAMEWORKS = ("torch.distributed.", "megatron.", "transformer_engine.", "deepspeed.")


class InnerOutputs:
    """Watches those of one call with several outputs."""

    def __init__(self, sources: Mapping[int, Sequence[int]]) -> None:
        """`sources` has, by the index of an output, those that it was directly computed from."""
        self.sources, self._registered = sources, torch_private.hooks_registered()
        self._inner = {index for inner in sources.values() for index in inner}
        #: By the index of each, its hooks, which outlive it.
        self._hooks: dict[int, Mapping[int, Any]] = {}
        #: The backward in which they were last asked about, and whether any was observed in it.
        self._backward, self._are_observed = -1, False

    def joined(self, call: Any, raw: Sequence[Tensor]) -> tuple[Tensor, ...]:
        """Return the call's outputs, each with edges to those that it was computed from."""
        outputs = list(raw)
        for index, output in enumerate(raw if call.handle.route.watches_outputs else ()):
            if output.requires_grad and index not in self.sources:  # It shows when it is dropped.
                outputs[index] = _apply(call, index, output)
        for index, inner in self.sources.items():
            outputs[index] = _apply(call, index, raw[index], *map(outputs.__getitem__, inner))
        flowing = ((index, each) for index, each in enumerate(outputs) if each.requires_grad)
        for index, output in flowing:
            if index in self._inner or index not in self.sources:
                table = absent_gradients.hook_table(output)
                if index in self._inner:
                    self._hooks[index] = table
        self._outputs = call.outputs = Outputs(outputs)
        return tuple(outputs)

    def are_observed(self, edges: Sequence[Any]) -> bool:
        """Say whether the running backward may show anyone the gradient of an inner output. The
        first answer holds for all of it. `edges` lead to some of their nodes."""
        if self._backward != (backward := torch_private.backward_id()):
            self._backward, self._are_observed = backward, self._look(edges)
        return self._are_observed

    def totals(self) -> Sequence[int]:
        """Return the outputs that the running backward has sent their whole gradient."""
        is_exact = self._are_observed and self._backward == torch_private.backward_id()
        return list(self._hooks) if is_exact else ()

    def _look(self, edges: Sequence[Any]) -> bool:
        may_be_asked = not torch_private.accumulates_everywhere()
        for index, hooks in self._hooks.items():
            output = self._outputs.get(index)
            if output is not None and (may_be_asked or output.retains_grad):
                return True
            if hooks and any(map(_is_users, hooks.values())):
                return True
        if self._registered == torch_private.hooks_registered():
            return False
        nodes, pending = set(), [node for node, _ in edges]
        while pending:
            if (node := pending.pop()) not in nodes:
                nodes.add(node)
                pending += [e for e, _ in node.next_functions] if isinstance(node, _Node) else ()
        return any(_is_users(hook) for node in nodes for hook in node_hooks.on(node))


class _Fed(torch.autograd.Function):
    """An output that was computed from inner ones, or that can have a backward of its own."""

    @staticmethod
    def forward(ctx: Any, call: Any, index: int, raw: Tensor, *inner: Tensor) -> Tensor:
        ctx.call, ctx.index, ctx.materialize_grads = call, index, False
        if call.handle.route.watches_outputs:
            ctx.watch = _Watch(call, index)
        return raw.detach()

    @staticmethod
    def backward(ctx: Any, grad: Tensor | None) -> Any:
        call, inner = ctx.call, ctx.call.inner_outputs.sources.get(ctx.index, ())
        if grad is None or not inner or not call.inner_outputs.are_observed(ctx.next_functions):
            return None, None, grad, *[None] * len(inner)
        return None, None, grad, *call.handle.route.passed_back(call, ctx.index, grad, inner)


class _Watch:
    """Dies with the node of one output."""

    def __init__(self, call: Any, index: int) -> None:
        self._call, self._index = call, index

    def __del__(self) -> None:
        self._call.handle.route.note_dead(self._call, self._index)


_apply: Callable[..., Tensor] = torch_private.direct_apply(_Fed)
_Node: Any = torch_private.direct_node_type(_Fed)


def _is_users(hook: Any) -> bool:
    hook = absent_gradients.unwrapped(hook)
    function = getattr(hook, "func", hook)  # Of a partial.
    return not str(getattr(function, "__module__", "")).startswith(_FRAMEWORKS)
