"""Send one thread's calls, and chosen instructions of chosen frames, to a trace function.

The functions have the form that ``sys.settrace`` asks for. From Python 3.12 that slows all code
down, so the events then come from ``sys.monitoring``, which can leave out those that nobody wants.
"""

from __future__ import annotations

import contextlib
import sys
from collections.abc import Callable, Collection, Iterator
from threading import get_ident
from types import CodeType, FrameType
from typing import Any

from . import modes

Tracer = Callable[[FrameType, str, Any], Any]

#: Python has set no purpose for these ids of ``sys.monitoring``.
FREE_TOOLS = 4, 3
_monitoring: Any = getattr(sys, "monitoring", None)
_caller = sys._getframe

#: By thread: the function for its calls, and one that says which code is never worth an event.
_receivers: dict[int, tuple[Tracer | None, Callable[[CodeType], bool]]] = {}
#: By the id of each code object that has events of its own: it, and the offsets that are wanted.
_followed: dict[int, tuple[CodeType, Collection[int]]] = {}
_tool: int | None = None


@contextlib.contextmanager
def sent_to(
    on_call: Tracer | None, is_ignored: Callable[[CodeType], bool] = lambda code: False
) -> Iterator[Callable[[], bool]]:
    """Yield a function that says whether no other tracer has come in between."""
    outer, thread = sys.gettrace(), get_ident()
    with contextlib.nullcontext() if _receivers else _listening():
        earlier, _receivers[thread] = _receivers.get(thread), (on_call, is_ignored)
        own = on_call if _tool is None else None
        if own is not None:
            allow_instructions()
        sys.settrace(own)
        try:
            yield lambda: sys.gettrace() is own
        finally:
            sys.settrace(outer)
            if earlier is None:
                del _receivers[thread]
            else:
                _receivers[thread] = earlier


def allow_instructions() -> None:
    """Python 3.12 looks for this when tracing begins."""
    _caller().f_trace_opcodes = True


def follow(frame: FrameType, tracer: Tracer, offsets: Collection[int] | None) -> Tracer:
    """Have `tracer` get a frame's exceptions, its return, and at least these instructions. Those
    must be the same for all frames of one code object that want any."""
    frame.f_trace_lines, frame.f_trace = False, tracer
    if _tool is None:
        frame.f_trace_opcodes = offsets is not None
    elif (known := _followed.get(id(code := frame.f_code))) is None or (offsets and not known[1]):
        _followed[id(code)], events = (code, offsets or ()), _monitoring.events
        wanted = events.PY_RETURN | events.PY_YIELD | events.INSTRUCTION * bool(offsets)
        _monitoring.set_local_events(_tool, code, wanted)
    return tracer


@contextlib.contextmanager
def _listening() -> Iterator[None]:
    global _tool
    free = (each for each in FREE_TOOLS if _monitoring and _monitoring.get_tool(each) is None)
    if (tool := next(free, None)) is None:
        yield
        return
    _monitoring.use_tool_id(_tool := tool, __name__)
    events = _monitoring.events
    starts = events.PY_START, events.PY_RESUME, events.PY_THROW
    callbacks: dict[int, Any] = dict.fromkeys(starts, _on_start)
    callbacks |= dict.fromkeys((events.PY_RETURN, events.PY_YIELD, events.PY_UNWIND), _on_return)
    callbacks |= {events.INSTRUCTION: _on_instruction, events.RAISE: _on_raise}
    for event, callback in callbacks.items():
        _monitoring.register_callback(tool, event, callback)
    _monitoring.set_events(tool, sum(starts) | events.PY_UNWIND | events.RAISE)
    try:
        yield
    finally:
        _monitoring.set_events(tool, 0)
        while _followed:
            _monitoring.set_local_events(tool, _followed.popitem()[1][0], 0)
        _monitoring.free_tool_id(tool)
        _tool = None


@modes.never_compiled
def _on_start(code: CodeType, offset: int, *thrown: Any) -> Any:
    if (receiver := _receivers.get(get_ident())) is not None and receiver[0] is not None:
        if receiver[0](_caller(1), "call", None) is None and not thrown and receiver[1](code):
            return _monitoring.DISABLE
    return None


@modes.never_compiled
def _on_instruction(code: CodeType, offset: int) -> Any:
    if (known := _followed.get(id(code))) is None or offset not in known[1]:
        return _monitoring.DISABLE
    if (tracer := (frame := _caller(1)).f_trace) is not None and get_ident() in _receivers:
        if (following := tracer(frame, "opcode", None)) is not tracer:
            frame.f_trace = following
    return None


def _on_event(event: str) -> Callable[..., None]:
    @modes.never_compiled
    def callback(*_: Any) -> None:
        if (tracer := (frame := _caller(1)).f_trace) is not None and id(frame.f_code) in _followed:
            if get_ident() in _receivers:
                frame.f_trace = tracer(frame, event, None)

    return callback


_on_return, _on_raise = _on_event("return"), _on_event("exception")
