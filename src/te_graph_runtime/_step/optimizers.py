"""Capture the step of a stock optimizer as its user made it, or say why it must stay eager.

The optimizer is changed only while it is captured: it is then capturable, with its step counts and
perhaps its rates on the device. Its own counts and rates stay on the host and stay true. A replay
copies them to the device if they differ, and counts its update on the host too.
"""

from __future__ import annotations

import contextlib
import numbers
import operator
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, optim

from .._compat import cuda, torch_private
from .._core import trees
from .._guards.dependencies import Dependency
from .._guards.expectations import Expectation, ExpectedContainer, expect
from .._guards.module_guard import ModuleGuard
from .._guards.module_snapshot import Snapshot
from .._guards.tensor_guard import TensorGuard
from ..errors import CaptureError, Cause, Mismatch
from . import host_calls

#: A setting is not worth a graph for each value if it changes twice within this many calls.
SELDOM = 50
_CAPTURABLE = (optim.Adam, optim.Adamax, optim.RAdam, optim.RMSprop, optim.Adadelta)
_CAPTURABLE += (optim.ASGD, optim.Rprop, optim.NAdam)  # type: ignore[assignment]
_WITHOUT_COUNTS = (optim.SGD, getattr(optim, "Muon", optim.SGD))
_STATE = Mismatch(Cause.OPTIMIZER, "an optimizer's state or parameters were replaced")
_SETTING = Mismatch(Cause.OPTIMIZER, "a setting of an optimizer has changed")

Group = dict[str, Any]


class OptimizerWatch:
    """What one handle has seen of one optimizer's settings."""

    def __init__(self, optimizer: Any) -> None:
        self.optimizer, self.name = optimizer, type(optimizer).__name__
        self._settings = list(map(_settings, optimizer.param_groups))
        #: By the name of a setting, the call at which it last changed.
        self._changes: dict[str, int] = {}
        self._restless: set[str] = set()
        self._counts: StepCounts | None = None
        self.is_stock = False

    @property
    def has_changed_its_rate(self) -> bool:
        return "lr" in self._changes

    def look(self, call: int) -> None:
        """Note what has changed. The optimizer's ``step`` must be its own at this time."""
        self.is_stock = host_calls.is_stock(self.optimizer)
        pairs = zip(self._settings, self.optimizer.param_groups, strict=False)
        for name in {name for settings, group in pairs for name in _changed(settings, group)}:
            if call - self._changes.get(name, -SELDOM) < SELDOM:
                self._restless.add(name)
            self._changes[name] = call
        self._settings = list(map(_settings, self.optimizer.param_groups))

    def obstacle(self) -> str | None:
        """Say why the step cannot be captured, and what would allow it."""
        optimizer, groups = self.optimizer, self.optimizer.param_groups
        if not self.is_stock:
            return "it has hooks, or its step is not one of torch's own"
        if not isinstance(optimizer, (*_CAPTURABLE, *_WITHOUT_COUNTS)):
            return "torch cannot capture it"
        for name in sorted(self._restless - {"lr"}):
            return f"its `{name}` keeps changing, as OneCycleLR does without cycle_momentum=False"
        for group in groups:
            if words := _obstacle_in(optimizer, group, "lr" in self._restless):
                return words
        return None

    def counts(self) -> StepCounts:
        groups = (group for group in self.optimizer.param_groups if _is_made_capturable(group))
        states = [self.optimizer.state.get(p, {}) for group in groups for p in group["params"]]
        steps = [state["step"] for state in states if "step" in state and state["step"].is_cpu]
        if self._counts is None or list(map(id, steps)) != list(self._counts.on_device):
            self._counts = StepCounts(steps)
        return self._counts


def _obstacle_in(optimizer: Any, group: Group, has_restless_rate: bool) -> str | None:
    tensors = list(trees.all_tensors(_settings(group)))
    if group.get("differentiable") or any(each.device.type != cuda.TYPE for each in tensors):
        return "it is differentiable, or has a tensor on the CPU among its settings"
    if (has_restless_rate or tensors) and not _takes_a_live_rate(group):
        fix = " unless it has fused=True" if "fused" in group else ""
        return f"its rate keeps changing, and it cannot read one from the GPU{fix}"
    if not _is_made_capturable(group):
        return None
    if isinstance(optimizer, optim.NAdam):
        return "it keeps a product on the CPU unless it has capturable=True"
    if any(p.requires_grad and p.dtype.itemsize < 4 for p in group["params"]):
        fix = "fused=True" if "fused" in group else "capturable=True"
        return f"a capture would round its update of 16-bit weights otherwise, unless it has {fix}"
    return None


def _takes_a_live_rate(group: Group) -> bool:
    return bool("capturable" in group or group.get("fused"))


def _is_made_capturable(group: Group) -> bool:
    """Say whether a capture takes another path through torch's code than an eager step does."""
    return "capturable" in group and not (group["capturable"] or group.get("fused"))


def _settings(group: Group) -> Group:
    return {k: v[:] if type(v) is list else v for k, v in group.items() if k != "params"}


def _changed(settings: Group, group: Group) -> Iterator[str]:
    for name, value in settings.items():
        now = group.get(name)
        if now is not value and ([*trees.all_tensors((now, value))] or now != value):
            yield name


class StepCounts:
    """Twins on the device of the step counts that an optimizer keeps on the host."""

    def __init__(self, steps: Sequence[Tensor]) -> None:
        self._steps, self._loaded = steps, list[float]()
        dtype = steps[0].dtype if steps else None
        self._flat = torch.zeros(len(steps), dtype=dtype, device=cuda.TYPE)
        self.on_device = dict(zip(map(id, steps), self._flat.unbind(), strict=True))

    def load(self) -> None:
        if self._loaded != (values := self._values()):
            self._flat.copy_(torch.stack(list(self._steps)), non_blocking=True)
            self._loaded = values

    def advance(self, steps: Sequence[Tensor], ones: Sequence[Tensor]) -> None:
        torch_private.foreach_add(steps, ones)
        self._loaded = self._values()

    def _values(self) -> list[float]:
        return list(map(Tensor.item, self._steps))


class CapturedUpdate:
    """One call of an optimizer's step inside a graph. Build it before the capture begins."""

    def __init__(self, watch: OptimizerWatch, may_be_live: bool) -> None:
        """Unless `may_be_live`, the step's own Python uses the rate, so that is baked in."""
        self._optimizer, self._counts = watch.optimizer, watch.counts()
        groups = self._optimizer.param_groups
        #: By the index of a group, the tensor that holds its rate.
        self._rates: dict[int, Tensor] = {}
        for index, group in enumerate(groups if may_be_live and watch.has_changed_its_rate else ()):
            if _takes_a_live_rate(group) and not isinstance(group["lr"], Tensor):
                is_wide = any(p.dtype is torch.float64 for p in group["params"])
                dtype = torch.float64 if is_wide and not group.get("fused") else torch.float32
                self._rates[index] = torch.zeros((), dtype=dtype, device=cuda.TYPE)
        self._loaded: dict[int, float] = {}
        self._baked = list(map(_settings, groups))
        for index in self._rates:
            del self._baked[index]["lr"]
        self._guard = ModuleGuard(Snapshot(list(self._dependencies()), set(map(id, groups))))

    def capture(self, step: Callable[[], Any]) -> Callable[[], None] | None:
        """Capture the step. Return what a replay must call to count it on the host."""
        state, twins, advanced = self._optimizer.state, self._counts.on_device, []
        with contextlib.ExitStack() as stack:
            for index, group in enumerate(self._optimizer.param_groups):
                stack.callback(group.update, dict(group))
                if _is_made_capturable(group):
                    group["foreach"] = True  # One tensor at a time, a rate of 0 gives NaN.
                for name in {"capturable"} & group.keys():
                    group[name] = True
                group["lr"] = self._rates.get(index, group["lr"])
                for parameter in (p for p in group["params"] if p.grad is not None):
                    stack.callback(_put_back, state, parameter, dict(state.get(parameter, {})))
                    if id(count := state.get(parameter, {}).get("step")) in twins:
                        advanced.append(count)
                        state[parameter]["step"] = twins[id(count)]
            before = sum(1 for _ in trees.all_tensors(list(state.values())))
            step()
            if sum(1 for _ in trees.all_tensors(list(state.values()))) != before:
                raise CaptureError("Its optimizer still creates state.")
        ones = [torch.ones((), device="cpu")] * len(advanced) if advanced else []
        return (lambda: self._counts.advance(advanced, ones)) if advanced else None

    def mismatch(self) -> Mismatch | None:
        if self._guard.mismatch() is not None:
            return _STATE
        groups = self._optimizer.param_groups
        for baked, group in zip(self._baked, groups, strict=True):
            if not all(map(operator.is_, baked.values(), map(group.get, baked))):
                if any(_changed(baked, group)):
                    return _SETTING
        for index in self._rates:
            if not isinstance(groups[index]["lr"], numbers.Real):
                return _SETTING
        return None

    def tensors(self) -> list[Tensor]:
        """Return the optimizer's state, but for the counts on the host."""
        state = trees.flatten(list(self._optimizer.state.values()))[0]
        return [tensor for tensor in state if id(tensor) not in self._counts.on_device]

    def hooks_mismatch(self) -> Mismatch | None:
        return _SETTING if torch_private.step_hooks(self._optimizer) else None

    def load(self) -> None:
        self._counts.load()
        for index, tensor in self._rates.items():
            if self._loaded.get(index) != (rate := self._optimizer.param_groups[index]["lr"]):
                self._loaded[index] = rate
                tensor.fill_(rate)

    def _dependencies(self) -> Iterator[Dependency]:
        own = vars(self._optimizer)
        groups: dict[Any, Expectation] = {
            index: ExpectedContainer(group, {"params": expect(group["params"], TensorGuard)}, True)
            for index, group in enumerate(own["param_groups"])
        }
        expectations = {
            "param_groups": ExpectedContainer(own["param_groups"], groups, False),
            "state": Expectation(own["state"]),
        }
        for name, expected in expectations.items():
            yield Dependency((own,), name, expected, Cause.OPTIMIZER, name)
        for key, values in own["state"].items():
            if values:
                expected = expect(values, TensorGuard)
                yield Dependency((own["state"],), key, expected, Cause.OPTIMIZER, "state")


def _put_back(state: Any, parameter: Tensor, values: dict[str, Any]) -> None:
    if values:
        state[parameter].update(values)
    elif state.get(parameter):
        del state[parameter]
