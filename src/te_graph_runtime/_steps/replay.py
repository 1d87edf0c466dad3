"""The graph of one kind of step: whether a call may replay it, and that replay."""

from __future__ import annotations

from collections.abc import Callable, Collection, Hashable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, UntypedStorage

from .._branches.brancher import Brancher
from .._compat import cuda, dtensors, torch_private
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
    #: More than one if it has previews. For each of those: the parts before it, and its tensor.
    parts: Sequence[CapturedGraph]
    shown: Sequence[tuple[int, Tensor]]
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
    #: What the host does for DDP, FSDP and NCCL after each launch.
    afterwards: Sequence[Callable[[], object]]
    count: int = 0
    has_a_backward = is_in_flight = is_freed = _has_checked_ahead = False

    def __post_init__(self) -> None:
        self._lasting, self._registered = self.survey.storages, -1
        names = self.survey.behaviour.tensor_attributes  # The call's key has the rest of a layout.
        self._layout = Layout(None, None, names) if names else None
        self._pools, self._device = {part.pool for part in self.parts}, self.parts[0].device
        self._is_bare = type(self.result) is not tuple
        self._is_flat = all(
            each is None or (type(each) is Tensor and not self._is_lasting(each))
            for each in ((self.result,) if self._is_bare else self.result)
        )

    @property
    def branchers(self) -> Sequence[Brancher]:
        return [part.brancher for part in self.parts]

    @property
    def static_tensors(self) -> Iterable[Tensor]:
        return *self.inputs.tensors, *self.gradients.home_tensors

    def mismatch(self, given: Sequence[Tensor], is_under_way: bool = False) -> Mismatch | None:
        """`given` are the tensors of a call. One `is_under_way` if it has had a preview."""
        if mismatch := self.early_mismatch(given, not is_under_way) or self.gradients.mismatch():
            return mismatch
        if self.gradients.share_memory_with(given):
            return _ALIASED
        has_new_hooks = self._registered != (registered := torch_private.hooks_registered())
        if has_new_hooks and self.survey.runs_a_backward:
            if blockers.has_hooked_accumulators(self.survey.leaves):
                return blockers.HOOKED_ACCUMULATOR
        is_checked = is_under_way and self._has_checked_ahead
        for update in self.updates:
            of_hooks = has_new_hooks and update.hooks_mismatch()
            if mismatch := of_hooks or update.mismatch(is_checked):
                return mismatch
        self._registered = registered
        return self._layout and self._layout.mismatch(given)  # type: ignore[return-value]

    def early_mismatch(self, given: Sequence[Tensor], is_at_the_start: bool) -> Mismatch | None:
        """Return what would make a preview wrong, for the first of a call's tensors."""
        if is_at_the_start and (mismatch := self.survey.mismatch()):
            return mismatch
        if self.check_libraries and (mismatch := self.check_libraries()):
            return mismatch
        storages = [tensor.untyped_storage() for tensor in given]
        if any(map(self.written.__contains__, storages)):
            return _ALIASED
        for storage in (storages[at] for at in self.inputs.written if at < len(given)):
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

    def preview(self, given: Sequence[Tensor], loaded: int, reads: range) -> Tensor:
        """Launch the parts that lead to these previews, and return the tensor of the last. So many
        of the tensors have been `loaded` before."""
        if len(self._pools) == 1:
            self.gradients.recall()
        self._load(given, loaded)
        end, tensor = self.shown[reads[-1]]
        for part in self.parts[self.shown[reads[0] - 1][0] if reads[0] else 0 : end]:
            part.launch()
        # The host is about to wait, and then the GPU for the host. Whatever changes a tensor's
        # layout from here on ends the preview.
        is_the_last = reads[-1] == len(self.shown) - 1
        self._has_checked_ahead = is_the_last and all(u.has_its_state() for u in self.updates)
        return tensor

    def prepare(self, given: Sequence[Tensor], loaded: int = 0) -> None:
        """Bring to the device all that the graph reads. The step's result stays the same."""
        self._load(given, loaded)
        self.gradients.prepare()
        for update in self.updates:
            update.load()
        if self.rng.spares:
            self.rng.rewind_to(self.rng.position())

    def replay(self, given: Sequence[Tensor], loaded: int = 0, reads: int = 0) -> Any:
        """So many of its tensors have been `loaded`, for so many `reads`."""
        self.prepare(given, loaded)
        self.count += 1
        for part in self.parts[self.shown[reads - 1][0] :] if reads else self.parts:
            part.launch()
        self.gradients.publish()
        for finish in self.afterwards:
            finish()
        for update in self.updates:
            update.count()
        torch_private.bump_versions(self.versioned)
        self.inputs.store(given)
        if self.places:
            for (place, how), value in zip(self.places, self.realized(self.stored), strict=True):
                place.store(how, value)
        if not self._is_flat:
            return self.realized(self.result)
        if self._is_bare:
            return None if self.result is None else self.result.clone()
        return tuple([None if each is None else each.clone() for each in self.result])

    def destroy(self) -> None:
        self.is_freed = True
        for part in self.parts:
            part.destroy()

    def realized(self, value: Any) -> Any:
        """Rebuild a nested value after a launch, with copies of the static tensors."""
        return trees.replaced(value, self._copied)

    def _copied(self, value: Any) -> Any:
        if isinstance(value, Tensor):
            if self._is_lasting(local := dtensors.local_shard(value)):
                return value
            return value.clone() if local is value else dtensors.wrapper_like(value)(local.clone())
        return value.value if type(value) is trees.Kept else NotImplemented

    def _is_lasting(self, tensor: Tensor) -> bool:
        return memory.is_plain(tensor) and tensor.untyped_storage() in self._lasting

    def _load(self, given: Sequence[Tensor], loaded: int) -> None:
        stream = cuda.raw_stream(self._device)
        for pool in self._pools:
            if pool.raw_stream != stream:
                pool.switch_stream(self._device, stream)
        self.inputs.load(given, loaded)
