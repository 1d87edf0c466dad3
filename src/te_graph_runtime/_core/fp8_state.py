"""TE's autocast and a module's scales, as they are now."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from typing import Any

import torch
from torch import nn

from .._compat import te

_manager = te.FP8GlobalStateManager


def current_options() -> dict[str, Any]:
    """Return the options of ``make_graphed_callables`` that match TE's autocast right now."""
    if not (te.is_loaded() and (_manager.is_fp8_enabled() or _manager.is_fp8_calibration())):
        return {}
    return {
        "enabled": _manager.is_fp8_enabled(),
        "calibrating": _manager.is_fp8_calibration(),
        "recipe": _manager.get_fp8_recipe(),
        "amax_reduction_group": _manager.get_fp8_group(),
    }


@contextlib.contextmanager
def scales_kept(module: nn.Module) -> Iterator[None]:
    """Undo what a pass does to a module's delayed scaling, even one that first sets it up."""
    saved = {
        id(s): (s, s["scale"].clone(), s[te.AMAX_HISTORY].clone()) for s in delayed_scales(module)
    }
    try:
        yield
    finally:
        for state in delayed_scales(module):
            _, scale, history = saved.get(id(state), (None, torch.ones(()), torch.zeros(1, 1)))
            rows = min(len(history), len(state[te.AMAX_HISTORY]))  # The recipe may resize it.
            state["scale"].copy_(scale)
            state[te.AMAX_HISTORY].zero_()[:rows].copy_(history[:rows])


def delayed_scales(module: nn.Module) -> list[dict[str, Any]]:
    return [table for table, key in te.scaling_tables(module) if key == te.AMAX_HISTORY]
