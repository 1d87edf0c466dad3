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
from .._core.patching import patched, unpatched

#: Gets an optimizer, and a function that makes its real step.
Handler = Callable[[Any, Callable[[], Any]], Any]


@contextlib.contextmanager
def intercepted(handle: Handler, optimizers: Iterable[Any]) -> Iterator[None]:
    """Pass this thread's steps to `handle`. One of torch's own has called its closure by then.

    A scheduler binds its optimizer's ``step``, so that must be replaced on each optimizer.
    """
    thread = threading.get_ident()
    with contextlib.ExitStack() as stack:
        for each in optimizers:
            stack.enter_context(patched(each, step=_diverted(each, each.step, handle, thread)))
        yield


def _diverted(optimizer: Any, own: Any, handle: Handler, thread: int) -> Callable[..., Any]:
    def step(*args: Any, **kwargs: Any) -> Any:
        if threading.get_ident() != thread:
            return own(*args, **kwargs)
        closure = args[0] if args else kwargs.get("closure")
        if closure is None or not is_stock(optimizer) or isinstance(optimizer, torch.optim.LBFGS):
            return handle(optimizer, functools.partial(own, *args, **kwargs))
        with torch.enable_grad():
            loss = closure()
        handle(optimizer, own)
        return loss

    vars(step).update(getattr(own, "__dict__", ()), __wrapped__=own)  # Schedulers look for a mark.
    return modes.never_compiled(step, is_recursive=False)


@contextlib.contextmanager
def optimizers_stepped() -> Iterator[list[Optimizer]]:
    """Collect those that step, on any thread: a hook may step one on autograd's."""
    found: list[Optimizer] = []
    note = modes.never_compiled(lambda optimizer, *_: found.append(optimizer))
    with register_optimizer_step_pre_hook(note):
        yield found


def is_stock(optimizer: Any) -> bool:
    """Say whether an optimizer's step is one of torch's own, with nothing around it."""
    own = unpatched(vars(optimizer), "step", vars(optimizer).get("step"))
    is_torchs = type(optimizer).step.__module__.startswith("torch.optim.")
    is_bare = not callable(own) or torch_private.is_a_schedulers(own)
    return is_torchs and is_bare and not torch_private.step_hooks(optimizer)
