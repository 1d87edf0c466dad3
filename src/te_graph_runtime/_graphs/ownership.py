"""Which gradients must be copied out of a graph's buffers before autograd may keep them.

Note [Gradient ownership]
~~~~~~~~~~~~~~~~~~~~~~~~~
A backward graph writes its gradients to the same *static* buffers on every replay. Autograd keeps
a tensor that it is handed: the first gradient of a parameter becomes its ``.grad``, uncopied. If
that were the static buffer, two microbatches with the gradients g1 and g2 would go like this::

    replay 1    buffer = g1    .grad = buffer     .grad holds g1
    replay 2    buffer = g2    .grad += buffer    .grad holds 2 * g2, and eager has g1 + g2

So whatever leaves a backward belongs to the caller, in one of three ways:

- *Owned*, the default. The graph packs the small gradients into one buffer, the replay copies
  that with one kernel, and views of the copy become the gradients (`PackedGradients`). Where no
  hook can tell, we put them into ``.grad`` ourselves and hand autograd None, and the same views
  serve again once nothing refers to them (`GradientRoutes`). Under Megatron-Core's DDP they are
  added to ``main_grad`` instead (`MainGradients`).
- *Lent*, with ``direct_param_grads``. The buffers themselves become ``.grad``, and the pool notes
  the loan. Before replay 2 could overwrite them, a parameter that still has one gets a copy. After
  ``zero_grad()`` none has, so nothing is ever copied (`DirectGradients`, `Loans`).
- *Shared*, for the gradient between two graphs, which no caller sees. See Note [Chaining].

The exceptions are *aliased*, handed out as they are: a placeholder for a gradient that went to
``main_grad``, a delayed wgrad's parameter, and all with ``clone_param_grads_on_return=False``.
"""

from __future__ import annotations

import itertools
from collections.abc import Sequence

from torch import Tensor

from .._compat import megatron

Grads = Sequence[Tensor | None]


def parameter_slots(grads: Grads, parameters: Sequence[Tensor], clone: bool) -> tuple[bool, ...]:
    """Mark the gradients to copy. Those of `parameters` come last in `grads`."""
    marks = (clone and not megatron.has_delayed_wgrad(p) for p in parameters)
    return (False,) * (len(grads) - len(parameters)) + tuple(marks)


def handed_over(grads: Grads, owned: Sequence[bool]) -> tuple[Tensor | None, ...]:
    """Copy the gradients that `owned`, which may end early, marks. Only the series without
    ``fast_replay`` calls this."""
    return tuple(
        grad if grad is None else grad.clone() if own else grad.detach()
        for grad, own in itertools.zip_longest(grads, owned)
    )
