"""What a call has read of the objects that outlive it.

Note [Reads]
~~~~~~~~~~~~
An object is *lasting* if the call got it from a global, from a closure, from an argument that is
passed by identity, or from another lasting object. Each has a `Source`. A `Read` is one look into
it, which can be repeated at any time::

    loss * cfg.weights["kl"]      globals -> "cfg" -> __dict__ -> "weights" -> "kl" -> 0.1
    loss / len(dataset.samples)   ... -> "samples" -> len -> 4000, and nothing of the items

The same Python with the same arguments takes the same path while all its reads give what they gave.
A container or a plain object on the way may have been replaced, unless it is *fixed*, which means
that its identity was used.
"""

from __future__ import annotations

import copy
import ctypes
import functools
import reprlib
from collections import OrderedDict, deque
from collections.abc import Callable, Collection, Hashable, Iterable, Iterator
from types import (
    BuiltinMethodType,
    CellType,
    FunctionType,
    MethodType,
    MethodWrapperType,
    ModuleType,
)
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from .._compat import cuda, modes, private_code, torch_private
from .._core import patching, trees
from .._core.introspection import cached_by_class
from .._core.patching import MISSING
from ..errors import Cause
from .known_code import Role, role_of

CONTAINERS = (dict, list, tuple, deque, set)
NUMBERS = (int, float)
CAUSES = dict(
    zip(torch_private.REGISTRIES, (Cause.PARAMETER, Cause.BUFFER, Cause.SUBMODULE), strict=True)
)
#: What compiled wrappers hand their calls on to.
_WRAPPED = {
    MethodType: ("__func__", "__self__"),
    BuiltinMethodType: ("__self__",),
    MethodWrapperType: ("__self__",),
    staticmethod: ("__func__",),
    classmethod: ("__func__",),
    property: ("fget", "fset", "fdel"),
}
Fetch = Callable[[Any, Any], Any]


class Source:
    """A lasting object, and the first way by which the call got to it."""

    __slots__ = "cause is_fixed is_host is_namespace is_quiet key parent value".split()

    def __init__(self, value: Any, parent: Source | None, key: Any) -> None:
        self.value, self.parent, self.key = value, parent, key
        self.cause: Cause = parent.cause if parent else Cause.ATTRIBUTE
        #: Whether it is a table of attributes or variables, and whether that seldom changes.
        self.is_namespace = False
        self.is_quiet: bool = bool(parent and parent.is_quiet)
        self.is_fixed, self.is_host = parent is None, False

    @property
    def name(self) -> str:
        if self.parent is None:
            return str(self.key)
        return self.parent.name if self.is_namespace else self.parent.name_of(self.key)

    def name_of(self, key: Any) -> str:
        if key is None or type(self.value) is CellType:
            return self.name
        if not self.is_namespace and isinstance(self.value, (*CONTAINERS, Tensor)):
            return f"{self.name}[{reprlib.repr(key)}]"
        return f"{self.name}.{key}".removeprefix(".")

    @property
    def module(self) -> nn.Module | None:
        """The nearest module on the way to it."""
        if isinstance(self.value, nn.Module):
            return self.value
        return self.parent.module if self.parent else None


class Read(NamedTuple):
    """``fetch(owner.value, key)`` gave ``target.value``."""

    owner: Source
    fetch: Fetch
    key: Any
    target: Source
    #: The file and the line.
    site: tuple[str, int] | None

    @property
    def name(self) -> str:
        return self.owner.name_of(self.key if self.is_of_a_place else None)

    @property
    def is_of_a_place(self) -> bool:
        return self.fetch is item or self.fetch is attribute


def item(table: Any, key: Any) -> Any:
    if isinstance(table, dict):
        return dict.get(table, key, MISSING)
    base: Any = tuple if isinstance(table, tuple) else list if isinstance(table, list) else deque
    return base.__getitem__(table, key) if -size(table) <= key < size(table) else MISSING


def size(container: Any, _: None = None) -> int:
    return next(b for b in CONTAINERS if isinstance(container, b)).__len__(container)  # type: ignore[no-any-return,attr-defined]


def is_empty(container: Any, _: None) -> bool:
    return not size(container)


def has(container: Any, key: Any) -> bool:
    return (dict if isinstance(container, dict) else set).__contains__(container, key)  # type: ignore[attr-defined,no-any-return]


def keys(container: Any, _: None) -> Frozen:
    """An ``OrderedDict`` has an order of its own, and a subclass may have any ``__iter__``."""
    methods = (vars(base).get("__iter__") for base in type(container).__mro__)
    iterate: Any = next(each for each in methods if each and not isinstance(each, FunctionType))
    return Frozen(tuple(iterate(container)))


def attribute(owner: Any, name: str) -> Any:
    """Look an attribute up as compiled code does, without any ``__getattr__``."""
    try:
        return getattribute_of(type(owner))(owner, name)
    except (AttributeError, ValueError):  # The latter is for an empty cell.
        return MISSING


@cached_by_class
def getattribute_of(kind: type) -> Any:
    methods = (vars(base).get("__getattribute__") for base in kind.__mro__)
    return next(each for each in methods if each and not isinstance(each, FunctionType))


def holds_a_number(owner: Any, key: Any) -> bool:
    return type((item if isinstance(owner, CONTAINERS) else attribute)(owner, key)) in NUMBERS


def class_of(owner: Any, _: None) -> type:
    return type(owner)


def result(function: Any, call: tuple[tuple[Any, ...], tuple[tuple[str, Any], ...]]) -> Any:
    return function(*call[0], **dict(call[1]))


def data(owner: Any, part: Part | None) -> Data:
    return Data(owner if part is None else part.fetch(owner, part.key))


def frozen(owner: Any, part: Part) -> Frozen:
    return Frozen(part.fetch(owner, part.key))


class Part:
    """A fetch that makes a new object each time, and its key, which need not be hashable."""

    def __init__(self, fetch: Fetch, key: Any) -> None:
        self.fetch, self.key = fetch, key

    def __hash__(self) -> int:
        return hash(repr(self.key))

    def __eq__(self, other: Any) -> bool:
        return isinstance(other, Part) and repr(self.key) == repr(other.key)


class Frozen:
    """A result that is compared by equality."""

    def __init__(self, value: Any) -> None:
        self.value = value

    def __eq__(self, other: Any) -> bool:
        return type(other) is type(self) and bool(self.value == other.value)

    def __repr__(self) -> str:
        return reprlib.repr(self.value)


class Data(Frozen):
    """The bytes of an array, a buffer or a tensor on the host."""

    def __init__(self, owner: Any) -> None:
        self._owner = owner
        if isinstance(owner, Tensor):
            with modes.untraced():
                dense = owner.detach().resolve_conj().contiguous()
                content = ctypes.string_at(dense.data_ptr(), dense.nbytes)
                self.value = dense.dtype, dense.shape, content
        else:
            view = owner if hasattr(owner, "__array_interface__") else memoryview(owner)
            self.value = getattr(view, "dtype", None), view.shape, view.tobytes()

    def restore(self) -> None:
        owner, (dtype, shape, content) = self._owner, self.value
        if self == Data(owner):
            return
        if isinstance(owner, Tensor):
            owner.data.copy_(torch.frombuffer(bytearray(content), dtype=dtype).view(shape))
        elif dtype is not None:
            owner[...] = type(owner)(shape, dtype, content)
        else:
            memoryview(owner).cast("B")[:] = content

    def __repr__(self) -> str:
        dtype, shape, content = self.value
        if isinstance(self._owner, Tensor) and 0 < len(content) <= 64:
            return f"{torch.frombuffer(bytearray(content), dtype=dtype).view(shape)} on the host"
        return "..."


def is_value(value: Any) -> bool:
    """Say whether it is immutable, and has nothing lasting inside it."""
    return value is MISSING or _is_value_type(type(value))


@cached_by_class
def _is_value_type(kind: type) -> bool:
    is_scalar = kind.__module__ == "numpy" and kind.__name__.startswith("bool")
    return is_scalar or issubclass(kind, (*trees.VALUE_TYPES, Frozen))


class Reads:
    """The reads of one call, in their order. See Note [Reads]."""

    def __init__(self, reads: Iterable[Read] = (), sources: Iterable[Source] = ()) -> None:
        self.all: dict[Hashable, Read] = {read[:3]: read for read in reads}
        #: By the id of the object.
        self.sources = {id(source.value): source for source in sources}
        #: By the id of a code object, the lasting functions that have it.
        self.functions: dict[int, list[Source]] = {}
        #: The places whose value is the call's own by now, so that a read of them does not count.
        self.overwritten: set[tuple[Source, Any]] = set()
        #: Lookups whose reads are all among these, with the object or the result of each.
        self.followed: dict[Hashable, Any] = {}
        #: Gives the line that is running, or if asked the user's own line that has led to it.
        self.site: Callable[[bool], tuple[str, int] | None] = lambda _: None
        #: Is told when a tensor gets a source, and whether it needs a gradient.
        self.on_tensor: Callable[[Source, bool], None] = lambda *_: None

    def __iter__(self) -> Iterator[Read]:
        return iter(self.all.values())

    def of_place(self, table: Source, key: Any) -> list[Read]:
        found = (self.all.get((table, fetch, key)) for fetch in (item, attribute))
        return [read for read in found if read is not None]

    def copy(self) -> Reads:
        twin = Reads((), self.sources.values())
        twin.all, twin.functions = dict(self.all), {k: [*v] for k, v in self.functions.items()}
        twin.followed = dict(self.followed)
        return twin

    def root(self, value: Any, name: str, cause: Cause = Cause.ATTRIBUTE) -> Source:
        """Return the source of an object that lasts, though no read may have led to it."""
        if (source := self.sources.get(id(value))) is None:
            source = self._add(value, None, name)
            source.cause = cause
        source.is_fixed = True
        return self._opened(source)

    def read(self, owner: Source, fetch: Fetch, key: Any = None) -> Source:
        """Note a read, and return the source of what it gives."""
        if (known := self.all.get((owner, fetch, key))) is not None:
            return known.target
        value = patching.unpatched(owner.value, key, fetch(owner.value, key))
        if self.overwritten and (owner, key) in self.overwritten:
            return self.sources.get(id(value)) or Source(MISSING, owner, key)
        named = key if fetch is item or fetch is attribute else None
        target = self.sources.get(id(value)) or self._add(value, owner, named)
        self.all[owner, fetch, key] = Read(owner, fetch, key, target, self.site(False))
        return self._opened(target)

    def probe(self, owner: Source, fetch: Fetch, key: Any) -> Source:
        """Note a read through compiled code, which may give a new object each time."""
        value = fetch(owner.value, key)
        is_hashable = isinstance(key, Hashable) and type(key) not in (slice, tuple)
        if (is_value(value) or fetch(owner.value, key) is value) and (
            is_hashable or fetch is result
        ):
            return self.read(owner, fetch, key)
        return self.read(owner, data if has_data(value) else frozen, Part(fetch, key))

    def assume(self, owner: Source, fetch: Fetch, value: Any) -> None:
        """Note what a read would have given before the call's own writes."""
        read = Read(owner, fetch, None, Source(value, owner, None), self.site(False))
        self.all.setdefault(read[:3], read)

    def attributes_of(self, owner: Source) -> Source:
        if isinstance(owner.value, (ModuleType, Tensor)):
            table = self.link(attribute(owner.value, "__dict__"), owner)
        else:
            table = self.read(owner, attribute, "__dict__")
        table.is_namespace = True
        return table

    def contents(self, container: Source) -> list[Source]:
        """Read all of a container, and return its items."""
        value = container.value
        if not isinstance(value, (dict, set)):
            self.read(container, size)
            return [self.read(container, item, index) for index in range(size(value))]
        names = self.read(container, keys).value.value
        inner = [self.link(name, container) for name in names if not is_value(name)]
        if isinstance(value, dict):
            inner += (self.read(container, item, name) for name in names)
        return inner

    def link(self, value: Any, holder: Source) -> Source:
        """Return the source of an object that a lasting one cannot exchange for another."""
        source = self.sources.get(id(value)) or self._add(value, holder, None)
        source.is_fixed = holder.is_fixed = True
        return self._opened(source)

    def without(self, dropped: Collection[Read]) -> Reads:
        """Leave out these reads, and those of what only they have led to."""
        gone = {id(read) for read in dropped}
        kept = [read for read in self if id(read) not in gone]
        while orphans := {r.target for r in self if id(r) in gone} - {r.target for r in kept}:
            below = {id(r) for r in kept if r.owner in orphans and r.owner.parent is not None}
            if not below:
                break
            gone |= below
            kept = [read for read in kept if id(read) not in below]
        twin = Reads(kept, (each for each in self.sources.values() if each not in orphans))
        twin.functions = self.functions
        return twin

    def rebound(self, may_differ: Callable[[Any, Any], bool]) -> dict[Source, Source] | None:
        """Return copies of the sources that have what the reads give now, if `may_differ` allows
        that for each pair of values."""
        now: dict[Source, Any] = {}
        if any(differences(self, now, lambda s, new: is_same(s, new) or may_differ(s.value, new))):
            return None
        owners = (read.owner for read in self)
        twins = {source: copy.copy(source) for source in (*self.sources.values(), *owners, *now)}
        for source, value in now.items():
            twins[source].value = value
        return twins

    def over(self, twins: dict[Source, Source]) -> Reads:
        reads = (r._replace(owner=twins[r.owner], target=twins[r.target]) for r in self)
        moved = Reads(reads, map(twins.__getitem__, self.sources.values()))
        moved.functions = {k: [twins.get(s, s) for s in v] for k, v in self.functions.items()}
        return moved

    def _opened(self, source: Source) -> Source:
        """Read the parts of a partial, so that an equal one will do. This must come after the read
        that leads to it, as reads are made again in their order."""
        if type(source.value) is functools.partial and (source, attribute, "func") not in self.all:
            self.read(source, attribute, "func")
            for name in ("args", "keywords"):
                self.contents(self.read(source, attribute, name))
        return source

    def _add(self, value: Any, parent: Source | None, key: Any) -> Source:
        source = Source(value, parent, key)
        if is_value(value):
            return source
        self.sources[id(value)] = source
        kind = type(value)
        if issubclass(kind, Tensor):
            with modes.without_torch_function():
                source.is_host = value.device.type not in (cuda.TYPE, "meta")
                hooks, is_trainable = torch_private.hooks_on(value), value.requires_grad
            self.on_tensor(source, is_trainable)
            for hook in hooks:
                self.root(hook, "a hook")
        elif issubclass(kind, (nn.Module, type)):
            source.is_fixed = source.is_quiet = True
        elif issubclass(kind, ModuleType):
            source.is_fixed = True
            source.is_quiet = role_of(vars(value).get("__name__")) is not Role.USER
        elif kind is FunctionType:
            source.is_fixed = True
            self.functions.setdefault(id(value.__code__), []).append(source)
            for name in ("__wrapped__", private_code.COMPILED_FROM):  # By code that is not traced.
                self.link(vars(value).get(name), source)
        elif kind in (dict, OrderedDict) and parent and parent.is_namespace and key in CAUSES:
            source.is_namespace, source.cause = True, CAUSES[key]
        elif kind in _WRAPPED:
            for name in _WRAPPED[kind]:
                self.link(getattr(value, name), source)
        return source


def differences(
    reads: Iterable[Read], now: dict[Source, Any], fits: Callable[[Source, Any], bool]
) -> Iterator[tuple[Read, Any]]:
    """Make the reads again. Yield each that gives another object, with that object, unless that
    `fits`. `now` collects what the sources stand for."""
    broken: set[Source] = set()
    for read in reads:
        owner, fetch, key, target, _ = read
        if broken and owner in broken:
            broken.add(target)
            continue
        value = fetched(fetch, now.get(owner, owner.value), key)
        if value is not now.get(target, target.value) and (
            target in now or not fits(target, value)
        ):
            broken.add(target)
            yield read, value
        else:
            now[target] = value


def fetched(fetch: Fetch, owner: Any, key: Any) -> Any:
    """Return what a read gives now, were none of our own stand-ins in place."""
    try:
        return patching.unpatched(owner, key, fetch(owner, key))
    except Exception as error:
        return error


def is_same(target: Source, now: Any) -> bool:
    """Say whether another object will do in a target's place, if what was read of it agrees."""
    was = target.value
    if type(was) is not type(now):
        return False
    if is_value(was):
        try:
            return was == now if isinstance(was, Frozen) else trees.is_equal(was, now)  # type: ignore[no-any-return]
        except Exception:
            return False
    if type(was) is MethodType:
        return was.__func__ is now.__func__ and was.__self__ is now.__self__
    if type(was) is functools.partial:
        return not target.is_fixed
    is_plain = isinstance(was, CONTAINERS) or hasattr(was, "__dict__") or hasattr(was, "__slots__")
    return is_plain and not (target.is_fixed or isinstance(was, Tensor) or callable(was))


def has_data(value: Any) -> bool:
    """Say whether `Data` can take an object."""
    if isinstance(value, Tensor):
        return True
    if hasattr(type(value), "__array_interface__"):
        return not value.dtype.hasobject
    try:
        memoryview(value).release()
    except (TypeError, ValueError):
        return False
    return True
