"""Watch one graph's capture, and later give it branches if a trial shows that they are right."""

from __future__ import annotations

import contextlib
import functools
import math
import time
from collections.abc import Callable, Generator, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch

from .._compat import allocator, cuda, driver, modes, torch_private
from .._core.fallbacks import Reporter
from .._core.log import logger
from ..errors import Cause, Mismatch
from . import scheduler
from .footprint import Checkpoint, Footprint
from .operator_log import OperatorLog, diverting_foreign_launches
from .topology import Topology
from .trial import TIMED_LAUNCHES, Trial

#: With ``"auto"``: the numbers of branches that are tried, the part of the time that they must
#: save, and the launch at which they are tried, so that a rare graph does not pay for a trial.
AUTO_STREAMS, LEAST_GAIN, AUTO_LAUNCH = (2, 4, 8), 0.005, 16
#: The bytes of `HeldMemory` in one pool, and in all pools of a handle.
HELD_BYTES, ALL_HELD_BYTES = 96 << 20, 256 << 20
NO_GAIN = "branches do not make it faster"
NO_DRIVER = "they need a driver for CUDA 12.4 or newer"
_OVER = object()


@dataclass(frozen=True)
class Outcome:
    """What a trial has found."""

    branches: int = 1
    #: Why the graph stays serial, if it does.
    reason: str | None = None
    #: How many times as fast as with no branches it is: the real step, or else one launch beside
    #: one of the same capture as a chain.
    gain: float | None = None
    critical_path_seconds: float | None = None
    is_of_the_step: bool = False

    def __str__(self) -> str:
        subject = "its step" if self.is_of_the_step else "a launch"
        words = f"{self.branches} branches"
        words += f", which make {subject} {self.gain:.2f}x as fast" if self.gain else ""
        words = f"no branches, as {self.reason}" if self.reason else words
        path = self.critical_path_seconds
        return words if path is None else f"{words}; its critical path takes {1e3 * path:.2f} ms"


TO_COME = Outcome(reason="its trial is still to come")


@dataclass(frozen=True)
class Branching:
    """The ``branches`` option, and what goes with it."""

    branches: int | str
    on_difference: Callable[[Mismatch], None]
    held_bytes: int
    #: Whether the graph's calls are known to come often, so that its trial need not wait.
    is_ripe: bool = False

    @classmethod
    def chosen(cls, branches: Any, reporter: Reporter, name: str, pools: int = 1) -> Branching:
        report = functools.partial(
            reporter.report, name, outcome="It stays serial", may_raise=False
        )
        return cls(branches or 1, report, min(HELD_BYTES, ALL_HELD_BYTES // pools))

    @property
    def is_on(self) -> bool:
        return self.branches != 1

    @property
    def is_auto(self) -> bool:
        return isinstance(self.branches, str)

    def none(self) -> Branching:
        return replace(self, branches=1)


class Brancher:
    """Takes the place of a graph's launch until its trial is over. See Note [Branches]."""

    def __init__(
        self, graph: torch.cuda.CUDAGraph, branching: Branching, is_compiled: bool
    ) -> None:
        """If `branching` is on, the graph must keep its nodes."""
        self._graph, self._branching, branches = graph, branching, branching.branches
        self.launch_serially = torch_private.launcher(graph)
        self._is_auto = branching.is_auto
        self._streams = AUTO_STREAMS if isinstance(branches, str) else (branches,)
        self._launches_left = AUTO_LAUNCH if self._is_auto and not branching.is_ripe else 1
        self.device = torch.cuda.current_device()
        self.outcome = TO_COME
        #: While a trial is held on real launches, each `next` makes one.
        self._real_trial: Iterator[None] | None = None
        self.was_asked = branching.is_on
        if not branching.is_on:
            self.decline("none were asked for")
        elif not cuda.can_rewire_graphs():
            self.decline(NO_DRIVER)
        elif is_compiled and not OperatorLog.KEEPS_COMPILED_CODE:
            self.decline("with compiled code they need torch 2.9 or newer")

    @property
    def launcher(self) -> Callable[[], None]:
        return self._launch if self._launches_left else self.launch_serially

    @property
    def is_on_trial(self) -> bool:
        return bool(self._launches_left) or self._real_trial is not None

    def decline(self, reason: str) -> None:
        self.outcome, self._launches_left = Outcome(reason=reason), 0
        vars(self).pop("_log", None)

    @contextlib.contextmanager
    def watching(
        self, capture: contextlib.AbstractContextManager[None]
    ) -> Iterator[OperatorLog | None]:
        """Run the block inside `capture`, and log its operators if a trial will follow."""
        if not self._launches_left:
            with capture:
                yield None
            return
        self._allocations = allocations = allocator.AllocationLog()
        with allocations.recording(self._graph), capture:
            self._log = OperatorLog(allocations.mark, self._branching.held_bytes)
            try:
                with self._log, diverting_foreign_launches(self._log.run_foreign):
                    yield self._log
            finally:
                self._log.held.let_go()
        if not allocations.allocated:
            self.decline("the allocator's history is limited to too few entries")

    def _launch(self) -> None:
        if self._launches_left:
            self._launches_left -= 1
            if not self._launches_left:
                self._hold_trial()
                cuda.release_cached_memory()
        if self._real_trial is None or next(self._real_trial, _OVER) is _OVER:
            self._real_trial = None
            self.launch_serially()

    def _hold_trial(self) -> None:
        start, log, allocations = time.perf_counter(), self._log, self._allocations
        del self._log, self._allocations
        with torch.cuda.device(self.device), torch.no_grad(), modes.untraced():
            topology = Topology(self._graph.raw_cuda_graph(), log.operators, allocations)
            if reason := _why_serial(topology):
                self.outcome = Outcome(reason=reason)
            elif not (
                log.is_complete
                and topology.has_only_plain_nodes
                and self._rehearse(topology, log, allocations)
            ):
                self._real_trial = self._time_real_launches(topology)
        logger.info(
            "A trial of branches took %.2f s: %s.", time.perf_counter() - start, self.outcome
        )

    def _rehearse(
        self, topology: Topology, log: OperatorLog, allocations: allocator.AllocationLog
    ) -> bool:
        """Hold the trial with launches that are undone. Say whether there was memory for that."""
        footprint = Footprint(log.operators, allocations.allocated, allocations.inherited)
        try:
            checkpoint = Checkpoint(footprint)
            with contextlib.closing(Trial(self._graph, topology, checkpoint)) as trial:
                self.outcome, differences = self._choose(trial)
        except torch.OutOfMemoryError:
            return False
        if differences:
            words = f"{differences} of its results differ with branches"
            self._branching.on_difference(Mismatch(Cause.BRANCHES, words))
        return True

    def _time_real_launches(self, topology: Topology) -> Iterator[None]:
        """Decide with no extra launch, for a graph whose kernels may change anything."""
        streams, stretches = self._streams[len(self._streams) // 2], topology.stretches
        schedules = [scheduler.schedule(s.needs, s.estimated_seconds, streams) for s in stretches]
        if not self._is_auto:
            self._rewire(topology.rewired(schedules))
            self.outcome = Outcome(streams)
            return
        serial = yield from self._timed_launches()
        self._rewire(topology.rewired(schedules))
        seconds = yield from self._timed_launches()
        self.outcome = Outcome(streams, None, serial / seconds)
        if seconds > (1 - LEAST_GAIN) * serial:
            self._rewire(topology.edges)
            self.outcome = Outcome(1, NO_GAIN, 1.0)

    def _timed_launches(self) -> Generator[None, None, float]:
        best = math.inf
        for _ in range(TIMED_LAUNCHES):
            with cuda.Stopwatch() as stopwatch:
                self.launch_serially()
            best = min(best, stopwatch.seconds)
            yield
        return best

    def _rewire(self, edges: Sequence[driver.Edge]) -> None:
        driver.set_edges(self._graph.raw_cuda_graph(), edges)
        self._graph.instantiate()

    def _choose(self, trial: Trial) -> tuple[Outcome, int]:
        """Rewire the graph if that is right and worth it. Also count the results that differed."""
        topology, expected = trial.topology, trial.results(trial.serial)
        serial = trial.seconds(trial.serial)
        times, total = trial.operator_seconds()
        timed = list(zip((stretch.needs for stretch in topology.stretches), times, strict=True))
        saved = sum(sum(each) - max(scheduler.remaining_seconds(n, each)) for n, each in timed)
        critical_path = serial * (1 - saved / total)
        candidates = []
        for streams in self._streams:
            edges = topology.rewired([scheduler.schedule(*each, streams) for each in timed])
            executable = trial.build(edges)
            candidates.append((trial.seconds(executable), streams, edges, executable))
        seconds, streams, edges, executable = min(candidates, key=lambda each: each[:2])
        if self._is_auto and seconds > (1 - LEAST_GAIN) * serial:
            return Outcome(1, NO_GAIN, 1.0, critical_path), 0
        reordered = topology.rewired([scheduler.most_reordered(needs) for needs, _ in timed])
        for each in (trial.build(reordered), executable):
            if differences := trial.results(each).count_differences(expected):
                reason = "its results differ with branches"
                return Outcome(1, reason, 1.0, critical_path), differences
        self._rewire(edges)
        return Outcome(streams, None, serial / seconds, critical_path), 0


def _why_serial(topology: Topology) -> str | None:
    if not topology.can_be_rewired:
        return "it has allocations or other graphs among its nodes"
    chains = (scheduler.critical_path(s.needs, [1] * len(s.needs)) for s in topology.stretches)
    if sum(map(len, chains)) == sum(len(stretch.needs) for stretch in topology.stretches):
        return "no two of its operators are known to be independent"
    return None
