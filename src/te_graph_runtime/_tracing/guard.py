"""The check on every call that all that a forward has read is still as it was. See Note [Reads].

In a training step, each object that the check touches is a cache miss. So it compares only
identities, and those in dicts that seldom change only when one of those has. It makes the
reads again one by one when such a comparison fails.
"""

from __future__ import annotations

import contextlib
import functools
import operator
import reprlib
from collections import Counter, OrderedDict, defaultdict, deque
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from types import CellType
from typing import Any

from torch import Tensor, UntypedStorage, nn

from .._compat import dict_versions, object_watches, switches, torch_private, transformers
from .._core import memory, trees
from .._core.patching import MISSING
from ..errors import PACKAGE, Cause, Mismatch
from . import reads, tensor_guard
from .ledger import Place, Store
from .reads import Read, Reads, Source
from .tensor_guard import TensorGuard

#: Lists the tables of hooks that concern a graph, each with its owner's name.
HookTables = Callable[[], Iterable[tuple[str, Mapping[int, Any]]]]
_requires_grad = operator.attrgetter("requires_grad")
_call = getattr(operator, "call", operator.methodcaller("__call__"))
#: A dict that has changed this often is compared on every call, so that the others need not be.
BUSY = 4
#: The items of a longer list are compared in one go.
LONG = 16
_PLAIN_DICTS, _PLAIN_LISTS = (dict, OrderedDict), (list, deque)


class Guard:
    """Holds while the same Python would launch the same kernels on the same memory."""

    def __init__(
        self,
        known: Reads,
        settings: switches.Switches,
        hook_tables: HookTables = tuple,
        moving: Collection[int] = (),
    ) -> None:
        """The tensors whose ids are in `moving` may change their address."""
        self.reads, self._hook_tables = known, hook_tables
        #: Tensors that the graph uses, though no read has led to them.
        self.loose: list[TensorGuard] = []
        #: Memory that must outlive the graph, though no change to it can be told.
        self.kept: list[Any] = []
        self.tensors = {
            source: TensorGuard(source.value, may_move=id(source.value) in moving)
            for source in known.sources.values()
            if isinstance(source.value, Tensor) and not _is_only_data(source)
        }
        self._switches, self._settings = settings, switches.values(settings)
        self._getters = switches.quick_getters(settings)
        self._answers = [getter() for getter in self._getters]
        self._hooks = [(name, table, dict(table)) for name, table in hook_tables()]
        self._hooks_registered = -1 if self._hooks else None
        #: What transformers' hooks inside the module can collect.
        self._collectable: frozenset[str] = frozenset()
        #: The sources whose object has been replaced by one that will do.
        self._restless: set[Source] = set()
        self._quiet_checks: list[Callable[[], bool]] = [bool]
        self._other_checks: list[Callable[[], bool]] = [bool]
        self._all_checks = self._other_checks
        self._watch, self._is_in_doubt = dict_versions.DictWatch(()), True
        #: By the id of a table that was taken for quiet, how often it has changed to no effect.
        self._changes: Counter[int] = Counter()
        self._trainable = [s.value for s, guard in self.tensors.items() if guard.is_trainable]
        #: If False, `has_frozen` would say so too whenever `mismatch` has just found nothing.
        self.may_have_frozen = True

    @property
    def storages(self) -> set[UntypedStorage]:
        """The memory of the tensors that were read."""
        values = (source.value for source in self.reads.sources.values())
        return memory.storages_of(each for each in values if isinstance(each, Tensor))

    def mismatch(self, has_the_same_tensors: bool = False) -> Mismatch | None:
        """The caller may know that no tensor has got another layout since the last check."""
        if (changed := self._watch.changed()) or self._is_in_doubt:
            self._note_changes(changed)
        checks = self._other_checks if has_the_same_tensors else self._all_checks
        if self._is_in_doubt or not all(map(_call, checks)):
            if mismatch := self.changed(adopts=True):
                return mismatch
            self._index()
        try:
            holds = [*map(_call, self._getters)] == self._answers
        except RuntimeError:
            holds = False
        # A checkpoint's recomputation must take the route of its forward.
        if not holds and torch_private.backward_id() == -1:
            if mismatch := self.settings_mismatch():
                return mismatch
        if self._hooks_registered is not None:
            if (registered := torch_private.hooks_registered()) != self._hooks_registered:
                if mismatch := self._new_hook():
                    return mismatch
                self._hooks_registered = registered
            if self._collectable and (wanted := transformers.being_collected(self._collectable)):
                return Mismatch(Cause.HOOK, f"transformers collects {wanted} with hooks inside it")
        return None

    def settings_mismatch(self) -> Mismatch | None:
        for name, now in switches.values(self._switches).items():
            if now != (was := self._settings[name]):
                words = f"torch's setting `{name}` was {was} at capture, but is now {now}"
                return Mismatch(Cause.ATTRIBUTE, words)
        return None

    def has_frozen(self) -> bool:
        """Say whether a tensor that was trainable at capture no longer is."""
        return not all(map(_requires_grad, self._trainable))

    def has_lost_parameters(self) -> bool:
        """Say whether a parameter that it read has been replaced, or has moved."""
        own = (
            r for r in self.reads if r.owner.cause is Cause.PARAMETER and r.target in self.tensors
        )
        now = ((read, reads.fetched(read.fetch, read.owner.value, read.key)) for read in own)
        return any(self.tensors[read.target].has_moved(value) for read, value in now)

    def changed(self, adopts: bool = False) -> Mismatch | None:
        """Make every read again. If it `adopts`, take on the objects that will do as well."""
        now: dict[Source, Any] = {}
        for read, value in reads.differences(self.reads, now, self._fits):
            return self._mismatch(read, value)
        for source, guard in self.tensors.items():
            if words := guard.difference(now.get(source, source.value)):
                return Mismatch(_cause_of(source.parent, source), f"`{source.name}` {words}")
        for name, table, known in self._hooks:
            if [number for number in table if number in known] != [*known]:
                return _hooks_changed(name)
        for guard in self.loose:
            if words := guard.difference(guard.tensor()):
                cause = Cause.PARAMETER if guard.is_trainable else Cause.TENSOR
                return Mismatch(cause, f"a tensor that it uses from outside its modules {words}")
        for source, value in now.items() if adopts else ():
            if value is not source.value and not isinstance(value, reads.Frozen):
                source.value = value
                self._restless.add(source)
        return None

    @contextlib.contextmanager
    def as_captured(self, with_objects: bool = False) -> Iterator[None]:
        """Give the hooks and the places what they had: plain values, and if asked objects too."""
        with contextlib.ExitStack() as stack:
            for read, value in list(reads.differences(self.reads, {}, self._fits)):
                is_a_place = read.fetch is reads.item or type(read.owner.value) is CellType
                are_plain = reads.is_value(read.target.value) and reads.is_value(value)
                if is_a_place and (are_plain or with_objects):
                    place = Place(read.owner, read.key)
                    stack.callback(place.store, Store.ASSIGN, value)
                    place.store(Store.ASSIGN, read.target.value)
            for _, hooks, known in self._hooks:
                if hooks != known:
                    stack.enter_context(torch_private.emptied([hooks]))
                    stack.callback(hooks.clear)  # type: ignore[attr-defined]
                    hooks.update(known)  # type: ignore[attr-defined]
            yield

    def _note_changes(self, tables: Sequence[Any]) -> None:
        was_in_doubt = self._is_in_doubt
        self._is_in_doubt = not all(map(_call, self._quiet_checks))
        if self._watch.works and not (was_in_doubt or self._is_in_doubt):
            self._changes.update(map(id, tables))
            if any(self._changes[id(each)] == BUSY for each in tables):
                self._is_in_doubt = True  # That leads to a new index.

    def _fits(self, target: Source, value: Any) -> bool:
        if (guard := self.tensors.get(target)) is not None:
            return guard.difference(value) is None
        if target.is_host:  # Any use of its values is a read too.
            return isinstance(value, Tensor) and trees.describe(value) == trees.describe(
                target.value
            )
        return reads.is_same(target, value)

    def _mismatch(self, read: Read, now: Any) -> Mismatch:
        def words() -> str:
            guard = self.tensors.get(read.target)
            found = guard and guard.difference(now)
            return (f"`{read.name}` {found}" if found else in_words(read, now)) + _used_at(read)

        cause = _cause_of(read.owner, read.target)
        return Mismatch(Cause.MODE if read.key in {"training"} else cause, words)

    def _new_hook(self) -> Mismatch | None:
        known = {number for _, _, hooks in self._hooks for number in hooks}
        for name, table in self._hook_tables():
            for number, hook in table.items():
                if output := transformers.output_collected_by(hook):
                    self._collectable |= {output}
                elif number not in known and not _is_ours(hook):
                    return _hooks_changed(name)
        return None

    def _index(self) -> None:
        """All reads must hold."""
        quiet, busy, restless = _Identities(), _Identities(), self._restless
        again: list[Read] = []
        for read in self.reads:
            # A large size is another object each time.
            is_stable = read.target not in restless or read.fetch is reads.size
            is_stable = is_stable and read.owner not in restless
            is_quiet = read.owner.is_quiet and isinstance(read.owner.value, dict)
            is_quiet = is_quiet and self._changes[id(read.owner.value)] < BUSY
            if not (is_stable and (quiet if is_quiet else busy).add(read)):
                again.append(read)
        for _, table, known in self._hooks:
            quiet.entries += [(table, number, table[number]) for number in known]
            quiet.equal += [(table, tuple, tuple(table))] * (len(known) > 1)
        self._watch, self._is_in_doubt = dict_versions.DictWatch(quiet.tables()), False
        self._watch.changed()
        quick = {s: g for s, g in self.tensors.items() if g.is_quick and s not in restless}
        slow = [(s, g) for s, g in self.tensors.items() if s not in quick]
        loose = [guard for guard in self.loose if not guard.is_quick]
        plain: Any = [s.value for s in quick] + [g.tensor() for g in self.loose if g.is_quick]
        checks = tensor_guard.quick_checks(plain)
        self._trainable = [s.value for s, guard in self.tensors.items() if guard.is_trainable]
        self._trainable += (g.tensor() for g in self.loose if g.is_trainable and g.is_quick)
        self.may_have_frozen = self.has_frozen() or any(guard.is_trainable for _, guard in slow)
        fits = self._fits

        def rest_holds() -> bool:
            if again:
                now: dict[Source, Any] = {}
                if any(reads.differences(again, now, fits)):
                    return False
                for source, value in now.items():
                    if value is not source.value and not isinstance(value, reads.Frozen):
                        if source not in restless:
                            return False
                        source.value = value
            for source, guard in slow:
                if guard.difference(source.value):
                    return False
            for guard in loose:
                if guard.difference(guard.tensor()):
                    return False
            return True

        self._quiet_checks = quiet.checks()
        self._other_checks = [rest_holds] if again or slow or loose else []
        self._other_checks += busy.checks()
        self._all_checks = [*self._other_checks, *checks]


class _Identities:
    """Reads that hold for as long as they give the very same objects."""

    def __init__(self) -> None:
        self.entries: list[tuple[Any, Any, Any]] = []
        #: By the id of a list: itself, and as many of its first items as have been read in order.
        self._runs: dict[int, tuple[Any, list[Any]]] = {}
        #: Those of dicts that would fill in a key that is missing.
        self._present: list[tuple[Any, Any, Any]] = []
        self._absent: dict[int, tuple[Any, set[Any]]] = {}
        self._getters: list[tuple[Callable[[], Any], Any]] = []
        self.equal: list[tuple[Any, Callable[[Any], Any], Any]] = []
        #: Those whose class has been read, and those whose ``__dict__`` has.
        self._objects: list[Any] = []
        self._owners: list[Any] = []
        self._objects_hold: Callable[[], bool] = bool

    def add(self, read: Read) -> bool:
        """Say whether the read is of a kind that this can check."""
        owner, fetch, key = read.owner.value, read.fetch, read.key
        is_dict = type(owner) in _PLAIN_DICTS
        if isinstance(owner, tuple) and fetch in (reads.item, reads.size, reads.is_empty):
            return True
        if fetch is reads.class_of:
            self._objects.append(owner)
        elif fetch is reads.attribute and key == "__dict__" and issubclass(type(owner), nn.Module):
            self._owners.append(owner)
        elif type(owner) is defaultdict and fetch is reads.item and key in owner:
            self._present.append((owner, key, owner[key]))
        elif is_dict and fetch in (reads.item, reads.has):
            if key in owner:
                self.entries.append((owner, key, owner[key]))
            else:
                self._absent.setdefault(id(owner), (owner, set()))[1].add(key)
        elif (
            type(owner) in _PLAIN_LISTS and fetch is reads.item and read.target.value is not MISSING
        ):
            if len(owner) > LONG and key == len(items := self._run_of(owner)):
                items.append(owner[key])
            else:
                self.entries.append((owner, key, owner[key]))
        elif (is_dict or type(owner) in _PLAIN_LISTS) and fetch in (reads.size, reads.is_empty):
            measure = len if fetch is reads.size else bool
            self.equal.append((owner, measure, measure(owner)))
        elif is_dict and fetch is reads.keys and all(type(each) in (str, int) for each in owner):
            self.equal.append((owner, tuple, tuple(owner)))
        elif fetch is reads.attribute and read.target.value is not MISSING:
            getter = functools.partial(reads.getattribute_of(type(owner)), owner, key)
            if getter() is not getter() or getter() is not read.target.value:
                return False
            self._getters.append((getter, getter()))
        else:
            return False
        return True

    def _run_of(self, owner: Any) -> list[Any]:
        return self._runs.setdefault(id(owner), (owner, []))[1]

    def tables(self) -> list[Any]:
        rows: list[Sequence[Any]] = [
            *self.entries,
            *self._runs.values(),
            *self._present,
            *self._absent.values(),
            *self.equal,
        ]
        return list({id(row[0]): row[0] for row in rows}.values())

    def checks(self) -> list[Callable[[], bool]]:
        """Return the least that does what `hold` does. No read may be added afterwards."""
        self._objects_hold = object_watches.of_classes_and_dicts(self._objects, self._owners)
        if self._getters or self.tables():
            return [self.hold]
        return [self._objects_hold] if self._objects or self._owners else []

    def hold(self) -> bool:
        try:
            for table, key, value in self.entries:
                if table[key] is not value:
                    return False
            for getter, value in self._getters:
                if getter() is not value:
                    return False
        except (LookupError, AttributeError, ValueError):
            return False
        for table, items in self._runs.values():
            if len(table) < len(items) or not all(map(operator.is_, table, items)):
                return False
        for table, key, value in self._present:
            if table.get(key, MISSING) is not value:
                return False
        for table, keys in self._absent.values():
            for key in keys:
                if key in table:
                    return False
        for table, measure, value in self.equal:
            if measure(table) != value:
                return False
        return self._objects_hold()


def in_words(read: Read, now: Any) -> str:
    """Say how a read differs, other than for a tensor."""
    name, was = f"`{read.name}`" if read.name else "the module", read.target.value
    if read.fetch is reads.size:
        return f"{name} was captured with {was} items, but now has {now}"
    if read.fetch in (reads.keys, reads.has, reads.is_empty):
        if read.owner.key in reads.CAUSES:
            return f"{name} gained or lost a {reads.CAUSES[read.owner.key]}"
        return f"{name} was captured with other items, or with another order of them"
    if read.fetch is reads.holds_a_number:
        return f"`{read.owner.name_of(read.key)}`, to which it adds, is no number now"
    if read.fetch is reads.class_of:
        return f"{name} has another class by now"
    if was is MISSING or now is MISSING:
        return f"{name} was {'set' if was is MISSING else 'removed'} after the capture"
    if not (reads.is_value(was) and reads.is_value(now)):
        return f"{name} was replaced after the capture"
    was, now = (repr(v) if isinstance(v, reads.Frozen) else reprlib.repr(v) for v in (was, now))
    if was == now:
        return f"{name} was changed after the capture"
    return f"{name} was captured as {was}, but is now {now}"


def _used_at(read: Read) -> str:
    is_shown = read.site is not None and read.owner.module is None
    return " (it is used at {}:{})".format(*read.site) if read.site and is_shown else ""


def _cause_of(owner: Source | None, target: Source) -> Cause:
    if owner is None:
        return Cause.TENSOR
    if owner.key in reads.CAUSES or owner.cause in (Cause.FP8, Cause.OPTIMIZER, Cause.CONSTANT):
        return owner.cause
    is_data = isinstance(target.value, (Tensor, reads.Data)) and owner.module is None
    if owner.parent is not None and owner.parent.cause is Cause.PARAMETER and owner.is_namespace:
        return Cause.BUFFER  # It hangs on a parameter, as ``main_grad`` does.
    return Cause.TENSOR if is_data else Cause.ATTRIBUTE


def _is_only_data(source: Source) -> bool:
    """Say whether it is a tensor whose memory no graph can point to."""
    return source.is_host and not (source.value.requires_grad or source.value.is_pinned())


def _hooks_changed(name: str) -> Mismatch:
    return Mismatch(Cause.HOOK, f"the hooks of {name} changed after the capture")


def _is_ours(hook: object) -> bool:
    return (getattr(hook, "__module__", None) or "").startswith(f"{PACKAGE}.")
