"""Notice and divert the calls that a step makes of its optimizers."""

from __future__ import annotations

import contextlib
import functools
import threading
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch
from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_pre_hook

from .._compat import modes, torch_private
from .._core.patching import MISSING, GraphedForward, patched

#: Gets an optimizer, and a function that makes its real step.
Handler = Callable[[Any, Callable[[], Any]], Any]


@contextlib.contextmanager
def intercepted(handle: Handler, optimizers: Iterable[Any]) -> Iterator[None]:
    """Pass this thread's steps to `handle`."""
    with contextlib.ExitStack() as stack:
        for each in optimizers:
            stack.enter_context(patched(each, step=DivertedStep(each, handle)))
        yield


class DivertedStep(GraphedForward):
    """Takes the place of an optimizer's ``step``, on the optimizer itself since a scheduler binds
    it there. One of torch's own has called its closure by the time that the handler is called."""

    attribute = "step"

    def __init__(self, optimizer: Any, handle: Handler) -> None:
        self._own, self._optimizer, self._handle = optimizer.step, optimizer, handle
        self.replaced, self._thread = vars(optimizer).get("step", MISSING), threading.get_ident()

    def __getattr__(self, name: str) -> Any:
        return getattr(vars(self).get("_own"), name)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        optimizer, own = self._optimizer, self._own
        if threading.get_ident() != self._thread:
            return own(*args, **kwargs)
        closure = args[0] if args else kwargs.get("closure")
        if closure is None or not is_stock(optimizer) or isinstance(optimizer, torch.optim.LBFGS):
            return self._handle(optimizer, functools.partial(own, *args, **kwargs))
        with torch.enable_grad():
            loss = closure()
        self._handle(optimizer, own)
        return loss


modes.never_compiled(DivertedStep.__call__, is_recursive=False)


@contextlib.contextmanager
def optimizers_stepped() -> Iterator[list[Optimizer]]:
    """Collect those that step, on any thread: a hook may step one on autograd's."""
    found: list[Optimizer] = []
    note = modes.never_compiled(lambda optimizer, *_: found.append(optimizer))
    with register_optimizer_step_pre_hook(note):
        yield found


def is_stock(optimizer: Any) -> bool:
    """Say whether an optimizer's step is one of torch's own, with nothing around it."""
    own = vars(optimizer).get("step")
    while type(own) is DivertedStep:
        own = own.replaced
    is_torchs = type(optimizer).step.__module__.startswith("torch.optim.")
    is_bare = not callable(own) or torch_private.is_a_schedulers(own)
    return is_torchs and is_bare and not torch_private.step_hooks(optimizer)
