"""Replay the wgrad graph of one entry, when ``backward_dw()`` is called after its backward."""

from __future__ import annotations

from collections.abc import Hashable

from . import _wgrad
from ._autograd import Call
from ._record import Record, Wgrad
from .errors import ReplayError


class WgradReplay:
    def __init__(self, key: Hashable, record: Record, wgrad: Wgrad) -> None:
        assert record.backward is not None
        self._key, self._name, self._wgrad = key, record.name, wgrad
        self._pool, self._start = record.backward.graph.pool, record.backward.graph.time
        self._end = wgrad.graph.time if wgrad.graph.pool is self._pool else record.horizon
        #: The call whose backward has run, and whose wgrad has not.
        self.due: Call | None = None
        self.count = 0

    def expect(self, call: Call) -> None:
        """Note that the pool now holds what this call's backward left."""
        self.due = call
        self._pool.hold(self._key, call, self._start, self._end)

    def run(self) -> None:
        call, graph = self.due, self._wgrad.graph
        if call is None:
            raise ReplayError(f"{self._name}: call backward_dw() once after each backward.")
        self.due, call.is_owed_a_pass = None, False
        self._pool.release(self._key)
        if call.overwritten_by is not None:
            raise call.overwritten()
        graph.pool.clear_for(graph.time, self._name)
        graph.launch_as(f"{self._name} wgrad", None, None)
        self.count += 1
        _wgrad.publish(self._wgrad.gradients)
        _wgrad.run_hooks(self._wgrad.modules)
