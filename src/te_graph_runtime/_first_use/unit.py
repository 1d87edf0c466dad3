"""The forward of one module of a model: it replays, runs eagerly, or leaves a call to its parts.

Note [Units]
~~~~~~~~~~~~
A *unit* is a module that may get graphs. Units nest, and of those on the call stack only one is in
charge: the outermost that nothing blocks. The units inside it are plain forwards for that call::

    model            blocked, since its head reads a value on the host: it runs eagerly
      encoder        in charge: it warms up, is captured, and then replays
        layers.0     covered by the encoder: it neither counts the call nor captures
      head           blocked
        head.mlp     in charge

Whether a unit is blocked depends on the mode and on the call, so each keeps the units of its
*parts*, the modules directly inside it. Those further down are attached only while they are needed.
"""

from __future__ import annotations

import contextlib
import functools
import threading
from collections.abc import Callable, Sequence
from types import CodeType
from typing import Any, Protocol

import torch
from torch import nn

from .._adapters import huggingface
from .._compat import modes, te, torch_private
from .._core import threads
from .._core.threads import Unlocked
from .._dispatch import memory_pressure
from .._dispatch.graphed_callable import GraphedCallable, bypassing
from .._replay import checkpoint
from ..errors import Cause, FallbackError, Mismatch
from . import argument_layout
from .adapted_forward import AdaptedResult, adapted
from .learner import Learner, Shared
from .variants import Variants

_is_compiling = torch.compiler.is_compiling


class _Thread(threading.local):
    #: Whether a unit that is in charge is running eagerly.
    is_covered = False

    def __init__(self) -> None:
        #: By unit, the Transformers cache that was taken out of its running call.
        self.caches: dict[Unit, Any] = {}


_thread = _Thread()


class Tree(Protocol):
    """The units of one handle."""

    shared: Shared
    #: Whether a step owns it, and enables it only for its own calls.
    is_of_a_step: bool

    def attach_inside(self, module: nn.Module) -> None:
        """Make a unit of every module inside this one."""

    def prune_inside(self, module: nn.Module) -> None:
        """Take out the unused units that are deeper inside this module than its parts."""

    def free_inside(self, module: nn.Module) -> None:
        """Free the graphs inside this module that its own have made needless."""

    def hurry_audits(self) -> None:
        """Audit each graph's next call: what has changed for one may have changed for all."""


class Unit(GraphedCallable):
    """A graphed callable that starts with no graphs, and has a `Learner` decide on each miss."""

    def __init__(self, module: nn.Module, name: str, tree: Tree) -> None:
        super().__init__(module, name, [], tree.shared.reporter)
        self.tree, self._shared = tree, tree.shared
        self.captured = adapted(self.original)
        adapter = huggingface.LayerAdapter(module)
        self._cache_adapter = adapter if adapter.is_one_layer else None
        variants = Variants(self._shared.budget, self._add, self._discard)
        self.learner = Learner(self, self._shared, variants)
        self._has_descended: bool | None = None
        self._is_reset = self._has_just_captured = False

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        if _is_compiling() or self._is_reset:  # The user has asked torch.compile for this call.
            return self.original(*args, **kwargs)
        if _thread.is_covered or bypassing or te.is_capturing():
            if torch_private.backward_id() == -1:
                checkpoint.note_eager(self, self._region())
            return self.original(*args, **kwargs)
        if self._cache_adapter is None:
            result, cache = super().__call__(*args, **kwargs), None
        else:
            args, kwargs, cache = self._cache_adapter.without_cache(args, kwargs)
            _thread.caches[self] = cache
            try:
                result = super().__call__(*args, **kwargs)
            finally:
                _thread.caches.pop(self, None)
        return result.finished(cache) if type(result) is AdaptedResult else result

    def _dispatch(self, args: Sequence[Any], kwargs: dict[str, Any], has_turn: bool) -> Any:
        args, kwargs = argument_layout.marked(args, kwargs)
        if has_turn and torch_private.backward_id() == -1:
            self.learner.begin_call()
            if self._shared.is_disabled:
                return self._eager(Cause.DISABLED, self._region(), args, kwargs)
            if modes.is_intercepted() or checkpoint.is_under_other_hooks():
                return self._eager(Cause.TRANSFORM, self._region(), args, kwargs)
        return GraphedCallable._dispatch(self, args, kwargs, has_turn)

    @property
    def __code__(self) -> CodeType:
        """``torch.export`` reads this of a forward, before it traces the original."""
        return self.original.__code__

    def reset(self) -> None:
        self._is_reset = True
        with threads.locked():
            for variant in self.learner.variants:
                self.learner.variants.remove(variant.replay)
        super().reset()

    def _give_back(self) -> None:
        if not checkpoint.will_replay(self):
            self.learner.give_back()

    def hurry_audits(self) -> None:
        for auditor in self._auditors.values():
            auditor.hurry()

    def _report_audit(self, finding: Mismatch) -> None:
        self.tree.hurry_audits()
        self.learner.follow_audit(finding)

    def _region(self) -> checkpoint.Region | None:
        return checkpoint.current(self) if torch.is_grad_enabled() else None

    def _miss(
        self,
        mismatch: Mismatch | None,
        region: checkpoint.Region | None,
        args: Sequence[Any],
        kwargs: dict[str, Any],
    ) -> Any:
        if mismatch and mismatch.cause in (Cause.DISABLED, Cause.TRANSFORM):
            return self._eager(mismatch.cause, region, args, kwargs)
        if mismatch and mismatch.cause is Cause.BACKWARD:
            self.learner.reasons[mismatch.cause] = mismatch
        if mismatch and mismatch.cause in (Cause.SETUP, Cause.BACKWARD):
            return super()._miss(mismatch, region, args, kwargs)
        if torch_private.backward_id() != -1:  # No capture may start inside a backward.
            return self._eager(Cause.RECOMPUTATION, region, args, kwargs)
        if mismatch and mismatch.cause is Cause.AUDIT and not self._has_just_captured:
            self._report_audit(mismatch)
            mismatch = None
        if self._has_just_captured and mismatch:
            self.learner.reject_last_graph(mismatch)
            self._has_just_captured = False
            return self._eager(mismatch.cause, region, args, kwargs)
        route = self.learner.route(mismatch, args, kwargs)
        if route.blocker is not None:
            return self._leave_to_parts(route.blocker, region, args, kwargs)
        if self._has_descended is not False:
            self._has_descended = False
            self.tree.prune_inside(self.module)
        if route.cause is None:
            self.tree.free_inside(self.module)
            self._has_just_captured = True
            try:
                return super()._dispatch(args, kwargs, True)
            finally:
                self._has_just_captured = False
        return Unlocked(_within, route.context, self._eager(route.cause, region, args, kwargs))

    def _leave_to_parts(
        self,
        blocker: Mismatch,
        region: checkpoint.Region | None,
        args: Sequence[Any],
        kwargs: dict[str, Any],
    ) -> Any:
        """Run eagerly with the units inside in charge. It counts only if none of them is called."""
        if not self._has_descended:
            self._has_descended = True
            self.tree.attach_inside(self.module)
        checkpoint.note_eager(self, region)

        def run() -> Any:
            calls = self._shared.calls
            result = self._call_forward(args, kwargs)
            if self._shared.calls == calls:
                self.stats.eager[blocker.cause] += 1
            return result

        kind = functools.partial(self._kind_of, args, kwargs)
        return Unlocked(memory_pressure.run_eagerly, run, kind, self._is_compiled)

    def _run(self, forward: Callable[..., Any], args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        was_covered, _thread.is_covered = _thread.is_covered, True
        try:
            is_adapted = forward is self.captured
            return forward(*args, **kwargs) if is_adapted else self._call_forward(args, kwargs)
        finally:
            _thread.is_covered = was_covered

    def _recompute(self, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        """The units inside take the routes that they took in the forward."""
        return self._call_forward(args, kwargs)

    def _call_forward(self, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        args, kwargs = argument_layout.unmarked(args, kwargs)
        if (cache := _thread.caches.get(self)) is not None:
            args, kwargs = huggingface.with_cache(args, kwargs, cache)
        return self.original(*args, **kwargs)

    def _select_again(self, *details: Any) -> Any:
        """A reentrant checkpoint repeats all its work, so it may do that eagerly."""
        if not isinstance(region := details[0], checkpoint.Reentrant):
            return super()._select_again(*details)
        try:
            return None if region.is_under_hooks else super()._select_again(*details)
        except FallbackError:
            return None


def _within(context: contextlib.AbstractContextManager[Any], run: Callable[[], Any]) -> Any:
    with context:
        return run()
