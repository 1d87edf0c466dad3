"""Notice calls of compiled extensions, which pass no dispatch mode and declare no writes."""

from __future__ import annotations

import contextlib
import functools
import sys
from collections import deque
from collections.abc import Callable, Iterator
from types import FrameType, ModuleType
from typing import Any

from torch import Tensor, nn

from .._compat import modes
from ..errors import PACKAGE

_HARMLESS = {*sys.stdlib_module_names, "torch", "numpy"}
#: What these packages hand to extensions is known, and is saved by other means.
_KNOWN_CALLERS = (PACKAGE, "torch.", "transformer_engine.pytorch.")
_UNKNOWN_CALLERS = ("transformer_engine.pytorch.optimizers",)


@contextlib.contextmanager
def watching(before_call: Callable[[Iterator[Tensor]], None]) -> Iterator[None]:
    """Before each such call on this thread, pass on the tensors that its caller has in sight.

    Python does not show the call's arguments. Under a profiler, it shows nothing.
    """

    @modes.never_compiled
    def on_event(frame: FrameType, event: str, function: Any) -> None:
        if event == "c_call":
            home = function.__module__ or _home_of(function.__self__.__class__, function.__name__)
            is_extension = home.partition(".")[0] not in _HARMLESS
            if is_extension or function.__name__ == "data_ptr":
                caller = frame.f_globals.get("__name__", "")
                if not caller.startswith(_KNOWN_CALLERS) or caller.startswith(_UNKNOWN_CALLERS):
                    before_call(_in_sight_of(frame) if is_extension else iter([function.__self__]))

    if sys.getprofile() is not None:
        yield
        return
    sys.setprofile(on_event)
    try:
        yield
    finally:
        sys.setprofile(None)


@functools.lru_cache(1024)
def _home_of(kind: type, method: str) -> str:
    """Return the module of the base class that has this method in compiled code."""
    members = (vars(base).get(method) for base in kind.__mro__)
    return next((m.__objclass__ for m in members if hasattr(m, "__objclass__")), kind).__module__  # type: ignore[union-attr]


def _in_sight_of(frame: FrameType) -> Iterator[Tensor]:
    """Follow its variables through containers, and through the attributes that its code names."""
    names, seen = frame.f_code.co_names, {}
    pending = [*frame.f_locals.values(), *map(frame.f_globals.get, names)]
    while pending:
        if id(value := pending.pop()) in seen:
            continue
        seen[id(value)] = value
        if isinstance(value, Tensor):
            yield value
        if isinstance(value, (list, tuple, deque, set, dict)):
            pending += value.values() if isinstance(value, dict) else value
        elif isinstance(value, nn.Module):
            own = {**vars(value), **dict(value.named_children())}
            pending += (*value.parameters(False), *value.buffers(False), *map(own.get, names))
        elif not isinstance(value, (ModuleType, type)):
            pending += map(getattr(value, "__dict__", {}).get, names)
