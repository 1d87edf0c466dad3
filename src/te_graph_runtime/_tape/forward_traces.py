"""Trace one real call of a module, and find out whether a guard can stand in for its Python."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from .._compat import cuda
from .._core import trees
from .._core.signature import attribute_among
from .._steps.survey import observing
from .._tracing.behaviour import Behaviour, lost_by_a_copy
from .._tracing.guard import Guard
from .._tracing.python_trace import PythonTrace
from ..errors import Mismatch
from .jumps import Answers

#: Makes a torch call, given its function, its arguments and its keywords.
Maker = Callable[[Any, Sequence[Any], Mapping[str, Any]], Any]


class Understood(NamedTuple):
    """One path through a forward, which calls with any shapes may take."""

    behaviour: Behaviour
    guard: Guard

    def holds(self, given: Sequence[Tensor]) -> bool:
        """`given` are the tensors of a call."""
        guard = self.guard
        if guard.mismatch() is not None or (guard.may_have_frozen and guard.has_frozen()):
            return False
        return not _finds_attributes(self.behaviour, given)


def _finds_attributes(behaviour: Behaviour, given: Sequence[Tensor]) -> bool:
    """Say whether an argument has one that the call looks for, which no guard would follow."""
    names = behaviour.tensor_attributes
    return bool(names) and ("__dict__" in names or attribute_among(names, given) is not None)


class _Tests(TorchFunctionMode):
    def __init__(self, make: Maker | None) -> None:
        super().__init__()
        self.answers: Answers = ()
        self._make = make

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if self._make is not None:
            result = self._make(func, args, kwargs or {})
        else:
            result = func(*args, **kwargs) if kwargs else func(*args)
        if func is Tensor.__bool__ and args[0].device.type == cuda.TYPE:
            self.answers += (result,)
        return result


class ForwardTrace:
    """Makes the call. With a `known` path that holds, it only checks that the call takes that."""

    def __init__(
        self,
        module: nn.Module,
        call: functools.partial[Any],
        given: Sequence[Tensor],
        known: Understood | None,
        is_whole: bool = False,
        make: Maker | None = None,
    ) -> None:
        """If it `is_whole`, the call has the module's hooks too, and is captured as it is."""
        roots = {
            type(module).__name__: module,
            "its forward": getattr(call.func, "__func__", call.func),
        }
        trace = PythonTrace(roots, known and known.behaviour.reads)
        before = _contents(arguments := (call.args, call.keywords))
        with observing(lambda _, step: step(), ()), _Tests(make) as tests, trace.watching(given):
            self.result = call()
        trace.accesses.use(self.result, may_be_opaque=True)
        self.answers, behaviour = tests.answers, Behaviour(trace)
        #: If neither is set, another trace may do better.
        self.understood: Understood | None = None
        self.obstacles: Sequence[Mismatch] | None = None
        may_escape = behaviour.may_escape and not (is_whole and behaviour.compiled)
        asks_more = _finds_attributes(behaviour, given) or behaviour.uses_grads or may_escape
        if behaviour.has_set_up:
            return
        if behaviour.obstacles or asks_more or _stores(behaviour, trace):
            self.obstacles = behaviour.obstacles
        elif _contents(arguments) != before or not _can_be_rebuilt(self.result, arguments, trace):
            self.obstacles = ()
        elif known is not None:
            self.understood = known if behaviour.takes_the_path_of(known.behaviour) else None
        elif _is_on_the_device(guard := behaviour.guard({}, root=None if is_whole else module)):
            self.understood = Understood(behaviour, guard)
        else:
            self.obstacles = ()


def _is_on_the_device(guard: Guard) -> bool:
    """Calls with other tensors are not on the tape."""
    return all(source.value.device.type == cuda.TYPE for source in guard.tensors)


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
