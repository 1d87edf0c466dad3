"""Launch and time a graph with other edges, and undo each launch."""

from __future__ import annotations

import math
from collections.abc import Sequence

import torch

from .._compat import cuda, driver
from .footprint import Checkpoint, Results
from .topology import Topology

TIMED_LAUNCHES = 3
_SHORTEST_KERNEL = 1.5e-6


class Trial:
    """Launches variants of a graph, each from the checkpoint, and ends back there.

    They all draw the same random numbers, as only a launch through torch advances a generator.
    """

    def __init__(
        self, graph: torch.cuda.CUDAGraph, topology: Topology, checkpoint: Checkpoint
    ) -> None:
        self.topology, self.checkpoint = topology, checkpoint
        self._raw, self._stream = graph.raw_cuda_graph(), torch.cuda.current_stream()
        self._executables: list[driver.Executable] = []
        self.serial = self.build(topology.edges)

    def build(
        self, edges: Sequence[driver.Edge], timed: Sequence[Sequence[int]] = ()
    ) -> driver.Executable:
        self._executables.append(driver.Executable(self._raw, edges, timed))
        return self._executables[-1]

    def results(self, executable: driver.Executable) -> Results:
        self._launch(executable)
        return self.checkpoint.results()

    def seconds(self, executable: driver.Executable) -> float:
        best = math.inf
        for _ in range(TIMED_LAUNCHES):
            self.checkpoint.restore()
            with cuda.Stopwatch() as stopwatch:
                executable.launch(self._stream.cuda_stream)
            best = min(best, stopwatch.seconds)
        return best

    def operator_seconds(self) -> tuple[list[list[float]], float]:
        """Return the time of each operator of each stretch, and that of all nodes together."""
        groups = self.topology.groups()
        executable = self.build((), groups)
        for _ in range(2):  # The first launch uploads the graph.
            self._launch(executable)
        self._stream.synchronize()
        measured = executable.group_seconds()
        events = min(measured) - _SHORTEST_KERNEL
        times = {group[0]: each - events for group, each in zip(groups, measured, strict=True)}
        stretches = self.topology.stretches
        return [[times[group[0]] for group in s.groups] for s in stretches], sum(times.values())

    def close(self) -> None:
        self.checkpoint.restore()
        self._stream.synchronize()
        for executable in self._executables:
            executable.close()

    def _launch(self, executable: driver.Executable) -> None:
        self.checkpoint.restore()
        executable.launch(self._stream.cuda_stream)
