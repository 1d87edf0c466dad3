"""DTensors, and the results of collectives that nothing has waited for. Each wraps one tensor."""

from __future__ import annotations

import operator
import sys
from collections.abc import Callable, Iterable
from typing import Any

from torch import Tensor

#: For a DTensor only.
local_of = operator.attrgetter("_local_tensor")


def _class(home: str, name: str) -> Any:
    return getattr(sys.modules.get(f"torch.distributed.{home}"), name, None)


def is_dtensor(value: Any) -> bool:
    return type(value) is not Tensor and type(value) is _class("tensor._api", "DTensor")


def _pending_class() -> Any:
    return _class("_functional_collectives", "AsyncCollectiveTensor")


def are_among(types: Iterable[type]) -> bool:
    """A dispatch mode that declines such a call gets to see its local operators and collectives."""
    return any(each in (_class("tensor._api", "DTensor"), _pending_class()) for each in types)


def local_shard(tensor: Tensor) -> Tensor:
    """Return the very tensor that holds a DTensor's data on this rank, or any other as it is."""
    return getattr(tensor, "_local_tensor", tensor)


def completed(tensor: Tensor) -> Tensor:
    """Wait on the stream for the collective that fills a tensor, if one does. torch leaves that
    to the tensor's first use, but a capture must join NCCL's stream before it ends."""
    if type(local := local_shard(tensor)) is _pending_class():
        local.trigger_wait()  # type: ignore[attr-defined]
        if local is tensor:
            return local.elem  # type: ignore[attr-defined,no-any-return]
    return tensor


def arrived(tensor: Tensor) -> Tensor:
    """Return a plain tensor with the same history, in the place of one that is on its way."""
    return tensor.clone() if type(tensor) is _pending_class() else tensor


def local_data(tensor: Tensor) -> Tensor:
    """Return this rank's part of a tensor, ready for use on the current stream."""
    return tensor if type(tensor) is Tensor else completed(local_shard(tensor))


def wrapper_like(tensor: Tensor) -> Callable[[Tensor], Tensor]:
    """Return a function that gives local data the placements of this tensor, if it has any."""
    if not is_dtensor(tensor):
        return lambda local: local
    kind: Any = type(tensor)
    spec = tensor._spec  # type: ignore[attr-defined]
    return lambda local: kind(local, spec, requires_grad=False)
