"""Find out what a forward depends on and what it leaves behind, by tracing it four times.

The first pass may set things up. The second runs in the other grad mode. The last two are the
steady call that the graph will repeat, and must agree. The number is fixed, so that all
ranks run the same collectives.

One pass is enough if it changes nothing and follows a *precedent*, which is the path of a forward
of that module that has been explored with other shapes.
"""

from __future__ import annotations

import contextlib
import warnings
from collections.abc import Callable, Collection, Hashable, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from .._compat import cuda, te, torch_private
from .._core import arguments, attributes, memory, trees
from .._core.attributes import Store
from .._graphs import delayed_wgrad, generator_roles
from .._tracing import operator_trace
from .._tracing.attribute_state import AttributeState
from .._tracing.memory_trace import Draw
from ..errors import CaptureError, Mismatch
from . import side_effects
from .findings import WarmupFindings, leaves_behind
from .state_restorer import StateRestorer
from .traced_pass import TracedPass


class Exploration:
    """Fills in the findings of one layer and signature. Call `passes` in order."""

    def __init__(
        self,
        findings: WarmupFindings,
        restorer: StateRestorer,
        run: Callable[..., Any],
        call: tuple[Sequence[Any], Mapping[str, Any]],
        precedents: Collection[Hashable] = (),
    ) -> None:
        """`call` is the arguments and the keywords for `run`."""
        self._findings, self._restorer, self._run, self._call = findings, restorer, run, call
        self._other: TracedPass | None = None
        self._precedents = precedents

    @property
    def passes(self) -> Sequence[Callable[[], None]]:
        return self._set_up, self._switch_grad_mode, self._settle, self._steady

    def _set_up(self) -> None:
        findings = self._findings
        findings.is_explored = True
        self._restorer.shield(findings.module)
        with self._adopting(), generator_roles.noting_forks(findings.forked_roles):
            self._first = self._forward()
        self._restorer.shield(findings.module)
        if self._precedents and not any(map(attributes.state_of, self._first.reads)):
            findings.follows_a_precedent = self._first.path() in self._precedents

    def _switch_grad_mode(self) -> None:
        if self._findings.follows_a_precedent:
            return
        # No backward follows, so nothing is saved for one. A failure only shows that it matters.
        with (
            contextlib.suppress(Exception),
            torch.set_grad_enabled(not torch.is_grad_enabled()),
            torch.autograd.graph.saved_tensors_hooks(lambda _: None, lambda none: none),
            warnings.catch_warnings(),
        ):
            warnings.simplefilter("ignore")
            self._other = self._forward(is_other=True)

    def _settle(self) -> None:
        self._previous = self._first if self._findings.follows_a_precedent else self._forward()

    def _steady(self) -> None:
        findings, first, other, previous = self._findings, self._first, self._other, self._previous
        addresses = _addresses(findings.module)
        state = [path.get() for module in first.reads for path in attributes.state_of(module)]
        passing = memory.storages_of(trees.all_tensors(state))
        steady = first if findings.follows_a_precedent else self._forward()
        for name, _ in addresses.items() - _addresses(findings.module).items():
            raise CaptureError(f"It gives its parameter `{name}` new memory. Update it in place.")
        for each in filter(None, (other, previous, steady)):
            each.keep_only(first.reassigned)
        if steady is not previous:
            _refuse_seeding(previous, steady)
        passing |= memory.storages_of(trees.all_tensors([c.previous for c in steady.changes]))
        passing -= side_effects.stored_again(steady)
        findings.usage.add(steady.reads, steady.memory, self._arguments | passing)
        findings.usage.add_writes(steady.memory)
        findings.draws = len(steady.memory.draws) > 1 or bool(steady.memory.generators)
        findings.updates_state_last = steady.updates_state_last and findings.is_deep
        findings.operators, findings.is_compiled = steady.operators, steady.is_compiled
        findings.has_collectives = steady.memory.has_collectives
        findings.draws_on_the_host = previous.drew_on_the_host and steady.drew_on_the_host
        findings.draws_random_numbers |= bool(findings.usage.generators)
        if other is None or _branches(findings, other, steady):
            findings.grad_mode = torch.is_grad_enabled()
            findings.asks_inputs_for_grad = bool(steady.asked_for_requires_grad)
        findings.may_freeze = steady.asked_for_requires_grad.isdisjoint(map(id, findings.leaves))
        findings.path = steady.path()
        side_effects.classify(findings, self._restorer, first, other, previous, steady)
        if findings.obstacle is not None:
            findings.grad_mode = None  # Any two calls may differ.

    def _forward(self, is_other: bool = False) -> TracedPass:
        """Trace one call, on new copies of the samples so that storing one shows as a change."""
        findings = self._findings
        samples = findings.signature.tensors(*self._call, [])
        flows = torch.is_grad_enabled() or not is_other  # Under no_grad, few tensors need one.
        inputs = [t.detach().clone().requires_grad_(t.requires_grad and flows) for t in samples]
        args, kwargs = findings.signature.with_tensors(*self._call, inputs)
        self._arguments = memory.storages_of(trees.all_tensors((args, kwargs)))

        torch.rand(1, device=cuda.TYPE)  # No two passes start from one state, unless they seed.
        traced = TracedPass(self._restorer, findings.is_deep)
        since = torch_private.next_node_number()
        with self._queues_kept(), traced.running(findings.module.modules()):
            result = self._run(*args, **kwargs)
        traced.memory.draws.append(Draw.next_of(cuda.default_generator()))

        _refuse_changed_arguments(findings, inputs, args, kwargs)
        self._note_writes(traced, samples, inputs)
        stored = [change.value for change in traced.changes]
        handed_out = {id(tensor): tensor for tensor in trees.all_tensors((result, stored))}
        for tensor in handed_out.values():
            traced.memory.hand_out(tensor)
        traced.output_attribute = next(_tensor_attributes(result), None)
        if not is_other:
            side_effects.refuse_history(traced)
            histories = [change.value for change in findings.histories(traced.changes)]
            roots = trees.flatten((result, histories))[0]
            traced.note_backward(roots)
            # Nobody can read the gradient of a leaf that the forward makes and keeps to itself.
            leaves = [
                leaf
                for leaf in leaves_behind(roots, since)
                if id(leaf) in handed_out or not traced.memory.has_made(leaf)
            ]
            findings.note_leaves(inputs, leaves)
            self._restorer.shield_leaves(findings.foreign)
        return traced

    def _note_writes(
        self, traced: TracedPass, samples: Sequence[Tensor], inputs: Sequence[Tensor]
    ) -> None:
        for index, (sample, tensor) in enumerate(zip(samples, inputs, strict=True)):
            if memory.is_plain(tensor):
                storage = tensor.untyped_storage()
                if storage in traced.memory.written or not memory.same_bits(sample, tensor):
                    self._findings.written_inputs.add(index)
                elif storage in traced.memory.exposed and not tensor.requires_grad:
                    self._findings.exposed_inputs.add(index)

    @contextlib.contextmanager
    def _queues_kept(self) -> Iterator[None]:
        """Take back what a forward queues for a backward, since none follows."""
        modules = () if self._findings.is_deep else self._findings.module.modules()
        states = list(map(AttributeState, modules))
        with te.recompute_stash_kept():
            yield
        for state in states:
            state.restore({c.path.name for c in state.changes() if c.how is Store.APPEND})

    @contextlib.contextmanager
    def _adopting(self) -> Iterator[None]:
        def prepare(module: nn.Module) -> None:
            if delayed_wgrad.is_needed(module):
                raise TypeError("A delayed wgrad needs a module: wrap the function in one.")

        module = self._findings.module
        is_function = isinstance(module, arguments.Function)
        with module.adopting(prepare) if is_function else contextlib.nullcontext():  # type: ignore[operator]
            yield


def _branches(findings: WarmupFindings, other: TracedPass, steady: TracedPass) -> bool:
    """Say whether the forward does something else in the other grad mode."""
    if other.stores != steady.stores or other.constants.keys() != steady.constants.keys():
        return True
    if findings.draws_on_the_host:  # Its scalars differ between any two calls.
        return [each.name for each in other.operators] != [each.name for each in steady.operators]
    return operator_trace.first_difference(other.operators, steady.operators) is not None


def _refuse_seeding(previous: TracedPass, steady: TracedPass) -> None:
    earlier, draws = previous.memory.draws, steady.memory.draws
    repeats = any(a == b for a, b in zip(earlier, draws, strict=False))
    if repeats or {draw.seed for draw in draws} != {draw.seed for draw in earlier}:
        raise CaptureError(
            "It seeds a CUDA generator, or sets its state, which a graph cannot repeat. Seed it"
            " before the call, or draw those numbers outside it and pass them in."
        )


def _refuse_changed_arguments(
    findings: WarmupFindings, before: Sequence[Tensor], args: Any, kwargs: Any
) -> None:
    problems: list[Mismatch] = []
    after = findings.signature.tensors(args, kwargs, problems)
    names = [problem.argument for problem in problems] or [
        spec.path
        for spec, a, b in zip(findings.signature.specs, before, after, strict=True)
        if a is not b
    ]
    if names:
        raise CaptureError(
            f"It changes its argument `{names[0]}`, and a replay would not. Return a new list"
            " or dict instead."
        )


def _tensor_attributes(result: Any) -> Iterator[str]:
    for output in (each for each in trees.all_tensors(result) if type(each) is Tensor):
        yield from (name for name, value in vars(output).items() if isinstance(value, Tensor))


def _addresses(module: nn.Module) -> dict[str, int]:
    return {name: memory.address(parameter) for name, parameter in module.named_parameters()}
