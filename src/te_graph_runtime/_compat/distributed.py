"""What the runtime needs of torch.distributed's insides."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Iterator, Mapping
from types import FrameType
from typing import Any

import torch
import torch.distributed as dist

from . import cuda

#: The classes of the backends whose collectives are nothing but work on a stream.
CAPTURABLE_BACKENDS = {"ProcessGroupNCCL", "FakeProcessGroup"}
#: The namespaces of torch's own collectives, and those among them for which the host waits.
OPERATORS = "c10d::", "_c10d_functional", "_dtensor::"
#: In torch 2.8 it names a group, but only to allocate.
LOCAL = "fsdp::all_gather_copy_in"
BLOCKING = "c10d::barrier", "c10d::monitored_barrier_", "c10d::recv_any_source_"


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


def group_among(arguments: Mapping[str, Any]) -> Any:
    """Return the process group of an operator's call, given its arguments by name, or None."""
    group = arguments.get("process_group", arguments.get("group_name"))
    if isinstance(group, str):
        return dist.distributed_c10d._resolve_process_group(group)  # type: ignore[arg-type,attr-defined]
    return dist.ProcessGroup.unbox(group) if isinstance(group, torch.ScriptObject) else group


def backend_of(group: Any) -> Any:
    """Return what serves a group's tensors on the device, or None."""
    with contextlib.suppress(RuntimeError):
        return group._get_backend(torch.device(cuda.TYPE))
    return None


def is_nccls(group: Any) -> bool:
    return type(backend_of(group)).__name__ == "ProcessGroupNCCL"


def watchdog_signal(group: Any) -> Callable[[], object]:
    """Return a function that has torch's watchdog wait for all that is on the current stream.

    It is an empty all-reduce. NCCL discards that, so the other ranks need not join in.
    """
    return functools.partial(backend_of(group).allreduce, [torch.empty(0, device=cuda.TYPE)])


def has_failed(group: Any) -> bool:
    """Say whether the watchdog of an NCCL group has met an error or a timeout."""
    return bool(backend_of(group).get_error().name != "SUCCESS")


def before_shutdown(callback: Callable[[Any], None]) -> None:
    """Have each process group passed to `callback` before it is destroyed or aborted, however the
    caller imported ``destroy_process_group``."""

    def announced(end: Callable[[Any], None]) -> Callable[[Any], None]:
        @functools.wraps(end)
        def method(group: Any) -> None:
            callback(group)
            end(group)

        return method

    for name in ("shutdown", "abort"):
        setattr(dist.ProcessGroup, name, announced(getattr(dist.ProcessGroup, name)))


def is_sync_batch_norm(frame: FrameType) -> bool:
    """Say whether this is the forward of SyncBatchNorm, which waits only outside a capture."""
    code = frame.f_code
    is_there = frame.f_globals.get("__name__") == "torch.nn.modules._functions"
    return is_there and "batch_norm_gather_stats_with_counts" in code.co_names
