"""Run one call both eagerly and from its graphs, compare the numbers, and undo both runs."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from .._capture.environment import capture_environment
from .._capture.state_restorer import StateRestorer, main_grads_kept
from .._capture.traced_pass import TracedPass
from .._compat import cuda, modes, te, torch_private
from .._core import memory, trees
from .._core.signature import EVENT, STREAM
from .._graphs import outputs
from .._graphs.module_state import has_a_history
from .._replay.forward import ForwardReplay
from .._tracing.operator_trace import Operator

#: The relative error that another kernel or another order of additions may explain.
TOLERANCE, LOW_PRECISION_TOLERANCE = 5e-3, 0.1


class Comparison:
    """The outputs, and where possible the gradients, of one call by both routes."""

    def __init__(
        self,
        replay: ForwardReplay,
        original: Callable[..., Any],
        call: tuple[Sequence[Any], Mapping[str, Any]],
        tensors: Sequence[Tensor],
        keywords: Mapping[str, Any],
    ) -> None:
        """`call` is for the `original` forward, and `tensors` and `keywords` for the replay."""
        self._replay, record = replay, replay.record
        self._record, self._tensors = record, tensors
        self._keywords = {k: v for k, v in keywords.items() if k not in (STREAM, EVENT)}
        backward, windows = record.backward, record.forward.pool.windows
        self._has_backward = not (
            backward is None
            or record.without_eager_route
            or record.module_guard.has_frozen()
            or not torch.is_grad_enabled()
            or windows.endangered(backward.graph.capture_index)
        )
        self._original, self._call = original, call
        arguments = tensors[: len(record.signature.specs)]
        self._values = list(map(_unlike, arguments, record.inputs))
        self._eager: dict[str, Tensor | None] = {}

    def trace(self) -> Sequence[Operator]:
        """Run the call eagerly, and note all that a run of it changes."""
        with self._undone() as restorer:
            traced = TracedPass(restorer, is_deep=not self._record.without_eager_route)
            with traced.running(self._record.module.modules()):
                roots, inputs = self._run_forward()
            backward = restorer.memory_trace()
            with modes.uncompiled(), backward.watching_extensions(), backward:
                self._run_backward(roots, inputs)
            self._written, self._modules = restorer.saved_tensors(), list(traced.reassigned)
            self._has_dropout_state = bool(traced.memory.dropout_states)
            for module in self._modules:
                restorer.rewind(module)
        return traced.operators

    def replay_and_compare(self) -> str | None:
        """Describe the first number that differs by more than rounding explains."""
        record = self._record
        # A replay repeats a draw on the host, and cuDNN's generator cannot be set back.
        if record.draws_on_the_host or self._has_dropout_state:
            return None
        if record.is_compiled:  # The trace ran its Python, which rounds and draws differently.
            with self._undone_like_the_trace():
                self._run_backward(*self._run_forward())
        with self._undone_like_the_trace(), torch.no_grad():
            replayed = self._replayed()
        largest = max((_norm(t) for t in self._eager.values() if t is not None), default=0)
        for name, value in replayed.items():
            if (expected := self._eager.get(name)) is None or expected.shape != value.shape:
                continue
            if not (memory.is_plain(expected) and memory.is_plain(value)):
                continue
            error, size = _distance(value, expected), _norm(expected)
            floor = 0 if name.startswith("output") else 0.01 * largest  # It may be all rounding.
            if not error <= self._tolerance(expected) * max(size, floor):
                return (
                    f"a replay's {name} has the norm {_norm(value):.6g} and eager's {size:.6g}, and"
                    f" they are {error:.3g} apart, as when a kernel has escaped the capture"
                )
        return None

    def _run_forward(self) -> tuple[list[Tensor], list[Tensor]]:
        """Return the roots of the result, and the inputs."""
        signature = self._record.signature
        with modes.untraced():
            pairs = zip(self._values, signature.specs, strict=True)
            inputs = [value.clone().requires_grad_(spec.requires_grad) for value, spec in pairs]
        args, kwargs = signature.with_tensors(*self._call, inputs)
        loaded = self._record.loaded
        with modes.untraced():  # No gradient may go on into the history of real state.
            state = self._tensors[len(inputs) :]
            cut = [t.detach().requires_grad_() if t.requires_grad else t for t in state]
        with loaded.installed(cut) if has_a_history(state) else contextlib.nullcontext():
            result = self._original(*args, **kwargs)
        with modes.untraced():
            self._eager = dict(_named_copies(result))
            return outputs.roots_of(result, inputs if self._record.picks_inputs else ()), inputs

    def _run_backward(self, roots: Sequence[Tensor], inputs: Sequence[Tensor]) -> None:
        if [root.requires_grad for root in roots] != self._record.differentiable:
            self._has_backward = False
        if not self._has_backward:
            return
        assert self._record.backward is not None
        generator = torch.Generator(cuda.TYPE).manual_seed(0)
        self._grad_outputs = [
            torch.empty_like(root).normal_(generator=generator) if root.requires_grad else None
            for root in roots
        ]
        grads = [grad.clone() for grad in self._grad_outputs if grad is not None]
        with torch.autocast(cuda.TYPE, enabled=False):
            torch.autograd.backward([root for root in roots if root.requires_grad], grads)
        leaves = *inputs, *self._record.backward.owned
        self._eager |= dict(zip(self._gradient_names(), (t.grad for t in leaves), strict=True))

    def _replayed(self) -> dict[str, Tensor]:
        replay, record = self._replay, self._record
        backward, pool = replay.handle.backward, record.forward.pool
        pool.switch_stream(record.device, cuda.raw_stream(record.device))
        rng = backward.recompute_rng if backward else None
        position = rng.position() if rng else (0, 0)
        state = [tensor.clone() for tensor in self._tensors[len(self._values) :]]
        replay.launch([*self._values, *state], self._keywords, None)
        replay.count -= 1
        whole = record.layout.build(record.outputs, self._values)
        results = _named_copies(whole[0] if record.stored.histories else whole)
        if self._has_backward and backward and (captured := record.backward):
            pool.prepare(captured.graph.capture_index, record.name)
            backward.load(self._grad_outputs)
            if rng:
                rng.rewind_to(position)
            captured.graph.launch()
            grads = *captured.grad_inputs[: len(self._values)], *captured.packed.copy()
            pairs = zip(self._gradient_names(), grads, strict=True)
            results |= {name: grad.clone() for name, grad in pairs if grad is not None}
        return results

    def _gradient_names(self) -> list[str]:
        record = self._record
        assert record.backward is not None
        known = {id(parameter): name for name, parameter in record.module.named_parameters()}
        names = [spec.path for spec in record.signature.specs]
        names += [known.get(id(p), f"parameter {i}") for i, p in enumerate(record.backward.owned)]
        return [f"gradient of `{name}`" for name in names]

    def _tolerance(self, expected: Tensor) -> float:
        record = self._record
        dtypes = expected.dtype, *(tensor.dtype for tensor in (*record.inputs, *record.outputs))
        is_half = any(dtype.is_floating_point and dtype.itemsize < 4 for dtype in dtypes)
        is_low = is_half or record.autocast or record.quantization
        return LOW_PRECISION_TOLERANCE if is_low else TOLERANCE

    @contextlib.contextmanager
    def _undone_like_the_trace(self) -> Iterator[None]:
        with self._undone() as restorer:
            for module in self._modules:
                restorer.meet(module, is_deep=not self._record.without_eager_route)
            restorer.keep(self._written, self._record.generators)
            yield
            for module in self._modules:
                restorer.rewind(module)

    @contextlib.contextmanager
    def _undone(self) -> Iterator[StateRestorer]:
        record, backward = self._record, self._record.backward
        leaves = [*backward.owned, *(p for p, _ in backward.aliased)] if backward else []
        grad = record.backward is not None if record.grad_mode is None else record.grad_mode
        with (
            capture_environment(record.device, grad),
            # A checkpoint around the call must not see what these runs save.
            torch_private.without_saved_tensor_hooks(),
            te.as_if_capturing(),
            te.recompute_stash_kept(),
            StateRestorer() as restorer,
            main_grads_kept(leaves if self._has_backward else ()),
        ):
            if self._has_backward:
                restorer.shield(record.module)
                restorer.shield_leaves(leaves)
            yield restorer


def _named_copies(result: Any) -> dict[str, Tensor]:
    tensors = trees.flatten(result)[0]
    return {f"output {index}": tensor.detach().clone() for index, tensor in enumerate(tensors)}


def _unlike(tensor: Tensor, static: Tensor) -> Tensor:
    """Copy a call's tensor. Halve the sample itself, for which a stale result would be right."""
    value = torch.empty_like(static).copy_(tensor.detach())
    is_sample = memory.is_plain(value) and value.is_floating_point() and torch.equal(value, static)
    return value.mul_(0.5) if is_sample else value


def _finite(tensor: Tensor) -> Tensor:
    wide = tensor.to(torch.complex64 if tensor.is_complex() else torch.float32)
    return wide.nan_to_num(0, 0, 0)


def _norm(tensor: Tensor) -> float:
    return float(_finite(tensor).norm()) if memory.is_plain(tensor) else 0


def _distance(first: Tensor, second: Tensor) -> float:
    return float((_finite(first) - _finite(second)).norm())
