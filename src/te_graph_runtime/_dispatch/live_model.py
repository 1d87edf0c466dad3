"""All that stands behind one `GraphedModel`: its units, and a tape for what has an obstacle."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator, Mapping, Sequence
from types import FunctionType
from typing import Any

import torch
from torch import nn

from .._compat import modes, torch_private
from .._core.patching import GraphedForward
from .._tape import call_watch
from .._tape.tape import running
from .._tracing import known_code
from . import attach, memory_pressure
from .budget import MemoryBudget
from .learner import device_obstacle
from .live import LiveRunner
from .unit import Unit
from .unit_tree import UnitTree


class LiveTree(UnitTree):
    """A forward with an obstacle runs live, and so do a root's own other methods."""

    def __init__(
        self,
        driver: Callable[..., Any],
        roots: Sequence[nn.Module],
        options: Mapping[str, Any],
        names: Sequence[str] = (),
        budget: MemoryBudget | None = None,
    ) -> None:
        memory_pressure.collect_earlier_handles()
        super().__init__(driver, roots, options, budget, names)
        self.shared.live = self.live = LiveRunner(
            driver, options, self.shared.budget, self.shared.reporter
        )
        for root in roots:
            if methods := list(_methods_of(root)):
                unit = self.unit_of(root)
                attach.extend(root, {name: _Method(unit, name, self.live) for name in methods})

    def reset(self) -> None:
        self.live.forget()
        super().reset()


class _Method(GraphedForward):
    """Takes the place of a method, such as the one by which an agent acts."""

    def __init__(self, unit: Unit, name: str, live: LiveRunner) -> None:
        self._unit, self.attribute, self._live = unit, name, live
        functools.update_wrapper(self, self._original, updated=())

    @property
    def _original(self) -> Callable[..., Any]:
        module = self._unit.module
        return getattr(type(module), self.attribute).__get__(module)  # type: ignore[no-any-return]

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_compiling():
            return getattr(type(self._unit.module), self.attribute)(
                self._unit.module, *args, **kwargs
            )
        unit = self._unit
        may_run = not running and self._may_run_live()
        if not (may_run and self._live.takes(self, unit.name, unit.stats, (args, kwargs))):
            return self._original(*args, **kwargs)
        unit.learner.calls += 1
        return self._live.run(self, unit.stats, self._original, args, kwargs)

    def _may_run_live(self) -> bool:
        is_inside = torch_private.backward_id() != -1 or torch_private.in_function_forward()
        return self._unit.is_in_charge() and not (
            is_inside or modes.is_watched() or device_obstacle()
        )


call_watch.make_quiet(_Method.__call__)
call_watch.make_quiet(vars(_Method)["_original"].fget)


def _methods_of(module: nn.Module) -> Iterator[str]:
    """Yield the names of the public methods that the program's own classes add to a module."""
    for name in dir(type(module)):
        owner = next((each for each in type(module).__mro__ if name in vars(each)), nn.Module)
        is_own = known_code.role_of(owner.__module__) is known_code.Role.USER
        is_new = not (name.startswith("_") or hasattr(nn.Module, name) or name in vars(module))
        if is_own and is_new and type(vars(owner)[name]) is FunctionType:
            yield name
