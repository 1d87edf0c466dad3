"""What the user calls: it sends each call to a graph that matches, or to the original forward."""

from __future__ import annotations

import copy
import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import nn

from .._compat import cuda, te, torch_private
from .._core import fallbacks
from .._core.attachment import GraphedForward
from .._core.fallbacks import Policy, Stats
from .._core.signature import Parameters
from .._graphs.records import CapturedLayer
from .._replay import checkpoint
from .._replay.forward import ForwardReplay
from ..errors import Cause, Mismatch
from .dispatcher import Dispatcher, Selection

_is_compiling = torch.compiler.is_dynamo_compiling
_is_grad_enabled = torch.is_grad_enabled
_RECOMPUTING = "A checkpoint's recomputation must take the same route as its forward"
_CHANGED = Mismatch(Cause.MODE, "it was reset, or its mode changed, after the forward")
_UNKNOWN_ROUTE = Mismatch(Cause.ORDER, "some forwards under this kind of checkpoint ran eagerly")


class GraphedCallable(GraphedForward):
    """A module's forward, replayed from CUDA graphs.

    It takes the place of the module's ``forward``, and the module gains its ``stats``, ``reset()``
    and ``backward_dw()``. A module that has a ``stats`` or ``reset`` of its own keeps that, and
    ours are then found on ``module.forward``. A copy or a pickle of a graphed module is a plain
    eager module.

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
        policy: Policy,
        obstacle: Mismatch | None = None,
    ) -> None:
        """`obstacle`, already reported, is why there are no records."""
        self.module, self.name, self.stats = module, name, Stats()
        self.dispatcher = Dispatcher([ForwardReplay(record) for record in records])
        self.replays = self.dispatcher.replays
        forward = module.forward
        self.original: Callable[..., Any] = (
            forward.original if isinstance(forward, GraphedCallable) else forward
        )
        self.__wrapped__ = self.original  # Frameworks read the forward's signature.
        self.__name__ = getattr(self.original, "__name__", "forward")
        #: Undoes whatever put this callable in the module's place.
        self.uninstall: Callable[[], None] | None = None
        self._policy, self._obstacle = policy, obstacle
        self._without_eager_route = records[0].without_eager_route if records else None
        self._warned = {obstacle.cause} if obstacle else set()
        self._ran_eagerly_under_hooks = False

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        if _is_compiling():
            return torch.compiler.disable(self.__call__)(*args, **kwargs)
        grad = _is_grad_enabled()
        region = checkpoint.current() if grad else None
        # The default stream, which is 0, is never captured.
        stream = cuda.raw_stream(self.replays[0].device) if self.replays else 0
        selection: Selection | Mismatch | None
        if region is not None and region.is_recomputation:
            if (selection := self._select_again(region, args, kwargs)) is None:
                return self.original(*args, **self._parameters.for_eager(kwargs))
        elif (stream and cuda.is_capturing()) or te.is_capturing():
            return self._eager(None, region, args, kwargs)
        else:
            selection = self.dispatcher.select(args, kwargs, self.module.training, grad)
        if not isinstance(selection, tuple):
            return self._eager(selection or self._obstacle, region, args, kwargs)
        replay, tensors, tolerated = selection
        for problem in tolerated:
            self._report(problem, "It replays all the same, as `_order` has always done")
        self.stats.replays += 1
        return replay.run(tensors, kwargs, grad, stream, region)

    def backward_dw(self) -> None:
        """Compute the weight gradients that the last backward left for later."""
        backwards = (replay.handle.backward for replay in self.replays)
        delayed = [backward.wgrad for backward in backwards if backward and backward.wgrad]
        if due := [wgrad for wgrad in delayed if wgrad.due]:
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
        self.dispatcher.release()
        self._obstacle = None
        if self.uninstall is not None:
            self.uninstall()
            self.uninstall = None

    def __deepcopy__(self, memo: dict[int, Any]) -> Callable[..., Any]:
        return copy.deepcopy(self.original, memo)

    def __repr__(self) -> str:
        return f"<graphed {self.name}: {len(self.replays)} graph(s), {self.stats}>"

    @functools.cached_property
    def _parameters(self) -> Parameters:
        return Parameters(self.original)

    def _eager(
        self,
        mismatch: Mismatch | None,
        region: checkpoint.Region | None,
        args: Sequence[Any],
        kwargs: dict[str, Any],
    ) -> Any:
        if mismatch is not None:
            if self._without_eager_route:
                self.stats.fallbacks[mismatch.cause] += 1
                why = f"Eager execution cannot stand in for {self._without_eager_route}"
                raise fallbacks.error(self.name, mismatch, why)
            self._report(mismatch, "Such calls run eagerly")
        for replay in self.replays:
            replay.forget_accumulators()
        checkpoint.note_eager(self, region)
        if region is None and torch_private.saved_tensor_hooks(False) is not None:
            self._ran_eagerly_under_hooks = True
        return self.original(*args, **self._parameters.for_eager(kwargs))

    def _report(self, mismatch: Mismatch, outcome: str) -> None:
        self.stats.fallbacks[mismatch.cause] += 1
        is_news = mismatch.cause not in self._warned
        self._warned.add(mismatch.cause)
        self._policy.report(self.name, mismatch, outcome, is_news)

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
        raise fallbacks.error(self.name, selection or _CHANGED, _RECOMPUTING)
