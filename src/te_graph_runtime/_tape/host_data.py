"""Calls that have data on the host. No pending call holds any, so the program may change it."""

from __future__ import annotations

import sys
from collections.abc import Callable, Hashable, Mapping, Sequence
from numbers import Integral
from typing import Any

import torch
from torch import Tensor

from .._compat import cuda, torch_functions
from .._compat.subscripts import GET_ITEM, SET_ITEM
from .entries import substituted

Rewritten = tuple[Callable[..., Any], Sequence[Any], Mapping[str, Any]]
#: They make a tensor from data on the host.
CONSTRUCTORS = (torch.tensor, torch.as_tensor, torch.asarray)
_UPLOADS = (*CONSTRUCTORS, Tensor.to, Tensor.cuda, Tensor.type)


class Indices:
    """Those that one segment has uploaded. It often takes the same rows of several tensors."""

    def __init__(self, device: torch.device) -> None:
        self._device, self._known = device, dict[Hashable, Tensor]()
        self.has_arrays = False

    def uploaded(self, index: Any) -> Any:
        """A mask stays on the host, where its size can be read."""
        if _is_on_the_host(index) and index.dtype in (torch.int64, torch.int32) and index.dim():
            return index.to(self._device)
        if type(index).__name__ == "ndarray" and index.dtype.kind == "i" and index.ndim:
            key: Hashable = index.shape, index.dtype, index.tobytes()
            self.has_arrays = True
        elif type(index) is list and index and all(map(_is_whole, index)):
            key = tuple(index)
        else:
            return index
        if key not in self._known:
            on_the_host = torch.as_tensor(index.copy(), dtype=torch.int64, device="cpu")
            self._known[key] = on_the_host.to(self._device, non_blocking=True)
        return self._known[key]


def is_independent(
    function: Any, args: Sequence[Any], kwargs: Mapping[str, Any], default: torch.device
) -> bool:
    """Say whether a call of a torch function uses neither memory nor a generator on the device, so
    that it may overtake those that are pending. It works on the host, or uploads."""
    values = [*_leaves((*args, *kwargs.values()))]
    tensors = [each for each in values if isinstance(each, Tensor)]
    if any(t.device.type == cuda.TYPE or not _is_plain(t) for t in tensors):
        return False
    if function in _UPLOADS or torch_functions.is_the_profilers(function):
        return True
    if any(callable(each) or _is_on_the_device(each) for each in values):
        return False
    if (named := kwargs.get("device")) is not None:
        return type(named) is not int and torch.device(named).type != cuda.TYPE
    return bool(tensors) or default.type != cuda.TYPE


def has_an_array(index: Any) -> bool:
    parts = index if type(index) is tuple else (index,)
    return any(type(each).__name__ == "ndarray" for each in parts)


def has_no_tensors(args: Sequence[Any], kwargs: Mapping[str, Any]) -> bool:
    return not any(isinstance(each, Tensor) for each in _leaves((*args, *kwargs.values())))


def on_the_device(
    function: Any, args: Sequence[Any], kwargs: Mapping[str, Any], indices: Indices
) -> Rewritten | None:
    """Return a call that does the same with less data on the host, if there is such a call."""
    if function in (GET_ITEM, SET_ITEM) and not _is_on_the_host(args[0]):
        index = args[1] if type(args[1]) is tuple else (args[1],)
        moved = tuple(map(indices.uploaded, index))
        value = (_moved(each, args[0]) for each in args[2:])
        if _differ(
            args,
            new := (args[0], moved if type(args[1]) is tuple else moved[0], *value),
            index,
            moved,
        ):
            return function, new, kwargs
    elif function is Tensor.copy_ and len(args) == 2 and not _is_on_the_host(args[0]):
        if (source := _moved(args[1], args[0], **kwargs)) is not args[1]:
            return function, (args[0], source), {}
    elif function in (Tensor.to, Tensor.type_as) and _is_on_the_host(args[0]) and len(args) == 2:
        if isinstance(args[1], Tensor):
            return Tensor.to, (args[0], args[1].device, args[1].dtype), kwargs
    elif function is Tensor.new_tensor and len(args) == 2 and not isinstance(args[1], Tensor):
        given = {name: each for name, each in kwargs.items() if each is not None}
        return torch.tensor, args[1:], {"dtype": args[0].dtype, "device": args[0].device, **given}
    if (numpy := sys.modules.get("numpy")) is not None:
        scalars = numpy.integer, numpy.floating  # torch takes NumPy's bool for a float.
        if any(isinstance(each, scalars) for each in _leaves((*args, *kwargs.values()))):
            new = substituted((tuple(args), dict(kwargs)), _as_a_number, (*scalars, slice))
            if not any(isinstance(each, scalars) for each in _leaves((*new[0], *new[1].values()))):
                return function, *new
    return None


def has_listed_data(function: Any, args: Sequence[Any]) -> bool:
    """Say whether a call has Python's own numbers as data, which torch would upload."""
    if function not in (GET_ITEM, SET_ITEM):
        return function is Tensor.new_tensor
    return list in map(type, args[1] if type(args[1]) is tuple else args[1:2])


def _differ(
    args: Sequence[Any], new: Sequence[Any], index: Sequence[Any], moved: Sequence[Any]
) -> bool:
    pairs = zip((*index, *args[2:]), (*moved, *new[2:]), strict=True)
    return any(was is not now for was, now in pairs)


def _as_a_number(value: Any) -> Any:
    if type(value) is slice:
        return slice(*map(_as_a_number, (value.start, value.stop, value.step)))
    return value.item() if type(value).__module__ == "numpy" else value


def _is_whole(value: Any) -> bool:
    return isinstance(value, Integral) and not isinstance(value, bool)


def _moved(value: Any, like: Tensor, non_blocking: bool = False) -> Any:
    if not _is_on_the_host(value) or value.requires_grad or value.dtype != like.dtype:
        return value
    return value.to(like.device, non_blocking=non_blocking)


def _is_plain(tensor: Tensor) -> bool:
    return type(tensor) in (Tensor, torch.nn.Parameter)


def _is_on_the_host(value: Any) -> bool:
    return isinstance(value, Tensor) and _is_plain(value) and value.is_cpu and cuda.TYPE != "cpu"


def _is_on_the_device(value: Any) -> bool:
    return type(value) is torch.Generator and value.device.type == cuda.TYPE


def _leaves(values: Sequence[Any]) -> Any:
    for value in values:
        if isinstance(value, (tuple, list)):
            yield from _leaves(value)
        elif type(value) is slice:
            yield from (value.start, value.stop, value.step)
        else:
            yield value
