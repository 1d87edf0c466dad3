"""Skip the Python of a module that is fully understood, by moving along the tape in one step.

Once a call has run live often enough, one is traced, which gives its guard. The next runs live
while that holds, which gives its stretch of the tape. Later ones jump to the end of that.
"""

from __future__ import annotations

import functools
import operator
import weakref
from collections.abc import (
    Callable,
    Hashable,
    Iterator,
    Mapping,
    MutableMapping,
    MutableSet,
    Sequence,
)
from typing import Any

from torch import Tensor, nn

from .._compat import cuda, switches
from .._core import trees
from .._graphs.records import next_audit
from .._steps.survey import observing
from .._tracing import known_code
from .._tracing.behaviour import Behaviour, lost_by_a_copy
from .._tracing.guard import Guard
from .._tracing.python_trace import PythonTrace
from ..errors import Cause, Mismatch
from .account import Account, Kind
from .entries import Context, Entry, Ref
from .gate import Gate
from .pending import Pending, Unusual, constant_token
from .recorder import Recorder

#: A call is traced after this many runs without a cut, and twice as many after a guard has failed.
TRACE_AFTER = 12
#: Once a module has been skipped, calls with other shapes wait for only this many.
TRACE_AGAIN_AFTER = 4
#: With fewer calls than this, a guard takes as long as the Python.
FEWEST_CALLS = 6
_NEVER = 1 << 62


class _Kind:
    """The calls of one module whose arguments have the same forms."""

    def __init__(self, module: nn.Module, due: int) -> None:
        self._module = module  # Its id is part of the key.
        self.runs, self.due = 0, due
        #: Whether the last of them had no cut.
        self.was_whole = False
        self.guard: Guard | None = None

    def holds(self) -> bool:
        if (guard := self.guard) is None:
            return False
        if guard.mismatch() is None and not (guard.may_have_frozen and guard.has_frozen()):
            return True
        self.guard, self.runs, self.due = None, 0, 2 * self.due
        return False


class _Skip:
    """Those at one place on the tape."""

    def __init__(self, kind: _Kind) -> None:
        self.kind = kind
        self.jump: _Jump | None = None
        self.skips, self.audit = 0, next_audit(next_audit(4))


class _Jump:
    """What a call does to the pending ones."""

    def __init__(
        self, pending: Pending, start: Entry, given: Sequence[Tensor], guard: Guard, result: Any
    ) -> None:
        """It raises `Unusual` if the call has used a tensor that is neither given nor guarded."""
        self.end, self.removals, self.line = (
            pending.entry,
            Entry.removals,
            known_code.present_line(),
        )
        self._guard = guard
        self.calls, self._first = self.end.depth - start.depth, start.externals
        lasting = {id(source.value) for source in guard.tensors}
        positions = {id(tensor): position for position, tensor in enumerate(given)}
        if not lasting.isdisjoint(positions):
            raise Unusual
        new = pending.externals[self._first :]
        self._given = [(at, positions[id(t)]) for at, t in enumerate(new) if id(t) in positions]
        self._externals: list[Any] = [None if id(each) in positions else each for each in new]
        self._refs = {id(t): pending.refs[id(t)] for t in self._externals if t is not None}
        self._template, returned = trees.template("", result), trees.flatten(result)[0]
        if any(getattr(each, "is_opaque", False) for each in self._template.leaves()):
            raise Unusual
        if len(returned) < len([*trees.all_tensors(result)]):
            raise Unusual
        self._returned = [positions.get(id(t), pending.refs.get(id(t))) for t in returned]
        inner = self.end.path()[start.depth :]
        used = {ref for entry in inner for ref in entry.call.refs} | {*self._returned}
        made = {ref for entry in inner for ref in entry.made}
        others = (
            used - made - {pending.refs.get(each) for each in positions} - {*positions.values()}
        )
        self._made = [ref for ref in dict.fromkeys(self._returned) if ref in made]
        if None in used or not all(id(pending.tensor_of(ref)) in lasting for ref in others):  # type: ignore[arg-type]
            raise Unusual
        earlier = [ref.index for ref in others if ref.index < self._first]  # type: ignore[union-attr]
        self._earlier = earlier, [pending.externals[index] for index in earlier]

    def fits(self, pending: Pending, guard: Guard | None) -> bool:
        numbers, tensors = self._earlier
        is_current = guard is self._guard and self.removals == Entry.removals
        return is_current and all(
            map(operator.is_, map(pending.externals.__getitem__, numbers), tensors)
        )

    def make(self, pending: Pending, given: Sequence[Tensor]) -> Any:
        pending.entry = self.end
        pending.externals += self._externals
        pending.refs.update(self._refs)
        for at, position in self._given:
            pending.externals[self._first + at] = tensor = given[position]
            pending.refs[id(tensor)] = Ref.external(self._first + at)
        pending.hand_out(self._made)  # type: ignore[arg-type]
        found = (given[r] if type(r) is int else pending.tensor_of(r) for r in self._returned)  # type: ignore[arg-type]
        return self._template.build(found)


class Skipper:
    """Calls the forwards of modules under the tape."""

    def __init__(self, recorder: Recorder, gate: Gate, account: Account, audits: bool) -> None:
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
        self._understood: MutableSet[nn.Module] = weakref.WeakSet()

    def forget(self) -> None:
        self._kinds.clear()
        self._next_traces.clear()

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
        recorder, pending, given = self._recorder, self._recorder.pending, list[Tensor]()
        audited = None
        with self._gate.inside as lifted:
            skip = (
                self._skip_for(module, forward, (args, kwargs), given) if len(lifted) == 1 else None
            )
            if skip is not None and not skip.kind.holds():
                if skip.kind.runs >= skip.kind.due and self._may_trace(given):
                    call = functools.partial(forward, *args, **kwargs)
                    return self._trace(skip.kind, module, call, given)
            elif skip is not None and (jump := skip.jump) and jump.fits(pending, skip.kind.guard):
                skip.skips += 1
                if skip.skips != skip.audit or not self._audits:
                    self._account.tally.skipped += jump.calls
                    self._account.note(Kind.SKIPPED, name, jump.line)
                    return jump.make(pending, given)
                skip.audit, audited = next_audit(skip.audit), jump
        start, cuts = pending.entry, recorder.cuts
        is_a_candidate = skip is not None and skip.kind.was_whole and skip.kind.due < _NEVER
        self._candidates += is_a_candidate
        try:
            result = forward(*args, **kwargs)
        finally:
            self._candidates -= is_a_candidate
        if skip is None or recorder.is_tracing or not self._gate.is_open():
            return result
        kind = skip.kind
        kind.was_whole = recorder.cuts == cuts
        kind.runs += kind.was_whole
        if audited and audited.removals == Entry.removals and pending.entry is not audited.end:
            words = f"an audit has found that `{name}` makes other calls now"
            self.live[module] = [Mismatch(Cause.AUDIT, words)]
            self.findings += self.live[module]
        elif kind.was_whole and pending.entry.depth - start.depth < FEWEST_CALLS:
            self.live[module] = ()
        elif kind.was_whole and kind.guard is not None:
            with self._gate.inside:
                try:
                    skip.jump = _Jump(pending, start, given, kind.guard, result)
                    self._understood.add(module)
                except Unusual:
                    kind.guard, kind.due = None, _NEVER
        return result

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
            outline = _outline(call, given)
            tensors = [pending.refs.get(id(t)) or pending.form_token(t) for t in given]
        except Unusual:
            return None
        if not (context and pending.leaves.keys().isdisjoint(map(id, given))):
            return None
        key = id(module), module.training, getattr(forward, "__func__", forward), context, outline
        skips = {} if recorder.is_tracing else pending.entry.skips
        if (skip := skips.get(place := (key, *tensors))) is None:
            forms = key, switches.state(), *map(pending.form_of, given)
            due = TRACE_AGAIN_AFTER if module in self._understood else TRACE_AFTER
            kind = self._kinds.get(forms) or self._kinds.setdefault(forms, _Kind(module, due))
            skip = skips[place] = _Skip(kind)
            recorder.grow()
        return skip

    def _trace(
        self, kind: _Kind, module: nn.Module, call: functools.partial[Any], given: Sequence[Tensor]
    ) -> Any:
        self._recorder.cut()
        self._recorder.is_tracing = self._account.tally.is_traced = True
        function = getattr(call.func, "__func__", call.func)
        trace = PythonTrace({type(module).__name__: module, "its forward": function})
        arguments = call.args, call.keywords
        before = _contents(arguments)
        with self._gate.aside, self._gate.as_torch_is():
            with observing(lambda _, step: step(), ()), trace.watching(given):
                result = call()
            trace.accesses.use(result, may_be_opaque=True)
            behaviour = Behaviour(trace)
            asks_more = behaviour.tensor_attributes or behaviour.uses_grads or behaviour.may_escape
            if behaviour.has_set_up:
                kind.runs, kind.due = 0, 2 * kind.due
            elif behaviour.obstacles or asks_more or _stores(behaviour, trace):
                self.live[module] = behaviour.obstacles
            elif _contents(arguments) != before or not _can_be_rebuilt(result, arguments, trace):
                self.live[module] = ()
            else:
                guard = behaviour.guard({}, root=module)
                if all(source.value.device.type == cuda.TYPE for source in guard.tensors):
                    kind.guard = guard
                else:  # Calls with tensors off the device are not on the tape.
                    self.live[module] = ()
        return result


def _outline(value: Any, given: list[Tensor]) -> Hashable:
    """Return all of a forward's arguments but their tensors, which it adds to those `given`."""
    kind: Any = type(value)
    if kind is tuple or kind is list:
        return kind, *[_outline(each, given) for each in value]
    if kind is dict:
        return kind, tuple(value), *[_outline(each, given) for each in value.values()]
    if kind is not Tensor and kind is not nn.Parameter:
        return constant_token(value)
    given.append(value)
    return Tensor, [*map(id, given)].index(id(value))


def _parts(value: Any) -> Iterator[Any]:
    """Yield a nested value, and all inside it."""
    yield value
    for child in parts[1] if (parts := trees.split(value)) is not None else ():
        yield from _parts(child)


def _contents(arguments: Any) -> list[Any]:
    """Return what tells whether a call has changed the lists and dicts among its arguments."""
    changeable = (each for each in _parts(arguments) if type(each) in (list, dict))
    items = ([*each, *each.values()] if type(each) is dict else each for each in changeable)
    return [[_Identity(each) for each in some] for some in items]


class _Identity:
    def __init__(self, value: Any) -> None:
        self._value = value

    def __eq__(self, other: Any) -> bool:
        return self._value is other._value


def _can_be_rebuilt(result: Any, arguments: Any, trace: PythonTrace) -> bool:
    """Say whether a result's containers are new and distinct, and its tensors have no marks."""
    made = [id(each) for each in _parts(result) if _is_a_changeable_container(each)]
    earlier = {*map(id, _parts(arguments)), *trace.reads.sources}
    return len({*made} - earlier) == len(made) and not lost_by_a_copy(result)


def _is_a_changeable_container(value: Any) -> bool:
    return trees.is_container(value) and not isinstance(value, tuple)


def _stores(behaviour: Behaviour, trace: PythonTrace) -> bool:
    """Say whether a call has left anything else than it found. What it restores, it has read."""
    read = {(each.owner, each.key) for each in behaviour.reads if each.is_of_a_place}
    changes = trace.ledger.changes()
    return any(
        c.value is not c.previous or (c.place.table, c.place.key) not in read for c in changes
    )
