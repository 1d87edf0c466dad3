"""What an autograd node knows of the replay that made it."""

from __future__ import annotations

import enum
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

from torch import Tensor

from ..errors import ReplayError

if TYPE_CHECKING:
    from .backward import BackwardReplay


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
    stream = event = None

    def __init__(self, handle: ReplayHandle) -> None:
        self.handle, self.name = handle, handle.name

    def overwritten(self) -> ReplayError:
        return ReplayError(
            f"{self.name}: {self.overwritten_by}, which shares its memory pool, ran out of the"
            " captured order and may have overwritten what this pass reads. Keep to that order, or"
            " capture the modules in separate calls."
        )
