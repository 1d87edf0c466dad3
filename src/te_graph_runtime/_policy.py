"""``on_fallback``: what to do about a call that cannot replay, and the count of what happened."""

from __future__ import annotations

import warnings
from collections import Counter
from dataclasses import dataclass, field

from ._options import ERROR, WARN
from .errors import FallbackError, FallbackWarning, Mismatch, user_stacklevel

_RECAPTURE = "Capture it again with samples like the real call"
_REMEDIES = {
    "order": "Run each backward before the next forward, or capture every microbatch with `_order`",
    "requires_grad": "Give the sample requires_grad=True",
    "shape": "Pad to the captured shape, or capture one graph per shape with graph_layers",
    "no_cuda": 'Move it to a CUDA device, or pass on_fallback="silent"',
    "host_random": "Draw them on the GPU, or outside the module",
    "te_import": "Repair or uninstall Transformer Engine",
    **dict.fromkeys(
        ("parameter", "buffer", "submodule", "mode", "hook", "attribute"),
        "Undo the change, or capture it again",
    ),
    **dict.fromkeys(("autocast", "fp8", "recipe"), "Capture it under the settings that it runs in"),
}


@dataclass
class Stats:
    """What the calls of one graphed callable did.

    Attributes
    ----------
    replays
        The number of forward calls that replayed a graph.
    fallbacks
        The number of calls that did not match the capture, by cause.
    """

    replays: int = 0
    fallbacks: Counter[str] = field(default_factory=Counter)


def error(name: str, mismatch: Mismatch, why_not_eager: str) -> FallbackError:
    return FallbackError(f"{_problem(name, mismatch)} {why_not_eager}. {_remedy(mismatch)}")


def report(policy: str, name: str, mismatch: Mismatch, outcome: str, is_news: bool = True) -> None:
    """Raise, warn or say nothing. `outcome` says what happens if the program goes on."""
    if policy == ERROR:
        raise error(name, mismatch, 'on_fallback is "error"')
    if policy == WARN and is_news:
        message = f"{_problem(name, mismatch)} {outcome}. {_remedy(mismatch)}"
        warnings.warn(message, FallbackWarning, stacklevel=user_stacklevel())


def _problem(name: str, mismatch: Mismatch) -> str:
    return f"{name}: {mismatch.detail}."


def _remedy(mismatch: Mismatch) -> str:
    return _REMEDIES.get(mismatch.cause, _RECAPTURE) + "."
