"""Keep ``.grad`` as eager would around the replays of a step, which never assign it.

Gradients that a graph makes lie in its pool, and are *lent*, as in Note [Output ownership]: one
that anything still refers to moves out before the next launch. A graph that adds to earlier
gradients does so in their very memory. If those get replaced, as in accumulation, it is captured
again with a *home* outside the pool, into which the earlier gradients are copied. They stay
there if they were only lent, so clipping and an update after a backward's graph share one copy.
"""

from __future__ import annotations

import contextlib
import itertools
from collections.abc import Callable, Collection, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, UntypedStorage

from .._compat import dtensors, exports, storages, torch_private
from .._core import memory
from .._core.grads import are_present, grad_of, set_grads
from .._core.signature import attribute_among
from .._tracing.behaviour import lost_by_a_copy
from .._tracing.python_trace import Refusal
from ..errors import CaptureError, Cause, Mismatch
from .grad_buffers import GradBuffers, SharedGradients

_numbers = itertools.count()
_OTHERS = Mismatch(Cause.ORDER, "other parameters have a gradient when it begins")
_ENTANGLED = Mismatch(Cause.STRUCTURE, "some gradients share memory, or are not dense")
_ALTERED = Mismatch(Cause.SIDE_EFFECT, "it sets `.data` or another attribute of a gradient")
_MARKED = Mismatch(Cause.STRUCTURE, "it reads an attribute that was set on a gradient")
REPLACED = Mismatch(Cause.PARAMETER, "the gradients that it adds to were replaced")


def _data_of(leaf: Any) -> Tensor:
    return dtensors.local_data(leaf.grad)


def _are_entangled(leaves: Sequence[Tensor]) -> bool:
    """Say whether copies of their gradients would not behave as the gradients do."""
    if (lender := _lender_of(leaves[0])) and lender.are_distinct_aliases([*map(grad_of, leaves)]):
        return False
    grads = list(map(_data_of, leaves))
    return not all(map(memory.is_plain, grads)) or memory.any_overlap(grads)


def _is_altered(grad: Tensor, data: Tensor, attributes: dict[str, Any]) -> bool:
    before, now = ({(name, id(each[name])) for name in each} for each in (attributes, vars(grad)))
    return memory.place_of(grad) != memory.place_of(data) or now != before


def _layout_of(grad: Tensor) -> tuple[object, ...]:
    return grad.device, grad.dtype, grad.shape, grad.stride()


def _lender_of(leaf: Any) -> GradBuffers | None:
    grad = _data_of(leaf)
    lender = exports.listener_of(grad.untyped_storage()) if memory.is_plain(grad) else None
    return lender if isinstance(lender, GradBuffers) else None


def _made_like(grad: Tensor, make: Callable[[Tensor], Tensor]) -> Tensor:
    if not memory.is_plain(local := dtensors.local_data(grad)):
        raise CaptureError("A gradient is no plain, dense tensor.")
    return dtensors.wrapper_like(grad)(make(local))


def _weak_alias(grad: Tensor) -> Tensor:
    """Its storage spans only itself, since FSDP lays a layer's gradients side by side."""
    if not grad.numel():
        return torch.empty_like(grad)
    if grad.is_conj() or grad.is_neg():
        return grad.detach()
    return memory.over(storages.over(*memory.span_of(grad), grad.device), grad, 0)


class StepGradients:
    """What one graph needs of ``.grad`` when it begins, and leaves there."""

    def __init__(self, leaves: Sequence[Tensor], shared: SharedGradients) -> None:
        """Anything else with a ``.grad`` may be among the `leaves`."""
        self.leaves, self._shared, self._number = leaves, shared, next(_numbers)
        self._present = [leaf.grad is not None for leaf in leaves]
        present = [leaf for leaf in leaves if leaf.grad is not None]
        if not all(memory.is_plain(grad) for grad in map(_data_of, present)):
            raise CaptureError("A gradient is no plain, dense tensor.")
        # Clipping and an optimizer list the same leaves in different orders.
        moved = sorted(filter(self._needs_a_home, present), key=id)
        if moved and _are_entangled(present):
            raise Refusal(_ENTANGLED)
        #: The leaves whose gradient goes to the home, each with its position there.
        self._moved = [(leaf, at) for at, leaf in enumerate(moved)]
        key = tuple((id(leaf), *_layout_of(_data_of(leaf))) for leaf in moved)
        self._home = shared.homes.get(key) or GradBuffers(
            [_made_like(grad_of(leaf), torch.empty_like) for leaf in moved], shared
        )
        shared.homes[key] = self._home
        statics = self._home.statics
        homes = {id(p): dtensors.wrapper_like(grad_of(p))(statics[at]) for p, at in self._moved}
        self._first = [homes.get(id(leaf), leaf.grad) for leaf in leaves]

    @contextlib.contextmanager
    def shielded(self) -> Iterator[None]:
        """Give each leaf an autograd state that is dropped afterwards. That also hides the
        accumulators of earlier steps, which belong to a stream that a capture must not touch."""
        torch.clear_autocast_cache()  # It holds weak references, which forbid a swap.
        with contextlib.ExitStack() as stack:
            present = (dtensors.local_data(grad) for grad in self._first if grad is not None)
            self._intact = [(grad, grad.data, dict(vars(grad))) for grad in present]
            stack.callback(self._repair)
            for leaf, grad in zip(self.leaves, self._first, strict=True):
                if not isinstance(leaf, Tensor):
                    stack.callback(setattr, leaf, "grad", leaf.grad)  # type: ignore[unreachable]
                    leaf.grad = grad
                    continue
                parked: Tensor = leaf.data.requires_grad_(leaf.requires_grad)
                if getattr(leaf, "grad_dtype", leaf.dtype) != leaf.dtype:
                    parked.grad_dtype = leaf.grad_dtype  # type: ignore[attr-defined]
                torch_private.swap_contents(leaf, parked)
                stack.callback(torch_private.swap_contents, leaf, parked)
                leaf.grad = grad
                if torch_private.hooks_on(leaf):
                    torch_private.reattach_hooks(leaf)
            stack.callback(torch.clear_autocast_cache)
            yield

    def note_end(self) -> None:
        """Call this while the leaves are still shielded."""
        self._last = list(map(grad_of, self.leaves))
        for grad in (each for each in self._last if each is not None):
            dtensors.completed(grad)
        known = {id(grad) for grad in self._first}
        made = [grad for grad in self._last if id(grad) not in known]
        if lost_by_a_copy(made) or any(itertools.starmap(_is_altered, self._intact)):
            raise Refusal(_ALTERED)
        distinct = {id(grad): dtensors.local_data(grad) for grad in made if grad is not None}
        if memory.any_overlap(list(filter(memory.is_plain, distinct.values()))):
            raise Refusal(_ENTANGLED)  # They would part when they move out.

    def guard_attributes(self, asked: Collection[str]) -> None:
        """The step has looked for these on tensors that may be gradients."""
        self._asked = asked
        if self._are_marked():
            raise Refusal(_MARKED)

    def finish(
        self,
        is_used: Callable[[Tensor], bool],
        is_written: Callable[[Tensor], bool],
        lasting: Collection[UntypedStorage],
        owner: object,
    ) -> None:
        """The functions say what the graph may do with a tensor. `lasting` is memory that the
        user's variables hold, and `owner` keeps the pool mapped."""
        first, made = self._first, dict[int, tuple[int, Tensor]]()
        present = (grad for grad in first if grad is not None)
        used = {id(grad) for grad in present if is_used(dtensors.local_data(grad))}
        self._moved = [each for each in self._moved if is_used(self._home.statics[each[1]])]
        moved = {id(leaf) for leaf, _ in self._moved}
        self._writes_home = any(is_written(self._home.statics[at]) for _, at in self._moved)
        self._visitors: list[tuple[Any, int]] = []
        pairs = zip(self.leaves, first, strict=True)
        self._fixed = [leaf for leaf, grad in pairs if id(grad) in used and id(leaf) not in moved]
        is_sharded = any(dtensors.is_dtensor(leaf.grad) for leaf in self._fixed)
        self._fixed_data = _data_of if is_sharded else grad_of
        self._are_in_place = memory.place_check(list(map(self._fixed_data, self._fixed)))
        #: The leaves that get a gradient from the graph, its position there, and all other leaves
        #: that get another one.
        self._receivers: list[Tensor] = []
        self._positions: list[int] = []
        self._others: list[tuple[Tensor, Tensor | None]] = []
        self._dropped: list[Tensor] = []
        for leaf, was, now in zip(self.leaves, first, self._last, strict=True):
            if now is was:
                continue
            if now is None or not memory.storages_of([now]).isdisjoint(lasting):
                self._others.append((leaf, now))
            else:
                self._receivers.append(leaf)
                self._positions.append(made.setdefault(id(now), (len(made), now))[0])
            if id(was) not in used and leaf.grad is not None:
                self._dropped.append(leaf)
        statics = [_made_like(grad, _weak_alias) for _, grad in made.values()]
        #: The lasting memory in which it leaves gradients, such as DDP's buckets.
        self._targets = memory.storages_of(grad for _, grad in self._others if grad is not None)
        self._made = GradBuffers(statics, self._shared, owner)
        self._home = self._home if self._moved else GradBuffers([], self._shared)
        del self._first, self._last
        #: If they are, they may stay in their places and be overwritten there.
        self._are_as_published = False
        self._away: dict[int, Tensor] = {}
        #: Whether it ends with the gradients that it began with, and only makes them anew.
        self._only_renews = not (self._moved or self._fixed or self._others) and (
            [*map(id, self._dropped)] == [*map(id, self._receivers)] != []
            and all(isinstance(leaf, Tensor) for leaf in self.leaves)
        )

    @property
    def home_tensors(self) -> Sequence[Tensor]:
        return self._home.statics

    @property
    def has_fixed(self) -> bool:
        """Whether it uses gradients in their very memory."""
        return bool(self._fixed)

    def mismatch(self) -> Mismatch | None:
        self._are_as_published = self._shared.lent is self._made and self._made.is_as_watched(True)
        if self._are_as_published:
            return None
        if [*are_present(map(grad_of, self.leaves))] != self._present:
            return _OTHERS
        if self._asked and self._are_marked():
            return _MARKED
        if self._fixed and not self._are_in_place(list(map(self._fixed_data, self._fixed))):
            self._shared.outdated.add(self._number)
            return REPLACED
        self._away = self._find_away()
        if self._away and _are_entangled([*self._fixed, *(leaf for leaf, _ in self._moved)]):
            return _ENTANGLED
        return None

    def share_memory_with(self, tensors: Sequence[Tensor]) -> bool:
        """Say whether any of these is, or is a view of, a gradient that the graph may change."""
        if not (self._fixed or self._moved):
            return False
        # One user is the tensor, and one its storage's object.
        shared = [s for s in map(Tensor.untyped_storage, tensors) if storages.use_counter(s)() > 2]
        leaves = (*self._fixed, *(leaf for leaf, _ in self._moved)) if shared else ()
        return any(_data_of(leaf).untyped_storage() in shared for leaf in leaves)

    def recall(self) -> None:
        """Save from the pool the gradients that anything still refers to."""
        self._shared.recall()

    def prepare(self) -> None:
        """Make ``.grad`` what the graph reads, and save from it all that it would overwrite.
        `mismatch` must just have found nothing."""
        if self._are_as_published:
            return
        if self._away:
            self._bring_home(self._away)
        set_grads(self._dropped)
        self.recall()

    def publish(self) -> None:
        """Leave ``.grad`` as the step does."""
        if visitors := self._visitors:
            homes, self._visitors = [self._home.statics[at] for _, at in visitors], []
            with torch.no_grad():
                torch_private.foreach_copy([grad for grad, _ in visitors], homes)
        grads = map(self._made.aliases.__getitem__, self._positions)
        set_grads(self._receivers, grads)
        for leaf, grad in self._others:
            leaf.grad = grad
        if self._receivers:
            self._shared.lent = self._made
        if self._only_renews:
            self._made.watch(self.leaves)

    def after_a_launch(self) -> dict[int, Tensor]:
        """Return, by the id of a leaf, the gradients that the graph makes."""
        pairs = zip(self._receivers, self._positions, strict=True)
        return {id(leaf): self._made.statics[at] for leaf, at in pairs}

    def _repair(self) -> None:
        """Undo what the step has done to the gradients as objects."""
        for grad, data, attributes in self._intact:
            if _is_altered(grad, data, attributes):
                grad.data = data
                vars(grad).clear()
                vars(grad).update(attributes)
        del self._intact

    def _are_marked(self) -> bool:
        grads = itertools.compress(map(grad_of, self.leaves), self._present)
        return attribute_among(self._asked, grads) is not None

    def _find_away(self) -> dict[int, Tensor]:
        """Return, by their position in the home, the leaves whose gradient is not there."""
        if not self._moved:
            return {}
        homes, displaced = self._home.aliases, self._home.displaced()
        return {at: p for p, at in self._moved if p.grad is not homes[at] or at in displaced}

    def _bring_home(self, away: dict[int, Tensor]) -> None:
        home, asked = self._home, set[GradBuffers]()
        home.recall(away)
        with torch.no_grad():
            targets = [home.statics[at] for at in away]
            torch_private.foreach_copy(targets, list(map(_data_of, away.values())))
        for at in list(away):
            if at in away and (lender := _lender_of(away[at])) and lender not in asked:
                asked.add(lender)
                away = lender.take_back(away, home.aliases)
        # The rest are the program's own. They stay its gradients, and get the result back.
        own = ((_data_of(leaf), at) for at, leaf in away.items() if self._writes_home)
        self._visitors = [each for each in own if each[0].untyped_storage() not in self._targets]

    def _needs_a_home(self, leaf: Tensor) -> bool:
        return self._shared.needs_homes or not self._stays(leaf)

    def _stays(self, leaf: Tensor) -> bool:
        """Say whether no graph of the pool has lent a leaf its gradient, and may overwrite it."""
        return (lender := _lender_of(leaf)) is None or lender.shared() is not self._shared
