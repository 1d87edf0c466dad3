"""Answer a trainer's walks over a model from the last one, while the model has the same parts."""

from __future__ import annotations

import itertools
import operator
from collections.abc import Callable, Hashable, Iterator
from typing import Any

from torch import Tensor, nn

from .._compat import torch_private, trainers
from .._core.patching import MISSING, GraphedForward

LISTS = "named_modules", "named_parameters"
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
        if self._mode is mode and {*map(_mode_of, self._modules)} == {mode}:
            if self._are_plain("train"):
                return self._model
        self._mode = mode
        return own(mode)

    def zero_grad(self, own: Callable[..., Any], *args: Any, **kwargs: Any) -> None:
        self._refresh()
        if args or kwargs or not self._are_plain("zero_grad", "parameters", *LISTS):
            return own(*args, **kwargs)  # type: ignore[no-any-return]
        have = map(operator.is_not, map(_grad_of, self._parameters), _NONES)
        any(map(setattr, itertools.compress(self._parameters, have), _GRADS, _NONES))
        return None

    def _listed(self, kind: str, own: Callable[..., Any], args: Any, kwargs: Any) -> Iterator[Any]:
        key, are_simple = (kind, args, *kwargs.items()), {*map(type, (*args, *kwargs.values()))}
        self._refresh()
        if not (are_simple <= {bool, str} and self._are_plain(*LISTS)):
            return own(*args, **kwargs)  # type: ignore[no-any-return]
        if key not in self._answers:
            self._answers[key] = list(own(*args, **kwargs))
        return iter(self._answers[key])

    def _are_plain(self, *names: str) -> bool:
        """Say whether no module has methods of the program's own under these names."""
        for name in names:
            patches = filter(None, map(operator.methodcaller("get", name), self._tables))
            if not all(isinstance(p, GraphedForward) and p.replaced is MISSING for p in patches):
                return False
        return all(trainers.is_plain(getattr(k, name)) for k in self._classes for name in names)

    def _look(self) -> None:
        self._modules = [module for _, module in nn.Module.named_modules(self._model)]
        self._tables, self._classes = list(map(vars, self._modules)), {*map(type, self._modules)}
        self._names, self._parts = self._contents()
        self._parameters = [each for each in self._parts if isinstance(each, Tensor)]
        self._answers: dict[Hashable, list[Any]] = {}
        self._mode = None

    def _contents(self) -> tuple[list[str], list[Any]]:
        registries = [*filter(None, _chain(map(torch_private.parts_of, self._tables)))]
        return [*_chain(registries)], [*_chain(each.values() for each in registries)]

    def _refresh(self) -> None:
        names, parts = self._contents()
        if names != self._names or not all(map(operator.is_, parts, self._parts)):
            self._look()
