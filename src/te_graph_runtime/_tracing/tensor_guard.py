"""A tensor that a graph reads in place, or whose values on the host it has baked in."""

from __future__ import annotations

import itertools
import operator
import weakref
from collections.abc import Callable, Sequence
from typing import Any

from torch import Tensor, nn

from .._compat import dtensors, tensor_watches, torch_private
from .._core import memory, trees

_requires_grad = operator.attrgetter("requires_grad")


class TensorGuard:
    """One tensor as it was at capture. Its memory stays allocated, so nothing else can get it."""

    def __init__(
        self, tensor: Tensor, *, may_move: bool = False, by_value: bool = False, weak: bool = False
    ) -> None:
        """A `weak` guard lets the tensor die, which shows that its owner has taken another."""
        self.tensor: Callable[[], Tensor | None] = weakref.ref(tensor) if weak else lambda: tensor
        self.is_trainable, self._may_move = tensor.requires_grad, may_move
        # Gradients go to this very object. Any other tensor over the same memory will do.
        self._is_unique = tensor.requires_grad or isinstance(tensor, nn.Parameter)
        self._value = tensor.detach().clone() if by_value else None
        self._layout = self._layout_of(tensor)
        self.storages = set() if may_move else memory.storages_of([tensor])
        #: Whether `quick_checks` cover it.
        self.is_quick = memory.is_plain_locally(tensor) and not (by_value or weak or may_move)

    def difference(self, now: Any) -> str | None:
        """Say how what is now in the tensor's place differs from it."""
        if not isinstance(now, Tensor) or (self._is_unique and now is not self.tensor()):
            return "was replaced after the capture"
        if now.requires_grad and not self.is_trainable:
            return "was captured frozen, but now needs a gradient"
        if self._value is not None:
            is_like = trees.describe(now) == trees.describe(self._value)
            if is_like and memory.same_bits(now, self._value):
                return None
            was, is_now = map(trees.value_text, (self._value, now))
            return f"was captured as {was} on the host, but is now {is_now}"
        if self._layout_of(now) == self._layout:
            if now is not self.tensor():
                self.tensor = lambda: now
            return None
        if now is not self.tensor():
            return "was replaced after the capture"
        return f"moved to other memory or got another shape ({trees.describe(now)})"

    def has_moved(self, now: Any) -> bool:
        return not isinstance(now, Tensor) or self._layout_of(now) != self._layout

    def _layout_of(self, tensor: Tensor) -> list[Any]:
        parts = () if self._may_move else memory.parts(tensor)
        return [(part.data_ptr(), part.dtype, part.shape, part.stride()) for part in parts]


def quick_checks(tensors: Sequence[Tensor]) -> list[Callable[[], bool]]:
    """Return functions that all say True only while none of these tensors has changed."""
    sharded = list(filter(dtensors.is_dtensor, tensors))
    shards = list(map(dtensors.local_of, sharded))
    flags = list(map(_requires_grad, sharded))

    def have_their_shards() -> bool:
        are_the_same = all(map(operator.is_, map(dtensors.local_of, sharded), shards))
        return are_the_same and [*map(_requires_grad, sharded)] == flags

    plain = *filter(memory.is_plain, tensors), *shards
    distinct, checks = list({id(t): t for t in plain}.values()), [have_their_shards] * bool(shards)
    if tensor_watches.are_worth_it(len(distinct)):
        watched = list(filter(tensor_watches.can_watch, distinct))
        distinct = list(itertools.filterfalse(tensor_watches.can_watch, distinct))
        checks += [tensor_watches.of_layouts(watched)] if watched else []
    if distinct:
        checks.append(memory.address_check(distinct, [tensor.data_ptr() for tensor in distinct]))
        checks.append(torch_private.layout_check(distinct))
    return checks
