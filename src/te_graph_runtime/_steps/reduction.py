"""DDP's reduction of the gradients, under capture.

DDP's own reducer hooks into accumulators that belong to another stream, reads the device, and would
be left half done by a capture that fails. So a stand-in fills the same buckets and starts the same
reductions, each as soon as its last gradient is there. It copies a bucket at a time.
"""

from __future__ import annotations

import contextlib
import functools
import itertools
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .._compat import cuda, ddp, modes, node_hooks, torch_private
from .._core.patching import patched
from .._tracing.python_trace import Refusal
from ..errors import Cause, Mismatch
from .wrappers import Books

_INCOMPLETE = Mismatch(Cause.COLLECTIVE, "DDP does not get each gradient once in its backward")
_UNUSUAL = Mismatch(Cause.COLLECTIVE, "DDP reduces sparse or complex gradients")
_MOVING = Mismatch(Cause.COLLECTIVE, "DDP's buckets move")
ASKS_THE_RANKS = Mismatch(
    Cause.COLLECTIVE, "it goes on after DDP has asked the other ranks about an unused parameter"
)


class UnusedParameters(NamedTuple):
    """Those that this rank has not used. Each gets a gradient only if another rank has used it."""

    #: The sum of all ranks' marks.
    marks: Tensor
    #: For each: the position of its mark, itself, and its part of the reduced bucket.
    parameters: Sequence[tuple[int, Tensor, Tensor]]
    as_views: bool

    def settle(self) -> None:
        """Call this right after a launch. It waits for that, as DDP does."""
        marks = self.marks.tolist()
        with torch.no_grad():
            used = [(leaf, part) for at, leaf, part in self.parameters if marks[at]]
            _hand_out(used, self.as_views)


class CapturedReduction(ddp.ReducerStandIn):
    """Build it before the capture."""

    def __init__(self, books: Books, has_checkpoints: bool) -> None:
        self._ddp: Any = books.wrapper
        self._reducer, self._has_a_hook = self._ddp.reducer, ddp.has_a_hook(self._ddp)
        self._buckets, self._leaves = ddp.buckets_of(self._reducer), books.leaves
        self._buffers = [each.buffer() for each in self._buckets]
        self._as_views = bool(self._ddp.gradient_as_bucket_view)
        self._marks = ddp.marks_of(self._ddp)
        positions = {id(leaf): at for at, leaf in enumerate(self._leaves)}
        self._members = [[positions[id(p)] for p in each.parameters()] for each in self._buckets]
        # A reentrant checkpoint hides its parameters until its own backward.
        is_static = self._ddp.static_graph
        self._may_skip = self._marks is not None or (is_static and not has_checkpoints)
        self._used_anywhere = ddp.reduced_marks_of(self._reducer).tolist() if is_static else None
        self._is_prepared = False
        self._ready: set[int] = set()
        self._futures: list[Any] = []
        #: What is left to do after a launch, and the number of nodes by then.
        self.unused: UnusedParameters | None = None
        self._nodes = 0

    @contextlib.contextmanager
    def standing_in(self) -> Iterator[None]:
        """The leaves must be shielded, and the capture must have begun."""
        with torch.enable_grad(), torch_private.uncounted_hooks():
            trainable = (each for each in enumerate(self._leaves) if each[1].requires_grad)
            self._accumulators = {at: node_hooks.accumulator_of(leaf) for at, leaf in trainable}
            for at, node in self._accumulators.items():
                node.register_hook(functools.partial(self._on_gradient, at))
        try:
            with patched(self._ddp, reducer=self, logger=self):
                yield
        finally:
            self._accumulators, self._futures = {}, []
        if self._is_prepared:
            raise Refusal(_INCOMPLETE)
        if self.unused is not None and cuda.node_counter()() != self._nodes:
            raise Refusal(ASKS_THE_RANKS)

    def prepare_for_backward(self, outputs: Sequence[Tensor]) -> None:
        if self._ready:
            raise Refusal(_INCOMPLETE)
        # A hook may have given the last ones other buffers.
        self._is_prepared, self._buckets = True, ddp.buckets_of(self._reducer)
        if [b.buffer().data_ptr() for b in self._buckets] != [*map(Tensor.data_ptr, self._buffers)]:
            raise Refusal(_MOVING)

    def _on_gradient(self, position: int, *_: Any) -> None:
        if self._marks is not None and self._leaves[position].grad is not None:
            with modes.untraced():
                self._marks[position] = 1
        if not self._is_prepared:
            return
        if self._may_skip and not self._ready:
            running = {
                at for at, node in self._accumulators.items() if torch_private.will_run(node)
            }
            self._ready = set(range(len(self._leaves))) - running
        if position in self._ready:
            raise Refusal(_INCOMPLETE)
        self._ready.add(position)
        while (index := len(self._futures)) < len(self._buckets):
            if not self._ready.issuperset(self._members[index]):
                return
            self._fill(index)
            self._futures.append(ddp.start_reducing(self._reducer, self._buckets[index]))
        self._share_marks()
        torch_private.after_this_backward(self._finish)

    @torch.no_grad()
    def _fill(self, index: int) -> None:
        buffer, targets, sources, absent = self._buffers[index], [], [], []
        for _, leaf, part in self._parts_of(index, buffer):
            if (grad := leaf.grad) is None:
                absent.append(part)
            elif grad.is_sparse:
                raise Refusal(_UNUSUAL)
            elif grad.data_ptr() != part.data_ptr():
                targets.append(part)
                sources.append(grad)
                leaf.grad = part if self._as_views else grad
        if absent:
            torch_private.foreach_zero(absent)
        if targets:
            torch_private.foreach_copy(targets, sources)
        if not self._has_a_hook and (ranks := self._ddp.process_group.size()) > 1:
            buffer.mul_(1 / ranks)

    def _share_marks(self) -> None:
        self._sharing = None
        if self._marks is not None:
            (total := ddp.reduced_marks_of(self._reducer)).fill_(1)
            for mark, run in itertools.groupby(enumerate(self._used_here()), lambda each: each[1]):
                if not mark:
                    positions = [at for at, _ in run]
                    total[positions[0] : positions[-1] + 1].zero_()
            self._sharing = self._ddp.process_group.allreduce([total])

    @torch.no_grad()
    def _finish(self) -> None:
        marks, unused = self._used_anywhere or self._used_here(), []
        for index, future in enumerate(self._futures):
            result, buffer = future.wait(), self._buffers[index]
            result = result[0] if isinstance(result, list) else result
            if result.data_ptr() != buffer.data_ptr():
                buffer.copy_(result)
            parts = list(self._parts_of(index, buffer))
            _hand_out([(leaf, part) for at, leaf, part in parts if marks[at]], self._as_views)
            unused += [each for each in parts if not marks[each[0]]]
        if self._marks is not None and self._sharing is not None:
            self._sharing.wait()
            with modes.untraced():
                self._marks.zero_()
            if self.unused is not None:
                raise Refusal(ASKS_THE_RANKS)
            if unused:
                total = ddp.reduced_marks_of(self._reducer)
                self.unused = UnusedParameters(total, unused, self._as_views)
        self._is_prepared, self._ready, self._futures, self._sharing = False, set(), [], None
        self._nodes = cuda.node_counter()()

    def _used_here(self) -> list[int]:
        with modes.untraced():
            return [1] * len(self._leaves) if self._marks is None else self._marks.tolist()

    def _parts_of(self, index: int, buffer: Tensor) -> Iterator[tuple[int, Tensor, Tensor]]:
        """Each part has the strides of its parameter, if that is dense."""
        offset = buffer.storage_offset()
        for at in self._members[index]:
            if (leaf := self._leaves[at]).dtype != buffer.dtype:
                raise Refusal(_UNUSUAL)
            with modes.untraced():
                strides = torch.empty_like(leaf, device="meta").stride()
                part = buffer.as_strided(leaf.shape, strides, offset)
            offset += leaf.numel()
            yield at, leaf, part


def _hand_out(reduced: Sequence[tuple[Tensor, Tensor]], as_views: bool) -> None:
    """Give each leaf the gradient in its part of a bucket."""
    copied = [] if as_views else [(p.grad, part) for p, part in reduced if p.grad is not None]
    for leaf, part in reduced:
        if as_views or leaf.grad is None:
            leaf.grad = part if as_views else part.clone()
    if copied:
        torch_private.foreach_copy(*map(list, zip(*copied, strict=True)))
