"""Tell that none of many objects has got another class, or another ``__dict__``."""

from __future__ import annotations

import operator
import sys
from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import Any

from .host_memory import WORD, Fields, WordWatch, word

#: It is quicker to ask fewer objects than this.
MANY = 128
#: The positions of an object's class, and from Python 3.11 of the dict that lies before it.
_CLASS, _MANAGED_DICT = 1, -3
_HAS_A_MANAGED_DICT = 1 << 4


def of_classes_and_dicts(objects: Sequence[Any], owners: Sequence[Any]) -> Callable[[], bool]:
    """Return a function that says whether the objects still have their classes, and the owners
    their dicts."""
    classes, tables = [*map(type, objects)], [*map(vars, owners)]
    if len(objects) + len(owners) >= MANY and (fields := _fields_of(objects, owners)):
        watch = WordWatch(fields)
        vars(watch)["kept"] = objects, owners, classes, tables  # So no address is used again.
        return watch.holds
    return lambda: (
        [*map(type, objects)] == classes and all(map(operator.is_, map(vars, owners), tables))
    )


def _fields_of(objects: Sequence[Any], owners: Sequence[Any]) -> list[Fields]:
    """Return none unless every word has the value that it should."""
    if (WORD, sys.implementation.name) != (8, "cpython"):
        return []
    expected = [(each, _CLASS, type(each)) for each in objects]
    expected += [(each, _position_of_the_dict(type(each)), vars(each)) for each in owners]
    addresses: dict[int, list[int]] = defaultdict(list)
    for each, position, value in expected:
        if word(id(each), position) != id(value):
            return []
        addresses[position].append(id(each))
    return [(alike, [position]) for position, alike in addresses.items()]


def _position_of_the_dict(kind: type) -> int:
    is_managed = kind.__flags__ & _HAS_A_MANAGED_DICT
    return _MANAGED_DICT if is_managed else max(kind.__dictoffset__, 0) // WORD
