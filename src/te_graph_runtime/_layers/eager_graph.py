"""The autograd graph of a forward that has run again. See Note [Recomputation]."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from .._compat import modes, torch_private
from .._core.patching import assigned

Grads = Sequence[Tensor | None]


class EagerGraph:
    """One call's forward as an eager graph, from stand-ins for its inputs and its leaves."""

    def __init__(
        self, inputs: Sequence[Tensor], leaves: Mapping[Tensor, bool], is_connected: bool
    ) -> None:
        """`leaves` says which were trainable at the forward. If it `is_connected`, the stand-ins
        are views through which a further gradient flows."""
        self.is_connected, self.inputs, self._leaves = is_connected, inputs, list(leaves)
        self._stand_ins = [
            _view_of(leaf) if is_connected and flows else leaf.detach().requires_grad_(flows)
            for leaf, flows in leaves.items()
        ]
        self.roots: Sequence[Tensor] = ()
        #: Whether one of its own passes is running, and whether that is `at_twins`.
        self.is_running = self.is_tracing_twins = False
        #: If it is connected, its `Twins`.
        self.twins: Any = None

    @contextlib.contextmanager
    def standing_in(self) -> Iterator[None]:
        torch.clear_autocast_cache()  # It holds weak references, which forbid a swap.
        with contextlib.ExitStack() as stack:
            for leaf, stand_in in zip(self._leaves, self._stand_ins, strict=True):
                torch_private.swap_contents(leaf, stand_in)
                stack.callback(torch_private.swap_contents, leaf, stand_in)
            stack.callback(torch.clear_autocast_cache)
            yield

    def gradients(
        self, grads: Grads, totals: Collection[int], unwanted: Collection[int], keeps_graph: bool
    ) -> tuple[Grads, Mapping[int, Tensor | None]]:
        """Return those of the inputs, and those of the leaves by id. The gradients of the `totals`
        outputs already have all that comes back to them from other outputs."""
        pairs = [(r, g) for r, g in zip(self.roots, grads, strict=True) if g is not None]
        pairs = [(root, grad) for root, grad in pairs if root.requires_grad]
        roots, given = [root for root, _ in pairs], [grad for _, grad in pairs]
        keys = [*range(len(self.inputs)), *map(id, self._leaves)]
        tensors = dict(zip(keys, (*self.inputs, *self._stand_ins), strict=True))
        wanted = {k: t for k, t in tensors.items() if t.requires_grad and k not in unwanted}
        found: dict[int, Tensor | None] = {}
        with self._arriving({index: grads[index] for index in totals}):
            if roots and wanted and (self.is_connected or modes.are_batched(given)):
                results = torch.autograd.grad(
                    roots, [*wanted.values()], given, True, self.is_connected, True, True
                )
                found = dict(zip(wanted, results, strict=True))
            elif roots and wanted:
                found = dict(zip(keys, self._backward(roots, given, keeps_graph), strict=True))
        return [found.get(index) for index in range(len(self.inputs))], found

    def passed_back(self, index: int, grad: Tensor, inner: Sequence[int]) -> Grads:
        """Return what one output's gradient adds to the outputs that it was computed from."""
        root, sources = self.roots[index], [self.roots[each] for each in inner]
        wanted = [source for source in sources if source.requires_grad]
        if not (root.requires_grad and wanted):
            return [None] * len(inner)
        with self._arriving(dict.fromkeys(inner)) as arrived:
            if not (self.is_connected or modes.are_batched([grad])):
                self._backward([root], [grad], True)
                return [arrived.get(each) for each in inner]
            found = torch.autograd.grad(root, wanted, grad, True, self.is_connected, True, True)
        by_id = dict(zip(map(id, wanted), found, strict=True))
        return [by_id.get(id(source)) for source in sources]

    def at_twins(self, given: Mapping[Any, Tensor], indices: Sequence[int]) -> Grads:
        """Return what a further backward from these edges brings straight to some outputs."""
        twins, is_recorded = [self.roots[index] for index in indices], torch.is_grad_enabled()
        with self._arriving(dict.fromkeys(indices)), assigned(self, is_tracing_twins=True):
            roots, grads = [*given], [*given.values()]
            return torch.autograd.grad(roots, twins, grads, True, is_recorded, True, True)

    def _backward(self, roots: Sequence[Tensor], grads: Sequence[Tensor], keeps: bool) -> Grads:
        """A reentrant checkpoint inside allows only this kind of backward."""
        with self.standing_in():
            torch.autograd.backward(roots, grads, keeps)
        found = [tensor.grad for tensor in (*self.inputs, *self._stand_ins)]
        for tensor in (*self.inputs, *self._stand_ins):
            tensor.grad = None
        return found

    @contextlib.contextmanager
    def _arriving(self, grads: Mapping[int, Tensor | None]) -> Iterator[dict[int, Tensor | None]]:
        """Have the nodes of these outputs get these gradients. Yield what has flowed to them."""
        displaced: dict[int, Tensor | None] = {}

        def replace(index: int, position: int, arrived: Grads) -> Grads:
            displaced[index] = arrived[position]
            return *arrived[:position], grads[index], *arrived[position + 1 :]

        with contextlib.ExitStack() as stack, torch_private.uncounted_hooks():
            stack.enter_context(assigned(self, is_running=True))
            for index in grads:
                if (node := (root := self.roots[index]).grad_fn) is not None:
                    hook = functools.partial(replace, index, root.output_nr)
                    stack.enter_context(node.register_prehook(hook))
            yield displaced


def _view_of(leaf: Tensor) -> Tensor:
    """It may have been frozen since the forward."""
    is_trainable = leaf.requires_grad
    view = leaf.requires_grad_().view_as(leaf)
    leaf.requires_grad_(is_trainable)
    return view


def stand_in_for(tensor: Tensor, value: Tensor, is_connected: bool) -> Tensor:
    """`value` is what the tensor held at the call, which it may no longer."""
    if is_connected and tensor.requires_grad:
        return _WithValue.apply(tensor, value)  # type: ignore[no-any-return,no-untyped-call]
    return value.detach().requires_grad_(tensor.requires_grad)


class _WithValue(torch.autograd.Function):
    """Gives the second tensor the history of the first."""

    @staticmethod
    def forward(ctx: Any, tensor: Tensor, value: Tensor) -> Tensor:
        return value.detach()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        return grad, None
