"""The options of one capture that our modules act on."""

from __future__ import annotations

import os
from contextvars import ContextVar
from dataclasses import dataclass

import torch

POLICY_VARIABLE = "TE_GRAPH_RUNTIME_FALLBACK"
WARN, ERROR = "warn", "error"
POLICIES = (WARN, ERROR, "silent")
ERROR_MODES = ("global", "thread_local", "relaxed")

#: Set by `graph_layers`, which has seen that gradients flow whatever the modules' mode.
needs_backward = ContextVar("needs_backward", default=False)


@dataclass
class Options:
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

    def __post_init__(self) -> None:
        self.policy = policy(self.on_fallback)
        if self.capture_error_mode not in ERROR_MODES:
            raise ValueError(
                f"capture_error_mode must be one of {ERROR_MODES}, not {self.capture_error_mode!r}."
            )
        stream = self.capture_stream
        if stream is not None and not getattr(stream, "cuda_stream", 0):
            raise ValueError(
                f"capture_stream must be a torch.cuda.Stream() but not the default: got {stream}."
            )


def policy(argument: str | None) -> str:
    name = "on_fallback" if argument is not None else POLICY_VARIABLE
    value = argument if argument is not None else os.environ.get(POLICY_VARIABLE) or WARN
    if (chosen := str(value).strip().lower()) not in POLICIES:
        raise ValueError(f"{name} must be one of {POLICIES}, not {value!r}.")
    return chosen
