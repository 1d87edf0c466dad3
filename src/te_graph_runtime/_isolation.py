"""Keep warm-up and capture from leaving a trace on the model."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Iterable, Iterator, MutableMapping
from typing import Any

import torch
from torch import Tensor, nn

from . import _device, _memory, _te, _torch, _trees


class Isolation(contextlib.ExitStack):
    """Shields whatever it is shown, and puts it all back on exit. No address changes."""

    def __init__(self) -> None:
        super().__init__()
        self._seen: dict[int, object] = {}

    def __enter__(self) -> Isolation:
        super().__enter__()
        torch.clear_autocast_cache()  # It holds weak references, which forbid a swap.
        self.callback(torch.set_rng_state, torch.get_rng_state())
        self.enter_context(_te.private_weight_flag())
        return self

    def __exit__(self, *error: Any) -> None:
        try:
            if _device.available():
                torch.cuda.synchronize()  # Warm-up ran on another stream than the restoring will.
        finally:
            super().__exit__(*error)

    def shield(self, module: nn.Module) -> None:
        for child in filter(self._is_new, module.modules()):
            if hooks := _te.wgrad_hooks(child):
                self.callback(hooks.extend, hooks[:])
                hooks.clear()
            if (queue := _te.wgrad_queue(child)) is not None:
                self.callback(_shorten, queue, queue.qsize())
        self.shield_buffers(module)
        self.shield_leaves(module.parameters())

    def shield_buffers(self, module: nn.Module) -> None:
        """Restore the values in place. A buffer that was None and is now a cache stays so."""
        for table, key, buffer in buffer_slots(module):
            if self._is_new(buffer):
                self.callback(_restore, buffer, buffer.clone())
                self.push(functools.partial(_reassign, table, key, buffer))

    def shield_leaves(self, leaves: Iterable[Tensor]) -> None:
        """Give each leaf a blank autograd state over the same memory.

        That hides its ``.grad`` and every kind of gradient hook, DDP's included. It also hides an
        accumulator that an earlier step left alive, which belongs to a stream that the capture
        must not touch. The Python object stays, so references and attributes keep working.
        """
        for leaf in leaves:
            if leaf.requires_grad and self._is_new(leaf):
                parked = (leaf.data if _memory.is_plain(leaf) else leaf.detach()).requires_grad_()
                _torch.swap_contents(leaf, parked)
                self.callback(_unpark, leaf, parked, _torch.tensor_hooks_of(leaf))

    def _is_new(self, item: object) -> bool:
        if id(item) in self._seen:
            return False
        self._seen[id(item)] = item
        return True


@contextlib.contextmanager
def main_grads_kept(parameters: Iterable[Tensor]) -> Iterator[None]:
    """Undo what one backward adds to ``main_grad``. Copying a layer at a time bounds the memory."""
    grads = [g for p in parameters if isinstance(g := getattr(p, "main_grad", None), Tensor)]
    copies = [grad.clone() for grad in grads]
    try:
        yield
    finally:
        for grad, copy in zip(grads, copies, strict=True):
            _restore(grad, copy)


def buffer_slots(module: nn.Module) -> list[tuple[MutableMapping[str, Any], str, Tensor]]:
    tables = (_torch.registries(child)[1] for child in module.modules())
    return [(t, key, value) for t in tables for key, value in t.items() if value is not None]


def _restore(tensor: Tensor, copy: Tensor) -> None:
    # Through .data, so that a live autograd graph that saved the tensor sees no new version.
    if tensor.shape == copy.shape:
        tensor.data.copy_(copy)


def _reassign(table: Any, key: str, buffer: Tensor, failure: Any, *_: Any) -> None:
    # A buffer that changed its shape once is a cache, whose size the module may remember.
    if failure is not None or _trees.describe(table.get(key)) == _trees.describe(buffer):
        table[key] = buffer


def _shorten(queue: Any, length: int) -> None:
    while queue.qsize() > length:
        queue.queue.pop()


def _unpark(leaf: Tensor, parked: Tensor, hooks: object) -> None:
    _torch.swap_contents(leaf, parked)
    if _memory.address(parked) != _memory.address(leaf) and _memory.is_plain(leaf):
        leaf.data = parked.data  # A capture-time hook moved it.
    if _torch.tensor_hooks_of(leaf) is not hooks:
        _torch.reattach_hooks(leaf)
