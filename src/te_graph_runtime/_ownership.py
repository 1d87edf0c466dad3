"""Which gradients must be copied out of a graph's buffers before autograd may keep them."""

from __future__ import annotations

import itertools
from collections.abc import Sequence

from torch import Tensor

Grads = Sequence[Tensor | None]


def parameter_slots(grads: Grads, parameters: Sequence[Tensor], clone: bool) -> tuple[bool, ...]:
    """Mark the gradients to copy. Those of `parameters` come last in `grads`.

    A delayed-wgrad module marks with ``skip_backward_post_hook`` the parameters whose gradients
    it looks after itself.
    """
    marks = (clone and not getattr(p, "skip_backward_post_hook", False) for p in parameters)
    return (False,) * (len(grads) - len(parameters)) + tuple(marks)


def handed_over(grads: Grads, owned: Sequence[bool]) -> tuple[Tensor | None, ...]:
    """Copy the gradients that `owned`, which may end early, marks. Only the series without
    ``fast_replay`` calls this."""
    return tuple(
        grad if grad is None else grad.clone() if own else grad.detach()
        for grad, own in itertools.zip_longest(grads, owned)
    )


def is_placeholder(parameter: Tensor) -> bool:
    """Say whether the real gradient went to ``main_grad``, leaving a dummy for autograd."""
    return (
        getattr(parameter, "grad_added_to_main_grad", False)
        and hasattr(parameter, "main_grad")
        and not getattr(parameter, "zero_out_wgrad", False)
    )
