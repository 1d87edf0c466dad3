"""The nodes by which autograd adds to parameters' gradients, for gradients that we write ourselves.

An accumulator that is handed None still runs its hooks, which is how DDP learns of a gradient. But
it runs on the stream on which it was created, and with None it waits for no other.
"""

from __future__ import annotations

import functools
import threading
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor, nn

from .._compat import cuda, node_hooks, torch_private
from .._core.memory import is_plain


class Reaching(torch.autograd.Function):
    """Has the accumulators of some parameters run, with nothing to add. DDP hooks into those."""

    @staticmethod
    def forward(ctx: Any, *parameters: Tensor) -> Tensor:
        return torch.empty((), device=parameters[0].device)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[None, ...]:
        return (None,) * len(ctx.needs_input_grad)


class Accumulators:
    """Keeps some accumulators alive, and finds out in their next backward where they run."""

    def __init__(self, nodes: Iterable[Any], device: int) -> None:
        self.nodes = [node for node in nodes if node is not None]
        # Operators need the GIL to reach one that only Python holds. See `with_accumulators`.
        leaves = [node.variable for node in self.nodes if torch_private.is_accumulator(node)]
        with torch.enable_grad():
            self._edges = leaves and torch_private.direct_apply(Reaching)(*leaves).grad_fn
        #: By their handles, the streams of those that anything may be waiting for.
        self.streams: dict[int, torch.cuda.Stream] = {}
        self._registered = -1
        awaited = {*filter(node_hooks.may_have, self.nodes), *self.nodes[-1:]}
        self._unseen: dict[int, Any] = {}
        for number, node in enumerate(awaited):
            note = functools.partial(_note_stream, self.streams, self._unseen, number, device)
            with torch_private.uncounted_hooks():
                self._unseen[number] = node.register_prehook(note)

    def all_run_on(self, raw_stream: int) -> bool:
        return not self._unseen and len(self.streams) == 1 and raw_stream in self.streams

    def have_hooks(self) -> bool:
        """Say whether any has a hook in Python, which must be shown the gradient."""
        if (registered := torch_private.hooks_registered()) != self._registered:
            if any(map(users_hooks, self.nodes)):
                return True
            self._registered = registered
        return False


def with_accumulators(leaves: Iterable[Tensor]) -> list[Tensor]:
    """Return views that keep the leaves' accumulators alive, if there are other threads.

    A Python function's ``apply`` locks each leaf while it holds the GIL. Another thread's operator
    that is making the leaf's accumulator has that lock and wants the GIL, and both wait for ever.
    """
    if threading.active_count() == 1:
        return []
    return [leaf.view_as(leaf) for leaf in leaves if type(leaf) is nn.Parameter and is_plain(leaf)]


def users_hooks(node: Any) -> list[Any]:
    hooks = node_hooks.on_accumulator(node)
    return [hook for hook in hooks if getattr(hook, "func", None) is not _note_stream]


def _note_stream(
    streams: dict[int, Any], unseen: dict[int, Any], number: int, device: int, *_: Any
) -> None:
    streams[cuda.raw_stream(device)] = torch.cuda.current_stream(device)
    unseen.pop(number).remove()
