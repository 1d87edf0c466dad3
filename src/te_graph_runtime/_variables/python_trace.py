"""Follow one call line by line, and note what each line uses of which object."""

from __future__ import annotations

import contextlib
import sys
from collections import defaultdict
from collections.abc import Callable, Iterator
from types import CodeType, FrameType
from typing import Any

from .._compat import modes, torch_private
from ..errors import PACKAGE
from . import bytecode
from .bytecode import Line, Path

#: The state of these packages is their own business, or is guarded in other ways.
UNTRACED = {
    *(PACKAGE, "torch", "transformer_engine", "triton", "numpy", "abc", "contextlib", "enum"),
    *("functools", "importlib", "inspect", "logging", "re", "threading", "typing", "warnings"),
    *("linecache", "traceback"),
    *("weakref", "_weakrefset", "_frozen_importlib", "_frozen_importlib_external"),
    *torch_private.STATELESS_MODULES,
}
#: These parts of torch keep settings that a user may change.
TRACED = {"torch.nn.modules", "torch.nn.utils", "torch.optim", "torch.amp.grad_scaler"}

#: A function and the number of a line in it.
Site = tuple[CodeType, int | None]


def is_traced(module: str | None) -> bool:
    """The longest listed part of a module's name decides."""
    while module and module not in TRACED:
        if module in UNTRACED:
            return False
        module = module.rpartition(".")[0]
    return True


def at(site: Site | None) -> str:
    return f" at {site[0].co_filename}:{site[1]}" if site else ""


def _users_site(frame: FrameType) -> Site:
    while frame.f_back and not is_traced(frame.f_globals.get("__name__")):
        frame = frame.f_back
    return frame.f_code, frame.f_lineno


class PythonTrace:
    """Knows objects only by their ids, so it keeps nothing alive. Those of the objects that outlive
    the call mean something afterwards, since no other can have had one of them."""

    def __init__(self) -> None:
        #: The lines that ran, each with the globals of its function.
        self.sites: dict[Site, dict[str, Any]] = {}
        #: By the id of an object that a local variable held: what was used of it, and where first.
        self.uses: dict[int, dict[Path, tuple[str, Site]]] = defaultdict(dict)
        #: The ids of what functions returned.
        self.returned: set[int] = set()
        #: The code that torch.compile ran in the place of the user's.
        self.compiled: set[CodeType] = set()
        self.is_cut_short = False
        #: The line that a log record came from.
        self.logged_at: Site | None = None
        self._tracers: dict[int, tuple[CodeType, Callable[..., Any] | None]] = {}

    @contextlib.contextmanager
    def watching(self, is_on: bool = True) -> Iterator[None]:
        """Trace the calls that the block makes on this thread, or else leave them out."""
        outer = sys.gettrace()
        sys.settrace(self._on_call if is_on else None)
        try:
            yield
        finally:
            sys.settrace(outer)

    @modes.never_compiled
    def _on_call(self, frame: FrameType, event: str, argument: Any) -> Any:
        code = frame.f_code
        if (known := self._tracers.get(id(code))) is None:
            home = frame.f_globals.get("__name__")
            if home == "logging" and code.co_name == "callHandlers":
                self.logged_at = _users_site(frame)
            if modes.is_compiling(frame):  # That takes long, and is none of the call's own work.
                self.is_cut_short = True
                sys.settrace(None)
            if modes.is_compiled_code(code):
                self.compiled.add(code)
            known = self._tracers[id(code)] = code, self._tracer(code) if is_traced(home) else None
        return known[1]

    def _tracer(self, code: CodeType) -> Callable[..., Any]:
        lines, sites, uses = bytecode.lines_of(code), dict[int, Site](), self.uses

        @modes.never_compiled
        def on_event(frame: FrameType, event: str, argument: Any) -> Any:
            if event == "return":
                self.returned.add(id(argument))
                if (
                    line := lines.get(frame.f_lineno)
                ) and line.reflects:  # A generator's last item.
                    self._note_reflection(line, frame, (code, frame.f_lineno))
            elif event == "line" and (line := lines.get(number := frame.f_lineno)):
                if (site := sites.get(number)) is None:
                    site = sites[number] = code, number
                    self.sites[site] = frame.f_globals
                if line.locals or line.reflects:
                    variables = frame.f_locals
                    for name, path in line.locals:
                        uses[id(variables.get(name))].setdefault(path, (name, site))
                    if line.reflects:
                        self._note_reflection(line, frame, site)
            return on_event

        return on_event

    def _note_reflection(self, line: Line, frame: FrameType, site: Site) -> None:
        """Take each attribute for one of each object on the line."""
        variables = frame.f_locals
        roots = [(name, variables.get(name), path) for name, path in line.locals]
        roots += [(name, frame.f_globals.get(name), path) for name, path in line.globals]
        for attribute in filter(None, (_spelled(each, variables) for each in line.reflects)):
            for name, value, path in roots:
                self.uses[id(value)].setdefault((*path, attribute), (name, site))


def _spelled(name: bytecode.Name, variables: dict[str, Any]) -> str | None:
    """A comprehension's line begins before its variable is set, and again after each item."""
    if name is None:
        return bytecode.EVERY
    pieces = [each if isinstance(each, str) else variables.get(each.name) for each in name]
    if any(piece is None for piece in pieces):
        return None
    is_plain = all(type(piece) in (str, int) for piece in pieces)
    return "".join(map(str, pieces)) if is_plain else bytecode.EVERY
