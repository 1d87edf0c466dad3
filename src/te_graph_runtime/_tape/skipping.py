"""Skip the Python of a module that is fully understood, by moving along the tape in one step.

Once a call has run live often enough, one is traced, which gives its guard. The next runs live
while that holds, which gives its stretch of the tape. Later ones jump to the end of that. A call
with other shapes is traced at once, only to see that it takes the same path.
"""

from __future__ import annotations

import functools
import weakref
from collections import Counter
from collections.abc import Callable, Hashable, Mapping, MutableMapping, Sequence
from typing import Any, NamedTuple

from torch import Tensor, nn

from .._compat import switches
from .._graphs.records import next_audit
from ..errors import Cause, Mismatch
from .account import Account, Kind
from .entries import Context, Entry
from .forward_traces import ForwardTrace, Maker, Understood
from .gate import Gate
from .jumps import Answers, Jump
from .pending import Unusual, constant_token
from .recorder import Recorder

#: A call is traced after this many runs without a cut, and twice as many after a guard has failed.
TRACE_AFTER = 12
#: Where many shapes are expected, the first comes sooner, as it spares each further shape a run.
TRACE_SOON = 2
#: With fewer calls than this, a guard takes as long as the Python.
FEWEST_CALLS = 6
#: No more are learnt for the calls of one kind.
MOST_PATHS = 4
_NEVER = 1 << 62


class _Kind:
    """The calls of one module whose arguments have the same forms."""

    def __init__(self, module: nn.Module, family: Hashable) -> None:
        """Those of a `family` differ only in those forms."""
        self.module, self.family = module, family  # Its id is part of the key.
        #: The runs that no path has served, and how many of those bring a trace.
        self.runs, self.due, self.is_untraced = 0, TRACE_AFTER, True
        #: Whether the last of them had no cut.
        self.was_whole = False
        self.paths: dict[Answers, Understood] = {}

    def holds(self, answers: Answers, given: Sequence[Tensor]) -> bool:
        if (path := self.paths.get(answers)) is None or path.holds(given):
            return path is not None
        del self.paths[answers]
        self.put_off()
        return False

    def put_off(self) -> None:
        self.runs, self.due = 0, 2 * self.due


class _Skip:
    """Those at one place on the tape."""

    def __init__(self, kind: _Kind) -> None:
        self.kind = kind
        self.jumps: dict[Answers, Jump] = {}
        self._skips, self._audit = 0, next_audit(next_audit(4))

    def count(self) -> bool:
        """Count a call, and say whether it is one to audit."""
        self._skips += bool(self.jumps)
        if is_due := self._skips == self._audit:
            self._audit = next_audit(self._audit)
        return is_due


class _Run(NamedTuple):
    """A call that has run live."""

    name: str
    start: Entry
    given: Sequence[Tensor]
    #: Those whose guards held when it began.
    paths: Mapping[Answers, Understood]
    is_audited: bool
    result: Any


class Skipper:
    """Calls the forwards of modules under the tape."""

    def __init__(
        self, recorder: Recorder, gate: Gate, account: Account, audits: bool, make: Maker
    ) -> None:
        """`make` gets the torch calls of a trace with new shapes."""
        self._make, self.first_trace = make, TRACE_AFTER
        self._recorder, self._gate, self._account, self._audits = recorder, gate, account, audits
        #: The modules whose Python always runs, each with what keeps it from being skipped.
        self.live: MutableMapping[nn.Module, Sequence[Mismatch]] = weakref.WeakKeyDictionary()
        #: What audits have found, until someone takes it.
        self.findings: list[Mismatch] = []
        #: The number of running calls that may come to be skipped, with all inside them.
        self._candidates = 0
        self._kinds: dict[Hashable, _Kind] = {}
        #: A run with traces is an eager one, so those come at intervals that double.
        #: By the shapes of a call's tensors: the first run for the next, and the interval.
        self._next_traces: dict[Hashable, tuple[int, int]] = {}
        #: By a family, the path that has last got a jump.
        self._latest: dict[Hashable, Understood] = {}
        #: By a family, the runs that no path has served.
        self._runs: Counter[Hashable] = Counter()

    def forget(self) -> None:
        for table in (self._kinds, self._next_traces, self._latest, self._runs):
            table.clear()

    def call(
        self,
        module: nn.Module,
        name: str,
        forward: Callable[..., Any],
        args: Sequence[Any],
        kwargs: Mapping[str, Any],
    ) -> Any:
        if module in self.live:
            return forward(*args, **kwargs)
        pending, given = self._recorder.pending, list[Tensor]()
        with self._gate.inside as lifted:
            arguments = args, kwargs
            skip = self._skip_for(module, forward, arguments, given) if len(lifted) == 1 else None
            if skip is not None:
                kind, is_audited = skip.kind, skip.count() and self._audits
                if not is_audited and (jump := self._jump(skip, given)):
                    self._account.tally.skipped += jump.calls
                    self._account.note(Kind.SKIPPED, name, jump.line)
                    return jump.result(pending, given)
                held = {each: kind.paths[each] for each in [*kind.paths] if kind.holds(each, given)}
                if self._is_due(kind) and not is_audited and self._may_trace(given):
                    return self._trace(kind, functools.partial(forward, *args, **kwargs), given)
        if skip is None:
            return forward(*args, **kwargs)
        start, cuts = pending.entry, self._recorder.cuts
        is_a_candidate = kind.was_whole and kind.due < _NEVER
        self._candidates += is_a_candidate
        try:
            result = forward(*args, **kwargs)
        finally:
            self._candidates -= is_a_candidate
        if self._gate.is_open() and not self._recorder.is_tracing:
            kind.was_whole = self._recorder.cuts == cuts
            self._learn(skip, _Run(name, start, given, held, is_audited, result))
        return result

    def _learn(self, skip: _Skip, run: _Run) -> None:
        """Draw from a call that has just run live its jump, or a reason for it to have none."""
        kind, pending, start = skip.kind, self._recorder.pending, run.start
        tests = pending.answers.items() if kind.was_whole else ()
        answers = tuple([answer for read, answer in tests if read.depth > start.depth])
        path = run.paths.get(answers)
        if path and run.is_audited and self._has_left(skip.jumps.get(answers), path):
            words = f"an audit has found that `{run.name}` makes other calls now"
            self.live[kind.module] = [Mismatch(Cause.AUDIT, words)]
            self.findings += self.live[kind.module]
        elif not kind.was_whole:
            return
        elif pending.entry.depth - start.depth < FEWEST_CALLS and not answers:
            self.live[kind.module] = ()
        elif path is None:
            kind.runs += len(kind.paths) < MOST_PATHS
            self._runs[kind.family] += 1
        else:
            with self._gate.inside:
                try:
                    skip.jumps[answers] = Jump(pending, start, run.given, path.guard, run.result)
                    self._latest[kind.family] = path
                except Unusual:
                    kind.paths, kind.due = {}, _NEVER

    def _jump(self, skip: _Skip, given: Sequence[Tensor]) -> Jump | None:
        """Take one if any will do."""
        kind, recorder = skip.kind, self._recorder
        for answers, jump in skip.jumps.items():
            if jump.fits(recorder.pending) and kind.holds(answers, given):
                if jump.guard is kind.paths[answers].guard and jump.take(recorder, given):
                    return jump
        return None

    def _has_left(self, jump: Jump | None, path: Understood) -> bool:
        """Say whether a call that has just run live has ended elsewhere than its jump would."""
        if jump is None or jump.guard is not path.guard or jump.removals != Entry.removals:
            return False
        return self._recorder.pending.entry is not jump.end

    def _is_due(self, kind: _Kind) -> bool:
        is_usual = kind.was_whole and self._runs[kind.family] >= self.first_trace
        is_first_due = kind.is_untraced and (is_usual or kind.family in self._latest)
        return is_first_due or kind.runs >= kind.due

    def _may_trace(self, given: Sequence[Tensor]) -> bool:
        if self._candidates or self._recorder.is_tracing:
            return not self._candidates
        shapes, runs = tuple(each.shape for each in given), self._account.runs
        first, interval = self._next_traces.get(shapes, (0, TRACE_AFTER))
        if runs >= first:
            self._next_traces[shapes] = runs + interval, 2 * interval
        return runs >= first

    def _skip_for(
        self, module: nn.Module, forward: Any, call: Any, given: list[Tensor]
    ) -> _Skip | None:
        recorder, pending = self._recorder, self._recorder.pending
        context = recorder.context or recorder.look() or (recorder.is_tracing and Context.now())
        try:
            outline = outline_of(call, given)
            tensors = [pending.refs.get(id(t)) or pending.form_token(t) for t in given]
        except Unusual:
            return None
        if not (context and pending.leaves.keys().isdisjoint(map(id, given))):
            return None
        key = id(module), module.training, getattr(forward, "__func__", forward), context, outline
        skips = {} if recorder.is_tracing else pending.entry.skips
        if (skip := skips.get(place := (key, *tensors))) is None:
            forms = (family := (key, switches.state())), *map(pending.form_of, given)
            kind = self._kinds.get(forms) or self._kinds.setdefault(forms, _Kind(module, family))
            skip = skips[place] = _Skip(kind)
            recorder.grow()
        return skip

    def _trace(self, kind: _Kind, call: functools.partial[Any], given: Sequence[Tensor]) -> Any:
        self._recorder.cut()
        self._recorder.is_tracing = self._account.tally.is_traced = True
        known = self._latest.get(kind.family) if kind.is_untraced else None
        known, kind.is_untraced = known if known and known.holds(given) else None, False
        self._runs[kind.family] = 0
        with self._gate.aside, self._gate.as_torch_is():
            make = self._make if known and not kind.runs else None  # A run has shown all calls.
            trace = ForwardTrace(kind.module, call, given, known, make=make)
        if trace.obstacles is not None:
            self.live[kind.module] = trace.obstacles
        elif trace.understood is None:
            kind.put_off()
        else:
            kind.paths[trace.answers], kind.runs = trace.understood, 0
        return trace.result


def outline_of(value: Any, given: list[Tensor]) -> Hashable:
    """Return all of a forward's arguments but their tensors, which it adds to those `given`."""
    kind: Any = type(value)
    if kind is tuple or kind is list:
        return kind, *[outline_of(each, given) for each in value]
    if kind is dict:
        return kind, tuple(value), *[outline_of(each, given) for each in value.values()]
    if kind is not Tensor and kind is not nn.Parameter:
        return constant_token(value)
    given.append(value)
    return Tensor, [*map(id, given)].index(id(value))
