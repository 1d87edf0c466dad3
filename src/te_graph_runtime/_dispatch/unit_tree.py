"""The units of one handle: which modules have one, and what they are called."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import nn

from .._compat import modes
from .._core import arguments
from .._core.fallbacks import FOR_MODELS, Policy, Reporter
from .._core.options import check, check_names, is_audited
from .._core.patching import ATTACHMENT
from .._tape.module_calls import weight_of
from . import attach
from .blockers import Blockers
from .budget import MemoryBudget
from .call_capture import CallCapturer
from .unit import Shared, Unit

OPTIONS = {"memory_budget", "on_fallback", "audit", "branches", "direct_param_grads", "keep_graph"}
OPTIONS |= {"retain_graph_in_backward"}
#: A module is minor with at most this weight, and this share of its tree's.
MINOR_WEIGHT, MINOR_SHARE = 16, 1 / 16


class UnitTree:
    """Attaches units to some modules and to those inside them. See Note [Units]."""

    is_of_a_step = False

    def __init__(
        self,
        driver: Callable[..., Any],
        roots: Sequence[nn.Module],
        options: Mapping[str, Any],
        budget: MemoryBudget | None = None,
        names: Sequence[str] = (),
    ) -> None:
        """`options` are the keywords of `graph_model`. A `budget` takes the place of theirs,
        and `names` that of the roots' own."""
        check_names(options, OPTIONS, "graph_model", "give graph_layers a run for it.")
        check(options)
        keywords = dict(options)
        memory_budget = keywords.pop("memory_budget", None)
        policy = Policy.chosen(keywords.pop("on_fallback", None))
        keywords["audit"] = is_audited(keywords.get("audit"), by_default=True)
        self.roots = roots
        self._names: dict[nn.Module, str] = {}
        for root, prefix in zip(roots, names or arguments.names_of(roots), strict=True):
            self._names |= {module: name for name, module in root.named_modules(prefix=prefix)}
        self.shared = Shared(
            CallCapturer(driver, keywords, self._count_pools),
            budget or MemoryBudget(memory_budget),
            Blockers(self.name_of),
            Reporter(policy, FOR_MODELS),
        )
        self._units: dict[nn.Module, Unit] = {}
        self.weight = sum(map(weight_of, roots))
        for root in roots:
            for module in root.modules():
                attach.remove(module)
            if _has_a_forward(root):
                self._attach(root)
            self.attach_inside(root)

    def __contains__(self, module: nn.Module) -> bool:
        return module in self._units

    @property
    def used(self) -> list[Unit]:
        """The units that have had a call of their own, in the order of the model."""
        order = {module: index for index, module in enumerate(self._names)}
        units = (unit for unit in self._units.values() if unit.learner.calls)
        return sorted(units, key=lambda unit: order.get(unit.module, len(order)))

    @property
    def replayed(self) -> int:
        """The weights of all replays so far."""
        return sum([u.weight * u.stats.replays for u in self._units.values() if u.stats.replays])

    def is_minor(self, unit: Unit) -> bool:
        return unit.weight <= min(MINOR_WEIGHT, MINOR_SHARE * self.weight)

    def unit_of(self, module: nn.Module) -> Unit:
        return self._units.get(module) or self.adopt(module, self.name_of(module))

    def adopt(self, module: nn.Module, name: str) -> Unit:
        """Return a unit for one more module, which nothing else calls."""
        self._names[module] = name
        self._attach(module)
        return self._units[module]

    def release(self, unit: Unit) -> None:
        """Let go of one of those. Its graphs last for as long as a backward may need them."""
        del self._units[unit.module], self._names[unit.module]
        unit.retire()

    def name_of(self, module: nn.Module) -> str:
        return self._names.get(module, type(module).__name__)

    def attach_inside(self, module: nn.Module) -> None:
        for part in _parts(module):
            if ATTACHMENT not in vars(part):
                self._attach(part)
            self.attach_inside(part)

    def prune_inside(self, module: nn.Module) -> None:
        kept = {*module.modules()} if self.is_of_a_step else {module, *_parts(module)}
        for inner in (each for each in module.modules() if each not in kept):
            if (unit := self._units.get(inner)) and not unit.learner.calls:
                self._units.pop(inner).reset()

    def free_inside(self, module: nn.Module) -> None:
        for inner in (each for each in module.modules() if each is not module):
            if unit := self._units.get(inner):
                unit.graphs.free(lambda each: each.replay.record.training == module.training)

    def replays_inside(self, module: nn.Module) -> bool:
        units = (self._units.get(inner) for inner in module.modules() if inner is not module)
        return any(unit is not None and unit.stats.replays > 0 for unit in units)

    def hurry_audits(self) -> None:
        for unit in self._units.values():
            unit.hurry_audits()

    def reset(self) -> None:
        for unit in self._units.values():
            unit.reset()

    def _count_pools(self) -> int:
        return max(len(self.used), len(self.shared.budget.pools) + 1)

    def _attach(self, module: nn.Module) -> None:
        unit = self._units[module] = Unit(module, self.name_of(module), self)
        attach.install_forward(unit)


def _has_a_forward(module: nn.Module) -> bool:
    return "forward" in vars(module) or type(module).forward is not nn.Module.forward


def _parts(module: nn.Module) -> Iterator[nn.Module]:
    """Yield the nearest modules inside this one that could gain from a graph. One of torch's own
    without children launches too few kernels. Compiled code is graphed whole or not at all."""
    for child in () if modes.is_compiled(module) else module.children():
        if not _has_a_forward(child):
            yield from _parts(child)
        elif not isinstance(child, torch.jit.ScriptModule):
            is_torchs = type(child).__module__.startswith("torch.nn.")
            if not is_torchs or any(True for _ in child.children()):
                yield child
