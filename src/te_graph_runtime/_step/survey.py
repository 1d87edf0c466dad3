"""Watch two real calls of a step: one for what it uses, and one for what it changes."""

from __future__ import annotations

import contextlib
from collections import Counter
from collections.abc import Callable, Collection, Iterator
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from .._capture.environment import without_collections
from .._compat import cuda, distributed, modes, torch_private, transformers
from .._core import autograd_graph, threads, trees
from .._core.log import logger
from .._dispatch.graphed_callable import bypassed
from .._graphs.rng import Plan, RewindObserver
from .._tracing import generators, known_operators
from .._variables.guard import StepGuard
from .._variables.python_trace import PythonTrace, at
from .._variables.reachable import Reachable
from ..errors import Cause, Mismatch
from . import blockers
from .arguments import StepCall
from .host_calls import HostCall, Method, intercepted, optimizers_stepped


@contextlib.contextmanager
def observing(handle: Callable[[HostCall], Any], optimizers: Collection[Any]) -> Iterator[None]:
    """Have a step run all its Python on this thread, along the path that a capture takes."""
    with (
        threads.locked(),
        bypassed(),
        without_collections(),
        transformers.as_if_capturing(),
        intercepted(handle, optimizers),
    ):
        yield


@contextlib.contextmanager
def tracing(
    trace: PythonTrace, handle: Callable[[HostCall], Any], optimizers: Collection[Any]
) -> Iterator[None]:
    """Trace the block, apart from its host calls."""

    def untraced(call: HostCall) -> Any:
        with trace.watching(call.method is Method.DDP or _has_a_closure(call)):
            return handle(call)

    with observing(untraced, optimizers), trace.watching():
        yield


class StepSurvey:
    """What is known of the calls of one kind in one state of their variables."""

    guard: StepGuard

    def __init__(self, function: Callable[..., Any], optimizers: Collection[Any]) -> None:
        self._function, self.optimizers = function, optimizers
        #: What keeps the step from being captured, and whether it may well not happen again.
        self.blocker: Mismatch | None = None
        self.may_be_chance = self.is_verified = self.is_captured = False
        #: How often it calls each optimizer's step.
        self.updates: Counter[Any] = Counter()
        self.rewinds: Plan = []
        self.leaves: list[Tensor] = []
        #: By the owner of a host call, the leaves whose gradient that sets to None.
        self.cleared: dict[Any, set[Tensor]] = {}
        self._schedulers: set[Any] = set()

    def trace(self, call: StepCall) -> Any:
        trace = PythonTrace()
        with optimizers_stepped() as stepped, tracing(trace, self._note, self.optimizers):
            result = call.run(self._function)
        self.compiled, self.is_cut_short = trace.compiled, trace.is_cut_short
        objects = {path: call.leaves[path] for path in call.constants}
        try:
            self.guard = StepGuard(Reachable(trace, {"the step": self._function, **objects}))
        except Exception as error:  # From an object's own code. The step's result must not be lost.
            logger.debug("A step's variables cannot be read.", exc_info=True)
            self.guard = StepGuard(Reachable(PythonTrace(), {}))
            self.blocker = Mismatch(Cause.UNCAPTURABLE, f"its variables cannot be read ({error!r})")
        self.reachable = reachable = self.guard.reachable
        self.found = stepped + [o for o in reachable.objects.values() if isinstance(o, Optimizer)]
        groups = (group for optimizer in self.updates for group in optimizer.param_groups)
        updated = {id(parameter): parameter for group in groups for parameter in group["params"]}
        self.leaves = [
            tensor
            for tensor in (reachable.tensors | updated).values()
            if tensor.is_leaf and (tensor.requires_grad or isinstance(tensor, nn.Parameter))
        ]
        self.device_results = len(trees.flatten(result)[0])
        self.blocker = (
            self.blocker
            or blockers.of_variables(reachable, self.leaves, call)
            or blockers.of_schedulers(reachable, self._schedulers)
            or _of_result(result)
        )
        for words in reachable.effects[:1]:
            self._note_chance(Cause.SIDE_EFFECT, f"it {words}")
        self._random_at = at(reachable.first_site_of(generators.DRAWS))
        return result

    def verify(self, call: StepCall) -> Any:
        """The guard must hold."""
        sources = generators.on_the_host(self.reachable.objects.values())
        sources += [each for each in self.generators if each.device.type != cuda.TYPE]
        positions, observer = list(map(generators.position, sources)), RewindObserver()
        on_the_host = [
            t for t in call.tensors if t.device.type != cuda.TYPE and not t.is_inference()
        ]
        versions = list(map(torch_private.version_of, on_the_host))
        self.updates.clear()
        hidden = _HiddenCollectives()
        with (
            observing(self._note, self.optimizers),
            observer.watching(),
            hidden
            if distributed.is_initialized() and hidden.is_usable(self)
            else contextlib.nullcontext(),
        ):
            result = call.run(self._function)
        if hidden.groups:
            self.blocker = Mismatch(Cause.COLLECTIVE, "it communicates with other ranks")
        self.is_verified, self.rewinds = True, observer.plan
        if self.guard.mismatch() is not None:
            self._note_chance(Cause.SIDE_EFFECT, f"it changes {self.guard.first_change()}")
        if call.has_changed() or versions != list(map(torch_private.version_of, on_the_host)):
            words = "it changes a container, or a tensor on the CPU, that came as an argument"
            self._note_chance(Cause.SIDE_EFFECT, words)
        if positions != list(map(generators.position, sources)):
            words = f"it draws random numbers on the CPU{self._random_at}"
            self._note_chance(Cause.HOST_RANDOM, words)
        if not observer.has_returned:
            self._note_chance(Cause.SIDE_EFFECT, "it sets the state of the CUDA generator")
        return result

    @property
    def generators(self) -> list[torch.Generator]:
        return [each for each in self.reachable.objects.values() if type(each) is torch.Generator]

    def _note(self, call: HostCall) -> Any:
        if call.method is Method.OPTIMIZER:
            self.updates[call.owner] += 1
        elif call.method is Method.SCHEDULER:
            self._schedulers.add(call.owner)
        present = [leaf for leaf in self.leaves if leaf.grad is not None]
        result = call.run()
        self.cleared.setdefault(call.owner, set()).update(p for p in present if p.grad is None)
        if call.method not in (Method.RATE, Method.DDP):
            if result is not None or _has_a_closure(call):
                words = f"{type(call.owner).__name__} calls a closure, or returns a value"
                self.blocker = Mismatch(Cause.UNCAPTURABLE, words)
        return result

    def _note_chance(self, cause: Cause, words: str) -> None:
        if self.blocker is None:
            self.blocker, self.may_be_chance = Mismatch(cause, words), True


class _HiddenCollectives(modes.TransparentMode):
    """Finds those inside custom operators, which a capture could not refuse before they begin."""

    def __init__(self) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.groups: set[Any] = set()

    def is_usable(self, survey: StepSurvey) -> bool:
        return self.KEEPS_COMPILED_CODE or not survey.compiled

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if known_operators.name_of(func) or modes.schema_of(func).is_collective:
            return func(*args, **(kwargs or {}))
        with distributed.noting_groups(self.groups):
            return func(*args, **(kwargs or {}))


def _has_a_closure(call: HostCall) -> bool:
    values = *call.args, *call.kwargs.values()
    return any(callable(value) and not isinstance(value, nn.Module) for value in values)


def _of_result(result: Any) -> Mismatch | None:
    for each in trees.opaque_objects(result):
        if type(each).__module__ != "numpy":
            return Mismatch(Cause.STRUCTURE, f"it returns a {type(each).__name__}")
    tensors: list[Tensor] = list(trees.all_tensors(result))
    if any(tensor.device.type != cuda.TYPE and tensor.is_pinned() for tensor in tensors):
        return Mismatch(Cause.STRUCTURE, "it returns a tensor in pinned memory")
    for tensor in (each for each in tensors if each.grad_fn is not None):
        if not any(map(torch_private.has_freed_its_buffers, autograd_graph.nodes_behind([tensor]))):
            return Mismatch(Cause.STORED_HISTORY, "it returns a tensor that awaits a backward")
    return None
