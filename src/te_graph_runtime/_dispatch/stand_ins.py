"""Take the place of one method of an object that belongs to the program."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

from .._core import threads
from .._core.patching import MISSING, GraphedForward, assign
from .._tape import call_watch


class StandIn(GraphedForward):
    """Takes the place of an object's method, and passes that and each call to `handle`. A copy of
    the object has the method itself, and so does a trace."""

    def __init__(
        self, owner: Any, name: str, handle: Callable[..., Any], runner: Any = None
    ) -> None:
        self._owner, self._handle, self.attribute, self.runner = owner, handle, name, runner
        self.replaced = vars(owner).get(name, MISSING)
        assign(owner, {name: self})

    @property
    def __wrapped__(self) -> Any:
        if self.replaced is not MISSING:
            return self.replaced
        kind = type(self._owner)
        found = next(vars(k)[self.attribute] for k in kind.__mro__ if self.attribute in vars(k))
        return found.__get__(self._owner, kind) if hasattr(found, "__get__") else found

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        if threads.bypassing:
            return self.__wrapped__(*args, **kwargs)
        return self._handle(self.__wrapped__, *args, **kwargs)

    def __getattr__(self, name: str) -> Any:
        return getattr(self.__wrapped__ if "replaced" in vars(self) else None, name)

    def __reduce__(self) -> tuple[Any, ...]:
        if self.replaced is not MISSING:
            return functools.partial, (self.replaced,)
        return functools.partial, (getattr(type(self._owner), self.attribute), self._owner)

    def remove(self) -> None:
        """If the program has put something around it, it stays there, and only passes calls on."""
        if vars(self._owner).get(self.attribute) is self:
            assign(self._owner, {self.attribute: self.replaced})
        self._handle = passed_on


def state_without_stand_ins(owner: Any) -> Any:
    """As an object's ``__getstate__``, it gives even a shallow copy its own methods."""
    state = getattr(type(owner), "__getstate__", vars)(owner)
    pairs = ((k, v.replaced if isinstance(v, StandIn) else v) for k, v in state.items())
    return {key: value for key, value in pairs if value is not MISSING and key != "__getstate__"}


def passed_on(function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    return function(*args, **kwargs)


call_watch.make_quiet(StandIn.__call__)
call_watch.make_quiet(passed_on)
call_watch.make_quiet(vars(StandIn)["__wrapped__"].fget)
