"""What a call has written to lasting objects: how to undo that, and how to do it again."""

from __future__ import annotations

import contextlib
import enum
import functools
import itertools
import operator
import weakref
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple

from torch import Tensor, nn

from .._compat import modes
from .._core import autograd_graph, patching
from .._core.patching import MISSING
from . import reads
from .reads import Source

#: As a key, stands for all of a container.
WHOLE: Any = None


class Store(enum.Enum):
    """The kinds of write that are fully understood."""

    ASSIGN = "place = value"
    ADD = "place += number"
    APPEND = "place.append(value)"
    REFILL = "place.clear()"
    DATA = "place.data = tensor"


_GROWING = (Store.ADD, Store.APPEND)


class Place:
    """A key of a lasting dict or list, or a slot of another lasting object.

    It follows its container if a guard finds that replaced. Places of two traces are equal if they
    were the same place then.
    """

    __slots__ = ("_identity", "key", "table")

    def __init__(self, table: Source, key: Any) -> None:
        self.table, self.key, self._identity = table, key, (id(table.value), key)

    @classmethod
    def on(cls, module: nn.Module, name: str) -> Place:
        known = reads.Reads()
        return cls(known.attributes_of(known.root(module, "")), name)

    def __hash__(self) -> int:
        return hash(self._identity)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Place) and self._identity == other._identity

    @property
    def name(self) -> str:
        return self.table.name_of(self.key)

    @property
    def module(self) -> nn.Module | None:
        return self.table.module

    def get(self) -> Any:
        table = self.table.value
        if self.key is WHOLE:
            return table
        return (reads.item if isinstance(table, reads.CONTAINERS) else reads.attribute)(
            table, self.key
        )

    def store(self, how: Store, value: Any) -> None:
        if how is Store.ASSIGN:
            self._assign(value)
        elif how is Store.ADD:
            self._assign(functools.reduce(operator.iadd, value, self.get()))
        elif how is Store.DATA:
            self.get().data = value
        else:
            _fill(self.table.value, value, keeps=how is Store.APPEND)

    def _assign(self, value: Any) -> None:
        table, holder = self.table.value, self.table.parent
        if self.table.is_namespace and holder and isinstance(holder.value, type):
            patching.assign(holder.value, {self.key: value})
        elif isinstance(table, reads.CONTAINERS):
            if value is not MISSING:
                _method(table, "__setitem__")(table, self.key, value)
            elif self.get() is not MISSING:
                _method(table, "__delitem__")(table, self.key)
        elif value is not MISSING:
            _method(table, "__setattr__")(table, self.key, value)
        elif self.get() is not MISSING:
            _method(table, "__delattr__")(table, self.key)


class Change(NamedTuple):
    """One place that a call has written. For an addition `value` is the numbers, and for an append
    the new items."""

    place: Place
    how: Store
    value: Any
    previous: Any


class _Entry(NamedTuple):
    how: Store
    #: Of a container that can lose items, a copy. Of one that only grows, the length.
    previous: Any
    #: The numbers that were added, or as many items as were appended.
    additions: list[Any]


class Ledger:
    """Knows what some places had at one time. It can put that back whatever has run since."""

    def __init__(self, expected: Iterable[Change] = ()) -> None:
        """`expected` are the changes of a call that is about to be made again, untraced."""
        self.entries: dict[Place, _Entry] = {}
        #: By the id of a container or a buffer that compiled code may change, the way back.
        self._restorers: dict[int, Callable[[], None]] = {}
        for place, how, value, _ in expected:
            self.note(place, how, value if how in _GROWING else ())

    def note(self, place: Place, how: Store, additions: Iterable[Any] = ()) -> None:
        """Note a write that is about to happen."""
        entry = self.entries.get(place)
        if entry is None:
            entry = self.entries[place] = _Entry(how, _state_of(place, how), [])
        elif how is Store.REFILL and entry.how is Store.APPEND:
            is_length = type(entry.previous) is int
            first = list(place.get())[: entry.previous] if is_length else entry.previous
            self.entries[place] = _Entry(how, first, [])
        elif how is Store.ASSIGN and entry.how is Store.ADD:
            self.entries[place] = _Entry(how, entry.previous, [])
        entry.additions.extend(additions if how is Store.ADD else (None for _ in additions))

    def note_late(self, place: Place, how: Store, previous: Any) -> None:
        """Note a write that has happened."""
        self.entries.setdefault(place, _Entry(how, previous, []))

    def keep(self, value: Any) -> None:
        """Note that code which shows no writes is about to get a container or a buffer."""
        if id(value) not in self._restorers and not isinstance(value, tuple):
            if isinstance(value, reads.CONTAINERS):
                copy = _copy_of(value)
                self._restorers[id(value)] = lambda: _refill(value, copy)
            else:
                self._restorers[id(value)] = reads.Data(value).restore

    def changes(self) -> Iterator[Change]:
        for place, (how, previous, additions) in self.entries.items():
            now = place.get()
            if how is Store.APPEND:
                now = list(itertools.islice(reversed(now), len(additions)))[::-1]
            elif how is not Store.ASSIGN:
                now = {Store.ADD: additions}.get(how) or _state_of(place, how)
            if not (now is previous is MISSING):
                yield Change(place, how, now, previous)

    def undo(self, is_chosen: Callable[[Place], bool] | None = None) -> None:
        for restore in self._restorers.values() if is_chosen is None else ():
            restore()
        for place, (how, previous, _) in reversed(self.entries.items()):
            if is_chosen is not None and not is_chosen(place):
                continue
            if how in (Store.ASSIGN, Store.ADD):
                place.store(Store.ASSIGN, previous)
            elif how is Store.DATA:
                place.store(how, previous)
            elif type(previous) is int:
                for _ in range(len(table := place.get()) - previous):
                    _method(table, "pop")(table)
            else:
                _refill(place.get(), previous)


#: The places that some forward gives a new tensor on every call.
_state: set[Any] = set()


def declare_state(place: Place) -> None:
    """Note that no graph may read the tensors at this place where they lie."""
    source: Source | None = place.table
    while source is not None and place._identity not in _state:
        with contextlib.suppress(TypeError):  # Not every object can be watched.
            weakref.finalize(source.value, _state.discard, place._identity).atexit = False
            break
        source = source.parent
    _state.add(place._identity)


def is_state(table: Any, key: Any) -> bool:
    return (id(table), key) in _state


def _state_of(place: Place, how: Store) -> Any:
    value = place.get()
    if how is Store.DATA:
        assert isinstance(value, Tensor)
        with modes.untraced():
            return value.data
    if how is Store.APPEND and getattr(value, "maxlen", None) is None:
        return reads.size(value)
    return _copy_of(value) if place.key is WHOLE else value


def _method(owner: Any, name: str) -> Any:
    """Return the compiled method. What a subclass adds to it was traced."""
    methods = (vars(base).get(name) for base in type(owner).__mro__)
    return next(each for each in methods if hasattr(each, "__objclass__"))


def _copy_of(container: Any) -> Any:
    if isinstance(container, dict):
        return {key: reads.item(container, key) for key in reads.keys(container, None).value}
    return list(_method(container, "__iter__")(container))


def _refill(container: Any, copy: Any) -> None:
    was, now = ([*c, *c.values()] if type(c) is dict else c for c in (copy, _copy_of(container)))
    if len(was) != len(now) or any(map(operator.is_not, was, now)):
        _fill(container, copy, keeps=False)


def _fill(container: Any, items: Any, keeps: bool) -> None:
    if not keeps:
        _method(container, "clear")(container)
    for key, value in items.items() if isinstance(container, dict) else ():
        _method(container, "__setitem__")(container, key, value)
    if not isinstance(container, dict):
        is_sequence = isinstance(container, (list, deque))
        _method(container, "extend" if is_sequence else "update")(container, items)


def computed_for(root: nn.Module) -> dict[Place, Tensor]:
    """Return the attributes in a module's tree that are tensors with a history."""
    return {
        Place.on(module, name): value
        for module in root.modules()
        for name, value in vars(module).items()
        if type(value) is Tensor and not autograd_graph.is_leaf(value)
    }
