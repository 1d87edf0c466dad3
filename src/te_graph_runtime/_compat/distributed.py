"""What the runtime needs of torch.distributed's insides."""

from __future__ import annotations

import contextlib
import functools
import sys
from collections.abc import Callable, Iterator
from typing import Any

import torch.distributed as dist
from torch import Tensor


def is_initialized() -> bool:
    return dist.is_available() and dist.is_initialized()


@contextlib.contextmanager
def noting_groups(used: set[Any]) -> Iterator[None]:
    """Add to `used` the process groups on which the block, compiled or not, runs a collective."""
    before = _collective_counts()
    yield
    used.update(group for group, count in _collective_counts().items() - before.items() if count)


def _collective_counts() -> dict[Any, int]:
    counts = {}
    for group in list(dist.distributed_c10d._world.pg_map) if is_initialized() else ():
        with contextlib.suppress(RuntimeError):  # Not every backend counts.
            counts[group] = group._get_sequence_number_for_group()  # type: ignore[attr-defined]
    return counts


def store_of(group: Any) -> Any:
    return dist.distributed_c10d._get_process_group_store(group)


def before_shutdown(callback: Callable[[Any], None]) -> None:
    """Have each process group passed to `callback` before it is destroyed, however the caller
    imported ``destroy_process_group``."""
    shutdown = dist.ProcessGroup.shutdown

    @functools.wraps(shutdown)
    def announced(group: Any) -> None:
        callback(group)
        shutdown(group)

    dist.ProcessGroup.shutdown = announced  # type: ignore[method-assign,assignment]


def local_shard(tensor: Tensor) -> Tensor:
    """Return the very tensor that holds a DTensor's data on this rank, or any other as it is."""
    return getattr(tensor, "_local_tensor", tensor)


def completed(tensor: Tensor) -> Tensor:
    """Wait on the stream for the collective that fills a tensor, if one does. torch leaves that
    to the tensor's first use, but a capture must join NCCL's stream before it ends."""
    collectives = sys.modules.get("torch.distributed._functional_collectives")
    if collectives and isinstance(local := local_shard(tensor), collectives.AsyncCollectiveTensor):
        local.trigger_wait()
        if local is tensor:
            return local.elem  # type: ignore[attr-defined,no-any-return]
    return tensor
