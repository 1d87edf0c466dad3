"""Estimate what a trainer would gain if its batches were padded to fewer shapes."""

from __future__ import annotations

import math
import statistics
import time
from collections import Counter, deque
from typing import Any

from .admission import LEARNING_COST, tensors_among
from .learner import REMEMBERED_KINDS

MULTIPLE, LEAST_GAIN, FEWEST_STEPS = 16, 1.1, 32


class Padding:
    """Knows the shapes of the batches of tokens, and the time from each step to the next."""

    def __init__(self) -> None:
        self._shapes: Counter[tuple[int, ...]] = Counter()
        self._seconds: deque[float] = deque(maxlen=4096)
        self._start: float | None = None

    def note_step(self, arguments: Any) -> None:
        start, self._start = self._start, time.perf_counter()
        if start is not None:
            self._seconds.append(self._start - start)
        tensors = tensors_among(arguments)
        tokens = next((t for t in tensors if t.dim() == 2 and not t.is_floating_point()), None)
        if tokens is not None:
            if len(self._shapes) < REMEMBERED_KINDS or tokens.shape in self._shapes:
                self._shapes[tokens.shape] += 1

    def note_pause(self) -> None:
        self._start = None

    def advice(self) -> str | None:
        """A padded step is taken to be as fast as the fastest tenth are now, for its size."""
        if min(self._shapes.total(), steps := len(self._seconds)) < FEWEST_STEPS:
            return None
        padded: Counter[tuple[int, ...]] = Counter()
        for (rows, length), count in self._shapes.items():
            padded[rows, length + -length % MULTIPLE] += count
        growth = _tokens(padded) / _tokens(self._shapes)
        fast, *_, slow = statistics.quantiles(self._seconds, n=10)
        learning = sum(min(count, LEARNING_COST) for count in padded.values()) * slow
        gain = sum(self._seconds) / (learning + steps * fast * growth)
        if gain < LEAST_GAIN or len(padded) == len(self._shapes):
            return None
        return (
            f"Its batches have had {len(self._shapes)} shapes. With the collator's"
            f" pad_to_multiple_of={MULTIPLE} they would have had {len(padded)}, with"
            f" {growth - 1:.0%} more tokens, and training would be about {gain:.1f} times as fast."
        )


def _tokens(shapes: Counter[tuple[int, ...]]) -> int:
    return sum(math.prod(shape) * count for shape, count in shapes.items())
