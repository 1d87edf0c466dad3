"""Keep warm-up and capture from leaving a trace on the model."""

from __future__ import annotations

import contextlib
import functools
import itertools
from collections.abc import Iterable, Iterator
from typing import Any

import torch
from torch import Tensor, nn

from .._compat import cuda, megatron, te, torch_private
from .._core import memory
from . import tensor_attributes

#: How much of a module's parameters is copied to see whether its forward writes to them.
PARAMETER_BUDGET_BYTES = 256 << 20


class StateRestorer(contextlib.ExitStack):
    """Shields whatever it is shown, and puts it all back on exit. No address changes."""

    def __init__(self) -> None:
        super().__init__()
        self._seen: dict[int, object] = {}
        self._after_first_pass: dict[
            tensor_attributes.AttributeKey, tensor_attributes.TensorAttribute | None
        ] = {}

    def __enter__(self) -> StateRestorer:
        super().__enter__()
        torch.clear_autocast_cache()  # It holds weak references, which forbid a swap.
        self.callback(torch.set_rng_state, torch.get_rng_state())
        self.enter_context(te.private_weight_flag())
        return self

    def __exit__(self, *error: Any) -> None:
        try:
            if cuda.available():
                torch.cuda.synchronize()  # Warm-up ran on another stream than the restoring will.
        finally:
            super().__exit__(*error)

    def shield(self, module: nn.Module) -> None:
        for child in filter(self._is_new, module.modules()):
            if hooks := te.wgrad_hooks(child):
                self.callback(hooks.extend, hooks[:])
                hooks.clear()
            if (queue := te.wgrad_queue(child)) is not None:
                self.callback(_shorten, queue, queue.qsize())
        self.shield_buffers(module)
        self.shield_leaves(module.parameters())

    def shield_buffers(self, module: nn.Module) -> None:
        """Shield buffers and tensor attributes. One that was None and is now a cache stays so."""
        for place, held in tensor_attributes.survey(module).items():
            if place not in self._after_first_pass and not held.tensor.requires_grad:
                self._after_first_pass[place] = None
                is_expanded = memory.is_plain(held.memory) and _overlaps(held.memory)
                values = None if is_expanded else held.memory.clone()
                flags = {
                    k: v for k, v in vars(held.module).items() if isinstance(v, (int, type(None)))
                }
                self.push(functools.partial(self._restore_held, held, values, flags))

    def shield_leaves(self, leaves: Iterable[Tensor]) -> None:
        """Give each leaf a blank autograd state over the same memory.

        That hides its ``.grad`` and every kind of gradient hook, DDP's included. It also hides an
        accumulator that an earlier step left alive, which belongs to a stream that the capture
        must not touch. The Python object stays, so references and attributes keep working.
        """
        for leaf in leaves:
            if leaf.requires_grad and self._is_new(leaf):
                parked = (leaf.data if memory.is_plain(leaf) else leaf.detach()).requires_grad_()
                torch_private.swap_contents(leaf, parked)
                self.callback(_unpark, leaf, parked, torch_private.tensor_hooks_of(leaf))

    @contextlib.contextmanager
    def first_pass(self, module: nn.Module) -> Iterator[None]:
        """Watch a module's first forward for parameters that it writes to, and one-time set-up."""
        by_size = sorted((p.data for p in module.parameters() if memory.is_plain(p)), key=_size)
        totals = itertools.accumulate(map(_size, by_size))
        chosen = [p for p, n in zip(by_size, totals, strict=True) if n <= PARAMETER_BUDGET_BYTES]
        copies = [parameter.clone() for parameter in chosen]
        yield
        for parameter, copy in zip(chosen, copies, strict=True):
            if not torch.equal(parameter, copy):
                self.callback(parameter.copy_, copy)
        for place, held in tensor_attributes.survey(module).items():
            if self._after_first_pass.get(place, held) is None:
                self._after_first_pass[place] = held

    def _restore_held(
        self,
        held: tensor_attributes.TensorAttribute,
        values: Tensor | None,
        flags: dict[str, Any],
        failure: Any,
        *_: Any,
    ) -> None:
        first = self._after_first_pass[held.place]
        if first is None or failure is not None:
            # It cannot be told from one-time set-up, so the module must forget that too.
            if held.was_touched():
                vars(held.module).update(flags)
        elif held.was_touched() and not first.was_touched():
            return  # Only the first pass wrote to it: the module remembers that it is set up.
        elif held.was_assigned() and not held.fits():
            return  # It is only stored there, and follows the replays.
        held.put_back()
        if values is not None and values.shape == held.memory.shape:
            with torch.inference_mode(held.memory.is_inference()):
                held.memory.copy_(values)

    def _is_new(self, item: object) -> bool:
        if id(item) in self._seen:
            return False
        self._seen[id(item)] = item
        return True


@contextlib.contextmanager
def main_grads_kept(parameters: Iterable[Tensor]) -> Iterator[None]:
    """Undo what one backward adds to ``main_grad``. Copying a layer at a time bounds the memory."""
    grads = [grad for grad in map(megatron.main_grad, parameters) if grad is not None]
    copies = [grad.clone() for grad in grads]
    try:
        yield
    finally:
        for grad, copy in zip(grads, copies, strict=True):
            grad.data.copy_(copy)


def _size(tensor: Tensor) -> int:
    return tensor.nbytes


def _overlaps(tensor: Tensor) -> bool:
    return any(
        size > 1 and not step for size, step in zip(tensor.shape, tensor.stride(), strict=True)
    )


def _shorten(queue: Any, length: int) -> None:
    while queue.qsize() > length:
        queue.queue.pop()


def _unpark(leaf: Tensor, parked: Tensor, hooks: object) -> None:
    torch_private.swap_contents(leaf, parked)
    if memory.address(parked) != memory.address(leaf) and memory.is_plain(leaf):
        leaf.data = parked.data  # A capture-time hook moved it.
    if torch_private.tensor_hooks_of(leaf) is not hooks:
        torch_private.reattach_hooks(leaf)
