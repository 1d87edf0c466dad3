"""Note which attributes of which modules a pass looks up, whether or not they exist."""

from __future__ import annotations

import contextlib
import sys
import threading
from collections.abc import Callable, Iterator
from types import FrameType
from typing import Any

from torch import nn

from .._compat import torch_private
from ..errors import PACKAGE

#: A set that keeps its order.
Names = dict[str, None]
# nn.Module's own way to an attribute goes through its tables, which is no use of them.
_PLUMBING = {
    getattr(nn.Module, name).__code__
    for name in ("__getattr__", "__setattr__", "__delattr__", "register_buffer")
}


class AttributeTrace:
    """The attributes that passes have read before assigning them."""

    def __init__(self, meet: Callable[[nn.Module], None] | None = None) -> None:
        """`meet` is called just before a pass first uses a module."""
        self.reads: dict[nn.Module, Names] = {}
        #: Those that they assigned, whether or not that changed the value.
        self.assigned: set[tuple[int, str]] = set()
        self._by_id: dict[int, Names] = {}
        self._meet, self._is_busy = meet, False

    @contextlib.contextmanager
    def watching(self) -> Iterator[None]:
        """Watch this thread."""
        thread, assign = threading.get_ident(), nn.Module.__setattr__

        def names_of(module: nn.Module, caller: FrameType) -> Names | None:
            if self._is_busy or threading.get_ident() != thread or _is_bookkeeping(caller):
                return None
            names = self._by_id.get(id(module))
            return self._add(module) if names is None else names

        def get(module: nn.Module, name: str) -> Any:
            if (names := names_of(module, sys._getframe(1))) is not None:
                if (id(module), name) not in self.assigned:
                    names[name] = None
            return object.__getattribute__(module, name)

        def set_(module: nn.Module, name: str, value: Any) -> None:
            if names_of(module, sys._getframe(1)) is not None:
                self.assigned.add((id(module), name))
            assign(module, name, value)

        nn.Module.__getattribute__, nn.Module.__setattr__ = get, set_  # type: ignore[method-assign,assignment]
        try:
            yield
        finally:
            del nn.Module.__getattribute__
            nn.Module.__setattr__ = assign  # type: ignore[method-assign]

    def _add(self, module: nn.Module) -> Names | None:
        if torch_private.CHILDREN not in object.__getattribute__(module, "__dict__"):
            return None  # It is still being built.
        self._is_busy = True
        try:
            names = self.reads[module] = self._by_id[id(module)] = {}
            if self._meet is not None:
                self._meet(module)
        finally:
            self._is_busy = False
        return names


def _is_bookkeeping(frame: FrameType) -> bool:
    return frame.f_code in _PLUMBING or frame.f_globals.get("__name__", "").startswith(PACKAGE)
