"""What an autograd node knows of the replay that made it."""

from __future__ import annotations

import enum
import gc
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from torch import Tensor

from .._compat import torch_private
from ..errors import ReplayError

if TYPE_CHECKING:
    from .backward import BackwardReplay
    from .inner_outputs import InnerOutputs


class GraphState(enum.Enum):
    """Whether an entry can still replay a backward. The others' values say why it cannot."""

    TRAINING = enum.auto()
    INFERENCE = "was captured in eval mode"
    RESET = "was reset before its backward"


@dataclass(eq=False, slots=True)
class ReplayHandle:
    """The only way from an autograd node to an entry's graphs, so that ``reset()`` can free them
    by cutting it, whatever nodes are still alive."""

    name: str
    state: GraphState
    backward: BackwardReplay | None

    def no_backward(self) -> ReplayError:
        return ReplayError(
            f"{self.name} {self.state.value}, so it has no backward graph. Run the backward before"
            " reset(); to differentiate a module, capture it in train mode or by graph_layers."
        )


class ReplayContext:
    """One replayed forward. It lives as long as its autograd node, or while a wgrad is due."""

    #: Whether a backward or wgrad has yet to read what this call left in the pool.
    is_owed_a_pass = True
    overwritten_by: str | None = None
    #: The call that this one repeats for a checkpoint.
    repeats: ReplayContext | None = None
    is_recomputation = False
    #: Whether the parameters whose gradients we write are left out of the node's inputs.
    is_direct = False
    is_checkpointed = False
    updates_scales = False
    #: Whether a later graph has already written into this one's gradient buffers.
    has_received = False
    rng_position = (0, 0)
    #: What the backward reads that the caller can change, and the sum of its versions at first.
    saved: Sequence[Tensor] = ()
    versions = 0
    #: For inputs that are another replay's output: that call, the output's index and the tensor.
    sources: Mapping[int, tuple[ReplayContext, int, Tensor]] = {}
    inner_outputs: InnerOutputs | None = None
    stream = event = None

    def __init__(self, handle: ReplayHandle) -> None:
        self.handle, self.name = handle, handle.name

    def overwritten(self) -> ReplayError:
        return ReplayError(
            f"{self.name}: {self.overwritten_by}, which shares its memory pool, ran out of the"
            " captured order and may have overwritten what this pass reads. Keep to that order, or"
            " capture the modules in separate calls."
        )


class SteadyContext(ReplayContext):
    """A call in a pool with collectives, whose window must close at the same point on every rank.

    When the garbage collector frees a node is up to each rank. So the pool keeps such a call until
    its backward, until reference counting frees its node, or until an optimizer has stepped.
    """

    _is_owed = True

    @property
    def is_owed_a_pass(self) -> bool:
        return self._is_owed and sum(map(torch_private.version_of, self.saved)) == self.versions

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
        call.sources = {}
        backward = call.handle.backward
        if not (self.is_collecting or (backward and backward.wgrad and backward.wgrad.due is call)):
            call.is_owed_a_pass = False


def _note_collection(phase: str, _: Any) -> None:
    NodeWatch.is_collecting = phase == "start"
