"""Tell in one step that none of many dicts has changed.

From Python 3.12, torch numbers each change to a dict whose version it was ever asked for, from one
counter. So if a change of our own gets the very next number, there was no other. The exceptions are
an ``update()`` of an empty dict, which CPython reports as a clone and torch ignores, and the order
of an ``OrderedDict``, which is kept outside its dict.

A trainer changes some such dict on every step. Up to Python 3.12, each dict also carries the
version tag of PEP 509, so one gather then shows that the change was to none of ours.
"""

from __future__ import annotations

import itertools
import operator
import sys
from collections import OrderedDict
from collections.abc import Callable, Sequence
from typing import Any

from .host_memory import WORD, WordWatch, word
from .torch_private import dict_version

#: It is quicker to ask fewer dicts than this for their versions.
MANY = 128
#: The position of ``ma_version_tag`` among a dict's words.
_TAG = 3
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
        self._has_tags = HAVE_TAGS and len(tables) >= MANY
        self.works = (WORKS or self._has_tags) and all(isinstance(t, dict) for t in tables)
        self._epoch, self._versions, self._empty = object(), [0] * len(tables), list[Any]()
        self._ordered, self._order = list[Any](), list[int]()
        self._tags: WordWatch | None = None

    def changed(self) -> Sequence[Any]:
        """Return them for the time since the last call. At first, and unless it `works`, all."""
        if not self.works:
            return self._tables
        last, self._epoch = self._epoch, _epoch_now() if WORKS else object()
        is_filled = self._empty and any(self._empty)
        is_reordered = self._ordered and _order_of(self._ordered) != self._order
        if self._epoch is last or (self._tags is not None and self._tags.renew()):
            if not (is_filled or is_reordered):
                return ()
        elif self._tags is None and self._has_tags and self._versions[0]:
            self._tags = _tags_of(self._tables)  # Most watches never get this second look.
        earlier, self._versions = self._versions, [*map(dict_version, self._tables)]
        found = [*filter(None, self._empty), *(self._ordered if is_reordered else ())]
        if earlier != self._versions:
            found += itertools.compress(self._tables, map(operator.ne, earlier, self._versions))
        if found:
            self._empty = [*itertools.filterfalse(None, self._tables)]
            self._ordered = [each for each in self._tables if _can_be_reordered(each)]
            self._order = _order_of(self._ordered)
        return found


def _can_be_reordered(table: Any) -> bool:
    return isinstance(table, OrderedDict) and len(table) > 1


def _order_of(tables: Sequence[Any]) -> list[int]:
    return [*map(id, itertools.chain.from_iterable(tables))]


def _tags_of(tables: Sequence[Any]) -> WordWatch:
    return WordWatch([(list(map(id, tables)), [_TAG])])


def _sees_attributes(watch: Callable[[dict[str, Any]], Callable[[], bool]]) -> bool:
    """Some Pythons set those without a word. `watch` gives a test that a dict is unchanged."""

    class Owner:
        value: object = None

    owner, outcomes = Owner(), set()
    dict_version(vars(owner))
    for _ in range(20):  # Until the interpreter has specialised the assignment.
        holds = watch(vars(owner))
        owner.value = object()
        outcomes.add(holds())
        holds = watch(vars(owner))
        object.__setattr__(owner, "value", object())
        outcomes.add(holds())
    return outcomes == {False} and watch(vars(owner))()


def _by_the_epoch(_: object) -> Callable[[], bool]:
    before = _epoch_now()
    return lambda: _epoch_now() is before


def _by_the_tag(table: object) -> Callable[[], bool]:
    before = word(id(table), _TAG)
    return lambda: word(id(table), _TAG) == before


WORKS = dict_version is not None and _sees_attributes(_by_the_epoch)
HAVE_TAGS = (
    dict_version is not None
    and (WORD, sys.implementation.name) == (8, "cpython")
    and sys.version_info < (3, 13)
    and _sees_attributes(_by_the_tag)
)
