"""Tell in one step that none of many dicts has changed.

From Python 3.12, torch numbers each change to a dict whose version it was ever asked for, from one
counter. So if a change of our own gets the very next number, there was no other. The exception is
an ``update()`` of an empty dict, which CPython reports as a clone and torch ignores.
"""

from __future__ import annotations

from collections.abc import Iterable

from .torch_private import dict_version

_probe: dict[int, object] = {}
_number, _epoch = 0, object()


def epoch() -> object:
    """Return an object that stays the same for as long as no watched dict changes."""
    global _number, _epoch
    _probe[0] = object()
    number = dict_version(_probe)
    if number != _number + 1:
        _epoch = object()
    _number = number
    return _epoch


def watch(tables: Iterable[object]) -> bool:
    """Return whether `epoch` will now show every change to these tables, unless empty."""
    return WORKS and all(isinstance(table, dict) and dict_version(table) for table in tables)


def _works() -> bool:
    """Try it on attributes, which some Pythons set without telling a dict's watchers."""

    class Owner:
        value: object = None

    owner, outcomes = Owner(), set()
    dict_version(vars(owner))
    for _ in range(20):  # Until the interpreter has specialised the assignment.
        before = epoch()
        owner.value = object()
        outcomes.add(epoch() is not before)
        before = epoch()
        object.__setattr__(owner, "value", object())
        outcomes.add(epoch() is not before)
    return outcomes == {True} and epoch() is epoch()


WORKS = dict_version is not None and _works()
