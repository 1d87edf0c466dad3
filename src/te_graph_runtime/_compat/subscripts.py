"""See the index of ``tensor[index]`` before torch does.

Under a torch function mode, torch asks each item of a NumPy index whether it overrides torch
functions, which takes about a microsecond an item. Assigning ``Tensor.__getitem__`` would make
every tensor a sequence to CPython for good, so the class's two slots for mappings are set by hand.
"""

from __future__ import annotations

import ctypes
import gc
from collections.abc import Callable
from typing import Any

from torch import Tensor

#: CPython's numbers for the slots.
_SLOTS = {"__getitem__": 5, "__setitem__": 3}
_get_slot = ctypes.PYFUNCTYPE(ctypes.c_size_t, ctypes.py_object, ctypes.c_int)(
    ("PyType_GetSlot", ctypes.pythonapi)
)
_note_change = ctypes.PYFUNCTYPE(None, ctypes.py_object)(("PyType_Modified", ctypes.pythonapi))
GET_ITEM, SET_ITEM = Tensor.__getitem__, Tensor.__setitem__


class _WithPythonsSlots:
    __getitem__ = __setitem__ = bool


class Subscripts:
    """Passes each index through a function, between `install` and `remove`."""

    def __init__(self, convert: Callable[[Tensor, Any], Any]) -> None:
        def __getitem__(tensor: Tensor, index: Any) -> Any:
            return GET_ITEM(tensor, convert(tensor, index))

        def __setitem__(tensor: Tensor, index: Any, value: Any) -> None:
            SET_ITEM(tensor, convert(tensor, index), value)

        #: torch hands a mode these in the place of its own.
        self.stand_ins: dict[Any, Any] = {__getitem__: GET_ITEM, __setitem__: SET_ITEM}
        self._names: dict[str, Any] = gc.get_referents(vars(Tensor))[0]
        self._words = (ctypes.c_size_t * (type.__basicsize__ // 8)).from_address(id(Tensor))
        self._slots = []
        for function in self.stand_ins:
            own, ours = (
                _get_slot(k, _SLOTS[function.__name__]) for k in (Tensor, _WithPythonsSlots)
            )
            places = [at for at, word in enumerate(self._words) if word == own]
            if len(places) == 1 and function.__name__ not in self._names:
                self._slots.append((function, places[0], own, ours))
        self.is_installed = False

    def install(self) -> None:
        if not any(function.__name__ in self._names for function, *_ in self._slots):
            self._set(True)

    def remove(self) -> None:
        if self.is_installed:
            self._set(False)

    def _set(self, is_installed: bool) -> None:
        for function, place, own, ours in self._slots:
            if is_installed:
                self._names[function.__name__] = function
            self._words[place] = ours if is_installed else own
            if not is_installed:
                del self._names[function.__name__]
        self.is_installed = is_installed
        _note_change(Tensor)
