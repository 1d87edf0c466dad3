"""Keep ranks in step when a graph holds a collective, and let their process groups end.

NCCL asks that a collective be captured on all ranks or on none. What makes the two differ is that a
captured one registers its buffers with its peers. Without registration a rank may fall back alone.
With it, ranks that fall back first meet in the group's store, so that one alone gets an error.
"""

from __future__ import annotations

import atexit
import datetime
import functools
import gc
import os
import weakref
from collections.abc import Collection, MutableMapping
from typing import Any, Protocol

import torch
import torch.distributed as dist

from .._compat import distributed
from ..errors import PACKAGE

#: How long a rank that falls back waits for the others to do the same.
PATIENCE = datetime.timedelta(minutes=2)
ALONE = (
    "The other ranks did not fall back with it, and NCCL cannot mix a captured collective with an"
    " eager one unless you start it with NCCL_GRAPH_REGISTER=0"
)


class Resettable(Protocol):
    def reset(self) -> None:
        """Destroy the graphs."""


_holders: MutableMapping[Resettable, Collection[Any]] = weakref.WeakKeyDictionary()


def reset_with(groups: Collection[Any], holder: Resettable) -> None:
    """Reset `holder` before one of these groups ends, or any if there are none, and at exit.

    NCCL waits for every graph that has captured a communicator before it lets that go.
    """
    _listen()
    _holders[holder] = groups


def all_fall_back(groups: Collection[Any], call: str) -> bool:
    """Say whether the collectives of a `call`, named alike on every rank, may run eagerly."""
    if os.environ.get("NCCL_GRAPH_MIXING_SUPPORT") == "0":
        torch.cuda.synchronize()  # No graph may then be in flight beside an eager collective.
    key = f"{PACKAGE}/{call}"
    meetings = []
    for group in (group for group in groups if group.size() > 1 and _may_register(group)):
        store = distributed.store_of(group)
        number, place = divmod(store.add(key, 1) - 1, group.size())
        if place == group.size() - 1:
            store.delete_key(f"{key}/{number - 1}")
            store.set(f"{key}/{number}", "")
        meetings.append((store, f"{key}/{number}"))
    try:
        for store, complete in meetings:
            store.wait([complete], PATIENCE)
    except RuntimeError:
        return False
    return True


def _may_register(group: Any) -> bool:
    variables = os.environ
    has_no_peers = "NCCL_HOSTID" in variables or variables.get("NCCL_P2P_DISABLE") == "1"
    uses_only_sockets = has_no_peers and variables.get("NCCL_NET") == "Socket"
    is_off = uses_only_sockets or variables.get("NCCL_GRAPH_REGISTER") == "0"
    return "nccl" in dist.get_backend(group) and not is_off


@functools.cache
def _listen() -> None:
    distributed.before_shutdown(_release)
    atexit.register(_release, None)


def _release(group: Any) -> None:
    ending = [each for each, its in _holders.items() if not its or group is None or group in its]
    for holder in ending:
        del _holders[holder]
        holder.reset()
    if ending:
        gc.collect()  # The graphs of a capture that failed.
