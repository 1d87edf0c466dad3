"""How to tell what this library has put on a module from what the module had."""

from __future__ import annotations

from typing import Any

#: The instance attribute that remembers what the others replaced.
ATTACHMENT = "_graphed_attributes"
_NAMES = frozenset({ATTACHMENT, "backward_dw", "reset", "stats", "__getstate__"})


class GraphedForward:
    """The base of a callable that takes the place of a module's ``forward``."""


def is_ours(key: str, value: Any) -> bool:
    return key in _NAMES or (key == "forward" and isinstance(value, GraphedForward))
