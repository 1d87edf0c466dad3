"""Under ``"auto"``, choose between a capture with branches and one without, by the real step.

A capture for branches splits operators and holds memory, so even as a chain it is slower than a
plain one. And a loop that the host bounds gains nothing from them. So each kind of call gets a
plain capture first. Once it has come often, its *laps* are timed: from the start of one call to the
start of the next, on the GPU's clock. Then it is captured with branches and timed again, and goes
back to a plain capture unless that has won.
"""

from __future__ import annotations

import statistics
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Protocol

from .._branches import brancher
from .._branches.brancher import NO_DRIVER, NO_GAIN, TO_COME, Brancher, Outcome
from .._compat import cuda
from ..errors import Cause, Mismatch
from .budget import MemoryBudget
from .learner import forget_the_oldest

#: A step's first kind of call is timed after `SOON` replays. A run may have many other graphs, so
#: each is to have lost about as much time as its captures take.
SOON, RIPE = 6, 512
#: Half of them is a multiple of the usual numbers of microbatches.
LAPS = 24
#: Branches are not tried while the GPU spends less than this part of a lap on the call.
LEAST_SHARE = 0.3
#: For this many calls after one of a kind that is being timed, each call notes when it starts.
WATCHED_CALLS = 64
#: They are tried only if the budget has this much to spare.
ROOM = 2 * brancher.HELD_BYTES
_MOSTLY_OTHER_WORK = Outcome(reason="other work takes most of its step")
_NO_ROOM = Outcome(reason="memory is too tight for them")


class Graph(Protocol):
    @property
    def key(self) -> Hashable: ...

    @property
    def branchers(self) -> Sequence[Brancher]: ...

    @property
    def has_a_backward(self) -> bool:
        """Whether one is launched after its call has returned."""


@dataclass
class _Choice:
    """That for one kind of call."""

    #: The replays that are to come before it is timed, and how many that were at first.
    replays_left: int
    interval: int
    outcome: Outcome = TO_COME
    wants_branches: bool = False
    is_final: bool = False
    plain_seconds: float = 0.0
    #: For each lap: when its call has started, when it has ended, and when the next has started.
    laps: list[list[Any]] = field(default_factory=list)


class BranchChoices:
    """Those of one step or module."""

    def __init__(self, is_auto: bool, budget: MemoryBudget) -> None:
        self.is_on, self._budget, self._is_short_of_memory = is_auto, budget, False
        #: The keys whose graphs are to be captured again.
        self.outdated: set[Hashable] = set()
        self._choices: dict[Hashable, _Choice] = {}
        self._calls_to_watch = self._device = 0
        self._start: Any = None
        self._lap: list[Any] | None = None

    def rules_out(self, key: Hashable) -> bool:
        """Say whether the next capture for a key is to be a plain one, whatever the option is."""
        return self.is_on and not (key in self._choices and self._choices[key].wants_branches)

    def note_capture(self, graph: Graph, is_the_first_of_a_step: bool) -> None:
        if self.is_on:
            replays = SOON if is_the_first_of_a_step else RIPE
            choice = self._choices.setdefault(graph.key, _Choice(replays, replays))
            if not cuda.can_rewire_graphs():
                choice.outcome, choice.is_final = Outcome(reason=NO_DRIVER), True
            self.outdated.discard(graph.key)
            choice.laps, self._start, self._lap = [], None, None
            self._device = graph.branchers[0].device
            if choice.wants_branches:
                choice.replays_left = SOON
            else:
                _show(graph, choice.outcome)
            forget_the_oldest(self._choices)

    def give_up(self, key: Hashable, failure: Mismatch) -> bool:
        """A capture has failed. Say whether it was one with branches, so that another may work."""
        if not self.is_on or self.rules_out(key):
            return False
        if failure.cause is Cause.MEMORY:  # That has cost other kinds their graphs too.
            self._is_short_of_memory = True
            for other in [other for other in self._choices if not self.rules_out(other)]:
                self._choices[other] = _Choice(0, 0, _NO_ROOM, is_final=True)
        else:
            self._choices[key] = _Choice(0, 0, Outcome(reason=str(failure)), is_final=True)
        return True

    def before_a_call(self) -> None:
        if self._calls_to_watch and not cuda.is_capturing():
            self._calls_to_watch -= 1
            now = cuda.timestamp(self._device)
            self._start = now if self._calls_to_watch else None
            if self._lap is not None:
                self._lap.append(now)
                self._lap = None

    def after_a_replay(self, graph: Graph) -> None:
        if (choice := self._choices.get(graph.key)) is None or choice.is_final:
            return
        choice.replays_left -= 1
        if choice.replays_left > 0 or graph.key in self.outdated:
            return
        if any(each.is_on_trial for each in graph.branchers):
            return
        if len(choice.laps) < LAPS:
            self._calls_to_watch = WATCHED_CALLS
            if self._start is not None:
                self._lap, self._start = [self._start, cuda.timestamp(self._device)], None
                choice.laps.append(self._lap)
            return
        laps, choice.laps = [each for each in choice.laps if len(each) == 3], []
        if len(laps) > LAPS // 2:
            call, lap = (
                _usual([cuda.seconds_between(each[0], each[end]) for each in laps])
                for end in (1, 2)
            )
            self._calls_to_watch, self._start = 0, None
            if choice.wants_branches:
                self._decide(choice, graph, lap)
            else:
                self._consider(choice, graph, call, lap)

    def _consider(self, choice: _Choice, graph: Graph, call: float, lap: float) -> None:
        # A module's call leaves out its backward, which takes about twice as long.
        passes = 3 if graph.has_a_backward else 1
        has_room = not self._is_short_of_memory and self._budget.spare >= ROOM
        if has_room and passes * call > LEAST_SHARE * lap:
            choice.wants_branches, choice.plain_seconds = True, lap
            self.outdated.add(graph.key)
        else:
            choice.replays_left = choice.interval = 4 * choice.interval
            choice.outcome = _MOSTLY_OTHER_WORK if has_room else _NO_ROOM
            _show(graph, choice.outcome)

    def _decide(self, choice: _Choice, graph: Graph, lap: float) -> None:
        choice.is_final, plain = True, choice.plain_seconds
        best = max((each.outcome for each in graph.branchers), key=lambda each: each.branches)
        if best.branches > 1 and lap <= (1 - brancher.LEAST_GAIN) * plain:
            for each in (each for each in graph.branchers if each.outcome.branches > 1):
                each.outcome = replace(each.outcome, gain=plain / lap, is_of_the_step=True)
        else:
            choice.outcome = Outcome(reason=best.reason or NO_GAIN, gain=1.0)
            choice.wants_branches = False
            self.outdated.add(graph.key)


def _usual(seconds: Sequence[float]) -> float:
    """Return a mean that leaves out chance delays, and not the long laps that keep coming, such as
    those with an optimizer's step. Only what both halves show counts."""
    middle = len(seconds) // 2
    return statistics.fmean([*map(min, sorted(seconds[:middle]), sorted(seconds[middle:]))][:-1])


def _show(graph: Graph, outcome: Outcome) -> None:
    for each in graph.branchers:
        each.outcome, each.was_asked = outcome, True
