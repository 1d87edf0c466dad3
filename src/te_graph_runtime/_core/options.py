"""The options of one capture that our modules act on."""

from __future__ import annotations

import math
import os
from dataclasses import dataclass, field
from typing import Any

import torch

from .fallbacks import Policy

ERROR_MODES = ("global", "thread_local", "relaxed")
AUDIT_VARIABLE = "TE_GRAPH_RUNTIME_AUDIT"
_ON, _OFF = ("1", "true", "yes", "on"), ("", "0", "false", "no", "off")


@dataclass(frozen=True)
class Options:
    """Arguments of ``make_graphed_callables``, checked, with deprecated names resolved."""

    caches_weights: bool = False
    calibrating: bool = False
    reuses_buffers: bool = False
    retains_graph: bool = False
    on_fallback: str | None = None
    capture_error_mode: str = "thread_local"
    capture_stream: torch.cuda.Stream | None = None
    clone_outputs: bool = False
    direct_param_grads: bool = False
    keep_graph: bool = False
    audit: bool | None = None
    branches: int | str | None = None
    audits: bool = field(init=False)
    policy: Policy = field(init=False)

    def __post_init__(self) -> None:
        object.__setattr__(self, "policy", Policy.chosen(self.on_fallback))
        object.__setattr__(self, "audits", is_audited(self.audit))
        checked_branches(self.branches)
        if self.capture_error_mode not in ERROR_MODES:
            raise ValueError(
                f"capture_error_mode must be one of {ERROR_MODES}, not {self.capture_error_mode!r}."
            )
        stream = self.capture_stream
        if stream is not None and not getattr(stream, "cuda_stream", 0):
            raise ValueError(
                f"capture_stream must be a torch.cuda.Stream() but not the default: got {stream}."
            )


def is_audited(argument: bool | None, by_default: bool = False) -> bool:
    """Return what the argument says or, without one, the environment."""
    if argument is not None:
        if not isinstance(argument, bool):
            raise TypeError(f"audit must be True, False or None, not {argument!r}.")
        return argument
    value = os.environ.get(AUDIT_VARIABLE, "")
    if value.strip().lower() not in _ON + _OFF:
        raise ValueError(f"{AUDIT_VARIABLE} must be 1 or 0, not {value!r}.")
    return value.strip().lower() in _ON if value.strip() else by_default


def checked_budget(budget: Any) -> int | None:
    if budget is None:
        return None
    if isinstance(budget, bool) or not isinstance(budget, (int, float)):
        raise TypeError(f"memory_budget must be a number of bytes, not {budget!r}.")
    if not (budget == 0 or 1 < budget < math.inf):
        raise ValueError(f"memory_budget must be in bytes, such as 4 * 2**30, not {budget!r}.")
    return int(budget)


def checked_branches(branches: Any) -> int | str:
    """Return the number of branches, or ``"auto"``."""
    if branches is None or branches == "auto" or (type(branches) is int and 1 <= branches <= 32):
        return branches or 1
    raise ValueError(f'branches must be a number from 1 to 32, "auto" or None, not {branches!r}.')
