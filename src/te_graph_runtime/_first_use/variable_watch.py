"""Guard what a unit's Python uses outside its modules, such as a global or a config object."""

from __future__ import annotations

import contextlib
from collections import deque
from collections.abc import Callable, Iterator
from typing import Any

from torch import nn

from .._capture.environment import without_collections
from .._core import attributes
from .._variables.guard import VariableGuard
from .._variables.python_trace import PythonTrace
from .._variables.reachable import Reachable
from ..errors import CaptureError


class VariableWatch:
    """Traces a unit's first call and each of its captures. See Note [Variables]."""

    def __init__(self, module: nn.Module, name: str, forward: Callable[..., Any]) -> None:
        self._module, self._roots = module, {"its forward": forward, name: module}
        #: By mode, the latest trace and its guard.
        self._traces: dict[bool, PythonTrace] = {}
        self.guards: dict[bool, VariableGuard] = {}

    @contextlib.contextmanager
    def warming_up(self) -> Iterator[None]:
        with contextlib.ExitStack() as stack:
            if (mode := self._module.training) not in self._traces:
                stack.enter_context(without_collections())
                stack.enter_context(self._traces.setdefault(mode, PythonTrace()).watching())
            yield

    @contextlib.contextmanager
    def capturing(self) -> Iterator[PythonTrace]:
        """Yield the trace for the captured passes. Undo what any pass does to the variables that
        are known, and then raise. Otherwise `guards` has the new graph's."""
        before = self.guards.get(mode := self._module.training)
        if before is None or before.mismatch():
            before = self._guard(self._traces.get(mode) or PythonTrace())
        rewind, trace = before.rewinder(), PythonTrace()
        try:
            yield trace
        finally:
            if changed := before.mismatch() and before.first_change():
                rewind()
        if changed:
            raise CaptureError(f"It changes {changed}.")
        self._traces[mode], self.guards[mode] = trace, self._guard(trace)

    @without_collections()
    def _guard(self, trace: PythonTrace) -> VariableGuard:
        reachable = Reachable(trace, self._roots)
        known = set(self._known_to_the_modules_guard(reachable))
        found = reachable.in_variables
        others = [d for d in found if id(d.tables[0]) not in known and id(d.find()) not in known]
        return VariableGuard(reachable, others)

    def _known_to_the_modules_guard(self, reachable: Reachable) -> Iterator[int]:
        """Yield the ids of the modules' containers, and of the objects that hold their state."""
        pending: list[Any] = []
        for module in reachable.modules:
            pending += vars(module).values()
            for _, keys in attributes.state_of(module):
                ends = (at + 1 for at, key in enumerate(keys) if key is attributes.FIELDS)
                pending += (attributes.AttributePath(module, keys[:end]).get() for end in ends)
        seen = set()
        while pending:
            value = pending.pop()
            if isinstance(value, (dict, list, deque)) and id(value) not in seen:
                seen.add(id(value))
                yield id(value)
                pending += value.values() if isinstance(value, dict) else value
