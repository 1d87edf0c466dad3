"""Run a warm-up pass and learn from it what the capture needs to know."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Sequence
from typing import Any

from torch import Tensor, nn

from . import _arguments, _isolation, _memory, _rng, _torch, _trees, _wgrad
from ._traits import Traits


class Rehearsal:
    """One eager forward of one entry, and its backward."""

    def __init__(self, traits: Traits, isolation: _isolation.Isolation | None) -> None:
        self._traits = traits
        self._isolation = isolation

    def forward(self, run: Callable[[], Any], inputs: Sequence[Tensor]) -> Any:
        traits = self._traits
        if not traits.is_explored:
            traits.is_explored = True
            self._prepare(traits.module)
            traits.read_leaves()
            known, since = len(traits.leaves), _torch.next_node_number()
            with self._adopting():
                outputs = self._run(run)
            traits.find_foreign(inputs, self._outputs, since)
            if len(traits.leaves) == known:
                return outputs
            # This pass reached leaves that were not shielded yet, so its backward must not run.
            del outputs, self._outputs
            if self._isolation:
                self._isolation.shield_leaves(traits.foreign)
        return self._run(run)

    def backward(self, run: Callable[[], None]) -> None:
        counts = self._reference_counts()
        with self._rng.backward():
            run()
        pairs = zip(counts, self._reference_counts(), strict=True)
        self._traits.saved_outputs = [i for i, (old, new) in enumerate(pairs) if new < old]
        self._traits.rng_plan = self._rng.plan
        self._traits.draws_random_numbers |= self._rng.has_seen_draws

    def _reference_counts(self) -> list[int]:
        return [_torch.reference_count(o) if _memory.is_plain(o) else 0 for o in self._outputs]

    def _run(self, run: Callable[[], Any]) -> Any:
        traits = self._traits
        before = {(id(table), key): table.get(key) for table, key, _ in traits.buffers}
        self._rng = _rng.Observer()
        with self._rng.forward():
            outputs = run()
        traits.draws_random_numbers |= self._rng.has_seen_draws
        traits.rebound = [
            (table, key, first)
            for table, key, first in traits.buffers
            if table.get(key) is not before.get((id(table), key), first)
        ]
        self._outputs = _trees.flatten(outputs)[0]
        return outputs

    def _prepare(self, module: nn.Module) -> None:
        self._traits.note(module)
        if self._isolation:
            self._isolation.shield(module)

    def _adopting(self) -> contextlib.AbstractContextManager[None]:
        def prepare(module: nn.Module) -> None:
            if _wgrad.is_needed(module):
                raise TypeError(
                    "A delayed wgrad needs a module: wrap the function in an nn.Module."
                )
            self._prepare(module)

        module = self._traits.module
        is_function = isinstance(module, _arguments.Function)
        return module.adopting(prepare) if is_function else contextlib.nullcontext()  # type: ignore[operator]
