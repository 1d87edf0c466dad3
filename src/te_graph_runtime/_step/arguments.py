"""The arguments and settings of one call of a step, and the static tensors that stand for them."""

from __future__ import annotations

import copy
import functools
from collections import UserDict, defaultdict
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from .._compat import cuda, torch_private
from .._core import fp8_state, memory, trees
from .._core.signature import Parameters
from ..errors import Cause, Mismatch

_EXACT = {int, str, bool, type(None)}
_FP8 = Mismatch(Cause.FP8, "it is called inside TE's autocast")


class StepCall:
    """Calls with equal keys are of one kind. Other objects than tensors, containers and plain
    values count by identity, and so do parameters."""

    #: What `Churn` also looks at.
    state = None

    def __init__(self, parameters: Parameters, args: Sequence[Any], kwargs: dict[str, Any]) -> None:
        self._parameters, self.args, self.kwargs = parameters, args, kwargs
        self.tensors: list[Tensor] = []
        self._positions: dict[int, int] = {}
        self._settings = (
            *(torch.is_grad_enabled(), cuda.autocast_dtype(), bool(fp8_state.current_options())),
            *cuda.backend_switches().values(),
        )
        self.key: Hashable = self._settings, self._key_of(args), self._key_of(kwargs)

    def run(self, function: Callable[..., Any]) -> Any:
        return function(*self.args, **self.kwargs)

    def has_changed(self) -> bool:
        """Say whether a container among the arguments has other contents by now."""
        now = StepCall(self._parameters, self.args, self.kwargs)
        return now.key[1:] != self.key[1:] or now._positions != self._positions  # type: ignore[index]

    def with_tensors(self, tensors: Sequence[Tensor]) -> StepCall:
        replacement = functools.partial(self._replacement, tensors)
        return StepCall(self._parameters, *trees.replaced((self.args, self.kwargs), replacement))

    def _replacement(self, tensors: Sequence[Tensor], value: Any) -> Any:
        if isinstance(value, UserDict):
            inner = functools.partial(self._replacement, tensors)
            vars(twin := copy.copy(value))["data"] = trees.replaced(value.data, inner)
            return twin
        position = self._positions.get(id(value))
        return NotImplemented if position is None else tensors[position]

    @functools.cached_property
    def leaves(self) -> dict[str, Any]:
        named = self._parameters.bind(self.args, self.kwargs)
        return dict(leaf for name, value in named.items() for leaf in _leaves(name, value))

    @property
    def named_tensors(self) -> dict[str, Tensor]:
        return {path: each for path, each in self.leaves.items() if id(each) in self._positions}

    @functools.cached_property
    def constants(self) -> dict[str, Hashable]:
        leaves = self.leaves.items()
        return {
            path: self._key_of(each) for path, each in leaves if id(each) not in self._positions
        }

    @property
    def objects(self) -> list[Any]:
        """The arguments that count by their identity."""
        keys: set[Any] = set(self.constants.values())
        return [each for each in self.leaves.values() if (type(each), id(each)) in keys]

    @functools.cached_property
    def shapes(self) -> Hashable:
        """All of the kind but its constants."""
        return self._settings, *((path, t.shape) for path, t in self.named_tensors.items())

    def obstacle(self) -> Mismatch | None:
        for path, value in self.leaves.items():
            if type(value).__name__ == "ndarray":
                return Mismatch(Cause.STRUCTURE, f"`{path}` is a NumPy array")
        for path, tensor in self.named_tensors.items():
            if tensor.requires_grad:
                return Mismatch(Cause.REQUIRES_GRAD, f"`{path}` needs a gradient")
            if not memory.is_plain(tensor) or tensor.is_nested:
                return Mismatch(Cause.STRUCTURE, f"`{path}` is no plain, dense tensor")
        return _FP8 if fp8_state.current_options() else None

    def _key_of(self, value: Any) -> Hashable:
        kind: Any = type(value)
        if kind in _EXACT:
            return kind, value
        if isinstance(value, Tensor) and not isinstance(value, nn.Parameter):
            position = self._positions.setdefault(id(value), len(self.tensors))
            if position < len(self.tensors):
                return position
            self.tensors.append(value)
            if value.is_nested or value.layout is not torch.strided:
                return kind, value.layout
            return kind, value.shape, value.stride(), value.dtype, value.device, value.requires_grad
        if kind is tuple or kind is list:
            return kind, *map(self._key_of, value)
        if kind is dict or isinstance(value, UserDict):
            return kind, tuple(value), *map(self._key_of, value.values())
        if (parts := trees.split(value)) is not None:
            return repr(parts[0]), *map(self._key_of, parts[1])
        return kind, repr(value) if isinstance(value, trees.VALUE_TYPES) else id(value)


def _leaves(path: str, value: Any) -> Iterator[tuple[str, Any]]:
    if isinstance(value, (dict, UserDict)):
        children: Any = value.items()
    elif (parts := trees.split(value)) is not None:
        children = enumerate(parts[1])
    else:
        yield path, value
        return
    for key, child in children:
        yield from _leaves(f"{path}[{key!r}]", child)


class StaticInputs:
    """The tensors that a graph reads in the place of a call's. Those for arguments on the CPU are
    on the GPU as well, so the step's own ``.to(device)`` has nothing left to do."""

    def __init__(self, call: StepCall, may_overlap: bool) -> None:
        """If the step's own copies `may_overlap` with the host's work, so may ours."""
        self.tensors = [each.to(cuda.TYPE, copy=True) for each in call.tensors]
        self._may_overlap = may_overlap
        #: The positions of those that the step writes to.
        self.written: list[int] = []
        alike: dict[Any, list[int]] = defaultdict(list)
        for position, (given, static) in enumerate(zip(call.tensors, self.tensors, strict=True)):
            can_join = given.device == static.device and given.stride() == static.stride()
            alike[given.dtype if can_join else position].append(position)
        self._single = [(self.tensors[g[0]], g[0]) for g in alike.values() if len(g) == 1]
        self._joint = [([self.tensors[i] for i in g], g) for g in alike.values() if len(g) > 1]

    def load(self, given: Sequence[Tensor]) -> None:
        for static, position in self._single:
            source = given[position]
            # CUDA has read pageable memory by the time that the copy returns, but not pinned.
            static.copy_(source, self._may_overlap or not (source.is_cpu and source.is_pinned()))
        for statics, positions in self._joint:
            torch_private.foreach_copy(statics, [given[position] for position in positions])

    def store(self, given: Sequence[Tensor]) -> None:
        for position in self.written:
            if given[position].device == self.tensors[position].device:
                given[position].copy_(self.tensors[position])
