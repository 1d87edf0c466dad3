"""Delayed weight gradients: ``backward_dw()`` sets ``.grad`` in Python, which no graph repeats."""

from __future__ import annotations

import enum
from collections.abc import Callable, Collection, Iterable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from .._compat import te
from .._core import memory
from .._core.use_tracking import UseTrackingTensor


class GradUpdate(enum.Enum):
    """What ``backward_dw()`` does to a ``.grad`` that is already there."""

    ASSIGN = enum.auto()
    ADD = enum.auto()
    KEEP = enum.auto()


class DelayedGradient(NamedTuple):
    """A parameter, the static buffer in which a wgrad graph leaves its gradient, and its use."""

    parameter: Tensor
    static: Tensor
    update: GradUpdate


def is_delayed(module: nn.Module) -> bool:
    """Say whether a module has the two methods of the protocol."""
    return all(callable(getattr(module, n, None)) for n in ("need_backward_dw", "backward_dw"))


def is_needed(module: Any) -> bool:
    return is_delayed(module) and bool(module.need_backward_dw())


def is_of_interest(module: nn.Module) -> bool:
    """Say whether warm-up must note that a module ran. A hook on others would only disturb them."""
    return isinstance(module, te.MODULE_TYPES) or is_delayed(module)


class DelayedGradients:
    """Learns what each module does with ``.grad``, and does the same after a replay."""

    def __init__(self) -> None:
        self._modes: dict[int, GradUpdate] = {}
        self._captured: dict[int, list[DelayedGradient]] = {}

    def warm_up(self, module: Any) -> None:
        """Run ``backward_dw()`` to see whether it replaces, adds to or keeps an existing grad."""
        parameters = [p for p in module.parameters() if p.requires_grad]
        probes = [
            UseTrackingTensor.over(torch.zeros(p.shape, dtype=p.dtype, device=p.device))
            for p in parameters
        ]
        after = _with_grads(parameters, probes, module.backward_dw)
        for parameter, probe, grad in zip(parameters, probes, after, strict=True):
            if probe.uses or grad is not probe:
                added = probe.uses and probe.uses.isdisjoint(("copy_", "zero_"))
                self._modes[id(parameter)] = GradUpdate.ADD if added else GradUpdate.ASSIGN

    def capture(self, entry: int, module: Any, differentiated: Collection[int] = ()) -> None:
        """Run ``backward_dw()`` under capture, and take the gradients that it assigns.

        `differentiated` holds the ids of the parameters that the backward gave a gradient. TE
        looks for one on a bias, to know whether it has already been computed.
        """
        parameters = [p for p in module.parameters() if p.requires_grad]
        modes = [self._modes.get(id(parameter), GradUpdate.KEEP) for parameter in parameters]
        before = [
            torch.empty(p.shape, dtype=p.dtype, device=p.device)
            if mode is GradUpdate.KEEP and id(p) in differentiated
            else None
            for p, mode in zip(parameters, modes, strict=True)
        ]
        after = _with_grads(parameters, before, module.backward_dw)
        self._captured.setdefault(entry, []).extend(
            DelayedGradient(parameter, memory.make_weak_ref(new), mode)
            for parameter, mode, old, new in zip(parameters, modes, before, after, strict=True)
            if new is not old
        )

    def of(self, entry: int) -> list[DelayedGradient]:
        return self._captured.get(entry, [])


def publish(gradients: Iterable[DelayedGradient]) -> None:
    """Give each parameter its own copy of what the wgrad graph has just computed."""
    for parameter, static, mode in gradients:
        if parameter.grad is None or mode is GradUpdate.ASSIGN:
            parameter.grad = static.clone()
        elif mode is GradUpdate.ADD:
            parameter.grad.add_(static)


def run_hooks(modules: Iterable[nn.Module]) -> None:
    for module in modules:
        for hook in te.wgrad_hooks(module):
            hook()


def _with_grads(
    parameters: Sequence[Tensor], grads: Sequence[Tensor | None], run: Callable[[], None]
) -> list[Tensor | None]:
    """Run with these gradients in place. Return what they became, and put the old ones back."""
    before = [parameter.grad for parameter in parameters]
    try:
        for parameter, grad in zip(parameters, grads, strict=True):
            parameter.grad = grad
        run()
        return [parameter.grad for parameter in parameters]
    finally:
        for parameter, grad in zip(parameters, before, strict=True):
            parameter.grad = grad
