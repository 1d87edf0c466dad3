"""The arguments and settings of one call of a step, and the static tensors that stand for them."""

from __future__ import annotations

import copy
import functools
from collections import UserDict, defaultdict
from collections.abc import Callable, Collection, Hashable, Mapping, Sequence
from typing import Any

from torch import Tensor, nn

from .._compat import cuda, switches, torch_private
from .._core import call_key, fp8_state, memory, trees
from .._core.call_key import CallKey
from .._core.signature import Parameters
from ..errors import Cause, Mismatch

_FP8 = Mismatch(Cause.FP8, "it is called inside TE's autocast")


class StepCall(CallKey):
    """Only the shape of a tensor on the CPU counts, and only the identity of a parameter."""

    def __init__(
        self,
        parameters: Parameters,
        args: Sequence[Any],
        kwargs: Mapping[str, Any],
        lasting: Collection[int],
    ) -> None:
        context = *call_key.settings(), switches.state()
        super().__init__(args, kwargs, context, parameters, lasting)
        self._anew = functools.partial(StepCall, parameters, lasting=lasting)

    def is_input(self, tensor: Tensor) -> bool:
        return type(tensor) is Tensor or not isinstance(tensor, nn.Parameter)

    @property
    def outline(self) -> Hashable:
        """Calls that are equal in this are taken to use the same modules."""
        values = self.leaves.values()
        return *self.leaves, *(id(each) for each in values if isinstance(each, (nn.Module, bool)))

    @property
    def has_flags(self) -> bool:
        """Whether other values of its arguments would give it another outline."""
        return len(self.outline) > len(self.leaves)  # type: ignore[arg-type]

    def run(self, function: Callable[..., Any]) -> Any:
        return function(*self.args, **self.kwargs)

    def has_changed(self) -> bool:
        """Say whether a container among the arguments has other contents by now."""
        now = self._anew(self.args, self.kwargs)
        return now.key[1:] != self.key[1:] or now.positions != self.positions  # type: ignore[index]

    def with_tensors(self, tensors: Sequence[Tensor]) -> StepCall:
        replacement = functools.partial(self._replacement, tensors)
        return self._anew(*trees.replaced((self.args, self.kwargs), replacement))

    def _replacement(self, tensors: Sequence[Tensor], value: Any) -> Any:
        if id(value) in self._lasting:
            return value
        if isinstance(value, UserDict):
            inner = functools.partial(self._replacement, tensors)
            vars(twin := copy.copy(value)).update(trees.replaced(vars(value), inner))
            return twin
        position = self.positions.get(id(value))
        return NotImplemented if position is None else tensors[position]

    def obstacle(self) -> Mismatch | None:
        for path, tensor in self.named_tensors.items():
            if tensor.requires_grad:
                return Mismatch(Cause.REQUIRES_GRAD, f"`{path}` needs a gradient")
            if tensor.device.type != cuda.TYPE:
                return Mismatch(Cause.DEVICE, f"`{path}` is on {tensor.device}")
            if not memory.is_plain(tensor) or tensor.is_nested:
                return Mismatch(Cause.STRUCTURE, f"`{path}` is no plain, dense tensor")
        for path, value in self.objects.items():
            if type(value).__name__ == "ndarray":
                return Mismatch(Cause.STRUCTURE, f"`{path}` is a NumPy array")
        return _FP8 if fp8_state.current_options() else None


class StaticInputs:
    """The tensors that a graph reads in the place of a call's."""

    def __init__(self, call: StepCall) -> None:
        self.tensors = [each.clone() for each in call.tensors]
        #: The positions of those that the step writes to.
        self.written: list[int] = []
        #: By position: what is equal for the tensors that one kernel can copy.
        self._kinds = [
            given.dtype if given.stride() == static.stride() else position
            for position, (given, static) in enumerate(zip(call.tensors, self.tensors, strict=True))
        ]
        self._groups: dict[tuple[int, int], list[tuple[list[Tensor], list[int]]]] = {}

    def load(self, given: Sequence[Tensor], start: int = 0) -> None:
        """`given` may be only the first of a call's tensors."""
        if (groups := self._groups.get(span := (start, len(given)))) is None:
            alike: dict[Any, list[int]] = defaultdict(list)
            for position in range(*span):
                alike[self._kinds[position]].append(position)
            groups = self._groups[span] = [
                ([self.tensors[i] for i in g], g) for g in alike.values()
            ]
        for statics, positions in groups:
            if len(positions) == 1:
                statics[0].copy_(given[positions[0]])
            else:
                torch_private.foreach_copy(statics, [given[position] for position in positions])

    def store(self, given: Sequence[Tensor]) -> None:
        for position in self.written:
            given[position].copy_(self.tensors[position])
