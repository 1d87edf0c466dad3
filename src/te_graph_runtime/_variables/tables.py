"""Everything that holds a variable, as a mapping that a guard can read."""

from __future__ import annotations

import contextlib
import functools
import gc
import itertools
import threading
import weakref
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping, MutableMapping
from contextvars import ContextVar
from types import MappingProxyType, MemberDescriptorType
from typing import Any

from .._compat import transformers
from .._core.attributes import MISSING

_CACHED: type = type(functools.cache(id))
_MOST_CACHED = 64
#: By the identity of its table, which is read-only, each class that was looked into.
_classes: MutableMapping[int, type] = weakref.WeakValueDictionary()


class Slots(MutableMapping[str, Any]):
    """The attributes of an object without a ``__dict__``, such as a closure's cell."""

    def __init__(self, owner: Any) -> None:
        self._owner = owner

    def __getitem__(self, name: str) -> Any:
        try:
            return getattr(self._owner, name)
        except (AttributeError, ValueError):  # The latter is for an empty cell.
            raise KeyError(name) from None

    def __setitem__(self, name: str, value: Any) -> None:
        setattr(self._owner, name, value)

    def __delitem__(self, name: str) -> None:
        delattr(self._owner, name)

    def __iter__(self) -> Iterator[str]:
        return iter(())

    def __len__(self) -> int:
        return 0


class _Answer(Slots):
    """What a function returns, under any key."""

    def __getitem__(self, name: str) -> Any:
        return self._owner()


def hidden_places(value: Any) -> Iterator[tuple[Mapping[Any, Any], Any]]:
    """Yield a table and a key for all that one of Python's own holders keeps out of sight."""
    if isinstance(value, functools.partial):
        yield from zip(itertools.repeat(Slots(value)), ("args", "keywords"))
    elif isinstance(value, weakref.ref):
        yield _Answer(value), "value"
    elif isinstance(value, ContextVar) and value.name != transformers.COLLECTOR:
        yield _Answer(functools.partial(value.get, None)), "value"
    elif isinstance(value, (MappingProxyType, _CACHED)):
        for part in gc.get_referents(value):
            if type(value) is _CACHED and type(part) is dict:
                keys = () if part is vars(value) else itertools.islice(part, _MOST_CACHED)
                yield from zip(itertools.repeat(MappingProxyType(part)), keys)  # Never rewound.
            elif not callable(part):
                yield {"value": part}, "value"


def unproxied(value: Any) -> Any:
    try:
        return value.__repr__.__self__ if type(value) in weakref.ProxyTypes else value
    except ReferenceError:
        return MISSING


def class_data(kind: type) -> set[str]:
    """Return the names of a class's attributes that are neither methods nor properties."""
    members = (item for base in kind.__mro__ for item in vars(base).items())
    data = (name for name, each in members if not (callable(each) or hasattr(each, "__get__")))
    return {name for name in data if not name.startswith("__")}


def lookup(table: Mapping[Any, Any], key: Any) -> Any:
    """A subclass of dict may well have a ``get`` of another kind."""
    return table[key] if key in table else MISSING


def own_attributes(owner: Any) -> Mapping[str, Any]:
    """Return an object's ``__dict__``, without running any code of its class."""
    if isinstance(owner, (type, threading.local)):
        return vars(owner)
    try:
        return object.__getattribute__(owner, "__dict__")  # type: ignore[no-any-return]
    except AttributeError:
        return {}


def lookup_order(owner: Any, name: str) -> list[Mapping[str, Any]]:
    """Return the tables in which an attribute is looked for, up to the one that has it."""
    tables = [] if isinstance(owner, type) else [own_attributes(owner)]
    if tables and name in tables[0]:
        return tables
    for base in (owner if isinstance(owner, type) else type(owner)).__mro__:
        _classes[_identity(vars(base))] = base
        if name in vars(base):
            is_slot = isinstance(vars(base)[name], MemberDescriptorType)
            return [Slots(owner)] if is_slot else [*tables, vars(base)]
        tables += [vars(base)] if isinstance(owner, type) else []
    return tables


def rewinder(
    places: Iterable[tuple[Mapping[Any, Any], Any]], containers: Iterable[Any]
) -> Callable[[], None]:
    """Return a function that gives these keys of tables, and these containers, what they have."""
    values = [(table, key, lookup(table, key)) for table, key in places]
    copies = [(each, each.copy()) for each in containers if isinstance(each, (dict, list, deque))]
    return functools.partial(_rewind, values, copies)


def _rewind(values: list[tuple[Any, Any, Any]], copies: list[tuple[Any, Any]]) -> None:
    for table, key, value in values:
        if lookup(table, key) is not value:
            with contextlib.suppress(TypeError, AttributeError):  # Some cannot be written.
                kind = _classes.get(_identity(table)) if type(table) is MappingProxyType else None
                table = table if kind is None else Slots(kind)
                if value is MISSING:
                    del table[key]
                else:
                    table[key] = value
    for container, copy in copies:
        if _identities(container) != _identities(copy):
            container.clear()
            (container.update if isinstance(container, dict) else container.extend)(copy)


def _identity(view: Mapping[Any, Any]) -> int:
    return id(gc.get_referents(view)[0])


def _identities(container: Any) -> list[int]:
    return list(map(id, (*container, *(container.values() if isinstance(container, dict) else ()))))
