"""Drive warm-up in the order of the real run."""

from __future__ import annotations

import collections
import contextlib
from collections.abc import Callable, Sequence
from typing import Any

from ._schedule import BACKWARD, FORWARD, Step

#: Megatron-Core sets num_warmup_iters so that each layer runs this often.
ENOUGH_PASSES = 10

Around = Callable[[Step], contextlib.AbstractContextManager[Any]]
Forward = Callable[[int, Any, int], Any]
Backward = Callable[[int, Any, Any, int, int], None]


def run(
    steps: Sequence[Step],
    modules: Sequence[Any],
    iterations: int,
    training: bool,
    forward: Forward,
    backward: Backward,
    around: Around = contextlib.nullcontext,
    stand_ins: Sequence[int] | None = None,
) -> None:
    """Run `iterations` rounds. Entries with the same stand-in share one budget of passes."""
    budget = max(iterations, ENOUGH_PASSES)
    passes: collections.Counter[int] = collections.Counter()
    for iteration in range(iterations):
        chosen = []
        for step in steps:
            group = step.entry if stand_ins is None else stand_ins[step.entry]
            if step.kind != FORWARD or passes[group] < budget:
                passes[group] += step.kind == FORWARD
                chosen.append(step)
        run_once(chosen, modules, iteration, training, forward, backward, around)


def run_once(
    steps: Sequence[Step],
    modules: Sequence[Any],
    iteration: int,
    training: bool,
    forward: Forward,
    backward: Backward,
    around: Around = contextlib.nullcontext,
) -> None:
    """Run each forward and the backward that belongs to it, freeing outputs once consumed."""
    outputs = {}
    for step in steps:
        kind, entry, layer = step
        if kind == FORWARD:
            with around(step):
                outputs[entry] = forward(entry, modules[layer], layer)
            if not training:
                del outputs[entry]
        elif kind == BACKWARD and entry in outputs:
            with around(step):
                backward(entry, modules[layer], outputs.pop(entry), iteration, layer)
