"""Trace one real call of a step, for all that its capture must know beforehand."""

from __future__ import annotations

import contextlib
import copy
from collections import Counter
from collections.abc import Callable, Collection, Iterator
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from .._compat import cuda, te
from .._core import autograd_graph, threads, trees
from .._core.patching import assigned
from .._graphs.environment import without_collections
from .._graphs.rng import Plan, RewindObserver
from .._tracing import known_code
from .._tracing.behaviour import Behaviour, are_alike, lost_by_a_copy
from .._tracing.guard import Guard
from .._tracing.ledger import Store
from .._tracing.python_trace import PythonTrace
from .._tracing.storage_log import COMMUNICATES
from .._tracing.waits import WaitWatch
from ..errors import Cause, Mismatch
from . import blockers
from .arguments import StepCall
from .optimizer_calls import Handler, intercepted, optimizers_stepped

_CHANGES_AN_ARGUMENT = Mismatch(
    Cause.SIDE_EFFECT, "it changes a container that came as an argument"
)
_SETS_THE_GENERATOR = Mismatch(Cause.SIDE_EFFECT, "it sets the state of the CUDA generator")


@contextlib.contextmanager
def observing(handle: Handler, optimizers: Collection[Any]) -> Iterator[None]:
    """Have a step run all its Python on this thread."""
    with (
        threads.locked(),
        threads.bypassed(),
        without_collections(),
        intercepted(handle, optimizers),
    ):
        yield


@contextlib.contextmanager
def tracing(
    trace: PythonTrace,
    handle: Handler,
    optimizers: Collection[Any],
    inputs: Collection[Tensor] = (),
) -> Iterator[None]:
    """Trace the block, apart from its optimizers."""

    def untraced(optimizer: Any, step: Callable[[], Any]) -> Any:
        with trace.paused():
            return handle(optimizer, step)

    with observing(untraced, optimizers), trace.watching(list(inputs)):
        yield


class StepSurvey:
    """What is known of the calls of one kind, in one state of what they read."""

    behaviour: Behaviour
    guard: Guard
    #: What the step did under a capture of this kind of call, where updates are left out.
    captured: Behaviour | None = None

    def __init__(self, function: Callable[..., Any], optimizers: Collection[Any]) -> None:
        self._function, self.optimizers = function, optimizers
        #: What keeps the step from being captured, and what does but may well not happen again.
        self.blockers: list[Mismatch] = []
        self.effects: list[Mismatch] = []
        #: How often it calls each optimizer's step.
        self.updates: Counter[Any] = Counter()
        self.rewinds: Plan = []

    @property
    def can_be_borrowed(self) -> bool:
        """Whether nothing in it needs an eager call with the new shapes."""
        return not self.rewinds and self.behaviour.is_free_of_shapes

    @property
    def generators(self) -> list[torch.Generator]:
        return [each for each in self.behaviour.objects if type(each) is torch.Generator]

    def trace(self, call: StepCall) -> Any:
        self.key, self.family, self.objects = call.key, call.family, list(call.objects.values())
        trace = PythonTrace({"the step": self._function, **call.objects})
        waits, observer = trace.calls.waits, RewindObserver()
        self._hidden = WaitWatch(lambda: waits.append(known_code.present_line()))
        with (
            optimizers_stepped() as stepped,
            observer.watching(),
            self._hidden if self._hidden.can_look() else contextlib.nullcontext(),
            tracing(trace, self._note, self.optimizers, call.tensors),
        ):
            result = call.run(self._function)
        trace.accesses.use(result, may_be_opaque=True)
        flags = (c for c in trace.ledger.changes() if c.place.key in {"requires_grad"})
        self._flags = [(c.place, c.previous) for c in flags]
        self.adopt(behaviour := Behaviour(trace))
        self.found = stepped + [each for each in behaviour.objects if isinstance(each, Optimizer)]
        self.rewinds = observer.plan
        self.runs_a_backward = self._hidden.has_seen_a_backward or not self._hidden.can_look()
        stored = behaviour.kept([change.value for change in trace.ledger.changes()])
        blockers_found = (
            COMMUNICATES if self._hidden.groups else None,
            *(
                Mismatch(Cause.UNCAPTURABLE, f"it waits for the GPU{at}")
                for at in dict.fromkeys(waits)
            ),
            blockers.of_objects(behaviour, self.leaves, call, result),
            blockers.of_hooks(self.leaves) if self.runs_a_backward else None,
            blockers.of_updates(behaviour, self.updates),
            of_result(result, "returns"),
            of_result(list(trees.all_tensors(stored)), "keeps"),
        )
        self.blockers += filter(None, blockers_found)
        self.effects += behaviour.obstacles
        self.effects += [_CHANGES_AN_ARGUMENT] * call.has_changed()
        self.effects += [_SETS_THE_GENERATOR] * (not observer.has_returned)
        del self._hidden
        return result

    def adopt(self, behaviour: Behaviour) -> None:
        self.behaviour, known = behaviour, behaviour.reads
        if any(isinstance(module, te.MODULE_TYPES) for module in behaviour.modules):
            for table in te.global_scale_tables():  # TE updates the scales of all modules at once.
                for scales in known.contents(known.root(table, "TE's scales", Cause.FP8)):
                    known.contents(scales)
        with contextlib.ExitStack() as stack:  # A call must begin as this one has.
            for place, flag in self._flags:
                stack.callback(place.store, Store.ASSIGN, place.get())
                place.store(Store.ASSIGN, flag)
            self.guard = behaviour.guard({})  # The switches are part of a call's key.
        #: The lasting tensors by id, and their memory.
        self.tensors = {
            id(s.value): s.value
            for s in self.guard.reads.sources.values()
            if isinstance(s.value, Tensor)
        }
        self.storages = self.guard.storages
        self._updated = updated = self._parameters_to_update()
        self.leaves = [
            tensor
            for tensor in (self.tensors | updated).values()
            if tensor.is_leaf and (tensor.requires_grad or isinstance(tensor, nn.Parameter))
        ]

    def mismatch(self) -> Mismatch | None:
        if (mismatch := self.guard.mismatch()) is None and self.guard.may_have_frozen:
            return blockers.FROZEN if self.guard.has_frozen() else None
        return mismatch

    def as_of_now(self) -> StepSurvey | None:
        """Return one that holds, if this does or only its tensors have moved."""
        if self._parameters_to_update().keys() != self._updated.keys():
            return None  # No trace looks into an optimizer, so no guard knows its groups.
        if (mismatch := self.mismatch()) is None:
            return self
        if mismatch.cause not in (Cause.PARAMETER, Cause.BUFFER) or self.guard.has_frozen():
            return None
        if not self.can_be_borrowed or (rebound := self.behaviour.rebound(are_alike)) is None:
            return None
        twin = copy.copy(self)
        twin.adopt(rebound[0])
        twin.captured = self.captured and (self.captured.rebound(are_alike) or (None,))[0]
        twin.key = None  # Its capture is on trial, as that of other shapes is.
        return twin if list(map(id, twin.leaves)) == list(map(id, self.leaves)) else None

    def _parameters_to_update(self) -> dict[int, Tensor]:
        groups = (group for optimizer in self.updates for group in optimizer.param_groups)
        return {id(parameter): parameter for group in groups for parameter in group["params"]}

    def _note(self, optimizer: Any, step: Callable[[], Any]) -> Any:
        self.updates[optimizer] += 1
        with assigned(self._hidden, is_on=False):
            return step()


def of_result(result: Any, verb: str) -> Mismatch | None:
    for each in trees.opaque_objects(result):
        return Mismatch(Cause.STRUCTURE, f"it {verb} a {type(each).__name__}")
    tensors: list[Tensor] = list(trees.all_tensors(result))
    if any(tensor.device.type != cuda.TYPE for tensor in tensors):
        return Mismatch(Cause.STRUCTURE, f"it {verb} a tensor on the CPU")
    if words := lost_by_a_copy(tensors):
        return Mismatch(Cause.STRUCTURE, f"it {verb} {words}")
    if any(map(autograd_graph.awaits_a_backward, tensors)):
        return Mismatch(Cause.STORED_HISTORY, f"it {verb} a tensor that awaits a backward")
    return None
