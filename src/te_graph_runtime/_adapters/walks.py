"""Answer a trainer's walks over a model from the last one, while the model has the same parts."""

from __future__ import annotations

import itertools
import operator
from collections.abc import Callable, Hashable, Iterator
from typing import Any

from torch import nn

from .._compat import torch_private, trainers

_chain = itertools.chain.from_iterable
_mode_of, _grad_of = operator.attrgetter("training"), operator.attrgetter("grad")
_NONES, _GRADS = itertools.repeat(None), itertools.repeat("grad")


class Walks:
    """Each public method takes the place of the model's own of that name, which it gets first."""

    def __init__(self, model: nn.Module) -> None:
        self._model = model
        #: The mode that the model was last told to take.
        self._mode: bool | None = None
        self._look()

    def named_modules(self, own: Callable[..., Any], *args: Any, **kwargs: Any) -> Iterator[Any]:
        return self._listed("modules", own, args, kwargs)

    def named_parameters(self, own: Callable[..., Any], *args: Any, **kwargs: Any) -> Iterator[Any]:
        return self._listed("parameters", own, args, kwargs)

    def train(self, own: Callable[..., Any], mode: Any = True) -> Any:
        self._refresh()
        if self._is_plain and self._mode is mode and {*map(_mode_of, self._modules)} == {mode}:
            return self._model
        self._mode = mode
        return own(mode)

    def zero_grad(self, own: Callable[..., Any], set_to_none: bool = True) -> None:
        if not set_to_none or type(self._model).zero_grad is not nn.Module.zero_grad:
            return own(set_to_none)  # type: ignore[no-any-return]
        self._refresh()
        have = map(operator.is_not, map(_grad_of, self._parameters), _NONES)
        any(map(setattr, itertools.compress(self._parameters, have), _GRADS, _NONES))
        return None

    def _listed(self, kind: str, own: Callable[..., Any], args: Any, kwargs: Any) -> Iterator[Any]:
        key = kind, args, *kwargs.items()
        if not all(type(each) in (bool, str) for each in (*args, *kwargs.values())):
            return own(*args, **kwargs)  # type: ignore[no-any-return]
        self._refresh()
        if key not in self._answers:
            self._answers[key] = list(own(*args, **kwargs))
        return iter(self._answers[key])

    def _look(self) -> None:
        self._modules = [module for _, module in nn.Module.named_modules(self._model)]
        self._tables = list(map(vars, self._modules))
        self._names, self._parts = self._contents()
        self._parameters = [each for each in self._parts if isinstance(each, nn.Parameter)]
        is_patched = any("train" in each for each in self._tables[1:])
        self._is_plain = all(map(trainers.has_a_plain_train, self._modules)) and not is_patched
        self._answers: dict[Hashable, list[Any]] = {}
        self._mode = None

    def _contents(self) -> tuple[list[str], list[Any]]:
        registries = [*filter(None, _chain(map(torch_private.parts_of, self._tables)))]
        return [*_chain(registries)], [*_chain(each.values() for each in registries)]

    def _refresh(self) -> None:
        names, parts = self._contents()
        if names != self._names or not all(map(operator.is_, parts, self._parts)):
            self._look()
