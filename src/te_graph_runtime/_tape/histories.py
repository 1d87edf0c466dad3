"""Which earlier histories each result of a segment leads to.

The graphs of a segment are one node to autograd, with an edge to each input that has a history. A
backward from any output follows all those edges, and frees what lies behind them. So they must be
*true*: eager's backward from that output would have gone there as well. The same holds for the edge
to a parameter whose accumulator has a hook, which runs even with no gradient, as DDP's does.
"""

from __future__ import annotations

import functools
import operator
from collections.abc import Collection, Hashable, Iterable, Sequence
from typing import Any

import torch
from torch import Tensor

from .._compat import node_hooks
from .entries import Call, Effect, Entry, Ref
from .signatures import Signature


class Histories:
    """Each tensor has a mask, with a bit for each external whose history it leads to."""

    def __init__(
        self,
        entries: Sequence[Entry],
        externals: Sequence[Ref],
        outputs: Sequence[Ref],
        roots: Sequence[Ref],
    ) -> None:
        """`externals` are those with a history. A backward from the `roots` follows at once."""
        self._entries, self._outputs, self.roots = entries, outputs, roots
        self._masks = {ref: 1 << bit for bit, ref in enumerate(externals)}
        #: For each call, the masks that it gives.
        self._changes: list[dict[Ref, int]] = []
        masks = dict(self._masks)
        for entry in entries if externals else ():
            self._changes.append(_masks_after(entry, masks))
            masks |= self._changes[-1]
        self._last = masks
        reached = _union(masks.get(ref, 0) for ref in outputs)
        #: Those to which no output leads, and which therefore must get no edge.
        self.unreached = {ref for ref, bit in self._masks.items() if not bit & reached}

    def end_of_a_true_prefix(self) -> Entry | None:
        """Return the call after which to cut the segment, or None if its own edges are true."""
        masks = {ref: self._last[ref] for ref in self._outputs if ref in self._last}
        whole = _union(masks.values())
        if self.roots and _union(self._last.get(ref.owner, 0) for ref in self.roots) == whole:
            # That backward uses up all those histories, and all outputs that share in its own.
            spent = behind(self._entries, self.roots)
            masks = {ref: mask for ref, mask in masks.items() if not (mask or ref in spent)}
        if all(mask == whole for mask in masks.values()):
            return None
        last_uses = {r.owner: at for at, e in enumerate(self._entries) for r in e.call.refs}
        last_uses |= dict.fromkeys(self._outputs, len(self._entries))
        alive: dict[Ref, int] = {}
        found = None
        for at, (entry, changes) in enumerate(zip(self._entries[:-1], self._changes, strict=False)):
            owners = {ref: mask for ref, mask in changes.items() if ref.source is None}
            alive = {r: m for r, m in (alive | owners).items() if last_uses.get(r, 0) > at}
            found = entry if len({*alive.values()}) <= 1 else found
        return found or self._entries[0]


def minds_an_edge(tensor: Tensor) -> bool:
    """Say whether it matters that a backward comes to a tensor, if that brings no gradient."""
    if not tensor.is_leaf:
        return True
    if (
        not (isinstance(tensor, torch.nn.Parameter) and tensor.requires_grad)
        or tensor.is_inference()
    ):
        return False
    with torch.enable_grad():
        return node_hooks.may_have(node_hooks.accumulator_of(tensor))


def behind(entries: Sequence[Entry], roots: Collection[Ref], with_calls: bool = True) -> set[Ref]:
    """Return the tensors through which backwards go: from these roots, and `with_calls`, from
    the calls of autograd among the entries."""
    found = {ref.owner for ref in roots}
    for entry in reversed(entries):
        touched = (ref.owner for ref in (*entry.returned, *entry.promoted) if ref)
        flows = entry.signature.is_differentiable and not found.isdisjoint(touched)
        if (with_calls and entry.runs_autograd) or flows:
            found.update(ref.owner for ref in entry.call.refs if _is_joined(ref))
    return found


def hazard_of(
    call: Call, signature: Signature, last: Entry, externals: Sequence[Tensor]
) -> Hashable:
    """Return what else decides whether autograd refuses a call that follows an entry, or None.

    It may refuse a write to a view, and a backward through a tensor that has been overwritten or
    through a history that another has used. The error must come from the program's own call, so
    each such case is first made at once.
    """
    views = (view for at in signature.rebased for view in call.refs[at].views())
    if makers := [view.entry.call for view in views if view.source and view.entry]:
        return tuple((each.function, each.context) for each in makers)
    if call.effect is not Effect.BACKWARD:
        return None
    entries = last.path()
    reached = behind(entries, call.refs, with_calls=False)
    inner = {ref for ref in reached if ref.entry and not last.form_of(ref, ()).is_leaf}
    first = min((ref.entry.depth for ref in inner if ref.entry), default=1)
    hazards = []
    for at, entry in enumerate(entries[first - 1 :]):
        roots = entry.call.refs if entry.runs_autograd else ()
        spent = behind(entries[: entry.depth - 1], roots, with_calls=False) & inner if roots else ()
        written = {entry.call.refs[i].owner for i in entry.signature.written} & reached
        if spent or any(ref.entry or not entry.signature.is_differentiable for ref in written):
            hazards.append((at, bool(entry.call.kwargs.get("retain_graph"))))
    calls = (_to_autograd(each, externals) for each in entries[first - 1 :])
    return (*hazards, *calls) if hazards else None


def _to_autograd(entry: Entry, externals: Sequence[Tensor]) -> Hashable:
    """Return what decides which tensors a call saves and overwrites: all of it but its sizes."""
    signature, call = entry.signature, entry.call
    if signature.is_opaque or call.effect or entry.runs_autograd:
        return signature
    results = (each and (each.form.requires_grad, *each[1:]) for each in signature.results)
    forms = (entry.form_of(ref, externals) for ref in call.refs)
    given = (
        _outline((*call.args, *call.kwargs.items())),
        *((f.dtype, f.requires_grad) for f in forms),
    )
    return call.function, call.context, signature.operators, given, *results


def _outline(value: Any) -> Hashable:
    if type(value) is Ref:
        return value.entry is None, value.index
    if isinstance(value, (tuple, list)):
        return (*map(_outline, value),)
    if type(value) is int:
        return max(min(value, 1), -1)
    return None if type(value) is slice else repr(value)


def _masks_after(entry: Entry, masks: dict[Ref, int]) -> dict[Ref, int]:
    if not entry.signature.is_differentiable:
        return {}
    mask = _union(masks.get(ref.owner, 0) for ref in entry.call.refs if _is_joined(ref))
    made = (ref for ref in entry.made if ref.source is None and not ref.form.is_leaf)
    return dict.fromkeys((*made, *entry.promoted), mask)


def _is_joined(ref: Ref) -> bool:
    """Say whether a gradient goes on from a tensor to its owner, as it does not after a detach."""
    views = (each for each in ref.views() if each.source is not None)
    return all(
        each.is_tracked and each.entry and each.entry.call.context.records_grad for each in views
    )


def _union(masks: Iterable[int]) -> int:
    return functools.reduce(operator.or_, masks, 0)
