"""DDP and FSDP2, as a step sees them.

Note [Wrappers]
~~~~~~~~~~~~~~~
A *wrapper* is a DDP module, or the root of modules under ``fully_shard``. Its Python is not traced.
It is taken to depend only on its *books*: the attributes of its own objects. So a graph guards all
of those, a capture puts them back, and a replay repeats what the capture has changed in them.

That needs the wrapper *at rest*, before and after the step: with no event or gathered parameter
left from one pass for the next, and with no set-up still to come.
"""

from __future__ import annotations

import operator
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

from torch import Tensor, nn

from .._compat import ddp, fsdp2, modes, torch_private
from .._compat.dict_versions import DictWatch
from .._core import trees
from .._core.patching import ATTACHMENT, MISSING, unpatched
from .._tracing import known_code, reads
from ..errors import Cause, Mismatch

Table = dict[str, Any]
_GRADIENTS = {fsdp2.ACCUMULATED, fsdp2.PARTIAL}
#: A trace or `StepGradients` looks after these.
_NOT_BOOKS = {*torch_private.MODULE_BOOKKEEPING, "training", "forward", ATTACHMENT, *_GRADIENTS}
_CHANGEABLE = (list, dict, set)


def wrappers_among(modules: Iterable[nn.Module]) -> list[nn.Module]:
    sharded = map(fsdp2.root_of, filter(fsdp2.is_sharded, modules))
    return list(dict.fromkeys([*(each for each in modules if isinstance(each, ddp.Ddp)), *sharded]))


def unrest_of(wrappers: Iterable[nn.Module]) -> Mismatch | None:
    for each in wrappers:
        if words := (ddp if isinstance(each, ddp.Ddp) else fsdp2).unrest(each):
            return Mismatch(Cause.UNSETTLED, f"its {type(each).__name__} {words}")
    return None


def obstacle_of(wrapper: nn.Module) -> Mismatch | None:
    words = (ddp if isinstance(wrapper, ddp.Ddp) else fsdp2).obstacle(wrapper)
    return Mismatch(Cause.COLLECTIVE, f"its {type(wrapper).__name__} {words}") if words else None


def unsharded_places(wrapper: nn.Module) -> list[tuple[Table, str, Tensor]]:
    """Return each table and key that has another parameter during a pass, and that parameter."""
    parameters = fsdp2.parameters_of(wrapper) if fsdp2.is_sharded(wrapper) else ()
    pairs = ((fsdp2.unsharded_of(each), fsdp2.places_of(each)) for each in parameters)
    return [(*place, leaf) for leaf, places in pairs if leaf is not None for place in places]


class GradientSlot:
    """Shows an attribute that holds a gradient as a ``.grad``."""

    def __init__(self, owner: Any, name: str) -> None:
        self._table: dict[str, Tensor | None] = vars(owner)
        self._name = name

    @property
    def grad(self) -> Tensor | None:
        return self._table.get(self._name)

    @grad.setter
    def grad(self, value: Tensor | None) -> None:
        self._table[self._name] = value


class Entries(NamedTuple):
    """New values for a wrapper's books."""

    values: list[tuple[Table, str, Any]]
    marks: tuple[Tensor, Tensor] | None

    def store(self) -> None:
        for table, name, value in self.values:
            _assign(table, name, value)
        if self.marks is not None:
            self.marks[0].copy_(self.marks[1])


class Books:
    """Those of one wrapper that is at rest, as they are now. See Note [Wrappers]."""

    def __init__(self, wrapper: nn.Module) -> None:
        self.wrapper = wrapper
        #: DDP's marks on the host, and a copy of them.
        self._marks: tuple[Tensor, Tensor] | None = None
        #: The tensors that a graph uses in place, the leaves among those, and further gradients.
        self.tensors: list[Tensor] = []
        self.leaves: list[Tensor] = []
        self.slots: list[GradientSlot] = []
        #: The user's functions and objects that it calls.
        self.hooks: list[Any] = []
        #: Of DDP: whether it has a communication hook. Of FSDP: the hooks on its whole parameters.
        self._had_a_hook: bool | None = None
        self._unsharded: list[tuple[Tensor, list[Any]]] = []
        self._registered = -1
        tables = self._of_ddp(wrapper) if isinstance(wrapper, ddp.Ddp) else self._of_fsdp(wrapper)
        self._tables = list({id(table): table for table in tables}.values())
        self._saved = {id(table): _entries_of(table) for table in self._tables}
        #: By the id of a table, its values when it last agreed.
        self._agreed: dict[int, list[Any]] = {}
        self._doubtful = {id(table): table for table in self._tables}
        self._watch = DictWatch(self._tables)
        #: By the id of a table and a name: the containers, which no watch covers, and their sizes.
        self._containers: dict[tuple[int, str], Any] = {}
        self._sizes: dict[tuple[int, str], int] = {}

    def mismatch(self) -> Mismatch | None:
        if self._had_a_hook is not None:
            if unrest := unrest_of([self.wrapper]):
                return unrest
            if not self._had_a_hook and ddp.has_a_hook(self.wrapper):
                return Mismatch(Cause.HOOK, "DDP has got a communication hook")
        if (registered := torch_private.hooks_registered()) != self._registered:
            if any(torch_private.hooks_on(leaf) != hooks for leaf, hooks in self._unsharded):
                return Mismatch(Cause.HOOK, "the hooks on a whole parameter have changed")
            self._registered = -1 if any(hooks for _, hooks in self._unsharded) else registered
        if [*map(len, self._containers.values())] != [*self._sizes.values()]:
            self._agreed.clear()
            self._doubtful = {id(table): table for table in self._tables}
        for table in self._watch.changed():
            agreed, now = self._agreed.get(id(table)), _values_of(table)
            if agreed is None or len(agreed) != len(now) or any(map(operator.is_not, agreed, now)):
                self._doubtful[id(table)] = table
        if self._doubtful and (mismatch := self._look_again()):
            return unrest_of([self.wrapper]) or mismatch
        if self._marks is not None and not self._has_its_marks():
            return Mismatch(Cause.ATTRIBUTE, "DDP has seen other parameters since it last reduced")
        return None

    def changes(self) -> Entries:
        """Return what differs from them by now."""
        values = [
            (table, name, _copied(table.get(name, MISSING)))
            for table in self._tables
            for name in self._differences(table)
        ]
        if self._marks is None or self._has_its_marks():
            return Entries(values, None)
        with modes.untraced():
            return Entries(values, (self._marks[0], self._marks[0].clone()))

    def restore(self) -> None:
        """Also undo a pass that an error has cut short."""
        changed = self.changes().values
        saved = [(t, name, self._saved[id(t)].get(name, MISSING)) for t, name, _ in changed]
        with modes.untraced():
            Entries(saved, self._marks).store()
        for each in fsdp2.parameters_of(self.wrapper) if fsdp2.is_sharded(self.wrapper) else ():
            fsdp2.free_unsharded(each)

    def _of_ddp(self, wrapper: nn.Module) -> Iterator[Table]:
        self.leaves = ddp.parameters_of(wrapper, buckets := ddp.buckets_of(wrapper.reducer))
        self.tensors = [*self.leaves, *wrapper.buffers(), *(b.buffer() for b in buckets)]
        self.hooks, self._had_a_hook = ddp.hook_objects(wrapper), ddp.has_a_hook(wrapper)
        if (marks := ddp.marks_of(wrapper)) is not None:
            self._marks = marks, marks.clone()
        yield vars(wrapper)
        yield from filter(None, (torch_private.registries(m)[1] for m in wrapper.modules()))  # type: ignore[misc]

    def _of_fsdp(self, wrapper: nn.Module) -> Iterator[Table]:
        parameters, holders = fsdp2.parameters_of(wrapper), fsdp2.holders_of(wrapper)
        self.tensors = [each.sharded_param for each in parameters]
        unsharded = [each for each in map(fsdp2.unsharded_of, parameters) if each is not None]
        self._unsharded = [(each, torch_private.hooks_on(each)) for each in unsharded]
        self.leaves = [*self.tensors, *unsharded]
        self.tensors += [each for parameter in parameters for each in fsdp2.kept_by(parameter)]
        self.slots = [GradientSlot(*each) for each in fsdp2.gradient_slots_of(wrapper)]
        values = (value for holder in holders for value in vars(holder).values())
        self.hooks = list(filter(_is_a_hook, values))
        yield from map(vars, (*holders, *parameters))
        yield from (table for each in parameters for table, _ in fsdp2.places_of(each))

    def _has_its_marks(self) -> bool:
        with modes.untraced():
            return self._marks is None or self._marks[0].equal(self._marks[1])

    def _look_again(self) -> Mismatch | None:
        for key, table in list(self._doubtful.items()):
            for name in self._differences(table):
                is_a_tensor = isinstance(table.get(name), Tensor)
                words = f"`{name}` of its {type(self.wrapper).__name__} has changed"
                return Mismatch(Cause.PARAMETER if is_a_tensor else Cause.ATTRIBUTE, words)
            self._agreed[key] = _values_of(self._doubtful.pop(key))
            for name, value in table.items():
                if type(value) in _CHANGEABLE and name not in _NOT_BOOKS:
                    self._containers[key, name], self._sizes[key, name] = value, len(value)
        return None

    def _differences(self, table: Table) -> Iterator[str]:
        saved = self._saved[id(table)]
        for name in (table.keys() | saved.keys()) - _NOT_BOOKS:
            now = unpatched(table, name, table.get(name, MISSING))
            if not _is_same(saved.get(name, MISSING), now):
                yield name


def has_new_tensors(entries: Entries) -> bool:
    """Say whether they hold what a capture has made, which no replay would make anew."""
    return any(True for _, _, value in entries.values for _ in trees.all_tensors(value))


def _is_a_hook(value: Any) -> bool:
    home = getattr(value, "__module__", None)
    is_known = known_code.is_known(home) or isinstance(value, nn.Module)
    return callable(value) and not is_known


def _values_of(table: Table) -> list[Any]:
    """Leave out the gradients, since one that anything refers to is copied out of its graph."""
    return [value for name, value in table.items() if name not in _GRADIENTS]


def _entries_of(table: Table) -> Table:
    return {k: _copied(unpatched(table, k, v)) for k, v in table.items() if k not in _NOT_BOOKS}


def _copied(value: Any) -> Any:
    return value.copy() if type(value) in _CHANGEABLE else value


def _is_same(was: Any, now: Any) -> bool:
    if was is now or type(was) is not type(now):
        return was is now
    if type(was) is dict:
        return was.keys() == now.keys() and all(_is_same(was[key], now[key]) for key in was)
    if isinstance(was, (list, tuple)):
        return len(was) == len(now) and all(map(_is_same, was, now))
    return (type(was) is set or reads.is_value(was)) and bool(was == now)


def _assign(table: Table, name: str, value: Any) -> None:
    """A container is refilled, as a hook may have it too."""
    if value is MISSING:
        del table[name]
    elif type(now := table.get(name)) is type(value) and type(value) in _CHANGEABLE:
        own: Any = now
        own.clear()
        (own.extend if type(value) is list else own.update)(value)
    else:
        table[name] = _copied(value)
