"""Which calls of autograd may be put off: those that run nothing but torch's own derivatives."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from .._compat import node_hooks, torch_private
from .._core import trees
from .._graphs import accumulators
from .entries import Effect
from .pending import Pending

FUNCTIONS = Tensor.backward, torch.autograd.backward, torch.autograd.grad


def roots_of(args: Sequence[Any]) -> Sequence[Any]:
    return args[0] if type(args[0]) in (tuple, list) else args[:1]  # type: ignore[no-any-return]


def stays_inside(
    pending: Pending,
    function: Any,
    args: Sequence[Any],
    kwargs: Mapping[str, Any],
    reducers: Sequence[nn.Module],
) -> bool:
    """Say whether a call goes through no history but that of the pending calls, and will not raise
    for its arguments. The hooks of these DDP modules will be part of it."""
    entry, roots = pending.entry, roots_of(args)
    if entry.joins_a_history or not (roots and all(map(pending.is_a_placeholder, roots))):
        return False
    refs = [pending.refs[id(root)] for root in roots]
    if not all(entry.form_of(ref, pending.externals).requires_grad for ref in refs):
        return False
    if function is not torch.autograd.grad:
        given = kwargs.get("gradient" if function is Tensor.backward else "grad_tensors")
        if kwargs.get("create_graph") or (given is None and any(t.numel() != 1 for t in roots)):
            return False
        if any(map(pending.is_a_placeholder, trees.all_tensors(kwargs.get("inputs")))):
            return False
    if entry.effect is Effect.BACKWARD and not entry.spent.isdisjoint(refs):
        return False
    return _sees_no_hooks(pending, reducers)


def _sees_no_hooks(pending: Pending, reducers: Sequence[nn.Module]) -> bool:
    """The place on the tape fixes the parameters, but no other leaves."""
    entry, registered = pending.entry, (torch_private.hooks_registered(), *map(id, reducers))
    if entry.hooks_registered == registered:
        return True
    leaves = [each for each in pending.externals if each.requires_grad and each.is_leaf]
    reduced = {id(each) for module in reducers for each in module.parameters()}
    if any(_has_hooks(each, id(each) in reduced) for each in leaves):
        return False
    if all(type(each) is nn.Parameter for each in leaves):
        entry.hooks_registered = registered
    return True


def _has_hooks(leaf: Tensor, is_reduced: bool) -> bool:
    if torch_private.hooks_on(leaf) or torch_private.base_of(leaf) is not leaf:
        return True
    with torch.enable_grad():
        node = node_hooks.accumulator_of(leaf)
    return (node_hooks.may_have(node) and not is_reduced) or bool(accumulators.users_hooks(node))
