"""What the user calls: it sends each call to a graph that matches, or to the original forward."""

from __future__ import annotations

import contextlib
import copy
import functools
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import Any

import torch
from torch import nn

from .._compat import cuda, modes, te, torch_private
from .._core import threads
from .._core.cast_cache import CastGuard
from .._core.fallbacks import Reporter, Stats
from .._core.patching import MISSING, GraphedForward
from .._core.signature import Parameters, shape_key
from .._core.threads import Unlocked, bypassing, wait_for_turn
from .._graphs.records import CapturedLayer
from .._layers import checkpoint
from .._layers.forward import ForwardReplay
from ..errors import Cause, Mismatch
from . import memory_pressure, ranks
from .audit import LayerAuditor
from .dispatcher import Dispatcher, Selection
from .eager_calls import EagerCalls

_is_compiling = torch.compiler.is_dynamo_compiling
_is_grad_enabled = torch.is_grad_enabled
_saved_tensor_hooks, _backward_id = torch_private.saved_tensor_hooks, torch_private.backward_id
_acquire, _release = threads.lock.acquire, threads.lock.release
_RECOMPUTING = "A checkpoint's recomputation must take the same route as its forward"
_CHANGED = Mismatch(Cause.MODE, "it was reset, or its mode changed, after the forward")
_TRANSFORMED = Mismatch(Cause.TRANSFORM, "torch.func, forward-mode AD or torch.jit.trace is active")
_DISABLED = Mismatch(Cause.DISABLED, "its graphs are disabled")
_is_transformed = modes.is_transformed
_UNKNOWN_ROUTE = Mismatch(Cause.ORDER, "some forwards under this kind of checkpoint ran eagerly")


class GraphedCallable(GraphedForward):
    """A module's forward, replayed from CUDA graphs.

    It takes the place of the module's ``forward``, and the module gains its ``stats``, ``reset()``
    and ``backward_dw()``. A module that has a ``stats`` or ``reset`` of its own keeps that, and
    ours are then found on ``module.forward``. A copy or a pickle of a graphed module is a plain
    eager module. ``disabled()`` is always on ``module.forward``.

    A call takes the arguments of the original forward, and these keywords:

    - ``is_first_microbatch`` says whether to quantize the weights again, after a capture with
      ``cache_quantized_params=True``.
    - ``cuda_graph_stream`` is a stream to replay on, in the place of the current one.
    - ``cuda_graph_event`` goes with it, and is an event that the graph records. The current stream
      then waits only for that event, and not for the whole graph. A backward that copies gradients
      out still waits for the whole graph.

    Attributes
    ----------
    stats
        The `Stats` of this callable.
    """

    def __init__(
        self,
        module: nn.Module,
        name: str,
        records: Sequence[CapturedLayer],
        reporter: Reporter,
        obstacle: Mismatch | None = None,
    ) -> None:
        """`obstacle`, already reported, is why there are no records."""
        self.module, self.name, self.stats = module, name, Stats()
        self.dispatcher = Dispatcher([ForwardReplay(record) for record in records])
        self.replays = self.dispatcher.replays
        own = vars(module).get("forward", MISSING)
        self.replaced = own.replaced if isinstance(own, GraphedCallable) else own
        self.__wrapped__ = self.original  # Frameworks read the forward's signature.
        self.__name__ = getattr(self.original, "__name__", "forward")
        #: Undoes whatever put this callable in the module's place.
        self.uninstall: Callable[[], None] | None = None
        self.eager_calls = EagerCalls(name, self.stats, reporter, self.replays)
        self._obstacle = obstacle
        self._casts = CastGuard(functools.partial(_weights_of, self.replays))
        self._auditors = {r: LayerAuditor(r) for r in self.replays if r.record.is_audited}
        #: One item for each open `disabled` block, on whichever thread.
        self._disabling: list[None] = []
        self._follow_recomputations()
        self._follow_collectives()
        self._ran_eagerly_under_hooks = False
        memory_pressure.register(self)

    @property
    def original(self) -> Callable[..., Any]:
        """The forward that the module would have now without its graphs."""
        if self.replaced is not MISSING:
            return self.replaced  # type: ignore[no-any-return]
        for kind in type(self.module).__mro__:
            if "forward" in vars(kind):
                break
        forward: Callable[..., Any] = vars(kind)["forward"]
        bind = getattr(forward, "__get__", None)
        return bind(self.module, type(self.module)) if bind else forward

    @property
    def captured(self) -> Callable[..., Any]:
        """The forward that the graphs repeat."""
        return self.original

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        if _is_compiling():
            return torch.compiler.disable(self.__call__)(*args, **kwargs)
        has_turn = _acquire(False) or wait_for_turn()
        try:
            result = self._dispatch(args, kwargs, has_turn)
        finally:
            if has_turn:
                _release()
        return result() if type(result) is Unlocked else result

    def _dispatch(self, args: Sequence[Any], kwargs: dict[str, Any], has_turn: bool) -> Any:
        """Return the result of a replay, or an `Unlocked` eager call. See Note [Threads]."""
        grad = _is_grad_enabled()
        may_be_checkpointed = grad and (_saved_tensor_hooks(False) or _backward_id() != -1)
        region = checkpoint.current(self) if may_be_checkpointed else None
        # The default stream, which is 0, is never captured.
        stream = cuda.raw_stream(self.replays[0].device) if self.replays else 0
        selection: Selection | Mismatch | None
        if type(region) is checkpoint.Reentrant and te.is_capturing():
            return Unlocked(self._run, self.original, args, kwargs)
        if region is not None and region.is_recomputation:
            if (selection := self._select_again(region, args, kwargs)) is None:
                return Unlocked(self._recompute, args, kwargs)
        elif bypassing or (stream and cuda.is_capturing()) or te.is_capturing():
            cause = Cause.OUTER_CAPTURE if cuda.is_capturing() and not te.is_capturing() else None
            return self._eager(cause, region, args, kwargs)
        elif not has_turn:
            return self._eager(Cause.THREAD, region, args, kwargs)
        elif self._disabling or _is_transformed():
            selection = _DISABLED if self._disabling else _TRANSFORMED
        elif cuda.is_autocast_enabled() and (old_casts := self._casts.mismatch()):
            selection = old_casts
        else:
            selection = self.dispatcher.select(args, kwargs, self.module.training, grad)
            if self._auditors and isinstance(selection, tuple):
                if (auditor := self._auditors.get(selection[0])) and auditor.is_due():
                    if auditor.needs_a_real_call():
                        return Unlocked(self._audited_call, auditor, region, args, kwargs)
                    call = self.captured, (args, self._parameters.for_eager(kwargs))
                    selection = auditor.compare(*call, selection[1], kwargs) or selection
        if not isinstance(selection, tuple):
            return self._miss(selection, region, args, kwargs)
        replay, tensors, tolerated = selection
        for problem in tolerated:
            self.eager_calls.report(problem, "It replays all the same, as `_order` has always done")
        self.stats.replays += 1
        return replay.run(tensors, kwargs, grad, stream, region)

    def backward_dw(self) -> None:
        """Compute the weight gradients that the last backward left for later."""
        backwards = (replay.handle.backward for replay in self.replays)
        delayed = [backward.wgrad for backward in backwards if backward and backward.wgrad]
        if due := [wgrad for wgrad in delayed if wgrad.due]:
            with threads.locked():
                due[-1].run()
        elif delayed and self.module.training and not (te.is_capturing() or cuda.is_capturing()):
            delayed[0].run()  # It raises, saying that none is due.
        elif eager := getattr(type(self.module), "backward_dw", None):
            if delayed or not self.replays:
                eager(self.module)

    def reset(self) -> None:
        """Free the graphs. The module runs eagerly again, and can be captured anew.

        A pool's memory comes back when all of its callables have been reset, or have been dropped
        and garbage-collected.
        """
        self._free_graphs(None)
        if self.uninstall is not None:
            self.uninstall()
            self.uninstall = None

    @contextlib.contextmanager
    def disabled(self) -> Iterator[None]:
        """Run the calls inside this context eagerly, with no warning. The graphs stay."""
        self._disabling.append(None)
        try:
            yield
        finally:
            self._disabling.pop()

    def _end_loans(self) -> None:
        for replay in self.replays:
            replay.record.forward.pool.loans.end()

    def _give_back(self) -> None:
        """Free the graphs for want of memory. The next call says so."""
        records = [replay.record for replay in self.replays]
        are_needed = any(each.without_eager_route or each.has_collectives for each in records)
        if records and not (are_needed or checkpoint.will_replay(self)):
            self._free_graphs(memory_pressure.GIVEN_BACK)

    def _free_graphs(self, obstacle: Mismatch | None) -> None:
        with threads.locked():
            self.dispatcher.release()
        self._auditors.clear()
        self._obstacle = obstacle

    def _add(self, record: CapturedLayer) -> ForwardReplay:
        """Take one more graph."""
        self.dispatcher.add(replay := ForwardReplay(record))
        if record.is_audited:
            self._auditors[replay] = LayerAuditor(replay)
        self._follow_recomputations()
        return replay

    def _discard(self, replay: ForwardReplay) -> None:
        """Free one graph."""
        self.dispatcher.discard(replay)
        self._auditors.pop(replay, None)

    def __deepcopy__(self, memo: dict[int, Any]) -> Callable[..., Any]:
        return copy.deepcopy(self.original, memo)

    @functools.cached_property
    def __func__(self) -> Callable[..., Any]:
        """What a bound method has. Accelerate wraps it, and a copy of the module calls that too."""
        function = self.original.__func__  # type: ignore[attr-defined]

        @functools.wraps(function)
        def forward(module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
            if module is self.module:
                return self(*args, **kwargs)
            return function(module, *args, **kwargs)

        return forward

    def __repr__(self) -> str:
        return f"<graphed {self.name}: {len(self.replays)} graph(s), {self.stats}>"

    @functools.cached_property
    def _parameters(self) -> Parameters:
        return Parameters(self.original)

    def _follow_recomputations(self) -> None:
        for recomputer in filter(None, (replay.recomputer for replay in self.replays)):
            recomputer.on_use = self.eager_calls.note_recomputation

    def _follow_collectives(self) -> None:
        if (groups := self.eager_calls.process_groups) is not None:
            ranks.reset_with(groups, self)

    def _miss(
        self,
        mismatch: Mismatch | None,
        region: checkpoint.Region | None,
        args: Sequence[Any],
        kwargs: dict[str, Any],
    ) -> Any:
        """Serve a call that no graph may serve."""
        mismatch = mismatch if self.replays else self._obstacle
        cause = self.eager_calls.admit(mismatch, self.module.training)
        return self._eager(cause, region, args, kwargs)

    def _recompute(self, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        self.stats.eager[Cause.RECOMPUTATION] += 1
        return self._run(self.original, args, kwargs)

    def _run(self, forward: Callable[..., Any], args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        return forward(*args, **self._parameters.for_eager(kwargs))

    def _eager(
        self,
        cause: Cause | None,
        region: checkpoint.Region | None,
        args: Sequence[Any],
        kwargs: dict[str, Any],
    ) -> Unlocked:
        """Prepare a call of the original forward. Without a `cause` it is part of a capture."""
        if cause is not None:
            self.stats.eager[cause] += 1
        for replay in self.replays:
            replay.forget_accumulators()
        checkpoint.note_eager(self, region)
        if region is None and torch_private.saved_tensor_hooks(False) is not None:
            self._ran_eagerly_under_hooks = True
        forward = self.captured if cause is Cause.AUDIT_CALL else self.original
        run = Unlocked(self._run, forward, args, kwargs)
        if cause is None or cause is Cause.TRANSFORM:
            return run
        kind = functools.partial(self._kind_of, args, kwargs)
        return Unlocked(memory_pressure.run_eagerly, run, kind, self._is_compiled)

    def _kind_of(self, args: Sequence[Any], kwargs: dict[str, Any]) -> Hashable:
        sizes = (each for each in (*args, *kwargs.values()) if type(each) is int)
        return id(self), _is_grad_enabled(), shape_key(args, kwargs), *sizes

    def _is_compiled(self) -> bool:
        was_seen = any(replay.record.is_compiled for replay in self.replays)
        return was_seen or any(map(modes.is_compiled, self.module.modules()))

    def _audited_call(
        self,
        auditor: LayerAuditor,
        region: checkpoint.Region | None,
        args: Sequence[Any],
        kwargs: dict[str, Any],
    ) -> Any:
        with contextlib.ExitStack() as stack:
            for child in self.module.modules():  # The capture saw their operators too.
                inner = vars(child).get("forward")
                if isinstance(inner, GraphedCallable) and inner is not self:
                    stack.enter_context(inner.disabled())
            result, mismatch = auditor.watch(self._eager(Cause.AUDIT_CALL, region, args, kwargs))
        if mismatch is not None:
            with threads.locked():
                self._report_audit(mismatch)
        return result

    def _report_audit(self, finding: Mismatch) -> None:
        self.eager_calls.report(finding)

    def _select_again(
        self, region: checkpoint.Region, args: Sequence[Any], kwargs: dict[str, Any]
    ) -> Selection | None:
        """Return the graph for a checkpoint's recomputation, or None if its forward was eager."""
        training = self.module.training
        selection: Selection | Mismatch | None = None
        if isinstance(region, checkpoint.Recomputation):
            if region.handle is None:
                return None
            # It refills what its own forward left, so that forward's window does not block it.
            for replay in self.replays:
                if replay.handle is region.handle and replay.record.training == training:
                    found = replay.guard.check(args, kwargs, True, [])
                    selection = found if isinstance(found, Mismatch) else (replay, found, [])
        elif isinstance(region, checkpoint.Reentrant):
            if region.ran_eagerly(self) or not self.replays:
                return None
            if region.is_under_hooks and self._ran_eagerly_under_hooks:
                selection = _UNKNOWN_ROUTE
            else:
                selection = self.dispatcher.select(args, kwargs, training, True)
        if isinstance(selection, tuple):
            return selection[0], selection[1], []
        raise self.eager_calls.error(selection or _CHANGED, _RECOMPUTING)


def _weights_of(replays: Sequence[ForwardReplay]) -> Iterator[torch.Tensor]:
    return (leaf for replay in replays for leaf in replay.record.leaves)


def inherit_graphs(heir: GraphedCallable, earlier: GraphedCallable, training: bool) -> None:
    """Move the graphs of one mode from a module's earlier callable to its new one."""
    heir.dispatcher.adopt(earlier.dispatcher, training)
    heir._auditors |= {r: each for r, each in earlier._auditors.items() if r in heir.replays}
    heir._follow_recomputations()
    heir._follow_collectives()
