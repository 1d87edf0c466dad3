"""What printing the handle of `graph_step` gives, and what `describe` shows of it."""

from __future__ import annotations

import textwrap
from collections.abc import Iterator

from .._core import trees
from .._first_use import report as of_units
from .._inspect.captured_passes import CapturedPass
from .runner import StepRunner


def report(runner: StepRunner) -> str:
    graphs, limit = list(runner.kinds), runner.kinds.budget.limit
    lines = [f"{runner.name}, tier: {runner.tier}. {runner.stats}."]
    if graphs:
        lines.append(
            f"{len(graphs)} kind(s) of step hold {of_units.size(runner.kinds.bytes)} of a budget of"
            f" {of_units.size(limit or 0)}. Captures have taken {runner.capture_seconds:.1f} s."
        )
    for outcome in (part.graph.brancher.outcome for graph in graphs for part in graph.parts):
        if outcome.branches > 1:
            lines.append(f"A graph has {outcome}.")
    for cause, (reason, result) in runner.reasons.items():
        lines.append(f"Slower: {reason}. {result}. {runner.reporter.advice_for(cause)}.")
    for tree in runner.units.trees:
        lines += ["Modules:", textwrap.indent(of_units.report(tree), "  ")]
    return "\n".join(lines)


def captured_passes(runner: StepRunner) -> Iterator[CapturedPass]:
    for graph in runner.kinds:
        results = {f"output {i}": each for i, each in enumerate(trees.flatten(graph.result)[0])}
        for index, (captured, _) in enumerate(graph.parts):
            is_last = index == len(graph.parts) - 1
            yield CapturedPass(
                runner.name,
                "step" if len(graph.parts) == 1 else f"step, part {index}",
                captured,
                graph.replays,
                {} if index else graph.call.named_tensors,
                results if is_last else {},
                {} if index else runner.stats.fallbacks,
            )
