"""Capture the step of a stock optimizer as its user made it, or say why it must stay eager."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, optim

from .._compat import kernel_scalars, modes, torch_private
from .._core import cast_cache, trees
from .._tracing import reads
from .._tracing.guard import Guard
from .._tracing.python_trace import Refusal
from ..errors import CaptureError, Cause, Mismatch
from . import cohorts, optimizer_calls
from .cohorts import Cohort
from .group_settings import Group, changed_settings, host_state, is_on_the_device, settings_of

#: A setting is not worth a graph for each value if it changes twice within this many calls.
SELDOM = 50
#: After this many graphs that could not take an update's numbers, no further one is tried.
MOST_MISFITS = 3
#: Their steps compute numbers on the host, and never wait for the GPU.
_CAPTURABLE = (
    *(optim.Adadelta, optim.Adagrad, optim.Adam, optim.Adamax, optim.NAdam, optim.RAdam),
    *(optim.RMSprop, optim.Rprop, optim.SGD, getattr(optim, "Muon", optim.SGD)),
)
NOT_STOCK = "it has hooks, or its step is not one of torch's own"
_STATE = Mismatch(Cause.OPTIMIZER, "an optimizer's state or parameters were replaced")
_CUTS_ACROSS = Mismatch(Cause.OPTIMIZER, "an optimizer steps twice, with other parameters")
_SETTING = Mismatch(Cause.OPTIMIZER, "a setting of an optimizer has changed")


class CaptureAgain(CaptureError):
    """This capture has failed at an optimizer, and the next will not."""


class OptimizerWatch:
    """What one handle has seen of one optimizer's settings."""

    def __init__(self, optimizer: Any) -> None:
        self.optimizer, self.name = optimizer, type(optimizer).__name__
        self._settings = list(map(settings_of, optimizer.param_groups))
        #: By the name of a setting, the call at which it last changed.
        self.changes: dict[str, int] = {}
        self._restless: set[str] = set()
        self.is_stock = False
        #: Why a capture of its step has failed, and how many graphs could not take its numbers.
        self.failure: str | None = None
        self.misfits = self._guarded = 0
        self._guard: Guard | None = None

    def look(self, call: int) -> None:
        """Note what has changed."""
        self.is_stock = optimizer_calls.is_stock(self.optimizer)
        pairs = zip(self._settings, self.optimizer.param_groups, strict=False)
        for name in {name for pair in pairs for name in changed_settings(*pair)}:
            if call - self.changes.get(name, -SELDOM) < SELDOM:
                self._restless.add(name)
            self.changes[name] = call
        self._settings = list(map(settings_of, self.optimizer.param_groups))

    def state_guard(self) -> Guard:
        """Return one that holds for its parameters and its state. The settings are planned."""
        state = self.optimizer.state
        keys = [key for key, values in state.items() if values]
        if self._guard is None or self._guarded != len(keys) or self._guard.mismatch():
            known = reads.Reads()
            own = known.attributes_of(known.root(self.optimizer, "optimizer", Cause.OPTIMIZER))
            for group in known.contents(known.read(own, reads.item, "param_groups")):
                known.contents(known.read(group, reads.item, "params"))
            (table := known.read(own, reads.item, "state")).is_quiet = True
            for key in keys:
                known.contents(known.read(table, reads.item, key))
            for source in known.sources.values():
                source.is_fixed, source.is_host = True, False  # Replays update these very objects.
            self._guard, self._guarded = Guard(known, {}), len(keys)
        return self._guard

    def obstacle(self) -> str | None:
        """Say why the step cannot be captured, and what would allow it."""
        optimizer, restless = self.optimizer, ", ".join(map("`{}`".format, sorted(self._restless)))
        if words := obstacle_of(optimizer) if self.is_stock else NOT_STOCK:
            return words
        if restless and self.misfits >= MOST_MISFITS:
            return f"its {restless} keeps changing, which takes other kernels each time"
        counts = (
            host_state(optimizer.state.get(parameter, {}), group)
            for group in optimizer.param_groups
            for parameter in group["params"]
        )
        if not kernel_scalars.are_supported() and (restless or any(counts)):
            return "numbers that change from step to step need torch 2.9 and CUDA 12.4 or newer"
        return self.failure


def obstacle_of(optimizer: Any) -> str | None:
    """Say why the step of an optimizer with these settings cannot be captured."""
    return next(filter(None, (_obstacle_in(optimizer, g) for g in optimizer.param_groups)), None)


def _obstacle_in(optimizer: Any, group: Group) -> str | None:
    stays_on_the_device = group.get("capturable") or group.get("fused")
    if not (isinstance(optimizer, _CAPTURABLE) or stays_on_the_device):
        return "it waits for the GPU" + " unless it has capturable=True" * ("capturable" in group)
    if group.get("differentiable"):
        return "it is differentiable"
    states = (optimizer.state.get(parameter, {}) for parameter in group["params"])
    counts = [count for state in states for count in host_state(state, group).values()]
    if any(len(set(map(id, each))) < len(each) for each in (group["params"], counts)):
        return "it lists a parameter twice, or two share their state"
    tensors = trees.all_tensors(settings_of(group))
    if not stays_on_the_device and any(is_on_the_device(t, group) for t in tensors):
        return "it waits for the GPU to read a setting that is a tensor there"
    return None


class CapturedUpdate:
    """The calls of one optimizer's step inside a step's graphs. Build it before the capture."""

    def __init__(self, watch: OptimizerWatch) -> None:
        self._watch, self._optimizer = watch, watch.optimizer
        groups = self._optimizer.param_groups
        self._at_start = list(map(settings_of, groups))
        self._cohorts: list[Cohort] = []
        self._has_misfit = False
        self._guard = watch.state_guard()

    def capture(self) -> None:
        """Capture one call."""
        optimizer, found = self._optimizer, []
        latest = {id(p): cohort for cohort in self._cohorts for p in cohort.parameters}
        with modes.untraced():
            for index, group in enumerate(optimizer.param_groups):
                for parameters in cohorts.cohorts_in(optimizer, group):
                    earlier, *others = {latest.get(id(each)) for each in parameters}
                    if others:
                        raise Refusal(_CUTS_ACROSS)
                    found.append((Cohort(optimizer, index, parameters, earlier), index))
        is_live = bool(self._watch.changes) and kernel_scalars.are_supported()
        with self._blaming_the_optimizer():
            for cohort, index in found:
                cohort.capture(self._at_start[index], is_live)
        self._cohorts += (cohort for cohort, _ in found)

    def bind(self, graph: torch.cuda.CUDAGraph) -> None:
        """Tie the calls to the graph that they were captured into."""
        with self._blaming_the_optimizer():
            for cohort in self._cohorts:
                cohort.bind(graph)

    def has_its_state(self) -> bool:
        return self._guard.mismatch() is None

    def mismatch(self, has_the_same_tensors: bool = False) -> Mismatch | None:
        """The argument refers to the last call of `has_its_state`, which must have said so."""
        if self._guard.mismatch(has_the_same_tensors) is not None:
            return _STATE
        if all(map(Cohort.plan, self._cohorts)):
            return None
        self._watch.misfits += not self._has_misfit
        self._has_misfit = True
        return _SETTING

    def tensors(self) -> list[Tensor]:
        """Return the parameters that it updates, and their state on the device."""
        state, groups = self._optimizer.state, self._optimizer.param_groups
        updated = {id(parameter) for cohort in self._cohorts for parameter in cohort.parameters}
        return [
            tensor
            for group in groups
            for parameter in group["params"]
            if id(parameter) in updated
            for tensor in (parameter, *state.get(parameter, {}).values())
            if tensor is parameter or is_on_the_device(tensor, group)
        ]

    def hooks_mismatch(self) -> Mismatch | None:
        return _SETTING if torch_private.step_hooks(self._optimizer) else None

    def load(self) -> None:
        for cohort in self._cohorts:
            cohort.load()

    def count(self) -> None:
        cast_cache.note_update(self._optimizer)
        for cohort in self._cohorts:
            cohort.count()

    @contextlib.contextmanager
    def _blaming_the_optimizer(self) -> Iterator[None]:
        try:
            yield
        except torch.OutOfMemoryError:
            raise
        except Exception as error:
            if not isinstance(error, cohorts.StateCreated):
                self._watch.failure = f"its capture has failed ({str(error).splitlines()[0]})"
            raise CaptureAgain from error
