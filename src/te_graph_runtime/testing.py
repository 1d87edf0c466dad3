"""Test distributed code on one machine, with real NCCL ranks that share one GPU."""

from __future__ import annotations

import os
import pickle
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist

__all__ = ["run_on_ranks"]

# NCCL refuses two ranks on one GPU, unless each claims a host of its own and they use sockets.
_OVER_SOCKETS = {"NCCL_SOCKET_IFNAME": "lo", "NCCL_NET": "Socket", "NCCL_IB_DISABLE": "1"}


def run_on_ranks(
    function: Callable[..., Any], *args: Any, world_size: int = 2, timeout: float = 300
) -> list[Any]:
    """Call a function in several new processes that form a process group.

    With a GPU, the ranks all use the first one and talk through NCCL over the loopback interface.
    Such a run shows wrong results and hangs, but says nothing about speed. Without a GPU, the
    ranks use gloo. The group is destroyed after the function returns, unless the function has done
    that. If a rank fails, the others are stopped, and its traceback is raised here.

    Parameters
    ----------
    function
        A function at the top level of a module. If that is your script, call `run_on_ranks` under
        ``if __name__ == "__main__":``.
    *args
        Its arguments, which must be picklable.
    world_size
        The number of ranks.
    timeout
        The seconds after which all ranks are killed and ``TimeoutError`` is raised.

    Returns
    -------
    list
        What the function returned on each rank.
    """
    if world_size < 1:
        raise ValueError(f"world_size must be at least 1, not {world_size}.")
    deadline = time.monotonic() + timeout
    with tempfile.TemporaryDirectory() as folder:
        details = world_size, Path(folder), function, args
        ranks = torch.multiprocessing.spawn(_run, details, world_size, join=False)  # type: ignore[attr-defined,no-untyped-call]
        try:
            while not ranks.join(max(deadline - time.monotonic(), 0), grace_period=1):
                if time.monotonic() > deadline:
                    alive = [rank for rank, each in enumerate(ranks.processes) if each.is_alive()]
                    raise TimeoutError(f"Ranks {alive} had not exited after {timeout} s.")
        finally:
            for process in ranks.processes:
                process.kill()
                process.join()
        return [pickle.loads(Path(folder, str(rank)).read_bytes()) for rank in range(world_size)]


def _run(rank: int, world_size: int, folder: Path, function: Any, args: Any) -> None:
    os.environ.update(_OVER_SOCKETS, NCCL_HOSTID=f"rank{rank}", GLOO_SOCKET_IFNAME="lo")
    if has_gpu := torch.cuda.is_available():
        torch.cuda.set_device(0)
    store = (folder / "store").as_uri()
    dist.init_process_group("nccl" if has_gpu else "gloo", store, rank=rank, world_size=world_size)
    (folder / str(rank)).write_bytes(pickle.dumps(function(*args)))
    if dist.is_initialized():
        dist.destroy_process_group()
