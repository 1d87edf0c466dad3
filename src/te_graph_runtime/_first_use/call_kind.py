"""What makes two calls of a unit the same kind, and when no kind will ever recur."""

from __future__ import annotations

from collections.abc import Hashable, Sequence
from typing import Any, Protocol

import torch
from torch import Tensor, nn

from .._compat import cuda, torch_private
from .._core import fp8_state, memory, trees
from ..errors import Cause, Mismatch

#: The causes that lie in the module. They say which of its states a call has met.
_OF_STATE = (
    *(Cause.PARAMETER, Cause.BUFFER, Cause.SUBMODULE, Cause.MODE, Cause.ATTRIBUTE),
    *(Cause.TENSOR, Cause.HOOK, Cause.GENERATOR),
)
#: A unit gives up when this many more calls have met a change than have replayed.
CHURN_LIMIT = 16


class CallKind:
    """The arguments of a call that no graph may serve, and the settings that it runs under."""

    def __init__(
        self,
        module: nn.Module,
        args: Sequence[Any],
        kwargs: dict[str, Any],
        mismatch: Mismatch | None,
    ) -> None:
        self.arguments = args, kwargs
        named = [*((f"args[{i}]", value) for i, value in enumerate(args)), *sorted(kwargs.items())]
        leaves = [leaf for pair in named for leaf in trees.template(*pair).leaves()]
        specs = [leaf for leaf in leaves if isinstance(leaf, trees.TensorSpec)]
        constants = [leaf for leaf in leaves if isinstance(leaf, trees.Constant)]
        grad_mode = torch.is_grad_enabled(), torch_private.in_function_forward()
        precision = cuda.autocast_dtype(), repr(fp8_state.current_options())
        #: All of the kind but its constants and the module's state.
        self.shapes: Hashable = (
            *(module.training, grad_mode, precision),
            *((spec.path, spec.text, spec.requires_grad) for spec in specs),
        )
        self.constants = {leaf.path: _key(leaf) for leaf in constants}
        self.key: Hashable = self.shapes, *self.constants.items()
        #: How the module differs from its capture, if that is why no graph may serve the call.
        self.state = mismatch if mismatch and mismatch.cause in _OF_STATE else None
        self.key_with_state: Hashable = self.key, str(self.state)
        #: Why the call cannot be captured: a warm-up could change an object beyond repair.
        self.obstacle = next((_opaque(leaf) for leaf in constants if leaf.is_opaque), None)

    @property
    def bytes(self) -> int:
        tensors = trees.flatten(self.arguments)[0]
        return sum(part.nbytes for tensor in tensors for part in memory.parts(tensor))


class Call(Protocol):
    """What `Churn` needs to know of a call."""

    @property
    def shapes(self) -> Hashable: ...

    @property
    def constants(self) -> dict[str, Hashable]: ...

    @property
    def state(self) -> Mismatch | None: ...


class Churn:
    """Notices a constant or an attribute that changes too often for any graph to last."""

    def __init__(self) -> None:
        self._level = self._replays = 0
        self._constants: dict[Hashable, dict[str, Hashable]] = {}

    def note(self, call: Call, is_new: bool, replays: int) -> Mismatch | None:
        """Return what keeps changing, once that is clear. `replays` counts the unit's so far."""
        self._level, self._replays = max(self._level - (replays - self._replays), 0), replays
        earlier = self._constants.pop(call.shapes, call.constants)
        self._constants[call.shapes] = call.constants
        if len(self._constants) > 8 * CHURN_LIMIT:
            del self._constants[next(iter(self._constants))]
        changed = [path for path, key in call.constants.items() if earlier.get(path) != key]
        self._level += bool(call.state or (is_new and changed))
        if self._level < CHURN_LIMIT:
            return None
        self._level = 0
        if call.state:
            return Mismatch(call.state.cause, f"it changes all the time ({call.state})")
        return Mismatch(Cause.CONSTANT, f"`{changed[0]}` has a new value on most calls")


def _key(constant: trees.Constant) -> Hashable:
    value = constant.value
    if isinstance(value, Tensor):
        return trees.describe(value), repr(value)
    return constant.key


def _opaque(constant: trees.Constant) -> Mismatch:
    words = f"`{constant.path}` is {trees.describe(constant.value)}, which a graph cannot take"
    return Mismatch(Cause.STRUCTURE, words)
