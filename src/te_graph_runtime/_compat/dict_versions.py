"""Tell in one step that none of many dicts has changed.

From Python 3.12, torch numbers each change to a dict whose version it was ever asked for, from one
counter. So if a change of our own gets the very next number, there was no other. The exception is
an ``update()`` of an empty dict, which CPython reports as a clone and torch ignores.
"""

from __future__ import annotations

import itertools
import operator
from collections.abc import Sequence
from typing import Any

from .torch_private import dict_version

_probe: dict[int, object] = {}
_number, _epoch = 0, object()


def _epoch_now() -> object:
    """Return an object that stays the same for as long as no watched dict changes."""
    global _number, _epoch
    _probe[0] = object()
    number = dict_version(_probe)
    if number != _number + 1:
        _epoch = object()
    _number = number
    return _epoch


class DictWatch:
    """Says which of some tables may have changed."""

    def __init__(self, tables: Sequence[Any]) -> None:
        self._tables = tables
        self.works = WORKS and all(isinstance(table, dict) for table in tables)
        self._epoch, self._versions, self._empty = object(), [0] * len(tables), list[Any]()

    def changed(self) -> Sequence[Any]:
        """Return them for the time since the last call. At first, and unless it `works`, all."""
        if not self.works:
            return self._tables
        if (epoch := _epoch_now()) is self._epoch and not (self._empty and any(self._empty)):
            return ()
        earlier, self._versions = self._versions, [*map(dict_version, self._tables)]
        self._epoch, found = epoch, [*filter(None, self._empty)]
        if earlier != self._versions:
            found += itertools.compress(self._tables, map(operator.ne, earlier, self._versions))
        if found:
            self._empty = [*itertools.filterfalse(None, self._tables)]
        return found


def _works() -> bool:
    """Try it on attributes, which some Pythons set without telling a dict's watchers."""

    class Owner:
        value: object = None

    owner, outcomes = Owner(), set()
    dict_version(vars(owner))
    for _ in range(20):  # Until the interpreter has specialised the assignment.
        before = _epoch_now()
        owner.value = object()
        outcomes.add(_epoch_now() is not before)
        before = _epoch_now()
        object.__setattr__(owner, "value", object())
        outcomes.add(_epoch_now() is not before)
    return outcomes == {True} and _epoch_now() is _epoch_now()


WORKS = dict_version is not None and _works()
