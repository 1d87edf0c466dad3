"""The captured passes of graphed callables, with their static tensors, to inspect or export."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

from torch import Tensor

from .._core import trees
from .._core.schedule import Pass
from .._core.trees import TensorSpec
from .._graphs.records import CapturedGraph
from .._layers.forward import ForwardReplay
from .graphed_callable import GraphedCallable
from .live import LiveRunner
from .step_runner import StepRunner


@dataclass(frozen=True)
class CapturedPass:
    """One graph of an entry, with its static tensors and how often it has replayed."""

    name: str
    kind: str
    graph: CapturedGraph
    replays: int
    #: Static tensors by name. A backward's outputs are named after what they are the gradient of.
    inputs: dict[str, Tensor]
    outputs: dict[str, Tensor]
    fallbacks: Mapping[str, int] = field(default_factory=dict)


def passes_in(graphed: Any) -> Iterator[CapturedPass]:
    for each in callables_in(graphed):
        for replay in each.replays:
            yield from passes_of(each, replay)


def callables_in(graphed: Any) -> list[GraphedCallable]:
    """Accept a graphed callable or module, a sequence of them, or a `graph_layers` handle."""
    for candidate in (graphed, getattr(graphed, "forward", None)):
        if isinstance(candidate, GraphedCallable):
            return [candidate]
    if isinstance(graphed, Iterable) and not isinstance(graphed, (str, Tensor)):
        return list(dict.fromkeys(found for item in graphed for found in callables_in(item)))
    raise TypeError(f"This {type(graphed).__name__} is not graphed: it never was, or it was reset.")


def passes_of(graphed: GraphedCallable, replay: ForwardReplay) -> Iterator[CapturedPass]:
    record = replay.record
    inputs = [spec.path for spec in record.signature.specs]
    inputs += [f"state {index}" for index in range(len(record.loaded.inputs))]
    outputs = [
        leaf.path for leaf in record.layout.template.leaves() if isinstance(leaf, TensorSpec)
    ]
    if not record.layout.is_direct:
        outputs = [f"output {index}" for index in range(len(record.outputs))]
    names = {id(parameter): name for name, parameter in graphed.module.named_parameters()}

    def named(labels: Iterable[str], tensors: Iterable[Tensor | None], suffix: str = "") -> Any:
        pairs = zip(labels, tensors, strict=True)
        return {label + suffix: tensor for label, tensor in pairs if tensor is not None}

    def gradients(pairs: Iterable[tuple[Tensor, Tensor]]) -> dict[str, Tensor]:
        return {f"{names.get(id(p), f'parameter {i}')}.grad": g for i, (p, g) in enumerate(pairs)}

    yield CapturedPass(
        graphed.name,
        Pass.FORWARD,
        record.forward,
        replay.count,
        named(inputs, record.inputs),
        named(outputs, record.outputs),
        graphed.stats.fallbacks,
    )
    if (backward := record.backward) is None or (counts := replay.handle.backward) is None:
        return
    owned = zip(backward.owned, backward.packed.split(backward.packed.chunks), strict=True)
    results = named(inputs, backward.grad_inputs, ".grad") | gradients([*owned, *backward.aliased])
    yield CapturedPass(
        graphed.name,
        Pass.BACKWARD,
        backward.graph,
        counts.count,
        named(outputs, backward.grad_outputs, ".grad"),
        results,
    )
    if (wgrad := record.wgrad) and counts.wgrad:
        results = gradients((parameter, grad) for parameter, grad, _ in wgrad.gradients)
        yield CapturedPass(graphed.name, Pass.WGRAD, wgrad.graph, counts.wgrad.count, {}, results)


def passes_of_a_step(runner: StepRunner) -> Iterator[CapturedPass]:
    for graph in runner.graphs:
        results = {f"output {i}": each for i, each in enumerate(trees.flatten(graph.result)[0])}
        for index, part in enumerate(graph.parts):
            yield CapturedPass(
                runner.name,
                "step" if len(graph.parts) == 1 else f"step, part {index}",
                part,
                graph.count,
                {} if index else graph.call.named_tensors,
                results if part is graph.parts[-1] else {},
                {} if index else runner.stats.fallbacks,
            )


def passes_of_segments(live: LiveRunner) -> Iterator[CapturedPass]:
    for graphed in (family.graphed for family in live.segments if family.graphed):
        yield from (
            passes_of_a_step(graphed) if isinstance(graphed, StepRunner) else passes_in(graphed)
        )
