"""Replace an attribute for the length of a block, and tell what it was."""

from __future__ import annotations

import contextlib
import gc
import types
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

#: Stands for an attribute or an item that is not there.
MISSING: Any = object()
#: The instance attribute in which a graphed module remembers what our others replaced.
ATTACHMENT = "_graphed_attributes"

#: By the id of a table and a key: each stand-in that is in place, and what it has replaced.
_active: dict[tuple[int, Any], list[tuple[Any, Any]]] = {}


class GraphedForward:
    """The base of a callable that takes the place of one of an object's methods."""

    #: The name under which the object has it, and what the object itself had under that.
    attribute = "forward"
    replaced: Any = MISSING


def is_ours(value: Any) -> bool:
    """Say whether an attribute's value is such a callable, or one of its methods."""
    return isinstance(value.__self__ if type(value) is types.MethodType else value, GraphedForward)


def table_of(owner: Any) -> dict[str, Any]:
    """Return an object's ``__dict__``, and for a class the dict behind that."""
    return gc.get_referents(vars(owner))[0] if isinstance(owner, type) else vars(owner)  # type: ignore[no-any-return]


@contextlib.contextmanager
def assigned(owner: Any, /, **values: Any) -> Iterator[None]:
    """`owner` is a class or an object with a ``__dict__``. It may only inherit an attribute."""
    replaced = {name: table_of(owner).get(name, MISSING) for name in values}
    assign(owner, values)
    try:
        yield
    finally:
        assign(owner, replaced)


@contextlib.contextmanager
def patched(owner: Any, /, **values: Any) -> Iterator[None]:
    """Do the same with stand-ins, in whose place a trace or a guard sees what they replace."""
    table = table_of(owner)
    with seen_through([(table, *item) for item in values.items()]), assigned(owner, **values):
        yield


@contextlib.contextmanager
def seen_through(stand_ins: Sequence[tuple[Mapping[str, Any], str, Any]]) -> Iterator[None]:
    """Whenever a table has this value under this key, a trace is to see what it has now."""
    for table, name, value in stand_ins:
        _active.setdefault((id(table), name), []).append((value, table.get(name, MISSING)))
    try:
        yield
    finally:
        for table, name, _ in stand_ins:
            _active[id(table), name].pop()
            if not _active[id(table), name]:
                del _active[id(table), name]


def assign(owner: Any, values: Mapping[str, Any]) -> None:
    """Set or delete attributes without any ``__setattr__`` of the owner's."""
    for name, value in values.items():
        if isinstance(owner, type):
            if value is not MISSING:
                type.__setattr__(owner, name, value)
            elif name in vars(owner):
                type.__delattr__(owner, name)
        elif value is MISSING:
            vars(owner).pop(name, None)
        else:
            vars(owner)[name] = value


def unpatched(table: Any, key: Any, value: Any) -> Any:
    """Return what a table would have in the place of this value, were it not for this library."""
    if type(key) is str:
        for stand_in, replaced in reversed(_active.get((id(table), key), ())):
            value = replaced if value is stand_in else value
        if isinstance(value, GraphedForward) and value.attribute == key:
            return value.replaced
    return value
