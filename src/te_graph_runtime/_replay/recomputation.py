"""Serve a backward that no graph can, by running its forward again eagerly.

Note [Recomputation]
~~~~~~~~~~~~~~~~~~~~
A backward graph makes one pass of first order, over activations that must still be in the pool.
Eager allows more: ``create_graph=True``, a second backward, any order of backwards, a look at the
gradient of an inner output, and a backward through a module that was captured without one. For all
of those, the call's forward runs again as a checkpoint's would, and autograd goes through that::

    y = layer(x)                              replays, and notes x, the generators and all versions
    grad(y, x, create_graph=True)             runs layer(x) eagerly, and differentiates that

The forward starts from the state that the replay started from, and its own effects are undone. Its
inputs and parameters are stand-ins, so their hooks fire once, when our node hands the gradients on.
"""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Collection, Hashable, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from .._compat import cuda, modes, te, torch_private, transformers
from .._core import fp8_state, memory, threads
from .._core.patching import patched
from .._core.signature import FIRST_MICROBATCH
from .._graphs import module_state, outputs
from .._graphs.records import CapturedLayer
from .._tracing import generators
from .._tracing.attribute_state import AttributeState
from ..errors import Cause, Mismatch, ReplayError
from .context import ReplayContext
from .kept_weights import KeptWeights

#: After this many calls of one kind in a row that gained nothing from their graphs, the kind runs
#: eagerly for a number of calls that doubles each time.
IN_A_ROW, FIRST_PAUSE = 2, 64
#: This many forwards keep a copy of their weights: at first, and after each recomputation.
CAREFUL_AT_FIRST, CAREFUL_AFTERWARDS = 3, 32
Grads = Sequence[Tensor | None]


class Recomputed:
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
            for index in grads:
                if (node := (root := self.roots[index]).grad_fn) is not None:
                    hook = functools.partial(replace, index, root.output_nr)
                    stack.enter_context(node.register_prehook(hook))
            yield displaced


class Recomputer:
    """Runs the forward of one entry again. It outlives the graphs. See Note [Recomputation]."""

    def __init__(self, record: CapturedLayer) -> None:
        assert record.eager is not None
        self._name, self._module, self._eager = record.name, record.module, record.eager
        self._signature, self._guard = record.signature, record.module_guard
        self._autocast, self._device = record.autocast, record.device
        self._quantization, self._loaded = record.quantization, record.loaded
        self._histories, self._picks_inputs = record.stored.histories, record.picks_inputs
        self._is_repeatable = not record.draws_on_the_host
        #: Is told why, each time that a backward has needed it.
        self.on_use: Callable[[Mismatch], None] = lambda reason: None
        #: By kind of call: how many in a row have gained nothing, and how many are to run eagerly.
        self.in_a_row: dict[Hashable, int] = {}
        self.paused: dict[Hashable, tuple[int, Mismatch]] = {}
        self._pause, self._careful_calls = FIRST_PAUSE, CAREFUL_AT_FIRST
        #: Whether `note_start` has anything to do.
        self.takes_notes = True

    def note_start(self, call: ReplayContext) -> None:
        """Before a replay, note what a recomputation would need and could not get later."""
        eager = self._eager
        if self._careful_calls:
            self._careful_calls -= 1
            call.weights = KeptWeights.of([*eager.saved, *eager.others])
        call.rewinders = list(map(generators.rewinder, eager.generators))
        self.takes_notes = bool(self._careful_calls or eager.generators)

    def keep_weights(self, call: ReplayContext) -> None:
        """The call will probably be recomputed."""
        if call.weights is None and self._is_unchanged(call):
            call.weights = KeptWeights.of([*self._eager.saved, *self._eager.others])

    def avoided(self, tensors: Sequence[Tensor]) -> Mismatch | None:
        """Count a call, and say why it should rather run eagerly."""
        if (found := self.paused.pop(kind := _kind(tensors), None)) is not None and found[0]:
            self.paused[kind] = found[0] - 1, found[1]
            return found[1]
        return None

    def note_replay(self, call: ReplayContext) -> None:
        self.in_a_row.pop(_kind(call.tensors), None)

    def note_use(self, call: ReplayContext, reason: Mismatch) -> None:
        if not (call.has_recomputed or call.has_replayed):
            kind = _kind(call.tensors)
            count = self.in_a_row[kind] = self.in_a_row.get(kind, 0) + 1
            if count >= IN_A_ROW:
                self.paused[kind], self._pause = (self._pause, reason), 2 * self._pause
        if not call.has_recomputed:
            call.has_recomputed, self._careful_calls = True, CAREFUL_AFTERWARDS
            self.takes_notes = True
            self.on_use(reason)

    def graph_of(self, call: ReplayContext, is_connected: bool) -> Recomputed:
        """Return the call's forward as an eager graph, which it keeps for further backwards."""
        if is_connected not in call.recomputed:
            with self.environment(), modes.outside_vmap(), self._guard.snapshot.as_captured():
                call.set_aside()
                self._refuse_changes(call)
                call.recomputed = {**call.recomputed, is_connected: self._run(call, is_connected)}
        return call.recomputed[is_connected]  # type: ignore[no-any-return]

    @contextlib.contextmanager
    def environment(self) -> Iterator[None]:
        """Take the paths that the capture took, with every graph inside the module left out."""
        with contextlib.ExitStack() as stack:
            stack.enter_context(threads.exclusively())
            stack.enter_context(torch.cuda.device(self._device))
            stack.enter_context(torch_private.without_saved_tensor_hooks())
            stack.enter_context(te.as_if_capturing())
            stack.enter_context(transformers.as_if_capturing())
            for module, was_training in self._eager.modes.items():
                if module.training is not was_training:
                    stack.enter_context(patched(module, "training", was_training))
            yield

    def _is_unchanged(self, call: ReplayContext) -> bool:
        return call.handle.route.read_versions() == call.lasting_versions

    def can_repeat(self, call: ReplayContext) -> bool:
        with self.environment(), self._guard.snapshot.as_captured():
            return self._change(call) is None

    def _refuse_changes(self, call: ReplayContext) -> None:
        if (change := self._change(call)) is not None:
            raise ReplayError(
                f"{self._name}: this backward needs its forward run again, which would now give"
                f" another result, as {change}. Run that forward inside `with graphs.disabled():`"
                " or `with module.forward.disabled():`."
            )

    def _change(self, call: ReplayContext) -> object:
        if not self._is_repeatable:
            return "it draws random numbers on the CPU"
        if call.weights is None and not self._is_unchanged(call):
            return "a parameter or a buffer was modified by an inplace operation"
        guard = self._guard  # Its shortcuts must not remember what `as_captured` shows.
        return guard.snapshot.changed() or (guard.of_variables and guard.of_variables())

    def _run(self, call: ReplayContext, is_connected: bool) -> Recomputed:
        eager, module = self._eager, self._module
        edges = zip(reversed(call.edges), reversed(call.needed), strict=False)
        frozen = {id(edge) for edge, is_needed in edges if not is_needed}
        leaves = {leaf: id(leaf) not in frozen for leaf in eager.leaves}
        with torch.enable_grad(), contextlib.ExitStack() as stack:
            pairs = zip(call.tensors, call.values, strict=False)
            inputs = [_stand_in(tensor, value, is_connected) for tensor, value in pairs]
            graph = Recomputed(inputs, leaves, is_connected)
            # The forward may write to its inputs, and to their state.
            given = [t.clone() if i in eager.written_inputs else t for i, t in enumerate(inputs)]
            count, nodes = len(self._signature.specs), [each.grad_fn for each in given]
            args, kwargs = self._signature.call_with(given[:count])
            if FIRST_MICROBATCH in call.keywords and eager.takes_first_microbatch:
                kwargs[FIRST_MICROBATCH] = call.keywords[FIRST_MICROBATCH]
            stack.enter_context(self._from_the_start(call))
            stack.enter_context(self._loaded.installed(given[count:]))
            stack.enter_context(graph.standing_in())
            stack.enter_context(torch_private.emptied(torch_private.hook_tables(module)))
            stack.enter_context(patched(module, "forward", eager.forward))
            autocast = self._autocast
            stack.enter_context(torch.autocast(cuda.TYPE, autocast, bool(autocast), False))
            stack.enter_context(torch_private.choosing_kernels(eager.kernel_choices))
            states = list(map(AttributeState, eager.modes))
            try:
                result = eager.call(module, *args, **kwargs)
            finally:
                changes = [change for state in states for change in state.changes()]
                for state in reversed(states):
                    state.restore(state.reassigned() | {c.path.name for c in state.changes()})
        values = {change.path: change.value for change in changes}
        whole = module_state.with_histories(result, [values[path] for path in self._histories])
        graph.roots = outputs.roots_of(whole, given[:count] if self._picks_inputs else (), nodes)
        return graph

    @contextlib.contextmanager
    def undone(self) -> Iterator[None]:
        """Give the state and the generators afterwards what they have now."""
        eager = self._eager
        with contextlib.ExitStack() as stack:
            for module in eager.modes if self._quantization else ():
                stack.enter_context(fp8_state.scales_kept(module))
            stack.enter_context(te.recompute_stash_kept())
            for state in map(memory.bytes_of, eager.written):
                stack.callback(state.copy_, state.clone())
            for generator in eager.generators:
                stack.callback(generators.rewinder(generator))
            yield

    @contextlib.contextmanager
    def _from_the_start(self, call: ReplayContext) -> Iterator[None]:
        """Give the state and the generators what they had before the replay, and then undo all."""
        with self.undone(), call.weights.put_back() if call.weights else contextlib.nullcontext():
            values = call.values[len(call.tensors) :]
            for state, value in zip(self._eager.state, values, strict=True):
                state.copy_(value)
            for rewind in call.rewinders:
                rewind()
            yield


def because(words: str) -> Mismatch:
    return Mismatch(Cause.BACKWARD, words)


def _kind(tensors: Sequence[Tensor]) -> Hashable:
    return tuple((tensor.requires_grad, tensor.is_leaf) for tensor in tensors)


def _view_of(leaf: Tensor) -> Tensor:
    """It may have been frozen since the forward."""
    is_trainable = leaf.requires_grad
    view = leaf.requires_grad_().view_as(leaf)
    leaf.requires_grad_(is_trainable)
    return view


def _stand_in(tensor: Tensor, value: Tensor, is_connected: bool) -> Tensor:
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
