"""Estimate what a trainer would gain if its batches were padded to fewer shapes."""

from __future__ import annotations

import math
import statistics
import time
from collections import Counter, deque
from typing import Any

from .admission import LEARNING_COST, tensors_among
from .learner import REMEMBERED_KINDS, REPLAY_SAVING

MULTIPLE, LEAST_GAIN, FEWEST_STEPS = 16, 1.1, 32
#: What the first shape takes to learn beyond the others, in eager steps.
FIRST_COST = 40
#: Those of a batch's tensors of tokens.
Shapes = tuple[tuple[int, ...], ...]


class Padding:
    """Knows the shapes of the batches of tokens, and the time from each step to the next."""

    def __init__(self) -> None:
        self._shapes: Counter[Shapes] = Counter()
        self._seconds: deque[float] = deque(maxlen=4096)
        self._start: float | None = None

    def note_step(self, arguments: Any) -> None:
        start, self._start = self._start, time.perf_counter()
        if start is not None:
            self._seconds.append(self._start - start)
        tensors = tensors_among(arguments)
        shapes = tuple([t.shape for t in tensors if t.dim() == 2 and not t.is_floating_point()])
        if shapes and (len(self._shapes) < REMEMBERED_KINDS or shapes in self._shapes):
            self._shapes[shapes] += 1

    def note_pause(self) -> None:
        self._start = None

    def advice(self, share_replayed: float) -> str | None:
        """A padded step is taken to be as fast as the fastest tenth are now, for its size. If those
        are eager, it is taken to save what the learner expects of a replay."""
        if min(self._shapes.total(), steps := len(self._seconds)) < FEWEST_STEPS:
            return None
        padded: Counter[Shapes] = Counter()
        for shapes, count in self._shapes.items():
            padded[tuple((rows, length + -length % MULTIPLE) for rows, length in shapes)] += count
        growth = _tokens(padded) / _tokens(self._shapes)
        fast, *_, slow = statistics.quantiles(self._seconds, n=10)
        learning = sum(min(count, LEARNING_COST) for count in padded.values()) * slow
        if share_replayed < 0.1:
            fast, learning = fast * (1 - REPLAY_SAVING), learning + FIRST_COST * fast
        gain = sum(self._seconds) / (learning + steps * fast * growth)
        if gain < LEAST_GAIN or len(padded) == len(self._shapes):
            return None
        return (
            f"Its batches have had {len(self._shapes)} shapes. With the collator's"
            f" pad_to_multiple_of={MULTIPLE} they would have had {len(padded)}, with"
            f" {growth - 1:.0%} more tokens, and training would be about {gain:.1f} times as fast."
        )


def _tokens(batches: Counter[Shapes]) -> int:
    return sum(sum(map(math.prod, shapes)) * count for shapes, count in batches.items())
