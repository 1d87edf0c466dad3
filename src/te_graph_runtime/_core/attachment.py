"""How to tell what this library has put on a module from what the module had."""

from __future__ import annotations

import types
from typing import Any

from .fallbacks import Stats

#: The instance attribute that remembers what the others replaced.
ATTACHMENT = "_graphed_attributes"


class GraphedForward:
    """The base of a callable that takes the place of a module's ``forward``."""


def is_ours(value: Any) -> bool:
    """Say whether an attribute's value is such a callable, one of its methods or its counts."""
    owner = value.__self__ if isinstance(value, types.MethodType) else value
    return isinstance(owner, (GraphedForward, Stats))
