"""Run a warm-up pass and learn from it what the capture needs to know."""

from __future__ import annotations

import contextlib
import random
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from . import _arguments, _device, _held, _isolation, _memory, _rng, _torch, _trees, _wgrad
from ._traits import Traits
from .errors import CaptureError


class Rehearsal:
    """One eager forward of one entry, and its backward."""

    def __init__(self, traits: Traits, isolation: _isolation.Isolation | None) -> None:
        self._traits = traits
        self._isolation = isolation
        self._is_first = not traits.is_explored

    def forward(self, run: Callable[[], Any], inputs: Sequence[Tensor], call: Any) -> Any:
        """`call` is the arguments and keywords that `run` passes."""
        if not self._is_first:
            return self._run(run)
        traits, isolation = self._traits, self._isolation
        traits.is_explored = True
        self._prepare(traits.module)
        traits.read_leaves()
        known, since = len(traits.leaves), _torch.next_node_number()
        parameters = _addresses(traits.module)
        with self._adopting(), self._arguments_unchanged(call):
            with isolation.first_pass(traits.module) if isolation else contextlib.nullcontext():
                outputs = self._run(run)
        traits.find_foreign(inputs, self._outputs, since)
        assigned = self._assigned(traits.held)
        if len(traits.leaves) == known and not assigned and parameters == _addresses(traits.module):
            return outputs

        # Go again: a backward must not reach leaves that were not shielded yet, and only a second
        # pass tells what is assigned on every call from what is set up once.
        del outputs, self._outputs
        if isolation:
            isolation.shield_leaves(traits.foreign)
        before, parameters = _held.survey(traits.module), _addresses(traits.module)
        with _held.never_read([held for held in assigned if not self._has_home(held)]):
            outputs = self._run(run)
        for held in self._assigned(before):
            if self._has_home(held):
                traits.homes.append(traits.held[held.place])
            else:
                traits.stored.append(held)
        for name, _ in parameters.items() - _addresses(traits.module).items():
            raise CaptureError(f"It gives its parameter `{name}` new memory. Update it in place.")
        return outputs

    def backward(self, run: Callable[[], None]) -> None:
        traits = self._traits
        watched = [*self._outputs, *traits.leaves] if self._is_first else []
        counts = list(map(_reference_count, watched))
        with self._rng.backward():
            run()
        if self._is_first:
            # The backward frees what it read.
            freed = [i for i, t in enumerate(watched) if _reference_count(t) < counts[i]]
            traits.saved_outputs = [i for i in freed if i < len(self._outputs)]
            traits.saved_parameters = [watched[i] for i in freed if i >= len(self._outputs)]
        traits.rng_plan = self._rng.plan
        traits.draws_random_numbers |= self._rng.has_seen_draws

    def _run(self, run: Callable[[], Any]) -> Any:
        traits, self._rng = self._traits, _rng.Observer()
        before = traits.draws_on_the_host and _host_generators()
        with self._rng.forward():
            outputs = run()
        traits.draws_random_numbers |= self._rng.has_seen_draws
        traits.draws_on_the_host = bool(before) and before != _host_generators()
        self._outputs = _trees.flatten(outputs)[0]
        return outputs

    def _assigned(self, before: dict[_held.Place, _held.Held]) -> list[_held.Held]:
        now = _held.survey(self._traits.module).values()
        return [h for h in now if h.place not in before or before[h.place].was_assigned()]

    def _has_home(self, held: _held.Held) -> bool:
        return held.place in self._traits.held and self._traits.held[held.place].fits()

    def _prepare(self, module: nn.Module) -> None:
        self._traits.note(module)
        if self._isolation:
            self._isolation.shield(module)

    def _adopting(self) -> contextlib.AbstractContextManager[None]:
        def prepare(module: nn.Module) -> None:
            if _wgrad.is_needed(module):
                raise TypeError("A delayed wgrad needs a module: wrap the function in one.")
            self._prepare(module)

        module = self._traits.module
        if isinstance(module, _arguments.Function):
            return module.adopting(prepare)
        return contextlib.nullcontext()

    @contextlib.contextmanager
    def _arguments_unchanged(self, call: Any) -> Iterator[None]:
        signature = self._traits.signature
        before = signature.tensors(call[0], call[1], [])
        yield
        problems: list[Any] = []
        after = signature.tensors(call[0], call[1], problems)
        names = [problem.detail.split("`")[1] for problem in problems] or [
            slot.path
            for slot, a, b in zip(signature.slots, before, after, strict=True)
            if a is not b
        ]
        if names:
            raise CaptureError(
                f"It changes its argument `{names[0]}`, and a replay would not. Return a new list"
                " or dict instead."
            )


def _addresses(module: nn.Module) -> dict[str, int]:
    return {name: _memory.address(parameter) for name, parameter in module.named_parameters()}


def _reference_count(tensor: Tensor) -> int:
    return _torch.reference_count(tensor) if _memory.is_plain(tensor) else 0


def _host_generators() -> tuple[Any, ...]:
    on_host = torch.default_generator.device.type != _device.TYPE
    return random.getstate(), on_host and torch.get_rng_state()[:32].tolist()  # Its position.
