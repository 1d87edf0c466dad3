"""What an autograd node knows of the replay that made it."""

from __future__ import annotations

import enum
import gc
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Generic, TypeVar

import torch
from torch import Tensor

from .inner_outputs import InnerOutputs
from .kept_weights import KeptWeights
from .second_order import Outputs

Backward = TypeVar("Backward")
Route = TypeVar("Route")
_NOTHING: Mapping[Any, Any] = {}
_NO_OUTPUTS = frozenset[int]()


class GraphState(enum.Enum):
    """Whether an entry has a backward graph, never had one, or has lost its graphs."""

    TRAINING, INFERENCE, RESET = range(3)


@dataclass(eq=False, slots=True)
class ReplayHandle(Generic[Backward, Route]):
    """The only way from an autograd node to an entry's graphs, so that ``reset()`` can free them
    by cutting it, whatever nodes are still alive."""

    name: str
    state: GraphState
    backward: Backward | None
    route: Route


AnyHandle = ReplayHandle[Any, Any]


class ReplayContext:
    """One replayed forward. It lives as long as its autograd node, or while a wgrad is due."""

    __slots__ = """
        __weakref__ _is_set_aside edges freed handle has_received has_recomputed has_replayed
        hooks_registered inner_outputs is_checkpointed is_direct is_owed_a_pass is_recomputation
        keywords lasting_versions needed other_versions outputs overwritten_by recomputed repeats
        rewinders rng_position saved sources tensors updates_scales values versions weights
    """.split()

    def __init__(self, handle: AnyHandle, tensors: Sequence[Tensor], hooks: int) -> None:
        self.handle = handle
        #: How many hooks of any kind had been registered at the forward.
        self.hooks_registered = hooks
        self.keywords: Mapping[str, Any] = _NOTHING
        #: Whether a backward or wgrad has yet to read what this call left in the pool.
        self.is_owed_a_pass = True
        self.overwritten_by: str | None = None
        #: The call that this one repeats for a checkpoint.
        self.repeats: ReplayContext | None = None
        self.is_recomputation = self.is_checkpointed = self.updates_scales = False
        #: Whether the parameters whose gradients we write are left out of the node's inputs.
        self.is_direct = False
        #: Whether a later graph has already written into this one's gradient buffers.
        self.has_received = False
        self.rng_position = (0, 0)
        #: The inputs and outputs that the backward reads, and the versions that they had.
        self.saved: Sequence[Tensor] = ()
        self.versions: Sequence[int] = ()
        #: What the `BackwardRoute` read of the lasting tensors at the forward.
        self.lasting_versions: Sequence[int] = ()
        self.other_versions: Sequence[int] = ()
        #: For inputs that are another replay's output: that call, and the output's index.
        self.sources: Mapping[int, tuple[ReplayContext, int]] = _NOTHING
        self.inner_outputs: InnerOutputs | None = None
        #: Its outputs, if a gradient may be computed from any of them.
        self.outputs: Outputs | None = None
        #: Whether a backward has gone through its graph or a recomputation, and the outputs for
        #: which eager would allow no further one.
        self.has_replayed = self.has_recomputed = False
        self.freed = _NO_OUTPUTS

        # See Note [Recomputation].
        #: The node's inputs, which are the call's tensors and the rest, and which need a gradient.
        self.tensors = tensors
        self.edges: Sequence[Tensor] = ()
        self.needed: Sequence[bool] = ()
        #: What its tensors and its state held before the replay: static tensors until `set_aside`.
        self.values: Sequence[Tensor] = ()
        self._is_set_aside = False
        self.weights: KeptWeights | None = None
        self.rewinders: Sequence[Callable[[], None]] = ()
        self.recomputed: Mapping[bool, Any] = _NOTHING

    @property
    def name(self) -> str:
        return self.handle.name

    def overwrite(self, name: str) -> None:
        """Note that the graph `name` is about to replay over this call's data."""
        self.overwritten_by = name
        self.set_aside()
        if self.is_owed_a_pass and (recomputer := self.handle.route.recomputer):
            recomputer.keep_weights(self)

    def overwritten(self) -> str:
        return (
            f"{self.overwritten_by}, which shares its memory pool, ran out of the captured order"
            " and may have overwritten what this pass reads"
        )

    def set_aside(self) -> None:
        if self.values and not self._is_set_aside:
            with torch.inference_mode(False):
                self.values, self._is_set_aside = [value.clone() for value in self.values], True

    def forget(self) -> None:
        """Let go of the caller's tensors, as eager does after the last backward."""
        self.tensors = self.values = self.saved = self.versions = ()
        self.recomputed, self.weights = _NOTHING, None


class SteadyContext(ReplayContext):
    """A call in a pool with collectives, whose window must close at the same point on every rank.

    When the garbage collector frees a node is up to each rank. So the pool keeps such a call until
    its backward, until reference counting frees its node, or until an optimizer has stepped.
    """

    @property
    def is_owed_a_pass(self) -> bool:
        return self._is_owed and not self.handle.route.changed(self)

    @is_owed_a_pass.setter
    def is_owed_a_pass(self, value: bool) -> None:
        self._is_owed = value


class NodeWatch:
    """Lives and dies with the autograd node of a `SteadyContext`."""

    is_collecting = False

    def __init__(self, call: ReplayContext) -> None:
        self._call = call
        if _note_collection not in gc.callbacks:
            gc.callbacks.append(_note_collection)

    def __del__(self) -> None:
        call = self._call
        # The pool keeps the call, which must not keep the nodes before this one.
        call.sources, call.tensors, call.saved = {}, (), [each.detach() for each in call.saved]
        backward = call.handle.backward
        if not (self.is_collecting or (backward and backward.wgrad and backward.wgrad.due is call)):
            call.is_owed_a_pass = False


def _note_collection(phase: str, _: Any) -> None:
    NodeWatch.is_collecting = phase == "start"
