"""``on_fallback``: what to do about a call that cannot replay, and the count of what happened."""

from __future__ import annotations

import logging
import os
import warnings
from collections import Counter
from dataclasses import dataclass, field

from .._enums import StrEnum
from ..errors import Cause, FallbackError, FallbackWarning, Mismatch, user_stacklevel
from .log import logger

POLICY_VARIABLE = "TE_GRAPH_RUNTIME_FALLBACK"

_RECAPTURE = "Capture it again with samples like the real call"
_REMEDIES = {
    Cause.ORDER: (
        "Run each backward before the next forward, or capture every microbatch with `_order`"
    ),
    Cause.REQUIRES_GRAD: "Give the sample requires_grad=True",
    Cause.SHAPE: "Pad to the captured shape, or capture one graph per shape with graph_layers",
    Cause.NO_CUDA: 'Move it to a CUDA device, or pass on_fallback="silent"',
    Cause.HOST_RANDOM: "Draw them on the GPU, or outside the module",
    Cause.TE_IMPORT: "Repair or uninstall Transformer Engine",
    **dict.fromkeys(
        (Cause.PARAMETER, Cause.BUFFER, Cause.SUBMODULE, Cause.MODE, Cause.HOOK, Cause.ATTRIBUTE),
        "Undo the change, or capture it again",
    ),
    **dict.fromkeys(
        (Cause.AUTOCAST, Cause.FP8, Cause.RECIPE), "Capture it under the settings that it runs in"
    ),
}


@dataclass
class Stats:
    """Counts of what the calls of a graphed module did.

    Attributes
    ----------
    replays
        The number of forward calls that replayed a graph.
    fallbacks
        A ``Counter`` of the calls that did not match the capture, by cause. For the causes, see
        ``docs/correctness.md#when-a-call-does-not-match``.
    """

    replays: int = 0
    fallbacks: Counter[str] = field(default_factory=Counter)


class Policy(StrEnum):
    """The values of ``on_fallback``."""

    WARN = "warn"
    ERROR = "error"
    SILENT = "silent"

    @classmethod
    def chosen(cls, argument: str | None) -> Policy:
        """Return the policy that the argument names or, without one, the environment."""
        name = "on_fallback" if argument is not None else POLICY_VARIABLE
        value = argument if argument is not None else os.environ.get(POLICY_VARIABLE) or cls.WARN
        try:
            return cls(str(value).strip().lower())
        except ValueError:
            raise ValueError(f"{name} must be one of {tuple(cls)}, not {value!r}.") from None

    def report(self, name: str, mismatch: Mismatch, outcome: str, is_news: bool = True) -> None:
        """Log, and raise or warn. `outcome` says what happens if the program goes on."""
        logger.log(logging.INFO if is_news else logging.DEBUG, "%s: %s.", name, mismatch)
        if self is Policy.ERROR:
            raise error(name, mismatch, 'on_fallback is "error"')
        if self is Policy.WARN and is_news:
            message = _message(name, mismatch, outcome)
            warnings.warn(message, FallbackWarning, stacklevel=user_stacklevel())


def error(name: str, mismatch: Mismatch, why_not_eager: str) -> FallbackError:
    return FallbackError(_message(name, mismatch, why_not_eager))


def _message(name: str, mismatch: Mismatch, outcome: str) -> str:
    return f"{name}: {mismatch}. {outcome}. {_REMEDIES.get(mismatch.cause, _RECAPTURE)}."
