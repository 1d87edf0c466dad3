"""Find in a real call what a capture could not refuse in time."""

from __future__ import annotations

import traceback
from collections.abc import Callable
from typing import Any

import torch

from .._compat import distributed, dtensors, modes, torch_private
from . import known_operators
from .collectives import Collective
from .known_operators import TORCHS


class WaitWatch(modes.TransparentMode):
    """Sees the waits for the GPU, and the collectives."""

    is_on, has_seen_a_backward, has_custom_operators = True, False, False

    def __init__(self, on_wait: Callable[[], None]) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._on_wait = on_wait
        self.collectives: list[Collective] = []
        #: The process groups of the collectives inside custom operators.
        self.groups: set[Any] = set()

    @classmethod
    def can_look(cls) -> bool:
        return cls.KEEPS_COMPILED_CODE or not modes.has_compiled_code()

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if types and dtensors.are_among(types):
            return NotImplemented
        kwargs = kwargs or {}
        self.has_seen_a_backward |= torch_private.backward_id() != -1
        if modes.schema_of(func).is_collective:
            self.collectives += filter(None, [Collective.of(func, args, kwargs)])
        elif not known_operators.name_of(func):
            self.has_custom_operators |= not modes.schema_of(func).name.startswith(TORCHS)
            with distributed.noting_groups(self.groups):
                return func(*args, **kwargs)
        elif self.is_on and known_operators.waits(func, args, kwargs):
            if not _is_spared_under_capture(args[0]):
                self._on_wait()
        return func(*args, **kwargs)


def _is_spared_under_capture(first: Any) -> bool:
    """Say whether a wait is SyncBatchNorm's, or DDP's look at its marks."""
    if any(distributed.is_sync_batch_norm(frame) for frame, _ in traceback.walk_stack(None)):
        return True
    node = torch_private.running_node()
    is_between_nodes = node is None or hasattr(node, "variable")  # Only an accumulator has that.
    is_in_a_backward = torch_private.backward_id() != -1
    return is_in_a_backward and is_between_nodes and getattr(first, "dtype", None) is torch.int32
