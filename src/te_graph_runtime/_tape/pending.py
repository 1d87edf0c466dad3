"""The calls that have been put off since the last cut, and the keys by which they are found."""

from __future__ import annotations

import itertools
import operator
import sys
import weakref
from collections.abc import Callable, Hashable, Mapping, Sequence
from contextlib import AbstractContextManager
from typing import Any

import torch
from torch import Tensor, nn

from .._compat import cuda
from .entries import Entry, Ref
from .signatures import Form

#: Values of these classes are their own tokens: no two of different classes are equal.
_EXACT = frozenset(
    (int, str, type(None), type(...), torch.dtype, torch.device, torch.layout, torch.memory_format)
)
_placeholder_of = operator.attrgetter("placeholder")


class Unusual(Exception):
    """An argument is neither a constant nor a plain tensor on the device."""


class Pending:
    """A place on the tape, and the tensors that the path to it stands for in this run."""

    def __init__(self) -> None:
        self.entry = self._nowhere = Entry()
        self.device = torch.device(cuda.TYPE)
        #: By the id of a tensor.
        self.refs: dict[int, Ref] = {}
        self.externals: list[Tensor] = []
        #: The refs whose placeholders the program has been given.
        self.handed: list[Ref] = []
        #: By the id of a gradient, the leaf that had it when the program asked.
        self.leaves: dict[int, Tensor] = {}
        #: By the number of an external, the leaf whose gradient it is.
        self.gradients: dict[int, Tensor] = {}
        self.last_read: Entry | None = None
        #: What the reads on the path that only test a tensor have given.
        self.answers: dict[Entry, bool] = {}
        #: These give the contexts in which the calls are to be launched.
        self.around_the_launch: list[Callable[[], AbstractContextManager[None]]] = []
        #: The refs whose placeholders the running launch will fill.
        self.unfilled: Sequence[Ref] = ()

    @property
    def has_begun(self) -> bool:
        return self.entry is not self._nowhere

    @property
    def uses_gradients(self) -> bool:
        return bool(self.entry.effect or self.gradients)

    def clear(self) -> None:
        self.entry, self.refs, self.externals, self.handed = self._nowhere, {}, [], []
        self.gradients, self.answers, self.last_read, self.around_the_launch = {}, {}, None, []

    def note_cleared_gradients(self) -> None:
        if self.last_read is not None:
            self.last_read.precedes_a_clearing = True

    def key_of(
        self, function: Any, context: Any, args: Sequence[Any], kwargs: Mapping[str, Any] | None
    ) -> Hashable:
        """Return what tells a call from all others that could come next. Its externals are
        entered, so `take_back` must follow if the call is not put off."""
        known, key = self.refs.get, [function, context]
        for value in args:
            key.append(value if type(value) in _EXACT else known(id(value)) or self._token(value))
        if kwargs:
            key += map(self._token, kwargs.values())
            key.append((dict, *kwargs))
        return tuple(key)

    def take_back(self) -> None:
        while len(self.externals) > self.entry.externals:
            del self.refs[id(self.externals.pop())]
            self.gradients.pop(len(self.externals), None)

    def advance(self, entry: Entry) -> Any:
        """Move on by one call, and return what that is to return."""
        self.entry = entry
        if (ref := entry.only) is not None:
            self.refs[id(ref.placeholder)] = ref
            self.handed.append(ref)
            return ref.placeholder
        self.hand_out(entry.made)
        returned = [each and self.tensor_of(each) for each in entry.returned]
        if (container := entry.signature.container) is not None:
            return container(returned)
        return returned[0] if returned else None

    def hand_out(self, refs: Sequence[Ref]) -> None:
        self.refs.update(zip(map(id, map(_placeholder_of, refs)), refs, strict=True))
        self.handed += refs

    def leaves_of(self, grads: Sequence[Any]) -> list[Tensor]:
        """Return the leaves that have these gradients, or none unless all are known."""
        found: Any = [self.leaves.get(id(each)) for each in grads]
        pairs = zip(found, grads, strict=True)
        return found if all(p is not None and p.grad is grad for p, grad in pairs) else []

    def tensor_of(self, ref: Ref) -> Tensor:
        return self.externals[ref.index] if ref.entry is None else ref.placeholder

    def form_of(self, tensor: Tensor) -> Form:
        ref = self.refs.get(id(tensor))
        return Form.of(tensor) if ref is None else self.entry.form_of(ref, self.externals)

    def is_a_placeholder(self, value: Any) -> bool:
        return (ref := self.refs.get(id(value))) is not None and ref.entry is not None

    def is_unfilled(self, value: Any) -> bool:
        """Any thread may ask this."""
        return self.is_a_placeholder(value) or any(r.placeholder is value for r in self.unfilled)

    def wanted(self) -> tuple[Ref, ...]:
        """Return the results whose placeholders the program still has, or has left a mark on."""
        placeholders = [torch.Size(), *map(_placeholder_of, self.handed)]
        alone, *counts = map(sys.getrefcount, placeholders)
        del placeholders[0]
        are_wanted = list(map((alone + 1).__lt__, counts))
        for is_marked in (weakref.getweakrefcount, vars):
            if any(map(is_marked, placeholders)):
                are_wanted = list(map(max, are_wanted, map(bool, map(is_marked, placeholders))))
        return tuple(itertools.compress(self.handed, are_wanted))

    def form_token(self, tensor: Tensor) -> Hashable:
        """Return the token of a tensor that is new to the segment."""
        try:
            form = tensor.shape, tensor.stride(), tensor.dtype, tensor.requires_grad, tensor.is_leaf
        except RuntimeError:  # It is nested, compressed, or a view whose base has changed.
            raise Unusual from None
        if tensor.is_sparse:
            raise Unusual
        if tensor.device != self.device or (form[2].is_complex and tensor.is_conj()):
            raise Unusual
        return (form, id(tensor)) if type(tensor) is nn.Parameter else form

    def _token(self, value: Any) -> Hashable:
        kind: Any = type(value)
        if kind is Tensor or kind is nn.Parameter:
            return self.refs.get(id(value)) or self._enter(value)
        if kind is tuple or kind is list:
            return kind, *map(self._token, value)
        if kind is slice:
            return kind, *map(constant_token, (value.start, value.stop, value.step))
        if kind is torch.Generator and value.device.type == cuda.TYPE:
            return kind, id(value)
        return constant_token(value)

    def _enter(self, tensor: Tensor) -> Hashable:
        token, index = self.form_token(tensor), len(self.externals)
        self.refs[id(tensor)] = Ref.external(index)
        self.externals.append(tensor)
        if (leaf := self.leaves.get(id(tensor))) is not None and leaf.grad is tensor:
            self.gradients[index] = leaf
            return token, "grad", id(leaf)
        return token


class Held:
    """An argument of ours that counts by its `token`, and keeps its objects as they are."""

    def __init__(self, objects: Sequence[Any], token: Hashable) -> None:
        self.objects, self.token = objects, token


def constant_token(value: Any) -> Hashable:
    kind: Any = type(value)
    if kind in _EXACT:
        return value  # type: ignore[no-any-return]
    if kind is float:
        return kind, value.hex()
    if kind is bool or kind is torch.Size:
        return kind, value
    if kind is Held:
        return kind, value.token
    raise Unusual
