"""Run a step's Python under stream capture, launching nothing and leaving no trace."""

from __future__ import annotations

import contextlib
import sys
from collections import Counter
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from .._branches.brancher import Brancher, Branching
from .._compat import (
    cuda,
    ddp,
    distributed,
    dtensors,
    library_memory,
    modes,
    storages,
    torch_private,
)
from .._core import memory, trees
from .._core.patching import patched
from .._core.threads import bypassed
from .._graphs.environment import capture_environment
from .._graphs.pool import Pool
from .._graphs.records import CapturedGraph, first_audit
from .._graphs.rng import RecomputeRng
from .._tracing.behaviour import OTHER_PATH, Behaviour, kept_among
from .._tracing.collectives import HIDDEN, OTHER_COLLECTIVES, Collective
from .._tracing.generator_roles import tracked_generators
from .._tracing.positions import Positions
from .._tracing.python_trace import PythonTrace, Refusal, Rigour
from .._tracing.storage_log import StorageLog
from ..errors import PACKAGE, CaptureError
from . import batch_norm, previews, wrappers
from .arguments import StaticInputs, StepCall
from .grad_buffers import SharedGradients
from .gradients import StepGradients
from .optimizer_calls import intercepted
from .optimizers import CapturedUpdate, OptimizerWatch
from .reduction import ASKS_THE_RANKS, CapturedReduction
from .replay import StepGraph
from .survey import StepSurvey, of_result


@dataclass
class CaptureSettings:
    """What all captures of one handle have in common."""

    watches: Mapping[Any, OptimizerWatch]
    branching: Branching
    keep_graph: bool
    #: How many parts end before the last. See Note [Previews].
    early_parts: int = 0
    #: Whether the program clears the gradients only after one of those.
    clears_late: bool = False


class StepCapture:
    """One capture of a step that a survey has verified. See Note [Steps]."""

    def __init__(
        self,
        survey: StepSurvey,
        settings: CaptureSettings,
        pools: Callable[[bool], Sequence[Pool]],
        shared: SharedGradients,
    ) -> None:
        """`pools` gives one for the last part, and if asked another for the early ones."""
        self._survey, self._settings, self._shared = survey, settings, shared
        finds_gradients = settings.clears_late or any(t.grad is not None for t in survey.leaves)
        self.pools = pools(bool(settings.early_parts) and finds_gradients)
        self._part, self._parts = contextlib.ExitStack(), list[CapturedGraph]()
        self._logs: list[StorageLog] = []
        self._errors: list[Exception] = []
        #: For each preview: the number of parts before it, and its tensor.
        self._shown: list[tuple[int, Tensor]] = []
        self._exposed: set[int] = set()
        self._updates: dict[Any, CapturedUpdate] = {}
        self._update_calls: Counter[Any] = Counter()
        self._awaited = iter(survey.collectives)
        self._can_log = modes.TransparentMode.KEEPS_COMPILED_CODE or not survey.behaviour.compiled

    def run(self, function: Callable[..., Any], call: StepCall) -> StepGraph:
        survey, self._is_borrowed = self._survey, self._survey.key != call.key
        tensors = *survey.tensors.values(), *survey.leaves, *call.tensors
        device = next((t.device.index for t in tensors if t.device.type == cuda.TYPE), None)
        self._trace = trace = PythonTrace({}, survey.behaviour.reads, rigour=Rigour.CAPTURED)
        trace.known_compiled = survey.behaviour.compiled
        with capture_environment(device, torch.is_grad_enabled()):
            self._prepare(call)
            static_call = call.with_tensors(self._inputs.tensors)
            versions = list(map(torch_private.version_of, self._inputs.tensors))
            # To begin a capture, torch resets on our stream the seed that all graphs read.
            torch.cuda.synchronize()
            try:
                with self._diverting(), self._part, _noting_refusals(self._errors):
                    self._part.enter_context(self._capturing())
                    lasting = [t for t in survey.tensors.values() if not t.is_inference()]
                    before = list(map(torch_private.version_of, lasting))
                    with self._communicating(), trace.watching(self._inputs.tensors):
                        result = static_call.run(function)
                    pairs = zip(lasting, before, strict=True)
                    self._versioned = {
                        id(t) for t, was in pairs if torch_private.version_of(t) != was
                    }
                    # A step that catches such an error goes on along a path that eager does not.
                    if self._errors:
                        raise self._errors[0]
                    if self._update_calls != survey.updates:
                        raise CaptureError("Under capture, it calls other optimizers.")
                    trace.accesses.use(result, may_be_opaque=True)
                    self._changes = list(trace.ledger.changes())
                    self._stored = kept_among(trace.reads, [each.value for each in self._changes])
                    self._gradients.note_end()
                    for tensor in trees.all_tensors((result, [c.value for c in self._changes])):
                        dtensors.completed(tensor)
                for update in self._updates.values():
                    update.bind(self._parts[-1].cuda_graph)
                behaviour = Behaviour(trace)
            finally:
                self._errors.clear()  # Their frames lead to the program's tensors, and back here.
                trace.ledger.undo()
                for books in survey.books:
                    books.restore()
                torch.cuda.synchronize()
        if behaviour.obstacle is not None:
            raise Refusal(behaviour.obstacle)
        self._unused = [each.unused for each in self._reductions if each.unused]
        if self._unused and (behaviour.uses_grads or self._updates):
            raise Refusal(ASKS_THE_RANKS)
        if self._is_borrowed:  # The survey speaks only for the path that it has seen.
            known = filter(None, (survey.behaviour, survey.captured))
            if static_call.has_changed() or not any(map(behaviour.takes_the_path_of, known)):
                raise Refusal(OTHER_PATH)
            if mismatch := of_result([*trees.all_tensors(result)], "returns"):
                raise Refusal(mismatch)
        else:
            survey.captured, known_reads = behaviour, len(survey.behaviour.reads.all)
            survey.behaviour.extend(behaviour)
            if len(behaviour.reads.all) > known_reads:
                survey.adopt(survey.behaviour)
        uses_grads = survey.behaviour.uses_grads
        self._gradients.guard_attributes(survey.behaviour.tensor_attributes if uses_grads else ())
        for position, tensor in enumerate(self._inputs.tensors):
            is_seen = not survey.behaviour.compiled and self._may_be_written(tensor)
            if is_seen or torch_private.version_of(tensor) != versions[position]:
                self._inputs.written.append(position)
        with torch.inference_mode(False):
            return self._finish(call, result)

    def _prepare(self, call: StepCall) -> None:
        """Allocate all that must lie outside the pool."""
        survey = self._survey
        self._device = torch.cuda.current_device()
        self._stream = cuda.shared_stream(self._device)
        if not self._is_borrowed:
            cuda.release_cached_memory()  # The pool cannot use what eager steps left in the cache.
        cuda.reserve_blas_workspaces(self._stream)
        self._inputs = StaticInputs(call)
        slots: Any = [slot for books in survey.books for slot in books.slots]
        self._gradients = StepGradients([*survey.leaves, *slots], self._shared)
        self._reductions = [
            CapturedReduction(books, survey.behaviour.has_checkpoints)
            for books in survey.books
            if isinstance(books.wrapper, ddp.Ddp)
        ]
        self._rng = RecomputeRng(survey.rewinds)
        own = (each for each in survey.generators if each.device.type == cuda.TYPE)
        self._generators = [*own, *tracked_generators().values()]
        self._updates = {o: CapturedUpdate(self._settings.watches[o]) for o in survey.updates}

    @contextlib.contextmanager
    def _diverting(self) -> Iterator[None]:
        modes.import_dynamo()
        address = Tensor.data_ptr

        @modes.never_compiled
        def noted_address(tensor: Tensor) -> int:
            if not sys._getframe(1).f_globals.get("__name__", "").startswith(PACKAGE):
                self._exposed.update(map(_number, memory.parts(tensor)))
            return address(tensor)

        with (
            bypassed(),
            self._gradients.shielded(),
            self._rng.captured(draws=True),
            intercepted(self._update, self._survey.optimizers),
            patched(Tensor, data_ptr=noted_address),
            patched(previews, listeners=[self._show]),
        ):
            yield

    @contextlib.contextmanager
    def _communicating(self) -> Iterator[None]:
        """Have the block make the collectives of the survey, and leave its wrappers at rest."""
        survey, groups = self._survey, set[Any]()
        with contextlib.ExitStack() as stack:
            stack.enter_context(distributed.noting_groups(groups))
            stack.enter_context(survey.seeing_shards())
            if survey.collectives:
                stack.enter_context(batch_norm.allowing_empty_ranks())
            for reduction in self._reductions:
                stack.enter_context(reduction.standing_in())
            yield
        if not groups <= {each.group for each in survey.collectives}:
            raise Refusal(HIDDEN)
        if next(self._awaited, None) is not None:
            raise Refusal(OTHER_COLLECTIVES)
        if unrest := wrappers.unrest_of(survey.wrappers):
            raise Refusal(unrest)
        self._entries = [books.changes() for books in survey.books]
        if any(map(wrappers.has_new_tensors, self._entries)):
            raise CaptureError("It leaves new tensors in DDP or FSDP.")

    def _expect(self, collective: Collective) -> None:
        if collective != next(self._awaited, None):
            raise Refusal(OTHER_COLLECTIVES)

    @modes.never_compiled
    def _update(self, optimizer: Any, _: Callable[[], Any]) -> None:
        self._update_calls[optimizer] += 1
        with self._trace.paused():
            if update := self._updates.get(optimizer):
                update.capture()

    def _show(self, tensor: Tensor, ends_a_part: bool) -> None:
        with self._trace.paused():
            if ends_a_part:
                self._part.close()
                self._part.enter_context(self._capturing())
            with modes.untraced():
                alias = memory.static_alias(tensor, True, self.pools[-1].reservation)
            self._shown.append((len(self._parts) - 1, alias))

    @contextlib.contextmanager
    def _capturing(self) -> Iterator[None]:
        """Capture one part."""
        settings, stream = self._settings, self._stream
        pool = self.pools[-1 if len(self._parts) < settings.early_parts else 0]
        branching = settings.branching
        keeps_graph = settings.keep_graph or branching.is_on or bool(self._updates)
        generators = [*self._generators, *self._rng.spares]
        graph = cuda.new_graph(keeps_graph, len(generators))
        with torch.cuda.stream(stream):
            index = pool.add(graph, stream.cuda_stream)
        brancher = Brancher(graph, branching, is_compiled=bool(self._survey.behaviour.compiled))
        details = pool, index, self._device, brancher, settings.keep_graph
        self._parts.append(CapturedGraph(graph, brancher.launcher, *details))
        capture = cuda.capturing(graph, pool.handle, stream, "thread_local", generators)
        with contextlib.ExitStack() as stack:
            log: StorageLog | None = stack.enter_context(brancher.watching(capture))
            if log is None and self._can_log:
                log = stack.enter_context(StorageLog())
            if log is not None:
                log.on_collective, log.on_error = self._expect, self._errors.append
                self._logs.append(log)
            if self._survey.reads_positions:
                stack.enter_context(Positions(may_wait=False))
            yield
        if keeps_graph:
            graph.instantiate()

    def _finish(self, call: StepCall, result: Any) -> StepGraph:
        survey, logs = self._survey, self._logs
        owner = [pool.reservation for pool in self.pools]
        made = set[int]().union(*(log.made for log in logs))
        used = {each for log in logs for each in log.used if storages.number(each) not in made}

        def static(value: Any) -> Any:
            if not isinstance(value, Tensor):
                return NotImplemented
            if id(value) in survey.tensors:
                return value
            local = dtensors.local_data(value)
            is_weak = local.device.type == cuda.TYPE and _number(local) in made
            return dtensors.wrapper_like(value)(memory.static_alias(local, is_weak, owner))

        self._gradients.finish(self._is_used, self._may_be_written, survey.storages, owner)
        libraries = {kind for log in logs for kind in log.libraries.kinds}
        libraries |= set() if logs else {library_memory.Kind.ANY_FFT_PLANS}
        may_escape = survey.behaviour.may_escape or any(e.has_foreign_operators for e in logs)
        written = {each for each in used if any(log.used.get(each) for log in logs)}
        is_undoable = len(logs) == 1 and logs[0].is_undoable
        state = written | {*logs[0].maybe_written} if is_undoable else None
        updated = {id(t): t for update in self._updates.values() for t in update.tensors()}
        tensors, in_bulk = survey.tensors | updated, {s for e in logs for s in e.written_in_bulk}

        def has_a_new_version(tensor: Tensor) -> bool:
            is_updated = id(tensor) in updated and _is_among(tensor, written)
            return id(tensor) in self._versioned or is_updated or _is_among(tensor, in_bulk)

        return StepGraph(
            survey=survey,
            key=call.key,
            call=call.with_tensors(self._inputs.tensors),
            inputs=self._inputs,
            gradients=self._gradients,
            updates=list(self._updates.values()),
            parts=self._parts,
            shown=self._shown,
            rng=self._rng,
            generators=self._generators,
            result=trees.replaced(result, static),
            places=[change[:2] for change in self._changes],
            stored=trees.replaced(self._stored, static),
            written=written,
            written_tensors=tuple(each for each in tensors.values() if _is_among(each, written)),
            versioned=tuple(filter(has_a_new_version, tensors.values())),
            state=state and {s for s in state if s.device.type == cuda.TYPE and s.nbytes()},
            check_libraries=library_memory.guard(libraries, self._device),
            first_audit=first_audit(may_escape, self._is_borrowed),
            used=used,
            kept=[log.pinned for log in logs],
            afterwards=[
                *map(distributed.watchdog_signal, filter(distributed.is_nccls, survey.groups)),
                *(each.store for each in self._entries if any(each)),
                *(each.settle for each in self._unused),
            ],
        )

    def _is_used(self, tensor: Tensor) -> bool:
        is_seen = any(tensor.untyped_storage() in log.used for log in self._logs)
        return is_seen or not self._logs or _number(tensor) in self._exposed

    def _may_be_written(self, tensor: Tensor) -> bool:
        is_seen = any(log.used.get(tensor.untyped_storage()) for log in self._logs)
        return is_seen or not self._logs or _number(tensor) in self._exposed


def _noting_refusals(errors: list[Exception]) -> contextlib.AbstractContextManager[Any]:
    return patched(CaptureError, __init__=lambda error, *_: errors.append(error))


def _is_among(tensor: Tensor, some: Collection[torch.UntypedStorage]) -> bool:
    local = dtensors.local_shard(tensor)
    return memory.is_plain(local) and local.untyped_storage() in some


def _number(tensor: Tensor) -> int:
    return storages.number(tensor.untyped_storage())
