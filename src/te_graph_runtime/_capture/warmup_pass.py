"""Run a warm-up pass and learn from it what the capture needs to know."""

from __future__ import annotations

import contextlib
import random
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from .._compat import cuda, torch_private
from .._core import arguments, memory, trees
from .._graphs import delayed_wgrad, rng
from ..errors import CaptureError, Mismatch
from . import state_restorer, tensor_attributes
from .findings import WarmupFindings


class WarmupPass:
    """One eager forward of one entry, and its backward."""

    def __init__(
        self, findings: WarmupFindings, restorer: state_restorer.StateRestorer | None
    ) -> None:
        self._findings = findings
        self._restorer = restorer
        self._is_first = not findings.is_explored

    def forward(self, run: Callable[[], Any], inputs: Sequence[Tensor], call: Any) -> Any:
        """`call` is the arguments and keywords that `run` passes."""
        if not self._is_first:
            return self._run(run)
        findings, restorer = self._findings, self._restorer
        findings.is_explored = True
        self._prepare(findings.module)
        findings.read_leaves()
        known, since = len(findings.leaves), torch_private.next_node_number()
        parameters = _addresses(findings.module)
        with self._adopting(), self._arguments_unchanged(call):
            with restorer.first_pass(findings.module) if restorer else contextlib.nullcontext():
                outputs = self._run(run)
        findings.find_foreign(inputs, self._outputs, since)
        assigned = self._assigned(findings.held)
        if (
            len(findings.leaves) == known
            and not assigned
            and parameters == _addresses(findings.module)
        ):
            return outputs

        # Go again: a backward must not reach leaves that were not shielded yet, and only a second
        # pass tells what is assigned on every call from what is set up once.
        del outputs, self._outputs
        if restorer:
            restorer.shield_leaves(findings.foreign)
        before, parameters = tensor_attributes.survey(findings.module), _addresses(findings.module)
        with tensor_attributes.never_read([held for held in assigned if not self._has_home(held)]):
            outputs = self._run(run)
        for held in self._assigned(before):
            if self._has_home(held):
                findings.homes.append(findings.held[held.place])
            else:
                findings.stored.append(held)
        for name, _ in parameters.items() - _addresses(findings.module).items():
            raise CaptureError(f"It gives its parameter `{name}` new memory. Update it in place.")
        return outputs

    def backward(self, run: Callable[[], None]) -> None:
        findings = self._findings
        watched = [*self._outputs, *findings.leaves] if self._is_first else []
        counts = list(map(_reference_count, watched))
        with self._rng.backward():
            run()
        if self._is_first:
            # The backward frees what it read.
            freed = [i for i, t in enumerate(watched) if _reference_count(t) < counts[i]]
            findings.saved_outputs = [i for i in freed if i < len(self._outputs)]
            findings.saved_parameters = [watched[i] for i in freed if i >= len(self._outputs)]
        findings.rng_plan = self._rng.plan
        findings.draws_random_numbers |= self._rng.has_seen_draws

    def _run(self, run: Callable[[], Any]) -> Any:
        findings, self._rng = self._findings, rng.RngObserver()
        before = findings.draws_on_the_host and _host_generators()
        with self._rng.forward():
            outputs = run()
        findings.draws_random_numbers |= self._rng.has_seen_draws
        findings.draws_on_the_host = bool(before) and before != _host_generators()
        self._outputs = trees.flatten(outputs)[0]
        return outputs

    def _assigned(
        self, before: dict[tensor_attributes.AttributeKey, tensor_attributes.TensorAttribute]
    ) -> list[tensor_attributes.TensorAttribute]:
        now = tensor_attributes.survey(self._findings.module).values()
        return [h for h in now if h.place not in before or before[h.place].was_assigned()]

    def _has_home(self, held: tensor_attributes.TensorAttribute) -> bool:
        return held.place in self._findings.held and self._findings.held[held.place].fits()

    def _prepare(self, module: nn.Module) -> None:
        self._findings.note(module)
        if self._restorer:
            self._restorer.shield(module)

    def _adopting(self) -> contextlib.AbstractContextManager[None]:
        def prepare(module: nn.Module) -> None:
            if delayed_wgrad.is_needed(module):
                raise TypeError("A delayed wgrad needs a module: wrap the function in one.")
            self._prepare(module)

        module = self._findings.module
        if isinstance(module, arguments.Function):
            return module.adopting(prepare)
        return contextlib.nullcontext()

    @contextlib.contextmanager
    def _arguments_unchanged(self, call: Any) -> Iterator[None]:
        signature = self._findings.signature
        before = signature.tensors(call[0], call[1], [])
        yield
        problems: list[Mismatch] = []
        after = signature.tensors(call[0], call[1], problems)
        names = [problem.argument for problem in problems] or [
            spec.path
            for spec, a, b in zip(signature.specs, before, after, strict=True)
            if a is not b
        ]
        if names:
            raise CaptureError(
                f"It changes its argument `{names[0]}`, and a replay would not. Return a new list"
                " or dict instead."
            )


def _addresses(module: nn.Module) -> dict[str, int]:
    return {name: memory.address(parameter) for name, parameter in module.named_parameters()}


def _reference_count(tensor: Tensor) -> int:
    return torch_private.reference_count(tensor) if memory.is_plain(tensor) else 0


def _host_generators() -> tuple[Any, ...]:
    on_host = torch.default_generator.device.type != cuda.TYPE
    return random.getstate(), on_host and torch.get_rng_state()[:32].tolist()  # Its position.
