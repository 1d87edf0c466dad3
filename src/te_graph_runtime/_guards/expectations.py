"""What a value that a forward read was at capture, down through its tuples, lists and dicts."""

from __future__ import annotations

import copy
import operator
import reprlib
from collections import deque
from collections.abc import Callable, Collection, Iterator, Mapping
from typing import Any

from torch import Tensor

from .._core import attachment, trees
from .._core.attributes import MISSING, Keys, Store
from .tensor_guard import TensorGuard

_CONTAINERS = (dict, list, tuple, deque)


class Expectation:
    """A value that must stay equal, or for an arbitrary object the same."""

    def __init__(self, value: Any) -> None:
        self.value = value

    def difference(self, now: Any, name: str) -> str | None:
        was = self.value
        if now is was or trees.is_equal(was, now) or attachment.is_ours(now):
            return None
        return _changed(name, was, now)

    def parts(self, now: Any) -> Iterator[tuple[Expectation, Any]]:
        """Yield this and each expectation inside it, with the value that now meets it."""
        yield self, now


class ExpectedContents(Expectation):
    """A set or a NumPy array, which can change in place with no sign of it."""

    def __init__(self, value: Any) -> None:
        super().__init__(copy.copy(value))

    def difference(self, now: Any, name: str) -> str | None:
        was = self.value
        if type(now) is type(was):
            if now == was if isinstance(was, set) else _bits(now) == _bits(was):
                return None
        return _changed(name, was, now)


class ExpectedEnds(ExpectedContents):
    """A container that is too long to go through on every call."""

    def __init__(self, value: Any) -> None:
        self.value, self._ends = value, _ends(value)

    def difference(self, now: Any, name: str) -> str | None:
        is_same = now is self.value and len(now) == self._ends[0]
        is_same = is_same and all(map(operator.is_, _ends(now)[1:], self._ends[1:]))
        return None if is_same else f"`{name}` was changed after the capture"


class ExpectedTensor(Expectation):
    """A tensor that must keep its memory and its layout."""

    def __init__(self, guard: TensorGuard) -> None:
        self.guard = guard

    def difference(self, now: Any, name: str) -> str | None:
        return (words := self.guard.difference(now)) and f"`{name}` {words}"


class ExpectedContainer(Expectation):
    """A container whose `items` must each stay. Unless it `may_grow`, so must its size."""

    def __init__(self, value: Any, items: dict[Any, Expectation], may_grow: bool) -> None:
        self._type, self.items = type(value), items
        self.size = None if may_grow else len(value)

    def difference(self, now: Any, name: str) -> str | None:
        if type(now) is not self._type:
            return f"`{name}` was replaced after the capture"
        if self.size not in (None, len(now)):
            return f"`{name}` was captured with {self.size} items, but now has {len(now)}"
        present = _items(now)
        if self.size and list(present) != list(self.items):
            return f"`{name}` was captured with other keys, or with another order of them"
        differences = (
            expected.difference(present[key] if key in present else MISSING, f"{name}[{key!r}]")
            for key, expected in self.items.items()
        )
        return next(filter(None, differences), None)

    def parts(self, now: Any) -> Iterator[tuple[Expectation, Any]]:
        yield self, now
        for key, expected in self.items.items():
            yield from expected.parts(now[key])


def expect(
    value: Any,
    guard: Callable[[Tensor], TensorGuard],
    keys: Keys = (),
    state: Mapping[Keys, Store] = {},
    caches: Collection[Keys] = (),
    within: tuple[int, ...] = (),
) -> Expectation:
    """Describe the value at `keys`, leaving out the places at which forwards keep `state`."""
    if isinstance(value, Tensor):
        return ExpectedTensor(guard(value))
    if isinstance(value, set) or type(value).__name__ == "ndarray":
        return ExpectedContents(value)
    if not isinstance(value, _CONTAINERS) or id(value) in within:
        return Expectation(value)
    items = {
        key: expect(item, guard, (*keys, key), state, caches, (*within, id(value)))
        for key, item in _items(() if keys in state else value).items()
        if state.get((*keys, key), Store.APPEND) is Store.APPEND
    }
    may_grow = keys in caches or any(keys in (each, each[:-1]) for each in state)
    return ExpectedContainer(value, items, may_grow)


def _ends(container: Any) -> tuple[Any, ...]:
    items = container.values() if isinstance(container, dict) else container
    return len(container), next(iter(items)), next(reversed(items))


def _bits(array: Any) -> tuple[Any, ...]:
    return array.dtype, array.shape, array.tobytes()


def _items(container: Any) -> Mapping[Any, Any]:
    return container if isinstance(container, dict) else dict(enumerate(container))


def _changed(name: str, was: Any, now: Any) -> str:
    if was is MISSING:
        return f"`{name}` was set after the capture"
    if all(isinstance(value, (set, *trees.VALUE_TYPES)) for value in (was, now)):
        return f"`{name}` was captured as {reprlib.repr(was)}, but is now {reprlib.repr(now)}"
    return f"`{name}` was {'removed' if now is MISSING else 'replaced'} after the capture"
