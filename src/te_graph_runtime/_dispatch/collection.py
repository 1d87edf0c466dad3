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
_is_due = False


def before_each(holder: Holder) -> None:
    _holders.add(holder)
    if _on_collection not in gc.callbacks:
        gc.callbacks.append(_on_collection)


def catch_up() -> None:
    """Do what is left of a collection that came during a live call. None may be running."""
    global _is_due
    if _is_due and _holders and not cuda.is_capturing():
        with threads.if_idle() as is_idle:  # A collection may begin in the middle of our own code.
            _is_due = not is_idle
            for holder in list(_holders) if is_idle else ():
                holder.forget_the_dropped()


@modes.never_compiled
def _on_collection(phase: str, details: Mapping[str, int]) -> None:
    global _is_due
    if phase == "stop" and details["generation"] == 2:
        _is_due = True
        if not running:  # Any call from here would end a tape's segment by chance.
            catch_up()
