"""Sort what traced forwards changed into set-up, state that a replay keeps up, and the rest."""

from __future__ import annotations

import gc
from collections.abc import Iterable

import torch
from torch import Tensor, nn

from .._compat import cuda, te
from .._core import attributes, memory, trees
from .._core.attributes import MISSING, AttributePath, Store
from .._tracing import operator_trace
from .._tracing.attribute_state import Change
from ..errors import CaptureError, Cause, Mismatch
from .findings import WarmupFindings
from .state_restorer import StateRestorer, own_storages
from .traced_pass import TracedPass


def classify(
    findings: WarmupFindings,
    restorer: StateRestorer,
    first: TracedPass,
    other: TracedPass | None,
    previous: TracedPass,
    steady: TracedPass,
) -> None:
    """Tell the findings what a replay must do, and the restorer what must not stay."""
    later = [steady] if other is None else [other, steady]
    restorer.set_up |= first.memory.written
    for traced in later:
        restorer.recurrent |= traced.memory.written
    state = {change.path: change.how for traced in later for change in traced.changes}
    if findings.is_deep:
        state |= dict.fromkeys(_made_then_written(first, steady), Store.ASSIGN)
    for path, how in state.items():
        attributes.declare_state(path, how)
        restorer.rewind(path.module, [path.name])
    for path, how, _, was in first.changes:
        if how is Store.ASSIGN and was is MISSING and path.keys[-1] != path.name:
            attributes.declare_cache(AttributePath(path.module, path.keys[:-1]))
    findings.constants = [
        Change(path, Store.ASSIGN, value, None)
        for path, value in steady.constants.items()
        if previous.constants.get(path, MISSING) == value
    ]
    findings.stored = {change.path for change in steady.changes}
    findings.carried = _carried(steady)
    findings.writes_state_in_place = bool(
        (steady.memory.written | steady.memory.exposed)
        & _storages([*(c.previous for c in steady.changes), *(path.get() for path in state)])
    )
    findings.required = [
        path
        for path, how, *_ in steady.changes
        if how is not Store.APPEND and _is_looked_up(path, steady)
    ]

    if words := _unrepeatable(findings, previous, steady):
        findings.obstacle = Mismatch(Cause.SIDE_EFFECT, words)
        if not findings.is_managed:  # It will run eagerly, from where it stood.
            restorer.recurrent |= first.memory.written
            for module in first.reassigned:
                restorer.rewind(module)
    elif findings.is_deep:
        owners = {path.module for path in state}
        owners |= {m for m in steady.reads if steady.memory.written & own_storages(m)}
        _undo_set_up(owners, findings, restorer, first, steady)


def refuse_history(traced: TracedPass) -> None:
    """Refuse state through which a gradient would flow into the call before."""
    for change in traced.changes:
        has_history = any(t.grad_fn is not None for t in trees.all_tensors(change.previous))
        if has_history and _is_carried(change, traced):
            _require_fixed_size(change)


def stored_again(traced: TracedPass) -> set[torch.UntypedStorage]:
    """Return the memory that a pass stored where it already was, without having read it there."""
    changes = (change for change in traced.changes if not _is_carried(change, traced))
    return set().union(*(_storages(c.previous) & _storages(c.value) for c in changes))


def classify_backward(
    findings: WarmupFindings, restorer: StateRestorer, traced: TracedPass
) -> None:
    for change in traced.changes:
        attributes.declare_state(change.path, change.how)
        restorer.rewind(change.path.module, [change.path.name])
        if _is_carried(change, traced):
            words = f"its backward carries `{change.path.name}` from call to call"
            findings.obstacle = Mismatch(Cause.SIDE_EFFECT, words)


def _undo_set_up(
    owners: Iterable[nn.Module],
    findings: WarmupFindings,
    restorer: StateRestorer,
    first: TracedPass,
    steady: TracedPass,
) -> None:
    """A module whose state is put back must also forget that it has set that state up. Its first
    real call then does so again, eagerly."""
    differs = operator_trace.first_difference(first.operators, steady.operators) is not None
    for module in owners:
        names = first.reassigned.get(module, set()) & first.reads.get(module, {}).keys()
        counters = set() if differs else steady.reassigned.get(module, set())
        flags = {n for n in names - counters if isinstance(vars(module).get(n), (int, float, str))}
        if flags:
            restorer.rewind(module, flags)
            restorer.recurrent |= first.memory.written & own_storages(module)
            findings.needs_setup_call = True


def _carried(steady: TracedPass) -> list[AttributePath]:
    changes = [change for change in steady.changes if _is_carried(change, steady)]
    for change in changes:
        _require_fixed_size(change)
    return [change.path for change in changes]


def _made_then_written(first: TracedPass, steady: TracedPass) -> list[AttributePath]:
    """Return state that the first call creates, and later ones update in place."""
    return [
        change.path
        for change in first.changes
        if change.how is not Store.APPEND and steady.memory.written & _storages(change.value)
    ]


def _unrepeatable(findings: WarmupFindings, previous: TracedPass, steady: TracedPass) -> str | None:
    """Describe something that each eager call does, and that no replay would."""
    trace, names = steady.memory, ("one call", "the next")
    if trace.written & trace.used_on_the_host:
        return "it writes to a tensor on the CPU"
    if not findings.draws_on_the_host:
        if words := operator_trace.first_difference(
            previous.operators, steady.operators, (), names
        ):
            return words
    for path, *_ in steady.stores - previous.stores:
        name = path.name  # type: ignore[attr-defined]
        return f"it stores tensors in `{name}` under a new key or with a new value each time"
    # TE, NCCL and frameworks keep tensors of their own from call to call.
    if not findings.is_deep or trace.has_collectives:
        return None
    if any(isinstance(module, te.MODULE_TYPES) for module in steady.reads):
        return None
    if steady.output_attribute:
        return f"it leaves a tensor in the attribute `{steady.output_attribute}` of an output"
    previous.changes = []
    return "it keeps a tensor outside its modules' attributes" if _leaks(steady) else None


def _leaks(steady: TracedPass) -> bool:
    """Say whether memory that the steady pass made is alive, other than on a module."""
    changes, steady.changes = steady.changes, []
    stored = _storages([change.value for change in changes])
    while changes:
        _cut_from_autograd(changes.pop())
    for collect in (bool, gc.collect):
        collect()
        if not any(s.nbytes() and s not in stored for s in steady.memory.made):
            return False
    return True


def _cut_from_autograd(change: Change) -> None:
    """Let go of the activations behind a stored value."""
    tensors = list(trees.all_tensors(change.value))
    if any(tensor.grad_fn is not None for tensor in tensors):
        value = trees.template("", change.value, host=True).build(map(Tensor.detach, tensors))
        for _ in value if change.how is Store.APPEND else ():
            change.path.get().pop()
        change.path.store(change.how, value)


def _require_fixed_size(change: Change) -> None:
    was, now = (
        [leaf.text for leaf in trees.template("", value, host=True).leaves()]
        for value in (change.previous, change.value)
    )
    tensors = list(trees.all_tensors(change.value))
    can_be_loaded = all(t.device.type == cuda.TYPE and not t.requires_grad for t in tensors)
    if was != now or change.how is Store.APPEND or not can_be_loaded:
        raise CaptureError(
            f"It carries `{change.path.name}` from call to call, but that grows, changes its shape"
            " or a constant in it, or needs a gradient. Keep its size fixed, and store it detached."
        )


def _is_carried(change: Change, traced: TracedPass) -> bool:
    """Say whether the pass used what was there before, and got it from there."""
    if change.path.name not in traced.reads.get(change.path.module, ()):
        return False
    if change.how is Store.DATA:  # The backward may read the same tensor, so it needs a stand-in.
        return True
    earlier = _storages(change.previous)
    if change.how is Store.APPEND:  # It may log a constant, or state that it reads elsewhere.
        others = [each.previous for each in traced.changes if each.how is not Store.APPEND]
        earlier -= _storages([change.value, *others])
    return any(storage in traced.memory.used for storage in earlier)


def _is_looked_up(path: AttributePath, traced: TracedPass) -> bool:
    return path.keys[-1] == path.name and path.name in traced.reads.get(path.module, ())


def _storages(value: object) -> set[torch.UntypedStorage]:
    return memory.storages_of(trees.all_tensors(value))
