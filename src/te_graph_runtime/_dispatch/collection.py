"""Have a full garbage collection free the models that only a step still holds, as in eager."""

from __future__ import annotations

import gc
import weakref
from collections.abc import Mapping
from typing import Protocol

from .._compat import cuda, modes
from .._core import threads
from .._tape.tape import running


class Holder(Protocol):
    def forget_the_dropped(self) -> None:
        """Let go of what nothing else refers to."""


_holders: weakref.WeakSet[Holder] = weakref.WeakSet()


def before_each(holder: Holder) -> None:
    _holders.add(holder)
    if _on_collection not in gc.callbacks:
        gc.callbacks.append(_on_collection)


@modes.never_compiled
def _on_collection(phase: str, details: Mapping[str, int]) -> None:
    if phase != "stop" or details["generation"] < 2:
        return
    # A call from here would end a tape's segment by chance. None is pending in a ``gc.collect()``.
    is_in_a_segment = running and running[0].recorder.pending.entry.depth
    if not is_in_a_segment and _holders and not cuda.is_capturing():
        with threads.if_idle() as is_idle:  # A collection may begin in the middle of our own code.
            for holder in list(_holders) if is_idle else ():
                holder.forget_the_dropped()
