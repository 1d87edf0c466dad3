"""Guard what a unit's Python uses outside its modules, such as a global or a config object."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

from torch import nn

from .._compat import cuda
from .._variables.guard import guard_of_variables
from .._variables.python_trace import PythonTrace, Site
from .._variables.reachable import Reachable
from ..errors import Mismatch

Check = Callable[[], Mismatch | None]


class VariableWatch:
    """Traces each forward that is captured. See Note [Variables]."""

    def __init__(self, module: nn.Module, name: str) -> None:
        self._module, self._name = module, name
        self._trace = PythonTrace()
        self._last: tuple[set[Site], Check] | None = None

    def traced(self, forward: Callable[..., Any]) -> Callable[..., Any]:
        self._trace = trace = PythonTrace()

        @functools.wraps(forward)
        def call(*args: Any, **kwargs: Any) -> Any:
            if not cuda.is_capturing():
                return forward(*args, **kwargs)
            with trace.watching():
                return forward(*args, **kwargs)

        return call

    def guard(self, forward: Callable[..., Any]) -> Check:
        """Return the check for the latest capture. Those that ran the same lines share one."""
        trace, self._trace = self._trace, PythonTrace()
        if self._last is None or self._last[0] != trace.sites.keys() or self._last[1]():
            reachable = Reachable(trace, {"its forward": forward, self._name: self._module})
            self._last = set(trace.sites), guard_of_variables(reachable)
        return self._last[1]
