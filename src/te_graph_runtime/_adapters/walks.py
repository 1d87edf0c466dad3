"""Answer a trainer's walks over a model from the last one, while the model has the same parts."""

from __future__ import annotations

import itertools
import operator
from collections.abc import Callable, Hashable, Iterator
from typing import Any

from torch import Tensor, nn

from .._compat import object_watches, torch_private, trainers
from .._compat.dict_versions import DictWatch
from .._core.grads import are_present, grad_of, set_grads
from .._core.patching import MISSING, GraphedForward

LISTS = "named_modules", "named_parameters"
_OF_TRAIN = "train", "children", "named_children"
_chain = itertools.chain.from_iterable
_mode_of = operator.attrgetter("training")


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
        if self._mode is mode and self._is_in_that_mode() and self._are_plain(*_OF_TRAIN):
            return self._model
        self._mode = mode
        self._inner.discard("mode")
        return own(mode)

    def zero_grad(self, own: Callable[..., Any], *args: Any, **kwargs: Any) -> None:
        self._refresh()
        if args or kwargs or not self._are_plain("zero_grad", "parameters", *LISTS):
            return own(*args, **kwargs)  # type: ignore[no-any-return]
        have = are_present(map(grad_of, self._parameters))
        set_grads(itertools.compress(self._parameters, have))
        return None

    def _listed(self, kind: str, own: Callable[..., Any], args: Any, kwargs: Any) -> Iterator[Any]:
        key, are_simple = (kind, args, *kwargs.items()), {*map(type, (*args, *kwargs.values()))}
        self._refresh()
        if not (are_simple <= {bool, str} and self._are_plain(*LISTS)):
            return own(*args, **kwargs)  # type: ignore[no-any-return]
        if key not in self._answers:
            self._answers[key] = list(own(*args, **kwargs))
        return iter(self._answers[key])

    def _is_in_that_mode(self) -> bool:
        modules = self._modules[: self._owners if "mode" in self._inner else None]
        if is_in_it := {*map(_mode_of, modules)} == {self._mode}:
            self._inner.add("mode")
        return is_in_it

    def _are_plain(self, *names: str) -> bool:
        """Say whether no module has methods of the program's own under these names."""
        for name in names:
            tables = self._tables[: self._owners if name in self._inner else None]
            patches = filter(None, map(operator.methodcaller("get", name), tables))
            if not all(isinstance(p, GraphedForward) and p.replaced is MISSING for p in patches):
                return False
            self._inner.add(name)
        return all(trainers.is_plain(getattr(k, name)) for k in self._classes for name in names)

    def _look(self) -> None:
        modules = [module for _, module in nn.Module.named_modules(self._model)]
        owners = [self._model, *filter(trainers.counts_parameters, modules[1:])]
        #: The first so many of the modules may get stand-ins.
        self._modules, self._owners = [*dict.fromkeys((*owners, *modules))], len(owners)
        self._tables, self._classes = list(map(vars, self._modules)), {*map(type, self._modules)}
        self._are_the_same = object_watches.of_classes_and_dicts(self._modules, self._modules)
        self._names, self._parts = self._contents()
        self._parameters = [each for each in self._parts if isinstance(each, Tensor)]
        self._answers: dict[Hashable, list[Any]] = {}
        self._mode = None
        self._watch_anew()

    def _watch_anew(self) -> None:
        """The owners' attributes change with each stand-in, so those are left out."""
        self._own = self._registries(self._owners)
        self._watch = DictWatch([*self._tables[self._owners :], *self._registries()])
        self._watch.changed()
        #: What is known to be in order in the other modules: the mode, and methods by their names.
        self._inner: set[str] = set()

    def _registries(self, modules: int | None = None) -> list[Any]:
        return [*_chain(map(torch_private.parts_of, self._tables[:modules]))]

    def _contents(self) -> tuple[list[str], list[Any]]:
        registries = [*filter(None, self._registries())]
        return [*_chain(registries)], [*_chain(each.values() for each in registries)]

    def _refresh(self) -> None:
        if not self._are_the_same():
            return self._look()
        own = self._registries(self._owners)
        if self._watch.changed() or any(map(operator.is_not, own, self._own)):
            names, parts = self._contents()
            if names != self._names or not all(map(operator.is_, parts, self._parts)):
                self._look()
            else:
                self._watch_anew()
