"""The graph of one kind of step: whether a call may replay it, and that replay."""

from __future__ import annotations

from collections.abc import Callable, Collection, Hashable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, UntypedStorage

from .._compat import cuda, torch_private
from .._core import memory, trees
from .._core.signature import Layout
from .._graphs.records import CapturedGraph
from .._graphs.rng import RecomputeRng
from .._tracing.ledger import Place, Store
from ..errors import Cause, Mismatch
from . import blockers
from .arguments import StaticInputs, StepCall
from .gradients import StepGradients
from .optimizers import CapturedUpdate
from .survey import StepSurvey

_ALIASED = Mismatch(Cause.TENSOR, "an argument shares memory with a tensor that the step changes")


@dataclass(eq=False)
class StepGraph:
    """All that a capture leaves for the replays of a step."""

    survey: StepSurvey
    key: Hashable
    #: The call that was captured, with the static inputs.
    call: StepCall
    inputs: StaticInputs
    gradients: StepGradients
    updates: Sequence[CapturedUpdate]
    captured: CapturedGraph
    rng: RecomputeRng
    #: Those that it may draw from, other than the default one.
    generators: Sequence[torch.Generator]
    result: Any
    #: The writes of the step's Python, and their values.
    places: Sequence[tuple[Place, Store]]
    stored: list[Any]
    #: The lasting memory that it is known to write.
    written: Collection[UntypedStorage]
    #: The lasting tensors there, and those to which eager would give a new version.
    written_tensors: Sequence[Tensor]
    versioned: tuple[Tensor, ...]
    #: All that a launch may change, or None if that could be anything.
    state: Collection[UntypedStorage] | None
    check_libraries: Callable[[], Mismatch | None] | None
    #: The lasting memory that it is known to use, and more that must stay allocated.
    used: Collection[UntypedStorage]
    kept: Any
    first_audit: int
    count: int = 0
    is_in_flight = False

    def __post_init__(self) -> None:
        self._lasting, self._registered = self.survey.storages, -1
        names = self.survey.behaviour.tensor_attributes  # The call's key has the rest of a layout.
        self._layout = Layout(None, None, names) if names else None
        self._pool, self._device = self.captured.pool, self.captured.device

    @property
    def static_tensors(self) -> Iterable[Tensor]:
        return *self.inputs.tensors, *self.gradients.home_tensors

    def mismatch(self, call: StepCall) -> Mismatch | None:
        if mismatch := self.survey.mismatch() or self.gradients.mismatch():
            return mismatch
        if self.check_libraries and (mismatch := self.check_libraries()):
            return mismatch
        has_new_hooks = self._registered != (registered := torch_private.hooks_registered())
        if has_new_hooks and self.survey.runs_a_backward:
            if blockers.has_hooked_accumulators(self.survey.leaves):
                return blockers.HOOKED_ACCUMULATOR
        for update in self.updates:
            if mismatch := (has_new_hooks and update.hooks_mismatch()) or update.mismatch():
                return mismatch
        self._registered = registered
        if self._layout is not None and (mismatch := self._layout.mismatch(call.tensors)):
            return mismatch
        storages = [tensor.untyped_storage() for tensor in call.tensors]
        if any(map(self.written.__contains__, storages)):
            return _ALIASED
        for position in self.inputs.written:
            storage = storages[position]
            if storage in self._lasting or storage in self.used or storages.count(storage) > 1:
                return _ALIASED
        return None

    def lasting_mismatch(self) -> Mismatch | None:
        """Return a difference that has nothing to do with the call at hand."""
        checks = (
            self.survey.mismatch,
            self.check_libraries,
            *(u.mismatch for u in self.updates),
        )
        return next(filter(None, (check() for check in checks if check)), None)

    def prepare(self, call: StepCall) -> None:
        """Bring to the device all that the graph reads. The step's result stays the same."""
        if self._pool.raw_stream != (stream := cuda.raw_stream(self._device)):
            self._pool.switch_stream(self._device, stream)
        self.inputs.load(call.tensors)
        self.gradients.prepare()
        for update in self.updates:
            update.load()
        if self.rng.spares:
            self.rng.rewind_to(self.rng.position())

    def replay(self, call: StepCall) -> Any:
        self.prepare(call)
        self.count += 1
        self.captured.launch()
        self.gradients.publish()
        for update in self.updates:
            update.count()
        torch_private.bump_versions(self.versioned)
        self.inputs.store(call.tensors)
        if self.places:
            for (place, how), value in zip(self.places, self.realized(self.stored), strict=True):
                place.store(how, value)
        return self.realized(self.result)

    def realized(self, value: Any) -> Any:
        """Rebuild a nested value after a launch, with copies of the static tensors."""
        return trees.replaced(value, self._copied)

    def _copied(self, value: Any) -> Any:
        if isinstance(value, Tensor):
            is_lasting = memory.is_plain(value) and value.untyped_storage() in self._lasting
            return value if is_lasting else value.clone()
        return value.value if type(value) is trees.Kept else NotImplemented
