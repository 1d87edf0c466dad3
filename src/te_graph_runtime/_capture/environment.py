"""The state that torch must be in for a capture."""

from __future__ import annotations

import contextlib
import gc
from collections.abc import Iterator

import torch

from .._compat import transformers


@contextlib.contextmanager
def capture_environment(device: int | None, records_grad: bool) -> Iterator[None]:
    with contextlib.ExitStack() as stack:
        stack.callback(gc.enable if gc.isenabled() else gc.disable)
        stack.enter_context(torch.cuda.device(device))
        stack.enter_context(torch.inference_mode(False))
        stack.enter_context(torch.set_grad_enabled(records_grad))
        # Handing each layer's backward to autograd's thread would take a third of the time.
        stack.enter_context(torch.autograd.set_multithreading_enabled(False))
        # Its checks wait for the GPU.
        stack.enter_context(torch.autograd.set_detect_anomaly(False))
        stack.enter_context(transformers.as_if_capturing())
        yield
