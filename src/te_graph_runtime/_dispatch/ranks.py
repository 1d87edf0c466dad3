"""Keep ranks in step when a graph holds a collective, and let their process groups end.

NCCL asks that a collective be captured on all ranks or on none. What makes the two differ is that a
captured one registers its buffers with its peers. Without registration, ranks may *mix* replays and
eager calls. Steps rely on that, and turn registration off. See Note [Collectives]. With it, layers
that fall back first meet in the group's store, so that one alone gets an error.
"""

from __future__ import annotations

import atexit
import contextlib
import datetime
import functools
import gc
import os
import threading
import time
import weakref
from collections.abc import Collection, MutableMapping
from typing import Any, Protocol

import torch

from .._compat import distributed
from ..errors import PACKAGE, Cause, Mismatch

#: How long a rank that falls back waits for the others to do the same.
PATIENCE = datetime.timedelta(minutes=2)
ALONE = (
    "The other ranks did not fall back with it, and NCCL cannot mix a captured collective with an"
    " eager one unless you start it with NCCL_GRAPH_REGISTER=0"
)
#: In seconds: how often to look whether a process group has failed.
LOOK_EVERY = 0.5
_REGISTER, _MIXING = "NCCL_GRAPH_REGISTER", "NCCL_GRAPH_MIXING_SUPPORT"


class Resettable(Protocol):
    def reset(self) -> None:
        """Destroy the graphs."""


class Abandonable(Resettable, Protocol):
    def abandon(self) -> None:
        """Destroy them at once, whatever other threads are doing."""


#: Those of steps.
_watched: weakref.WeakSet[Abandonable] = weakref.WeakSet()
_holders: MutableMapping[Resettable, Collection[Any]] = weakref.WeakKeyDictionary()


def reset_with(groups: Collection[Any], holder: Resettable) -> None:
    """Reset `holder` before one of these groups ends, or any if there are none, and at exit.

    NCCL waits for every graph that has captured a communicator before it lets that go.
    """
    _listen()
    _holders[holder] = groups


def free_with(groups: Collection[Any], holder: Abandonable) -> None:
    """Do the same for one more graph of a step, and also if one of the groups fails."""
    reset_with({*_holders.get(holder, ()), *groups}, holder)
    if any(distributed.is_nccls(group) and group.size() > 1 for group in groups):
        _watched.add(holder)
        _watch_for_failures()


def allow_mixing() -> None:
    """Turn registration off, unless NCCL may have read that setting. It does so when it first
    captures a collective. All ranks must call this at the same point."""
    has_captured = _listen.cache_info().currsize or torch.cuda.graphs.graph.default_capture_stream
    has_read = has_captured or os.environ.get("NCCL_LOCAL_REGISTER") == "0"
    if not (has_read and distributed.is_initialized()):
        os.environ.setdefault(_REGISTER, "0")


def obstacle_to_mixing(groups: Collection[Any]) -> Mismatch | None:
    """Say why a rank could not replay collectives in these groups while another is eager."""
    if any(map(_may_register, groups)):
        needed = f"{_REGISTER}=0"
    elif os.environ.get(_MIXING) == "0" and any(map(distributed.is_nccls, groups)):
        needed = f"{_MIXING}=1"
    else:
        return None
    return Mismatch(Cause.COLLECTIVE, f"its collectives replay only in a job started with {needed}")


def all_fall_back(groups: Collection[Any], call: str) -> bool:
    """Say whether the collectives of a `call`, named alike on every rank, may run eagerly."""
    if os.environ.get(_MIXING) == "0":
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
    is_off = uses_only_sockets or variables.get(_REGISTER) == "0"
    return distributed.is_nccls(group) and not is_off


@functools.cache
def _listen() -> None:
    distributed.before_shutdown(_release)
    atexit.register(_release, None)


@functools.cache
def _watch_for_failures() -> None:
    """The watchdog may abort a communicator before it ends the process, and that too waits for
    the graphs. The program's own thread may be stuck behind it."""

    def watch() -> None:
        while True:
            time.sleep(LOOK_EVERY)
            _abandon_the_failed()

    threading.Thread(target=watch, name=f"{PACKAGE} watchdog", daemon=True).start()


def _abandon_the_failed() -> None:
    with contextlib.suppress(RuntimeError):  # The program's thread is changing these sets.
        for holder in list(_watched):
            groups = filter(distributed.is_nccls, _holders.get(holder, ()))
            if any(map(distributed.has_failed, groups)):
                holder.abandon()
                _watched.discard(holder)


def _release(group: Any) -> None:
    ending = [each for each, its in _holders.items() if not its or group is None or group in its]
    for holder in ending:
        del _holders[holder]
        holder.reset()
    if ending:
        gc.collect()  # The graphs of a capture that failed.
