"""Whether the tape sees the calls of its thread: its place among the modes, and its watch."""

from __future__ import annotations

import contextlib
import threading
from collections.abc import Iterator
from types import FrameType
from typing import Any

from .._compat import torch_functions
from .._compat.subscripts import Subscripts
from .._compat.torch_functions import count_modes, pop_mode, push_mode
from .call_watch import CallWatch

_get_ident = threading.get_ident


class Gate:
    """It is *open* while the program's own Python runs under the tape."""

    def __init__(self, mode: Any, watch: CallWatch, subscripts: Subscripts) -> None:
        self._mode, self.watch, self.subscripts = mode, watch, subscripts
        #: The thread of the present run, or 0.
        self.thread = 0
        #: Whether the tape's own code is running, or a call that it makes.
        self.is_busy = False
        #: While it is shut for some code: the frames whose next call will show that to be over.
        self.callers: set[FrameType] | None = None
        #: The modes that were there when the present run began.
        self._outer: list[Any] = []
        self.inside, self.aside = _Inside(self), _Aside(self)

    def is_open(self) -> bool:
        return not self.is_busy and self.callers is None and self.thread == _get_ident()

    def start(self) -> None:
        self.thread, self.callers = _get_ident(), None
        self._outer = list(map(torch_functions.mode_at, range(count_modes())))
        self._insert()
        self.watch.start()

    def stop(self) -> None:
        self.watch.stop()
        self.subscripts.remove()
        self._remove()
        self.thread, self.callers = 0, None

    def shut_until(self, frame: FrameType | None) -> bool:
        """Shut it until this frame or one of its callers makes a call. Say whether it was open."""
        if not self._remove():
            return False
        self.callers = set()
        self.subscripts.remove()
        while frame is not None:
            self.callers.add(frame)
            frame = frame.f_back
        return True

    def reopen(self) -> None:
        self.callers = None
        self._insert()

    @contextlib.contextmanager
    def apart(self) -> Iterator[None]:
        """Shut it for a block that the program's own modes are to see."""
        was_there, self.is_busy = self._remove(), True
        try:
            with self.aside, self.as_torch_is():
                yield
        finally:
            self.is_busy = False
            if was_there:
                self._insert()

    @contextlib.contextmanager
    def as_torch_is(self) -> Iterator[None]:
        """Leave the class of tensors alone for a block that may trace or compile."""
        was_installed = self.subscripts.is_installed
        self.subscripts.remove()
        try:
            yield
        finally:
            if was_installed:
                self.subscripts.install()

    @contextlib.contextmanager
    def reentered(self) -> Iterator[None]:
        """Open it for a block inside the mode's own handler."""
        self.is_busy = False
        self._insert()
        try:
            yield
        finally:
            self._remove()
            self.is_busy, self.callers = True, None

    def lift(self) -> list[Any]:
        """Take the mode off the stack with all above it, and return those, the top one first."""
        count = count_modes()
        if count == 1 and torch_functions.mode_at(0) is self._mode:
            return [pop_mode()]
        at = [i for i in range(count) if torch_functions.mode_at(i) is self._mode]
        return [pop_mode() for _ in range(count - at[0])] if at else []

    def _remove(self) -> bool:
        lifted = self.lift()
        for mode in lifted[-2::-1]:
            push_mode(mode)
        return bool(lifted)

    def _insert(self) -> None:
        """It lies below the program's own modes, and so sees calls as they leave those."""
        above = []
        while (count := count_modes()) and not torch_functions.is_at_the_bottom(
            torch_functions.mode_at(count - 1), self._outer
        ):
            above.append(pop_mode())
        for mode in (self._mode, *reversed(above)):
            push_mode(mode)


class _Inside:
    """A context for the tape's own code where the mode has not been what called it. It gives the
    modes that it has lifted."""

    def __init__(self, gate: Gate) -> None:
        self._gate, self._lifted = gate, list[Any]()

    def __enter__(self) -> list[Any]:
        self._gate.is_busy, self._lifted = True, self._gate.lift()
        return self._lifted

    def __exit__(self, *error: object) -> None:
        while self._lifted:
            push_mode(self._lifted.pop())
        self._gate.is_busy = False


class _Aside:
    """Inside that, a context for work that is not worth watching."""

    def __init__(self, gate: Gate) -> None:
        self._watch = gate.watch

    def __enter__(self) -> None:
        self._watch.pause()

    def __exit__(self, *error: object) -> None:
        self._watch.resume()
