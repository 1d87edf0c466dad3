"""Measure real eager calls, to see whether the host or the GPU takes their time."""

from __future__ import annotations

import contextlib
import time
from collections.abc import Iterator
from dataclasses import dataclass

from .._compat import cuda
from ..errors import Cause, Mismatch
from .learner import REFUSAL_LIFE

#: A call is bound by the GPU if that needs this many times as long as the host, twice in a row.
#: Other processes can make any call look so. Its kernels must also be large enough to explain
#: it, with results of this many bytes on average.
GPU_BOUND, LARGE_RESULTS = 1.25, 2 << 20
NO_GAIN = Mismatch(Cause.NO_GAIN, "it keeps the GPU busy, so a graph would not make it faster")


@dataclass
class EagerCost:
    """What one real eager call took."""

    #: The handle's count of calls at the time.
    call: int
    host_seconds: float = 0
    held_bytes: int = 0
    #: How many such calls in a row were bound by the GPU.
    times_gpu_bound: int = 0
    has_large_kernels: bool = False

    @contextlib.contextmanager
    def measuring(self, earlier: EagerCost | None) -> Iterator[None]:
        """Only a call that is known to have large kernels is waited for."""
        is_timed = earlier is not None and earlier.has_large_kernels
        before, start = cuda.allocations(), time.perf_counter()
        with cuda.Stopwatch() if is_timed else contextlib.nullcontext() as stopwatch:
            yield
        self.host_seconds = stopwatch.host_seconds if stopwatch else time.perf_counter() - start
        self.held_bytes, total, count = (
            b - a for a, b in zip(before, cuda.allocations(), strict=True)
        )
        self.has_large_kernels = total >= LARGE_RESULTS * max(count, 1)
        if earlier and stopwatch and stopwatch.seconds > GPU_BOUND * stopwatch.host_seconds:
            self.times_gpu_bound = earlier.times_gpu_bound + 1


class GainCheck:
    """Keeps a trainer's steps eager while the GPU bounds them. It times them at the start if their
    kernels are large, and again at intervals that double for as long as that is what it finds."""

    def __init__(self) -> None:
        self._cost: EagerCost | None = None
        self._steps, self._next_look = 0, 1
        self.has_found_a_gain = False

    @property
    def cause(self) -> Cause | None:
        """Why the next step is to be eager, if it is."""
        if self._cost is None or self.has_found_a_gain:
            return None
        return Cause.NO_GAIN if self._cost.times_gpu_bound > 1 else Cause.WARMUP

    @contextlib.contextmanager
    def step(self) -> Iterator[None]:
        self._steps += 1
        if self.has_found_a_gain or self._steps < self._next_look:
            yield
            return
        earlier, cost = self._cost, EagerCost(self._steps)
        with cost.measuring(earlier):
            yield
        self._cost = cost
        self.has_found_a_gain = not (cost.times_gpu_bound if earlier else cost.has_large_kernels)
        if cost.times_gpu_bound > 1:
            self._next_look = max(2 * self._steps, REFUSAL_LIFE)
