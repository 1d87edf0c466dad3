"""Outputs from which the forward computed other outputs, such as hidden states.

In eager, the gradient of such an output includes what flows back from those others. Here that part
stays inside the backward graph. The parameters get it all the same, but a hook on the output or its
retained ``.grad`` would miss it, so the backward refuses those.
"""

from __future__ import annotations

import weakref
from collections.abc import Collection, Mapping, Sequence
from typing import Any

from torch import Tensor

from .._compat import torch_private
from ..errors import ReplayError

# Their hooks only tell them that the backward has come this far.
_FRAMEWORKS = ("torch.", "megatron.", "transformer_engine.", "deepspeed.")


class InnerOutputs:
    """Watches those of one call, without keeping them alive."""

    def __init__(self, feeds: Mapping[int, Collection[int]], outputs: Sequence[Tensor]) -> None:
        """`feeds` has, by the index of an output, the indices of those computed from it."""
        self._watched = [
            (fed, weakref.ref(outputs[index]), torch_private.tensor_hook_table(outputs[index]))
            for index, fed in feeds.items()
        ]

    def check(self, name: str, grads: Sequence[Tensor | None]) -> None:
        for fed, reference, hooks in self._watched:
            is_retained = (output := reference()) is not None and output.retains_grad
            is_observed = is_retained or (hooks and any(map(_is_users, hooks.values())))
            if is_observed and any(grads[index] is not None for index in fed):
                raise ReplayError(
                    f"{name} computes some of its outputs from another, whose hook or retain_grad()"
                    " would miss that part of its gradient. Run that forward eagerly, inside"
                    " `with graphs.disabled():` or `with module.forward.disabled():`."
                )


def _is_users(hook: Any) -> bool:
    function = getattr(hook, "func", hook)  # Of a partial.
    return not str(getattr(function, "__module__", "")).startswith(_FRAMEWORKS)
