"""Trace one real call of a step, for all that its capture must know beforehand."""

from __future__ import annotations

import contextlib
import copy
from collections import Counter
from collections.abc import Callable, Collection, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from .._compat import cuda, te
from .._core import autograd_graph, threads, trees
from .._core.patching import assigned, seen_through
from .._graphs.environment import without_collections
from .._graphs.rng import Plan, RewindObserver
from .._tracing import known_code, reads
from .._tracing.behaviour import Behaviour, are_alike, lost_by_a_copy
from .._tracing.collectives import HIDDEN, Collective
from .._tracing.guard import Guard
from .._tracing.ledger import Store
from .._tracing.positions import Positions
from .._tracing.python_trace import PythonTrace
from .._tracing.waits import WaitWatch
from ..errors import Cause, Mismatch
from . import blockers
from .arguments import StepCall
from .optimizer_calls import Handler, intercepted, optimizers_stepped
from .wrappers import Books, obstacle_of, unrest_of, unsharded_places, wrappers_among

_CHANGES_AN_ARGUMENT = Mismatch(
    Cause.SIDE_EFFECT, "it changes a container that came as an argument"
)
_SETS_THE_GENERATOR = Mismatch(Cause.SIDE_EFFECT, "it sets the state of the CUDA generator")
_NEW_WRAPPER = Mismatch(Cause.COLLECTIVE, "it has a new DDP or FSDP module in each call")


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
    #: Whether it reads values from the device that `Positions` can tell.
    reads_positions = False

    def __init__(
        self,
        function: Callable[..., Any],
        optimizers: Collection[Any],
        wrappers: Collection[nn.Module] = (),
    ) -> None:
        """`optimizers` and `wrappers` are those that earlier calls have used."""
        self._function, self.optimizers = function, optimizers
        #: The wrappers that it uses, and their books when it begins. See Note [Wrappers].
        self.wrappers, self.books = list(wrappers), list[Books]()
        self.collectives: Sequence[Collective] = ()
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

    @property
    def groups(self) -> list[Any]:
        """The process groups in which it communicates with other ranks."""
        return [g for g in dict.fromkeys(each.group for each in self.collectives) if g.size() > 1]

    def trace(self, call: StepCall) -> Any:
        self.key, self.family, self.objects = call.key, call.family, list(call.objects.values())
        trace = PythonTrace({"the step": self._function, **call.objects})
        unrests = {each: unrest_of([each]) for each in self.wrappers}
        self.books = [Books(each) for each, unrest in unrests.items() if unrest is None]
        for hook in (hook for books in self.books for hook in books.hooks):
            if not reads.is_value(hook):
                trace.reads.root(hook, "a communication hook")
        waits, observer = trace.calls.waits, RewindObserver()
        self._hidden = WaitWatch(lambda: waits.append(known_code.present_line()))
        positions = Positions(may_wait=True)
        with (
            optimizers_stepped() as stepped,
            observer.watching(),
            self.seeing_shards(),
            self._hidden if self._hidden.can_look() else contextlib.nullcontext(),
            positions if self._hidden.can_look() else contextlib.nullcontext(),
            tracing(trace, self._note, self.optimizers, call.tensors),
        ):
            result = call.run(self._function)
        trace.accesses.use(result, may_be_opaque=True)
        flags = (c for c in trace.ledger.changes() if c.place.key in {"requires_grad"})
        self._flags = [(c.place, c.previous) for c in flags]
        behaviour = Behaviour(trace)
        self.wrappers, self.collectives = (
            wrappers_among(behaviour.modules),
            self._hidden.collectives,
        )
        self.books = [each for each in self.books if each.wrapper in self.wrappers]
        self.adopt(behaviour)
        self.reads_positions = bool(positions.lines)
        may_write_unseen = behaviour.may_escape or self._hidden.has_custom_operators
        if may_write_unseen or behaviour.compiled or not positions.were_right:
            waits += positions.lines
        self.found = stepped + [each for each in behaviour.objects if isinstance(each, Optimizer)]
        self.rewinds = observer.plan
        self.runs_a_backward = self._hidden.has_seen_a_backward or not self._hidden.can_look()
        stored = behaviour.kept([change.value for change in trace.ledger.changes()])
        blockers_found = (
            HIDDEN if self._hidden.groups else None,
            next(filter(None, map(Collective.obstacle, self.collectives)), None),
            *map(obstacle_of, self.wrappers),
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
        self.effects += filter(None, (unrests.get(each, _NEW_WRAPPER) for each in self.wrappers))
        self.effects += filter(None, [unrest_of(self.wrappers)])
        self.effects += behaviour.obstacles
        self.effects += [_CHANGES_AN_ARGUMENT] * call.has_changed()
        self.effects += [_SETS_THE_GENERATOR] * (not observer.has_returned)
        del self._hidden
        return result

    def seeing_shards(self) -> contextlib.AbstractContextManager[None]:
        """Have a trace read a sharded parameter wherever FSDP has put the whole one."""
        return seen_through([p for books in self.books for p in unsharded_places(books.wrapper)])

    def adopt(self, behaviour: Behaviour) -> None:
        self.behaviour, known = behaviour, behaviour.reads
        for books in self.books:
            for tensor in books.tensors:
                known.root(tensor, f"a tensor of {type(books.wrapper).__name__}", Cause.PARAMETER)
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
        wrapped = {id(leaf): leaf for books in self.books for leaf in books.leaves}
        self.leaves = [
            tensor
            for tensor in (self.tensors | updated | wrapped).values()
            if (tensor.requires_grad or isinstance(tensor, nn.Parameter))
            and autograd_graph.is_leaf(tensor)
        ]

    def mismatch(self) -> Mismatch | None:
        for books in self.books:
            if mismatch := books.mismatch():
                return mismatch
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
        if self.books:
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
