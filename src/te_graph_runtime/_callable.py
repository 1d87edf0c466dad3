"""What the user calls: it sends each call to a graph that matches, or to the original forward."""

from __future__ import annotations

import copy
import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from . import _checkpoint, _device, _policy, _te, _torch
from ._replay import Replay
from ._signature import Parameters
from .errors import Mismatch

_is_compiling = torch.compiler.is_dynamo_compiling
_is_grad_enabled = torch.is_grad_enabled
_RECOMPUTING = "A checkpoint's recomputation must take the same route as its forward"


class GraphedCallable:
    """A module's forward, replayed from CUDA graphs.

    Attributes
    ----------
    stats
        Replays, and fallbacks by cause.
    """

    def __init__(
        self,
        module: nn.Module,
        name: str,
        replays: Sequence[Replay],
        policy: str,
        *,
        no_eager: str | None = None,
        obstacle: Mismatch | None = None,
    ) -> None:
        """`no_eager` names what a fallback could not stand in for; `obstacle`, already reported,
        is why there are no graphs."""
        self.module, self.name, self.replays = module, name, list(replays)
        self.stats = _policy.Stats()
        forward = module.forward
        self.original: Callable[..., Any] = (
            forward.original if isinstance(forward, GraphedCallable) else forward
        )
        self.__wrapped__ = self.original  # Frameworks read the forward's signature.
        self.__name__ = getattr(self.original, "__name__", "forward")
        #: Undoes whatever put this callable in the module's place.
        self.uninstall: Callable[[], None] | None = None
        self._policy, self.no_eager, self.obstacle = policy, no_eager, obstacle
        self._warned = {obstacle.cause} if obstacle else set()
        self._ran_eagerly_under_hooks = False

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        if _is_compiling():
            return torch.compiler.disable(self.__call__)(*args, **kwargs)
        grad = _is_grad_enabled()
        region = _checkpoint.current() if grad else None
        if region is not None and not isinstance(region, _checkpoint.Forward):
            return self._recompute(region, args, kwargs)
        # The default stream, which is 0, is never captured.
        stream = _device.raw_stream(self.replays[0].device) if self.replays else 0
        if (stream and _device.is_capturing()) or _te.is_capturing():
            return self._eager(None, region, args, kwargs)

        mismatch, training = self.obstacle, self.module.training
        for replay in self.replays:
            if replay.training != training:
                continue
            tolerated: list[Mismatch] = []
            found = replay.admission.check(args, kwargs, grad, tolerated)
            if type(found) is not Mismatch:
                pool = replay.pool
                if not pool.is_busy or (blocker := pool.blocker(replay.time)) is None:
                    for problem in tolerated:
                        self._report(
                            problem, "It replays all the same, as `_order` has always done"
                        )
                    self.stats.replays += 1
                    return replay.run(found, kwargs, grad, stream, region)  # type: ignore[arg-type]
                found = _out_of_order(blocker.name)
            # With a graph for each shape, the one of the right shape has the real complaint.
            if mismatch is None or mismatch.cause == "shape":
                mismatch = found  # type: ignore[assignment]
        return self._eager(mismatch, region, args, kwargs)

    def backward_dw(self) -> None:
        """Compute the weight gradients that the last backward left for later."""
        backwards = (replay.backward_replay for replay in self.replays)
        delayed = [backward.wgrad for backward in backwards if backward and backward.wgrad]
        if due := [wgrad for wgrad in delayed if wgrad.due]:
            due[-1].run()
        elif (
            delayed and self.module.training and not (_te.is_capturing() or _device.is_capturing())
        ):
            delayed[0].run()  # It raises, saying that none is due.
        elif eager := getattr(type(self.module), "backward_dw", None):
            if delayed or not self.replays:
                eager(self.module)

    def reset(self) -> None:
        """Free the graphs and their memory. Later calls run eagerly."""
        for replay in self.replays:
            replay.release()
        self.replays, self.obstacle = [], None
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
        self, mismatch: Mismatch | None, region: Any, args: Sequence[Any], kwargs: dict[str, Any]
    ) -> Any:
        if mismatch is not None:
            if self.no_eager:
                self.stats.fallbacks[mismatch.cause] += 1
                why = f"Eager execution cannot stand in for {self.no_eager}"
                raise _policy.error(self.name, mismatch, why)
            self._report(mismatch, "Such calls run eagerly")
        for replay in self.replays:
            replay.forget_accumulators()
        _checkpoint.note_eager(self, region)
        if region is None and _torch.saved_tensor_hooks(False) is not None:
            self._ran_eagerly_under_hooks = True
        return self.original(*args, **self._parameters.for_eager(kwargs))

    def _report(self, mismatch: Mismatch, outcome: str) -> None:
        self.stats.fallbacks[mismatch.cause] += 1
        is_news = mismatch.cause not in self._warned
        self._warned.add(mismatch.cause)
        _policy.report(self._policy, self.name, mismatch, outcome, is_news)

    def _recompute(
        self,
        region: _checkpoint.Repeat | _checkpoint.Reentrant,
        args: Sequence[Any],
        kwargs: dict[str, Any],
    ) -> Any:
        if isinstance(region, _checkpoint.Repeat):
            candidates = [region.replay] if region.replay else []
        elif region.ran_eagerly(self):
            candidates = []
        elif region.is_under_hooks and self._ran_eagerly_under_hooks and self.replays:
            unknown = Mismatch("order", "some forwards under this kind of checkpoint ran eagerly")
            raise _policy.error(self.name, unknown, _RECOMPUTING)
        else:
            candidates = self.replays
        if not candidates:
            return self.original(*args, **self._parameters.for_eager(kwargs))

        mismatch = Mismatch("mode", "it was reset, or its mode changed, after the forward")
        for replay in candidates:
            if replay not in self.replays or replay.training != self.module.training:
                continue
            found: Sequence[Tensor] | Mismatch = replay.admission.check(args, kwargs, True, [])
            if isinstance(found, Mismatch):
                mismatch = found
            elif isinstance(region, _checkpoint.Repeat):
                self.stats.replays += 1
                return replay.run(found, kwargs, True, _device.raw_stream(replay.device), region)
            elif blocker := replay.pool.blocker(replay.time):
                mismatch = _out_of_order(blocker.name)
            else:
                self.stats.replays += 1
                return replay.run(found, kwargs, True, _device.raw_stream(replay.device))
        raise _policy.error(self.name, mismatch, _RECOMPUTING)


def _out_of_order(blocker: str) -> Mismatch:
    return Mismatch(
        "order",
        f"an earlier forward of {blocker} still awaits its backward or backward_dw(), and a replay"
        " now could overwrite what that reads",
    )
