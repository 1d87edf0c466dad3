"""Take turns with other threads.

Note [Threads]
~~~~~~~~~~~~~~
Graphs share static buffers, pools and cuBLAS workspaces, so one `lock` covers the choice of a graph
and its replay, and every capture. Eager calls run outside it, and overlap as they would without us.

A capture also borrows what belongs to the whole process: it draws from the generators and rewinds
them, and it stands in for parameters. Before torch 2.12 it even makes other threads' draws raise.
So it runs `exclusively`: every other thread waits at its next call in the program's own code.

Neither kind of wait may become a deadlock. A thread that cannot get the lock runs its call eagerly.
If the capture itself waits, perhaps for a paused thread, the others go on for a moment, and a
generator that moves meanwhile is not rewound.
"""

from __future__ import annotations

import contextlib
import functools
import sys
import threading
import time
from collections.abc import Callable, Hashable, Iterator
from types import FrameType
from typing import Any

import torch

from .._compat import modes, te, thread_events
from ..errors import PACKAGE

#: In seconds: how long a call waits for the lock if it can run eagerly instead, and if it cannot.
PATIENCE, LONG_PATIENCE = 5.0, 120.0
#: In seconds: how often paused threads look whether the pause's owner waits, and after how long
#: they get every other such slice of time in any case.
SLICE, LONGEST_PAUSE = 0.1, 20.0
#: In seconds: how long to wait for a compiled function that another thread is in the middle of.
LONGEST_CALL = 1.0
#: Their threads do work that we may wait for, and their code holds locks.
_NEVER_PAUSED = {*sys.stdlib_module_names, PACKAGE, "torch", "triton"}

lock = threading.RLock()
has_the_lock: Callable[[], bool] = lock._is_owned  # type: ignore[attr-defined]
#: By thread, where it was when it last outlasted `LONGEST_CALL`.
_endless: dict[int, Hashable] = {}


#: While this is not empty, a step is being watched or captured, and all its Python must run.
bypassing: list[None] = []


@contextlib.contextmanager
def bypassed() -> Iterator[None]:
    bypassing.append(None)
    try:
        yield
    finally:
        bypassing.pop()


def wait_for_turn() -> bool:
    """Try for the lock, unless its holder is capturing, and may be waiting for this very call."""
    return not (bypassing or te.is_capturing()) and lock.acquire(True, PATIENCE)


class Unlocked(functools.partial[Any]):
    """An eager call, which whoever holds the lock is to make after releasing it."""


@contextlib.contextmanager
def locked() -> Iterator[None]:
    """Hold the lock around code that may run a backward, which must then stay on this thread."""
    is_held = lock.acquire(timeout=LONG_PATIENCE)
    try:
        with torch.autograd.set_multithreading_enabled(False):
            yield
    finally:
        if is_held:
            lock.release()


@contextlib.contextmanager
def if_idle() -> Iterator[bool]:
    """Hold the lock if no thread has it, this one included, and say whether that is so."""
    is_held = not has_the_lock() and lock.acquire(False)
    try:
        yield is_held
    finally:
        if is_held:
            lock.release()


@contextlib.contextmanager
def exclusively() -> Iterator[None]:
    """Hold the lock and pause the other threads. See Note [Threads]."""
    with locked():
        if Pause.current is not None or len(sys._current_frames()) == 1:
            yield
            return
        Pause.current = pause = Pause()
        try:
            with thread_events.before_calls(_may_pause, pause.wait):
                wait_for_running_calls()
                yield
        finally:
            Pause.current = None
            pause.ended.set()


class Pause:
    """The time for which one thread, its owner, has the others wait."""

    current: Pause | None = None

    def __init__(self) -> None:
        self._owner, self.ended = threading.get_ident(), threading.Event()
        self._clock = time.pthread_getcpuclockid(self._owner)
        self._deadline, self._open_until = time.monotonic() + LONGEST_PAUSE, 0.0
        #: For each watched value, what it was when the others were let go, until they stop again.
        self._before: dict[Callable[[], Any], Any] = {}
        self._watched: list[Callable[[], Any]] = []
        self._changed: set[Callable[[], Any]] = set()

    def watch(self, read: Callable[[], Any]) -> Callable[[], bool]:
        """Return a function that says whether another thread may since have changed a value."""
        self._watched.append(read)
        if time.monotonic() < self._open_until:
            self._before[read] = read()
        return lambda: read in self._changed or self._has_changed(read)

    @modes.never_compiled
    def wait(self) -> None:
        if threading.get_ident() == self._owner:
            return
        while time.monotonic() >= self._open_until and not self.ended.is_set():
            self._changed.update(filter(self._has_changed, list(self._before)))
            self._before, worked = {}, self._owners_seconds()
            if self.ended.wait(SLICE):
                return
            if self._owners_seconds() - worked < SLICE / 20 or time.monotonic() > self._deadline:
                self._before = {read: read() for read in list(self._watched)} | self._before
                self._open_until = time.monotonic() + SLICE

    def _has_changed(self, read: Callable[[], Any]) -> bool:
        return read in (before := self._before) and before[read] != read()

    def _owners_seconds(self) -> float:
        with contextlib.suppress(OSError):  # It may have just ended.
            return time.clock_gettime(self._clock)
        return 0.0


def wait_for_running_calls() -> bool:
    """Let other threads finish the operators that they are in. Say whether there could be any."""
    deadline, first = time.monotonic() + LONGEST_CALL, _places()
    waiting = {each: place for each, place in first.items() if _endless.get(each) != place}
    while waiting and time.monotonic() < deadline:
        time.sleep(1e-4)  # One that only lacks the interpreter's lock gets it now.
        now = _places()
        waiting = {
            each: place
            for each, place in waiting.items()
            if now.get(each) == place and thread_events.is_running(each)
        }
    _endless.update(waiting)
    return bool(first)


def _places() -> dict[int, Hashable]:
    """Return where each other thread is, if the program's own code is on its stack."""
    places: dict[int, Hashable] = {}
    tops = sys._current_frames()
    del tops[threading.get_ident()]  # A frame that refers to itself keeps all its callers.
    for thread, top in tops.items():
        frame: FrameType | None = top
        while frame is not None and not _may_pause(frame):
            frame = frame.f_back
        if frame is not None:
            places[thread] = id(frame.f_code), frame.f_lasti
    return places


@modes.never_compiled
def _may_pause(frame: FrameType) -> bool:
    name = frame.f_globals.get("__name__") or ""
    return name.partition(".")[0] not in _NEVER_PAUSED or name.startswith("torch.nn.")
