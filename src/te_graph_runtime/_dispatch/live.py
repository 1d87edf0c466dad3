"""Run a step or a forward live, for as long as that pays. See Note [Tape]."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from typing import Any

from .._core import threads
from .._core.fallbacks import Reporter, Stats
from .._core.options import is_audited
from .._tape.account import Account, Tally
from .._tape.tape import Tape
from ..errors import Cause, Mismatch, Tier
from .budget import MemoryBudget
from .learner import REFUSAL_LIFE
from .segment_graphs import SegmentGraphs

#: After this many runs in a row in which less than this share of the kernels was on its way to a
#: graph, the tape rests.
TRIAL, LEAST_SHARE = 16, 0.25


class LiveRunner:
    """The tape of one handle, with the graphs of its segments."""

    def __init__(
        self,
        driver: Callable[..., Any],
        options: Mapping[str, Any],
        budget: MemoryBudget,
        reporter: Reporter,
    ) -> None:
        """`options` are keywords of `graph_model`."""
        self.account, self._reporter = Account(), reporter
        self.segments = SegmentGraphs(driver, options, budget, self.account)
        audits = is_audited(options.get("audit"), by_default=True)
        self.tape = Tape(self.segments, self.account, audits)
        #: By the function that it has run: its runs in vain, the calls left of its rest, and the
        #: number of its rests.
        self._trials: dict[object, list[int]] = {}
        self._news: list[tuple[Mismatch, str]] = []

    def takes(self, subject: object, name: str, stats: Stats) -> bool:
        """Say whether a call may `run` now, which it then must. Before that, the policy is applied
        to what the last run has found, so an error never comes in the middle of a step."""
        while self._news:
            reason, outcome = self._news.pop(0)
            stats.fallbacks[reason.cause] += 1
            self._reporter.report(name, reason, outcome)
        if (trial := self._trials.setdefault(subject, [0, 0, 0]))[1]:
            trial[1] -= 1
            return False
        return self.tape.take_turn()

    def is_resting(self, subject: object) -> bool:
        return subject in self._trials and bool(self._trials[subject][1])

    def run(
        self,
        subject: object,
        stats: Stats,
        function: Callable[..., Any],
        args: Sequence[Any],
        kwargs: Mapping[str, Any],
    ) -> Any:
        try:
            return self.tape.run(function, args, kwargs)
        finally:
            self._count(self._trials[subject], stats, self.account.tally)

    @property
    def tier(self) -> Tier | None:
        """That of the last run, or None if it was a warm-up."""
        tally = self.account.tally
        if tally.is_traced or (tally.promising and not tally.has_refusal):
            return None
        if not tally.replayed:
            return None if tally.waiting and not tally.has_refusal else Tier.EAGER
        if tally.eager or tally.waiting:
            return Tier.UNITS
        return Tier.FORWARD_AND_BACKWARD if tally.has_eager_update else Tier.WHOLE_STEP

    def refusals(self) -> Iterator[tuple[str, Mismatch]]:
        """Yield each segment that is launched eagerly for good, and why."""
        for family in self.segments:
            if family.refusal is not None:
                yield family.programs[0].name, family.refusal

    def forget(self, dropped: Collection[int] | None = None) -> None:
        """Free the graphs and clear the tape: always, or if it uses any of these objects."""
        optimizers = self.tape.updates.optimizers
        held = (each for family in self.segments for each in family.objects)
        if dropped is None or any(id(each) in dropped for each in (*optimizers, *held)):
            with threads.locked():
                self.tape.recorder.forget()
                self.tape.skipper.forget()
                self.segments.forget()
            for each in [each for each in optimizers if dropped is None or id(each) in dropped]:
                del optimizers[each]

    def _count(self, trial: list[int], stats: Stats, tally: Tally) -> None:
        others = tally.eager + tally.waiting
        if tally.replayed > others and tally.replayed > 3 * tally.waiting and not tally.is_traced:
            stats.replays += 1
        elif tally.replayed or others or tally.is_traced:
            stats.eager[tally.cause if tally.waiting >= tally.eager else Cause.UNCAPTURABLE] += 1
        findings, self.tape.skipper.findings = self.tape.skipper.findings, []
        self._news += ((each, "Its last replays may have been wrong") for each in findings)
        if tally.has_refusal and tally.cause is not Cause.NO_GAIN and not trial[0] % TRIAL:
            known = {each.cause for each, _ in self._news} | stats.fallbacks.keys()
            news = (each for _, each in self.refusals() if each.cause not in known)
            self._news += [(each, "Those calls run eagerly") for each in news][:1]
        is_in_vain = tally.replayed + tally.promising <= LEAST_SHARE * (tally.replayed + others)
        trial[0] = trial[0] + 1 if is_in_vain else 0
        if trial[0] >= TRIAL:
            trial[:] = TRIAL // 2, 2 * REFUSAL_LIFE << trial[2], trial[2] + 1
