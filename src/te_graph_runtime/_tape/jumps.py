"""Move along the tape by all the calls of one forward at once."""

from __future__ import annotations

import operator
from collections.abc import Sequence
from typing import Any

from torch import Tensor

from .._core import trees
from .._tracing import known_code
from .._tracing.guard import Guard
from .entries import Entry, Ref
from .pending import Pending, Unusual
from .recorder import Recorder

#: What a call's tests of tensors have given, as in ``if mask.all():``.
Answers = tuple[bool, ...]


class Jump:
    """What a call does to the pending ones, while a guard holds and its tests give the same."""

    def __init__(
        self, pending: Pending, start: Entry, given: Sequence[Tensor], guard: Guard, result: Any
    ) -> None:
        """It raises `Unusual` if the call has used a tensor that is neither given nor guarded."""
        self.end, self.removals, self.guard = pending.entry, Entry.removals, guard
        self.line = known_code.present_line()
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
        self._tests = [(entry, pending.answers[entry]) for entry in inner if entry.is_a_read]
        self._inner = inner if self._tests else ()

    def fits(self, pending: Pending) -> bool:
        numbers, tensors = self._earlier
        now = map(pending.externals.__getitem__, numbers)
        return self.removals == Entry.removals and all(map(operator.is_, now, tensors))

    def take(self, recorder: Recorder, given: Sequence[Tensor]) -> bool:
        """Say whether its tests have given what they did. If not, the tape is where it was."""
        pending = recorder.pending
        pending.externals += self._externals
        pending.refs.update(self._refs)
        for at, position in self._given:
            pending.externals[self._first + at] = tensor = given[position]
            pending.refs[id(tensor)] = Ref.external(self._first + at)
        for read, answer in self._tests:
            if recorder.answer_to(read, lambda r=read: self._needed_after(r, pending)) != answer:  # type: ignore[misc]
                pending.take_back()
                return False
        pending.entry = self.end
        pending.hand_out(self._made)  # type: ignore[arg-type]
        return True

    def result(self, pending: Pending, given: Sequence[Tensor]) -> Any:
        found = (given[r] if type(r) is int else pending.tensor_of(r) for r in self._returned)  # type: ignore[arg-type]
        return self._template.build(found)

    def _needed_after(self, read: Entry, pending: Pending) -> Sequence[Ref]:
        """Another answer may lead to calls that use any result so far."""
        earlier = (entry for entry in self._inner if entry.depth < read.depth)
        return *pending.wanted(), *(ref for entry in earlier for ref in entry.made)
