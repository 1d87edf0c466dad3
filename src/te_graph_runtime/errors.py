"""The errors and the warning of this library, and the causes for which a call cannot replay."""

from __future__ import annotations

import inspect
from collections.abc import Callable

from ._enums import StrEnum

PACKAGE = __name__.partition(".")[0]


class GraphError(RuntimeError):
    """The base class of this library's errors.

    Any other error in a warm-up pass or a captured pass keeps its type. Its message gains the name
    of the module, the pass, and the line of your code that failed.
    """


class CaptureError(GraphError):
    """A module does something that a CUDA graph cannot repeat."""


class FallbackError(GraphError):
    """A call cannot be replayed, and the policy or the situation rules out running it eagerly."""


class ReplayError(GraphError):
    """A backward has no right gradient to give, from its graph or from a new forward."""


class MissingTransformerEngine(GraphError, ImportError):
    """A quantization option was given, but Transformer Engine is absent or cannot load."""


class FallbackWarning(UserWarning):
    """A call does not match its capture, or a capture cannot give all that was asked of it.

    The message says what differs, what happens instead, and how to fix it. Usually the call runs
    eagerly. See ``docs/correctness.md#when-a-call-does-not-match``.
    """


class Cause(StrEnum):
    """Why a call does not replay: the keys of ``stats.fallbacks`` and ``stats.eager``."""

    SHAPE = "shape"
    DTYPE = "dtype"
    DEVICE = "device"
    STRUCTURE = "structure"
    REQUIRES_GRAD = "requires_grad"
    CONSTANT = "constant"
    KEYWORD = "keyword"
    UNCAPTURED_TENSOR = "uncaptured_tensor"
    PARAMETER = "parameter"
    BUFFER = "buffer"
    SUBMODULE = "submodule"
    MODE = "mode"
    ATTRIBUTE = "attribute"
    HOOK = "hook"
    AUTOCAST = "autocast"
    OLD_CASTS = "old_casts"
    FP8 = "fp8"
    RECIPE = "recipe"
    ORDER = "order"
    NO_CUDA = "no_cuda"
    HOST_RANDOM = "host_random"
    TE_IMPORT = "te_import"
    GRAD_MODE = "grad_mode"
    TRANSFORM = "transform"
    TENSOR = "tensor"
    ALLOCATOR = "allocator"
    SIDE_EFFECT = "side_effect"
    GENERATOR = "generator"
    AUDIT = "audit"
    UNCAPTURABLE = "uncapturable"
    MEMORY = "memory"
    STORED_HISTORY = "stored_history"
    OPTIMIZER = "optimizer"
    TRAINER = "trainer"
    BRANCHES = "branches"
    LIBRARY = "library"
    BACKWARD = "backward"
    # Eager calls that are no fallback.
    SETUP = "setup"
    NO_GRAPH = "no_graph"
    DISABLED = "disabled"
    OUTER_CAPTURE = "outer_capture"
    AUDIT_CALL = "audit_call"
    RECOMPUTATION = "recomputation"
    REPLICA = "replica"
    WARMUP = "warmup"
    CAPTURE_TIME = "capture_time"
    NO_GAIN = "no_gain"
    COLLECTIVE = "collective"
    OVERLAP = "overlap"
    UNSETTLED = "unsettled"
    THREAD = "thread"


class Tier(StrEnum):
    """How much of a step is replayed, from the most to the least."""

    WHOLE_STEP = "whole step"
    FORWARD_AND_BACKWARD = "forward and backward"
    UNITS = "units"
    EAGER = "eager"


class Mismatch:
    """One difference between a call and a capture. `detail`, or ``str``, gives it in words.

    Most mismatches are only counted, so the words may be a function that is called on demand.
    """

    __slots__ = ("_detail", "argument", "cause")

    def __init__(
        self, cause: Cause, detail: str | Callable[[], str], argument: str | None = None
    ) -> None:
        """`argument` is the path of the argument that differs, if one does."""
        self.cause, self._detail, self.argument = cause, detail, argument

    @property
    def detail(self) -> str:
        return self._detail if isinstance(self._detail, str) else self._detail()

    def __str__(self) -> str:
        return self.detail


def user_stacklevel() -> int:
    """Return the `stacklevel` at which the caller's warning points outside us and torch."""
    frame, level = inspect.currentframe(), 0
    while frame and frame.f_globals.get("__name__", "").split(".")[0] in (PACKAGE, "torch"):
        frame, level = frame.f_back, level + 1
    return level
