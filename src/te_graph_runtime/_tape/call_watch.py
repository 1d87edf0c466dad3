"""Hear of each call that one thread's Python makes, just before it is made.

From Python 3.12 the events come from ``sys.monitoring``. Before that they come from a trace of
single instructions, which is several times slower.
"""

from __future__ import annotations

import enum
import functools
import sys
import threading
import weakref
from collections.abc import Callable
from types import CodeType, FrameType, FunctionType
from typing import Any, Protocol

from torch import Tensor

from .._compat import frames, fsdp2, modes, torch_functions, trace_events
from .._tracing import opcodes
from ..errors import PACKAGE
from .callables import getters, harmless, harmless_classes, key_of

#: The id that Python sets aside for optimizers.
TOOL = 5
_QUIET = tuple(f"{PACKAGE}.{each}" for each in ("_tape", "_compat", "_core", "_tracing", "_steps"))
#: Its functions stand in for torch's, so their calls are watched like anyone's.
_WRAPPERS = f"{PACKAGE}._compat.exports"
_monitoring: Any = getattr(sys, "monitoring", None)
_get_ident = threading.get_ident


class Caller(enum.Enum):
    """What a Python function is to the tape."""

    #: Its calls need no look.
    QUIET = enum.auto()
    ORDINARY = enum.auto()
    #: It may look at what a module's call that is pending would have left.
    SHARDING = enum.auto()
    #: It must run without the tape: it is this library's, an optimizer's step, or enters a mode.
    OURS = enum.auto()
    OPTIMIZER = enum.auto()
    MODE = enum.auto()


class Listener(Protocol):
    #: Whether it wants every call, and not only those that may not be harmless.
    wants_all: bool

    def on_call(self, frame: FrameType, caller: Caller, function: Any, first: Any) -> None:
        """`first` is the first argument, or for a method its object."""

    def on_other_thread(self, first: Any) -> None:
        """Another thread is about to make a call."""


#: By the key of a code object, for as long as that lives.
_callers: dict[int, Caller] = {}
_calls: dict[int, dict[int, opcodes.Step]] = {}
_watchers: dict[int, weakref.ref[CodeType]] = {}


def make_quiet(function: Callable[..., Any]) -> None:
    """Say that one of this library's functions knows of the tape."""
    _callers[key_of(function.__code__)] = Caller.QUIET


def _caller_of(frame: FrameType) -> Caller:
    code, home = frame.f_code, str(frame.f_globals.get("__name__"))
    if home.startswith(PACKAGE) and home != _WRAPPERS:
        caller = Caller.QUIET if home.startswith(_QUIET) else Caller.OURS
    elif torch_functions.only_dispatches(code, home):
        caller = Caller.QUIET
    elif torch_functions.is_an_optimizers_step(code, home):
        caller = Caller.OPTIMIZER
    elif torch_functions.changes_the_modes(code, home):
        caller = Caller.MODE
    elif home.startswith(fsdp2.HOMES):
        caller = Caller.SHARDING
    else:
        caller = Caller.ORDINARY
    _callers[key_of(code)] = caller
    _watchers[key_of(code)] = weakref.ref(code, functools.partial(_forget, key_of(code)))
    return caller


def _forget(key: int, _: object) -> None:
    for table in (_callers, _calls, _watchers):
        table.pop(key, None)


class CallWatch:
    """Only one may be on at a time in a process. Frames that are running already are left out."""

    def __init__(self, listener: Listener) -> None:
        self._listener, self._thread = listener, 0
        self._is_monitoring = False
        self._outer_trace: Any = None
        self._on_event = self._monitoring_callback()

    @staticmethod
    def is_possible() -> bool:
        return frames.ARE_READABLE

    def start(self) -> None:
        self._thread = _get_ident()
        if _monitoring is not None and _monitoring.get_tool(TOOL) is None:
            _monitoring.use_tool_id(TOOL, __name__)
        self._is_monitoring = _monitoring is not None and _monitoring.get_tool(TOOL) == __name__
        self.resume()
        if self._is_monitoring:
            _monitoring.set_events(TOOL, _monitoring.events.CALL)

    def stop(self) -> None:
        self.pause()
        if self._is_monitoring:
            _monitoring.register_callback(TOOL, _monitoring.events.CALL, None)
            _monitoring.set_events(TOOL, 0)

    def resume(self) -> None:
        if self._is_monitoring:
            _monitoring.register_callback(TOOL, _monitoring.events.CALL, self._on_event)
        else:
            self._outer_trace = sys.gettrace()
            trace_events.allow_instructions()
            sys.settrace(self._on_frame)

    def pause(self) -> None:
        if self._is_monitoring:
            callback = self._on_event_in_a_pause if threading.active_count() > 1 else None
            _monitoring.register_callback(TOOL, _monitoring.events.CALL, callback)
        elif sys.gettrace() == self._on_frame:
            sys.settrace(self._outer_trace)

    def _monitoring_callback(self) -> Callable[..., Any]:
        listener, ordinary, quiet = self._listener, Caller.ORDINARY, Caller.QUIET

        @modes.never_compiled
        def on_event(code: CodeType, offset: int, function: Any, first: Any) -> Any:
            caller = _callers.get(key_of(code)) or _caller_of(sys._getframe(1))
            if caller is quiet:
                return _monitoring.DISABLE
            if _get_ident() != self._thread:
                listener.on_other_thread(first)
            elif (
                listener.wants_all
                or caller is not ordinary
                or not (
                    (kind := type(function)) is FunctionType
                    or function is isinstance  # These come most often.
                    or function is type
                    or key_of(function) in harmless
                    or key_of(kind) in harmless_classes
                    or (key_of(function) in getters and not isinstance(first, Tensor))
                )
            ):
                listener.on_call(sys._getframe(1), caller, function, first)
            return None

        return on_event

    @modes.never_compiled
    def _on_event_in_a_pause(self, code: CodeType, offset: int, function: Any, first: Any) -> None:
        if _get_ident() != self._thread:
            self._listener.on_other_thread(first)

    @modes.never_compiled
    def _on_frame(self, frame: FrameType, event: str, argument: Any) -> Any:
        if (_callers.get(key_of(frame.f_code)) or _caller_of(frame)) is Caller.QUIET:
            return None
        if key_of(frame.f_code) not in _calls:
            steps = opcodes.steps_of(frame.f_code).items()
            _calls[key_of(frame.f_code)] = {at: s for at, s in steps if s.method.startswith("call")}
        frame.f_trace_lines, frame.f_trace_opcodes = False, bool(_calls[key_of(frame.f_code)])
        return self._on_instruction

    @modes.never_compiled
    def _on_instruction(self, frame: FrameType, event: str, argument: Any) -> Any:
        step = _calls[key_of(frame.f_code)].get(frame.f_lasti) if event == "opcode" else None
        if step is not None:
            function, first = opcodes.callable_at(step, frames.first_slot(frame))
            if self._listener.wants_all or not (
                _callers[key_of(frame.f_code)] is Caller.ORDINARY
                and (
                    key_of(function) in harmless
                    or key_of(type(function)) in harmless_classes
                    or (key_of(function) in getters and not isinstance(first, Tensor))
                )
            ):
                self._listener.on_call(frame, _callers[key_of(frame.f_code)], function, first)
        return frame.f_trace
