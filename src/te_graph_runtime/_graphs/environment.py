"""The state that torch must be in for a capture."""

from __future__ import annotations

import contextlib
import gc
from collections.abc import Iterator

import torch

from .._compat import cuda, transformers
from .._core import threads
from .._core.patching import patched


@contextlib.contextmanager
def without_collections() -> Iterator[None]:
    """A trace makes enough objects to set off full collections, and would see their finalizers."""
    restore = gc.enable if gc.isenabled() else gc.disable
    gc.disable()
    try:
        yield
    finally:
        restore()


@contextlib.contextmanager
def capture_environment(device: int | None, records_grad: bool) -> Iterator[None]:
    with contextlib.ExitStack() as stack:
        stack.enter_context(threads.exclusively())
        stack.enter_context(without_collections())
        stack.enter_context(torch.cuda.device(device))
        stack.enter_context(cuda.sparing_graphs())
        stack.enter_context(torch.inference_mode(False))
        stack.enter_context(torch.set_grad_enabled(records_grad))
        # Autograd's thread would add a third to the time. The mode above has turned it on.
        stack.enter_context(torch.autograd.set_multithreading_enabled(False))
        # Its checks wait for the GPU.
        stack.enter_context(torch.autograd.set_detect_anomaly(False))
        if found := transformers.capture_test():
            stack.enter_context(patched(found[0], **found[1]))
        yield
