"""Find in a real call what a capture could not refuse in time."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from .._compat import distributed, modes, torch_private
from . import known_operators


class WaitWatch(modes.TransparentMode):
    """Sees the waits for the GPU, and the collectives inside custom operators."""

    is_on, has_seen_a_backward = True, False

    def __init__(self, on_wait: Callable[[], None]) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._on_wait = on_wait
        #: The process groups of those collectives.
        self.groups: set[Any] = set()

    @classmethod
    def can_look(cls) -> bool:
        return cls.KEEPS_COMPILED_CODE or not modes.has_compiled_code()

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        self.has_seen_a_backward |= torch_private.backward_id() != -1
        if known_operators.name_of(func) or modes.schema_of(func).is_collective:
            if self.is_on and known_operators.waits(func, args, kwargs or {}):
                self._on_wait()
            return func(*args, **(kwargs or {}))
        with distributed.noting_groups(self.groups):
            return func(*args, **(kwargs or {}))
