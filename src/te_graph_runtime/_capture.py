"""One call of ``make_graphed_callables``, as the generated code sees it.

The generated code decides which pass runs when. It makes each through this object, which hands
warm-up passes to a `Rehearsal` and captured ones to a `Recording`.
"""

from __future__ import annotations

import contextlib
import functools
import gc
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from . import _arguments, _assembly, _device, _diagnosis, _isolation, _preflight, _rng, _torch
from ._options import Options, needs_backward
from ._pool import Pool
from ._progress import Progress
from ._record import Graph
from ._recording import Recording
from ._rehearsal import Rehearsal
from ._schedule import BACKWARD, FORWARD, WGRAD, Step
from ._signature import Parameters, Signature
from ._traits import Traits


class PlannedGraph:
    """A graph that is allocated only if its pass is captured."""

    def __init__(self, capture: Capture, kind: str, entry: int) -> None:
        self.generators: list[torch.Generator] = []
        self.register_generator_state = self.generators.append
        self._capture, self._kind, self._entry = capture, kind, entry

    def capture(self, pool: Any) -> contextlib.AbstractContextManager[None]:
        return self._capture.capturing(self._kind, self._entry, Pool.of(pool), self.generators)


class Capture:
    #: Given gradients and their parameters, says which ones the caller will own.
    owned_slots: Callable[..., Sequence[bool]]

    def __init__(self, options: Options) -> None:
        self.options = options
        #: How to call a module; the generated code puts its FP8 autocast here.
        self.call: Callable[..., Any] = lambda module, /, *args, **kwargs: module(*args, **kwargs)
        self.isolation: _isolation.Isolation | None = None
        self.cleanup = contextlib.ExitStack()
        self.recordings: dict[int, Recording] = {}
        self.wgrad_graphs: dict[int, Graph] = {}
        self._rehearsals: dict[int, Rehearsal] = {}
        self._graph: Graph | None = None
        self._progress = Progress()
        self._captured: list[tuple[str, int]] = []

    @contextlib.contextmanager
    def scope(self, modules: Any, samples: Any) -> Iterator[None]:
        """Set torch up for capturing, and undo it however the capture ends."""
        modules = _arguments.as_tuple(modules)
        records_grad = (
            torch.is_grad_enabled()
            or needs_backward.get()
            or all(module.training for module in modules)
        )
        device = _preflight.device_of(modules, samples)
        with self.cleanup as stack:
            stack.callback(gc.enable if gc.isenabled() else gc.disable)
            stack.callback(self._progress.close)
            stack.callback(self.recordings.clear)
            stack.callback(self._rehearsals.clear)
            stack.enter_context(torch.cuda.device(getattr(device, "index", None)))
            stack.enter_context(torch.inference_mode(False))
            stack.enter_context(torch.set_grad_enabled(records_grad))
            # Handing each layer's backward to autograd's thread would take a third of the time.
            stack.enter_context(torch.autograd.set_multithreading_enabled(False))
            yield

    @functools.cached_property
    def stream(self) -> torch.cuda.Stream:
        stream = self.options.capture_stream or _device.shared_stream(torch.cuda.current_device())
        _device.reserve_blas_workspaces(stream)
        return stream

    def begin(
        self,
        modules: Sequence[nn.Module],
        steps: Sequence[Step],
        samples: tuple[Sequence[Sequence[Any]], Sequence[Mapping[str, Any]]],
        *,
        training: bool,
        is_scheduled: bool,
        has_hooks: bool,
    ) -> None:
        self.modules, self.training = modules, training
        self.is_scheduled, self.has_hooks = is_scheduled, has_hooks
        self.names = [_arguments.name_of(m, i, len(modules)) for i, m in enumerate(modules)]
        self.layers = {step.entry: step.layer for step in steps}
        self.traits: dict[int, Traits] = {}
        self._link_flags = torch.zeros(len(self.layers), 2, dtype=torch.bool, device=_device.TYPE)
        parameters = [Parameters(module.forward) for module in modules]
        known: dict[Hashable, Traits] = {}
        for entry, layer in self.layers.items():
            args, kwargs = samples[0][entry], samples[1][entry]
            signature = Signature(parameters[layer], args, kwargs, self.options.caches_weights)
            traits = Traits(modules[layer], signature, entry)
            self.traits[entry] = known.setdefault((layer, signature.key), traits)

    def plan(self, kind: str) -> list[PlannedGraph]:
        return [PlannedGraph(self, kind, entry) for entry in range(len(self.layers))]

    def stand_ins(self) -> list[int]:
        """Return for each entry the one whose warm-up serves for it. Hooks expect every pass."""
        return [e if self.has_hooks else self.traits[e].entry for e in range(len(self.layers))]

    @contextlib.contextmanager
    def warming(self, step: Step) -> Iterator[None]:
        self._entry, self._graph = step.entry, None
        self._progress.show("warming up, layer", step.layer + 1, len(self.modules))
        shielded = self.traits[step.entry].leaves if self.isolation and step.kind != FORWARD else ()
        with _diagnosis.located(f"warm-up {step.kind}", self.names[step.layer]):
            with _isolation.main_grads_kept(shielded):
                yield

    @contextlib.contextmanager
    def capturing(
        self, kind: str, entry: int, pool: Pool, generators: list[torch.Generator]
    ) -> Iterator[None]:
        self._entry, self._graph = entry, None
        if kind == BACKWARD and not any(self.recordings[entry].record.differentiable):
            yield
            return
        if not self._captured:
            torch.cuda.empty_cache()  # The pool cannot use what warm-up left in the cache.
        self._captured.append((kind, entry))
        self._progress.show("capturing, forward", len(self.recordings), len(self.layers))
        self._rewinds = _rng.Rewinds(self.traits[entry].rng_plan if kind == BACKWARD else [])
        generators = [*generators, *self._rewinds.spares]
        cuda, mode = torch.cuda.CUDAGraph(self.options.keep_graph), self.options.capture_error_mode
        self._graph = Graph(cuda, _torch.launcher(cuda), pool, pool.tick())
        if kind == FORWARD:
            pool.forwards.append(self._graph.time)
        elif kind == WGRAD:
            self.wgrad_graphs[entry] = self._graph
        try:
            with _diagnosis.located(f"{kind} capture", self.names[self.layers[entry]]):
                with _device.capturing(cuda, pool.handle, self.stream, mode, generators):
                    yield
        finally:
            self._graph = None
            if _device.was_aborted(cuda):
                pool.retire()
        if self.options.keep_graph:
            cuda.instantiate()

    def forward(self, module: nn.Module, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
        entry, traits = self._entry, self.traits[self._entry]
        run = functools.partial(self.call, module, *args, **kwargs)
        inputs = traits.signature.tensors(args, kwargs, [])
        if self.has_hooks:  # They may have put other parameters in place.
            traits.read_leaves()
            if self.isolation:
                self.isolation.shield(module)
        if self._graph is None:
            rehearsal = Rehearsal(traits, self.isolation)
            if self.training:
                self._rehearsals[entry] = rehearsal
            return rehearsal.forward(run, inputs, (args, kwargs))
        name, flags = self.names[self.layers[entry]], self._link_flags[entry]
        self.recordings[entry] = Recording(name, entry, traits, self.options, flags)
        return self.recordings[entry].forward(
            self._graph,
            run,
            inputs,
            self._previous(FORWARD),
            training=self.training,
            is_scheduled=self.is_scheduled,
            has_hooks=self.has_hooks,
        )

    def backward(
        self, outputs: Sequence[Tensor], grad_tensors: Sequence[Tensor], retain_graph: bool = False
    ) -> None:
        def run(grads: Sequence[Tensor] = grad_tensors) -> None:
            # A training loop runs its backward outside autocast, whatever surrounds the capture.
            with torch.autocast(_device.TYPE, enabled=False):
                torch.autograd.backward(outputs, grads, retain_graph=retain_graph)

        if self._graph is not None:
            recording = self.recordings[self._entry]
            previous = self._previous(BACKWARD)
            recording.backward(
                self._graph, self._rewinds, run, grad_tensors, previous, self.owned_slots
            )
        elif (rehearsal := self._rehearsals.pop(self._entry, None)) and outputs:
            rehearsal.backward(run)

    def _previous(self, kind: str) -> Recording | None:
        """Return the entry of the graph before this one, if that graph is of this kind."""
        before = self._captured[-2:-1]
        return self.recordings[before[0][1]] if before and before[0][0] == kind else None

    def differentiated(self, entry: int) -> set[int]:
        """Return the ids of the parameters that an entry's backward gives a gradient."""
        backward = self.recordings[entry].record.backward
        return set(map(id, (*backward.owned, *dict(backward.aliased)))) if backward else set()

    def finish(self, **facts: Any) -> list[Any]:
        """Return the graphed callables. `facts` are those that `_assembly.assemble` takes."""
        torch.cuda.synchronize()
        return _assembly.assemble(self, **facts)
