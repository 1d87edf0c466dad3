"""Which calls of one live function go to the tape. The modules inside serve the others."""

from __future__ import annotations

import itertools
from collections.abc import Hashable, Iterator, Mapping
from typing import Any

from torch import Tensor

from .learner import REFUSAL_LIFE, REPLAY_SAVING, forget_the_oldest, is_rare

#: After this many runs in a row in which less than this share of the kernels was on its way to a
#: graph, the tape rests.
TRIAL, LEAST_SHARE = 16, 0.25
#: What the tape takes to learn further shapes, in eager calls. A module takes far less.
LEARNING_COST = 12
#: It learns so many shapes on trust, and further ones as its runs pay for them.
ON_TRUST = 3
#: So many calls with some shapes show how often those come.
SAMPLE = 3
#: While it turns away at most this share of the calls, those run eagerly as a whole.
MOST_REFUSED = 0.4
#: At first it turns all away. With no more shapes than this, it is given so many calls to catch up.
FEW_SHAPES, HEAD_START = 10, 64
#: Of a container among the arguments, only so many items are looked at.
MOST_PARTS = 16


def tensors_among(arguments: Any) -> Iterator[Tensor]:
    """A tokenizer's batch is a mapping of its own class."""
    if isinstance(arguments, Tensor):
        yield arguments
    elif isinstance(arguments, (tuple, list, Mapping)):
        parts = arguments.values() if isinstance(arguments, Mapping) else arguments
        for each in itertools.islice(parts, MOST_PARTS):
            yield from tensors_among(each)


class Admission:
    """The tape takes the shapes that come often, for as long as it has graphs to show for that."""

    def __init__(self) -> None:
        self._calls = self._refused = self._in_vain = self._rest = self._rests = 0
        #: By the shapes of the arguments: the first call with them, and the number of those.
        self._waiting: dict[Hashable, tuple[int, int]] = {}
        self._admitted: set[Hashable] = set()

    @property
    def is_at_a_start(self) -> bool:
        """Whether the last run was of use, or a trial has begun."""
        return not self._in_vain % TRIAL

    @property
    def needs_parts(self) -> bool:
        """Whether it has turned away enough calls for graphs of the modules inside to pay."""
        if len(self._waiting) <= FEW_SHAPES and self._calls <= HEAD_START and not self._rests:
            return False
        return self._refused >= SAMPLE * 2 and self._refused > MOST_REFUSED * self._calls

    def admits(self, arguments: Any) -> bool:
        self._calls += 1
        self._refused += not (is_admitted := self._admits(arguments))
        return is_admitted

    def _admits(self, arguments: Any) -> bool:
        if self._rest:
            self._rest -= 1
            return False
        if (shapes := tuple([each.shape for each in tensors_among(arguments)])) in self._admitted:
            return True
        first, count = self._waiting.pop(shapes, (self._calls, 0))
        span, count = self._calls - first, count + 1
        saved = REPLAY_SAVING * (self._calls - self._refused)
        is_paid = (len(self._admitted) - ON_TRUST + 1) * LEARNING_COST <= saved
        # Where the modules inside have graphs, the tape has less to add.
        sample, cost = (2 * SAMPLE, 3) if self.needs_parts else (SAMPLE, 1)
        rivals = len(self._waiting)
        is_common = not is_rare(count, span, self._calls, cost * LEARNING_COST, rivals)
        if is_paid and is_common and count >= sample + (rivals > FEW_SHAPES // 2):
            self._admitted.add(shapes)
            return True
        self._waiting[shapes] = first, count
        forget_the_oldest(self._waiting)
        return 2 * count >= self._calls

    def note(self, graphed: int, kernels: int) -> None:
        """Of the kernels of a run, so many have replayed or were on their way to that."""
        self._in_vain = self._in_vain + 1 if graphed <= LEAST_SHARE * kernels else 0
        if self._in_vain >= TRIAL:
            self._in_vain, self._rest = TRIAL // 2, 2 * REFUSAL_LIFE << self._rests
            self._rests += 1
