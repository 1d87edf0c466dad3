"""The errors and the warning of this library."""

from __future__ import annotations

import inspect
from typing import NamedTuple


class GraphError(RuntimeError):
    """Base class of the errors below."""


class CaptureError(GraphError):
    """A module does something that a CUDA graph cannot repeat."""


class FallbackError(GraphError):
    """A call cannot be replayed, and the policy or the situation rules out running it eagerly."""


class ReplayError(GraphError):
    """A backward pass cannot be replayed, so there is no right gradient to give."""


class MissingTransformerEngine(GraphError, ImportError):
    """A quantization option was given, but Transformer Engine is absent or cannot load."""


class FallbackWarning(UserWarning):
    """A call ran eagerly because it does not match its capture."""


class Mismatch(NamedTuple):
    """Why a call cannot replay: a key of ``stats.fallbacks``, and a sentence for the user."""

    cause: str
    detail: str


def user_stacklevel() -> int:
    """Return the `stacklevel` at which the caller's warning points outside us and torch."""
    frame, level = inspect.currentframe(), 0
    while frame and frame.f_globals.get("__name__", "").split(".")[0] in (__package__, "torch"):
        frame, level = frame.f_back, level + 1
    return level
