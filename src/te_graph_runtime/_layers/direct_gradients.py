"""Write a layer's gradients to its parameters, which autograd would do one at a time."""

from __future__ import annotations

import itertools
import operator
import sys
import weakref
from collections.abc import Collection, Hashable, MutableMapping, Sequence

import torch
from torch import Tensor, UntypedStorage

from .._compat import dict_versions, exports, megatron, storages, torch_private
from .._core import memory
from .._core.grads import are_present, grad_of, set_grads
from .._graphs.packing import PackedGradients

#: A layer keeps the memory of gradients up to this size from step to step, to save cutting it up.
REUSE_UP_TO_BYTES = 16 << 20
#: One with this many gradients, such as a whole model, may keep this many bytes for each.
MANY, BYTES_FOR_EACH = 64, 4 << 20

_requires_grad = operator.attrgetter("requires_grad")
_MAIN_GRADS = itertools.repeat(megatron.MAIN_GRAD)


class _Views:
    """Gradients that are views of chunks. The same objects are handed out step after step."""

    def __init__(self, packed: PackedGradients, chunks: Sequence[Tensor]) -> None:
        self._packed, self.chunks = packed, chunks
        self._storages = [chunk.untyped_storage() for chunk in chunks if memory.is_plain(chunk)]
        self._users = storages.reference_counter(self._storages)
        self._cut()
        self._idle: object = self._references()
        for storage in self._storages:
            exports.listen(storage, weakref.ref(self))

    def before_export(self, storage: UntypedStorage) -> None:
        self._idle = None

    def on_stream(self, storage: UntypedStorage, stream: torch.cuda.Stream) -> None:
        self._idle = None  # The allocator knows when that stream is done with it.

    def is_exactly(self, grads: Sequence[Tensor | None]) -> bool:
        return all(map(operator.is_, grads, self.grads)) and self._are_as_cut()

    def is_idle(self) -> bool:
        """Say whether the gradients are as good as new: unchanged but for their values, with
        nothing else that refers to them or to their memory."""
        is_unmarked = not any(map(vars, self.grads))
        return self._references() == self._idle and is_unmarked and self._are_as_cut()

    def intact(self) -> list[Tensor]:
        if not (self._are_in_place() and self._are_laid_out()):
            self._cut()
        return self.grads

    def _cut(self) -> None:
        self.grads = [grad.detach() for grad in self._packed.split(self.chunks)]
        addresses = [grad.data_ptr() for grad in self.grads]
        self._are_in_place = memory.address_check(self.grads, addresses)
        self._are_laid_out = torch_private.layout_check(self.grads)

    def _are_as_cut(self) -> bool:
        """Say False after ``p.grad.data = ...``, ``p.grad.t_()`` and the like."""
        return self._are_in_place() and self._are_laid_out()

    def _references(self) -> object:
        in_python = sum(map(sys.getrefcount, self.grads))
        in_torch = sum(map(torch_private.use_count, self.grads))
        return in_python, in_torch, self._users()


class _Home:
    """Where a layer's gradients live while microbatches add up. All its graphs share one."""

    views: _Views | None = None


_homes: MutableMapping[Hashable, _Home] = weakref.WeakValueDictionary()


class HookWatch:
    """Knows whether any of some parameters has a hook that must be shown its gradient."""

    def __init__(self, parameters: Sequence[Tensor]) -> None:
        self._parameters, self._registered = parameters, -1

    def sees_no_hooks(self) -> bool:
        if (registered := torch_private.hooks_registered()) != self._registered:
            getters = torch_private.tensor_hooks_of, torch_private.accumulation_hooks_of
            if any(any(map(getter, self._parameters)) for getter in getters):
                return False
            self._registered = registered
        return True


class DirectGradients(HookWatch):
    """Moves packed gradients into ``.grad`` in as few passes as it can.

    With ``direct_param_grads`` they go to ``main_grad`` where there is one. And when no parameter
    has a gradient yet, the graph's own buffers are *lent* as ``.grad``, which takes no pass at all.
    The pool calls `reclaim` before any replay could overwrite them. See Note [Gradient ownership].
    """

    def __init__(
        self,
        parameters: Sequence[Tensor],
        packed: PackedGradients,
        *,
        fills_main_grad: bool,
        lends: bool,
        may_keep_memory: bool,
    ) -> None:
        super().__init__(parameters)
        self._packed = packed
        self._attributes = [vars(parameter) for parameter in parameters if fills_main_grad]
        self._watch, self._has_main_grads = dict_versions.DictWatch(self._attributes), False
        self._static = packed.split(packed.chunks)
        self._lent = _Views(packed, packed.chunks) if lends else None
        size = sum(chunk.nbytes for chunk in packed.chunks)
        limit = len(parameters) * BYTES_FOR_EACH if len(parameters) >= MANY else REUSE_UP_TO_BYTES
        is_small = size <= limit and all(map(memory.is_plain, packed.chunks))
        self._has_home = lends or (may_keep_memory and is_small)
        self._home = _homes.setdefault((*map(id, parameters), packed.layout), _Home())
        self._was_added_to = self._seen_ddp = False

    def needs_no_edges(self) -> bool:
        """Say whether nothing that can be seen is waiting for these gradients in autograd."""
        # DDP's hooks are invisible from Python, and a recomputation runs outside its forward.
        self._seen_ddp = self._seen_ddp or torch_private.running_ddp() is not None
        is_known = self._registered == torch_private.hooks_registered()
        return not self._seen_ddp and (is_known or self.sees_no_hooks())

    def accumulate(self, unused: Collection[int]) -> bool:
        """Add the gradients of the last replay. Return whether the buffers are now on loan."""
        current = [*map(grad_of, self._parameters)]
        was_added_to, self._was_added_to = self._was_added_to, True
        if self._attributes and self._watch.changed():
            self._has_main_grads = any(map(operator.contains, self._attributes, _MAIN_GRADS))
        if not all(map(_requires_grad, self._parameters)):  # Frozen since the forward.
            unused = {*unused, *(id(p) for p in self._parameters if not p.requires_grad)}
        if unused or self._has_main_grads:
            self._accumulate_each(current, unused)
        elif (home := self._home.views) and home.is_exactly(current):
            for chunk, static in zip(home.chunks, self._packed.chunks, strict=True):
                chunk.add_(static)
        elif any(are_present(current)):
            self._accumulate_each(current, unused)
        else:
            self._was_added_to = False
            if self._lent and not was_added_to:
                if home:
                    self._home.views = None
                set_grads(self._parameters, self._lent.intact())
                return True
            # If the last step accumulated, a loan would only end at the next microbatch.
            self._publish(self._copy_home() if self._has_home else self._packed.copy())
        return False

    def reclaim(self) -> None:
        """End the loan, giving each parameter that still has a lent buffer a copy instead."""
        if not (self._lent and any(are_present(map(grad_of, self._parameters)))):
            return
        current = list(map(grad_of, self._parameters))
        with torch.inference_mode(False), torch.no_grad():
            if self._lent.is_exactly(current):
                self._publish(self._copy_home())
                return
            static = set(map(memory.address, self._packed.chunks))
            for parameter, grad in zip(self._parameters, current, strict=True):
                if grad is not None and memory.address(grad) in static:
                    parameter.grad = grad.clone()

    def _copy_home(self) -> list[Tensor]:
        if (home := self._home.views) and home.is_idle():
            for chunk, static in zip(home.chunks, self._packed.chunks, strict=True):
                chunk.copy_(static)
        else:
            chunks = [chunk.clone() for chunk in self._packed.chunks]
            home = self._home.views = _Views(self._packed, chunks)
        return home.grads

    def _publish(self, grads: Sequence[Tensor]) -> None:
        set_grads(self._parameters, grads)

    def _accumulate_each(self, current: Sequence[Tensor | None], unused: Collection[int]) -> None:
        targets, grads = [], []
        for parameter, old, grad in zip(self._parameters, current, self._static, strict=True):
            if id(parameter) in unused:
                continue
            target = megatron.main_grad(parameter) if self._has_main_grads else None
            if target is None and (target := old) is None:
                parameter.grad = grad.clone()
            elif target.is_sparse:
                parameter.grad = grad + target
            else:
                targets.append(target)
                grads.append(grad)
        if targets:
            torch_private.foreach_add(targets, grads)
