"""What a call of compiled code, which shows no instructions, does to lasting objects."""

from __future__ import annotations

import _thread
import builtins
import contextvars
import functools
import itertools
import operator
import random
import sys
import weakref
from collections import deque
from collections.abc import Callable, Iterable, Mapping, MappingView, Sequence
from types import FunctionType, MethodType, ModuleType
from typing import Any

import torch
from torch import Tensor

from .._compat import cuda, modes, private_code, switches
from .._core import trees
from .._core.introspection import cached_by_class
from .._core.patching import MISSING
from ..errors import Cause
from . import known_code, reads
from .accesses import Accesses
from .ledger import WHOLE, Place, Store
from .reads import CONTAINERS, Source

_CACHED: type = type(functools.cache(id))
_BUILT_IN = frozenset(map(type, (len, list.append, object().__str__, object.__str__)))
_LOCKS = (_thread.LockType, _thread.RLock)
_GETTERS = (operator.attrgetter, operator.itemgetter, operator.methodcaller)
_REITERABLE: Any = (*CONTAINERS, MappingView, torch.nn.ModuleList, torch.nn.Sequential)
_BY_NAME = (getattr, hasattr, setattr, delattr, vars)
_RAW = ("__getattribute__", "__setattr__", "__delattr__")
_WHOLE_STATE = ("__reduce_ex__", "__reduce__", "__getstate__", "format", "format_map")
_HOLDING = frozenset("append appendleft insert __setitem__ setdefault get pop".split())
_OF_CLASSES = "__new__ __init_subclass__ __class_getitem__ __subclasses__ mro".split()
_ON_THE_CPU = "draws random numbers on the CPU"
Arguments = Sequence[Any]


class Observer:
    """Is told, just before, of what may change state that no ledger has."""

    def before_draw(self, generator: Any) -> None:
        """A generator on the host is about to be used."""

    def before_extension(self, tensors: Sequence[Tensor]) -> None:
        """An extension is about to get these tensors or their addresses."""

    def before_module(self, module: torch.nn.Module) -> None:
        """A module is about to be called."""


class Calls:
    """Follows the calls that traced code makes."""

    def __init__(self, accesses: Accesses, observer: Observer) -> None:
        self._accesses, self._reads, self._stop = accesses, accesses.reads, accesses.stop
        accesses.follow = self.follow
        self._before_draw, self._before_extension = observer.before_draw, observer.before_extension
        #: By package, the first call of an extension that has not been seen to launch kernels.
        self.extensions: dict[str, str | None] = {}
        self.has_taken_an_address = self.has_locked = self.has_tallied = False
        #: The lines at which it reads values from the device by a method that is no operator.
        self.waits: list[str] = []
        self.uses_streams = self.asks_switches = False
        #: The ids of the tensors whose identity it has used.
        self.identified: set[int] = set()
        #: Whether the function that is running has been put in the place of one of torch's.
        self.is_in_a_stand_in: Callable[[], bool] = bool
        self.place: Callable[[], str] = str

    def follow(self, function: Any, args: Arguments, kwargs: Mapping[str, Any]) -> Any:
        """Return a function if one is to be shown the call's result."""
        while (kind := type(function)) in (MethodType, functools.partial):
            if kind is MethodType:
                function, args = function.__func__, (function.__self__, *args)
            else:
                args, kwargs = (*function.args, *args), {**function.keywords, **kwargs}
                function = function.func
        if kind is FunctionType:
            return None
        if (
            kind not in _BUILT_IN
            and type(self._accesses.on_class(kind, "__call__")) is FunctionType
        ):
            return None
        self._accesses.decisions += 1
        if issubclass(kind, type):
            return self._construct(function, args, kwargs)
        if kind is _CACHED or issubclass(kind, weakref.ref):
            return self._remembered(function, args, kwargs)
        if kind in _GETTERS:
            return self._get(function, args)
        name = getattr(function, "__name__", None) or kind.__name__
        owner = getattr(function, "__objclass__", None)
        receiver = getattr(function, "__self__", None)
        if owner is not None and receiver is None and args:
            receiver, *args = args
        elif owner is None and receiver is not None and _can_receive(type(receiver)):
            owner = _definer(receiver if isinstance(receiver, type) else type(receiver), name)
        if owner is not None:
            return self._method(receiver, owner, name, args, kwargs)
        home = getattr(function, "__module__", None) or kind.__module__
        if (qualified := getattr(function, "__qualname__", "")).startswith("_Variable"):
            home = f"{home}.{qualified.rpartition('.')[0]}"
        return self._function(function, home, name, args, kwargs)

    def _construct(self, kind: type, args: Arguments, kwargs: Mapping[str, Any]) -> Any:
        makers = [self._accesses.on_class(kind, name) for name in ("__new__", "__init__")]
        if not any(isinstance(each, (FunctionType, staticmethod)) for each in makers):
            if issubclass(kind, BaseException):
                return None
            base = _definer(kind, "__new__")
            base = kind if base.__name__ == "pybind11_object" else base
            home = "builtins" if kind.__name__ in known_code.BLIND else base.__module__
            return self._function(kind, home, base.__name__, args, kwargs)
        return None

    def _function(
        self, function: Any, home: str, name: str, args: Arguments, kwargs: Mapping[str, Any]
    ) -> Any:
        accesses, package = self._accesses, home.partition(".")[0]
        if package == "torch":
            return self._of_torch(f"{home}.{name}", function, args, kwargs)
        if function in _BY_NAME:
            return self._by_name(name.removesuffix("attr"), args, False)
        if function is len or function is bool:
            for each in args:
                accesses.measure(each, reads.size if function is len else reads.is_empty)
        elif function is id:
            self.identify(*args)
        elif function is dir:
            if args and (table := accesses.attribute(args[0], "__dict__", True)):
                self._reads.read(table, reads.keys)
        elif function is globals:
            return lambda table: self._reads.root(table, "globals()")
        elif function is builtins.__import__ or function is locals:
            return None
        elif function is isinstance or function is type:
            if (source := accesses.source_of(args[0])) is not None:
                self._reads.read(source, reads.class_of)
            accesses.use(args[1:2])
            if isinstance(args[0], Tensor) and source is None:
                kinds = args[1] if args[1:] and type(args[1]) is tuple else args[1:2]
                subclasses = (
                    each for each in kinds if isinstance(each, type) and each is not Tensor
                )
                accesses.asks_layout |= any(issubclass(each, Tensor) for each in subclasses)
        elif home in ("builtins", "sys", "posix", "_thread", "_contextvars"):
            self._use_by_name(name, f"{home}.{name}".removeprefix("builtins."), args, kwargs)
        elif home.startswith("numpy.random") or home == "_random":
            self._draw(args[0] if args else None)
        elif package in known_code.PURE_MODULES and name not in known_code.NUMPY_INPUT_AND_OUTPUT:
            self._use_by_name(name, None, args, kwargs)
        else:
            self._unknown(home, name, args, kwargs)
        return None

    def _use_by_name(
        self, name: str, unknown: str | None, args: Arguments, kwargs: Mapping[str, Any]
    ) -> None:
        if name in known_code.BLIND:
            return
        if unknown and name not in known_code.SHALLOW and name not in known_code.DEEP:
            self._stop(Cause.SIDE_EFFECT, known_code.effect_of(unknown))
        values = *args, *kwargs.values()
        if name in ("eval", "exec"):  # Unless they have a source, these globals were made for it.
            self._accesses.own.update(map(id, args[1:2]))
        is_shallow = name in known_code.SHALLOW
        for value in () if name in ("eval", "exec") else args if is_shallow else values:
            is_pairs = name.lower().endswith("dict") and not isinstance(value, dict)
            self._accesses.use(value, is_pairs or not is_shallow, may_be_opaque=is_shallow)
        # As with ``map``, it may call a function on the items of its other arguments.
        for function in filter(callable, values) if name != "defaultdict" else ():
            others = [each for each in values if each is not function]
            if name == "reduce" and function is getattr and type(args[1]) in (list, tuple):
                self._get(operator.attrgetter(".".join(args[1])), args[2:])
            elif type(function) in _GETTERS or any(function is each for each in _BY_NAME):
                self._apply_to_items(function, others)
            elif function is not id:
                self.follow(function, [each for each in others if not callable(each)] or [None], {})

    def _apply_to_items(self, getter: Any, values: Arguments) -> None:
        for value in filter(lambda each: isinstance(each, Iterable), values):
            if type(getter) is operator.attrgetter and isinstance(value, _REITERABLE):
                for each in value:
                    self._get(getter, [each])
            elif type(getter) is not operator.itemgetter:  # All items have been read.
                self._stop(Cause.ATTRIBUTE, "reads attributes from inside compiled code")

    def _method(
        self, receiver: Any, owner: type, name: str, args: Arguments, kwargs: Mapping[str, Any]
    ) -> Any:
        accesses, home = self._accesses, owner.__module__
        if name in _RAW:
            return self._by_name(name.strip("_")[:3], (receiver, *args), True)
        if home.partition(".")[0] == "torch":
            full_name = f"{home}.{owner.__name__}.{name}"
            return self._of_torch(full_name, None, (receiver, *args), kwargs)
        source = accesses.source_of(receiver)
        if source is not None:
            receiver = source.value
        is_own = source is None or isinstance(receiver, type)
        if isinstance(receiver, CONTAINERS):
            self._of_container(source, name, args, kwargs)
        elif owner is contextvars.ContextVar:
            accesses.effects += 1
            variable = self._reads.root(receiver, receiver.name)
            if (variable, None) not in self._reads.overwritten:
                self._reads.probe(variable, _value_of_variable, "value")
            self._reads.overwritten |= {(variable, None)} if name == "set" else set()
        elif owner in _LOCKS:
            self.has_locked = True
        elif owner is itertools.count and self.is_in_a_stand_in():
            self.has_tallied = True  # It counts calls of that function, and a replay makes none.
        elif isinstance(receiver, random.Random) or home.startswith("numpy.random"):
            self._draw(receiver)
        elif name in _WHOLE_STATE:
            for each in (receiver, *args, *kwargs.values()):
                accesses.use(each)
                accesses.use_attributes(each)
        elif name in ("__get__", "__set__") and hasattr(receiver, "__objclass__"):
            self._by_name(name.strip("_"), (args[0], receiver.__name__, *args[1:]), True)
        elif owner in (object, type) or name in _OF_CLASSES or isinstance(receiver, BaseException):
            self._use_by_name("__init__" if name == "__new__" else "type", None, args, kwargs)
        elif (
            (home == "builtins" and (is_own or owner.__name__ in known_code.PURE_TYPES))
            or (home.partition(".")[0] in known_code.PURE_MODULES | {"array", "_ctypes"})
        ) and name not in known_code.NUMPY_INPUT_AND_OUTPUT:
            self._use_by_name("", None, (receiver, *args), kwargs)
        else:
            if hasattr(owner, "__next__"):
                accesses.use(receiver)
            self._unknown(f"{home}.{owner.__name__}", name, (receiver, *args), kwargs)
        return None

    def _of_container(
        self, source: Source | None, name: str, args: Arguments, kwargs: Mapping[str, Any]
    ) -> None:
        accesses, container = self._accesses, source.value if source else None
        if source is None or not self._of_lasting_container(source, name, args, kwargs):
            accesses.effects += source is not None and name not in ("items", "keys", "values")
            accesses.use(container, is_deep=name in ("index", "count", "sort", "remove"))
            if name in ("sort", "index", "count", "remove"):
                self._use_by_name("", None, args, kwargs)
            for each in () if name in _HOLDING else args:
                is_pairs = name == "update" and not isinstance(each, dict)
                accesses.use(each, is_pairs, may_be_opaque=True)

    def _of_lasting_container(
        self, source: Source, name: str, args: Arguments, kwargs: Mapping[str, Any]
    ) -> bool:
        """Follow the methods that need less than all of it. Say whether this is one."""
        accesses, container = self._accesses, source.value
        is_dict, is_list = isinstance(container, dict), isinstance(container, (list, deque))
        if name == "__getitem__":
            accesses.raw_item(source, args[0])
        elif name in ("__len__", "__contains__"):
            accesses.measure(container, reads.has if args else reads.size, *args)
        elif is_dict and name in ("get", "pop", "setdefault", "__setitem__", "__delitem__"):
            if not name.startswith("__"):
                accesses.use(args[0])
                accesses.read_place(source, args[0])
            writes = name != "get" and not (name == "setdefault" and args[0] in container)
            if writes and (place := accesses.place_in(source, args[0])):
                accesses.write(place, Store.ASSIGN)
        elif is_dict and name == "update" and all(type(each) is dict for each in args):
            accesses.use(args[0] if args else None, is_deep=False)
            for key in (*(args[0] if args else ()), *kwargs):
                if place := accesses.place_in(source, key):
                    accesses.write(place, Store.ASSIGN)
        elif is_list and name == "append":
            accesses.write(Place(source, WHOLE), Store.APPEND, args)
        elif is_list and name == "extend" and type(args[0]) in (list, tuple):
            accesses.use(args[0], is_deep=False)
            accesses.write(Place(source, WHOLE), Store.APPEND, args[0])
        elif name == "clear":
            accesses.write(Place(source, WHOLE), Store.REFILL)
        else:
            return False
        return True

    def _by_name(self, verb: str, args: Arguments, is_raw: bool) -> None:
        if verb == "vars":
            self._accesses.attribute(args[0] if args else None, "__dict__", True)
        elif verb in ("set", "del"):
            self._accesses.set_attribute(
                args[0], args[1], args[-1], object.__setattr__ if is_raw else None
            )
        else:
            self._accesses.attribute(args[0], args[1], is_raw)

    def _get(self, getter: Any, args: Arguments) -> None:
        if type(getter) is operator.methodcaller:
            self._stop(Cause.SIDE_EFFECT, known_code.effect_of("operator.methodcaller"))
        for key in getter.__reduce__()[1]:
            if type(getter) is operator.itemgetter:
                self._accesses.item(args[0], key)
            elif type(getter) is operator.attrgetter:
                *path, last = key.split(".")
                value = args[0]
                for name in path:
                    self._accesses.attribute(value, name)
                    value = getattr(value, name)
                self._accesses.attribute(value, last)

    def _remembered(self, function: Any, args: Arguments, kwargs: Mapping[str, Any]) -> Any:
        """Asking a cache or a weak reference again is the read. A miss has just filled it."""
        if (source := self._accesses.source_of(function)) is None:
            return None
        for each in (*args, *kwargs.values()):
            if (argument := self._accesses.source_of(each)) is not None:
                argument.is_fixed = True
        call = tuple(args), tuple(kwargs.items())
        return lambda _: self._reads.read(source, reads.result, call)

    def _of_torch(
        self, name: str, function: Any, args: Arguments, kwargs: Mapping[str, Any]
    ) -> None:
        accesses, short = self._accesses, name.rpartition(".")[2]
        kind = private_code.kind_of_function(name)
        accesses.torch_calls += 1
        if ".Generator" in name:
            if short not in private_code.GENERATOR_METHODS:
                self._stop(Cause.SIDE_EFFECT, "sets a seed")
            elif short == "initial_seed" and (source := accesses.source_of(args[0])):
                self._reads.read(source, _seed_of)
        elif args and isinstance(args[0], private_code.STORE):
            self._stop(Cause.SIDE_EFFECT, "uses a store")
        elif (
            args
            and isinstance(args[0], private_code.FUTURE)
            and accesses.source_of(args[0]) is None
        ):
            self.hand_on(args[1:])
        elif kind == "operator":
            accesses.decisions -= 1
            self.uses_streams |= "Stream" in name
            if short == "data_ptr":
                self.has_taken_an_address = True
                self._extension_gets(args[:1])
            elif short in ("item", "tolist", "numpy") and args[0].device.type == cuda.TYPE:
                self.waits.append(self.place())
            elif short == "requires_grad_":
                accesses.set_attribute(args[0], "requires_grad", None)
            elif "hook" in short:
                self.hand_on(args)
            if short != "apply":
                is_left_to_cuda = kwargs.get("non_blocking") and short in ("to", "cuda", "copy_")
                values = *args, *kwargs.values()
                if is_left_to_cuda:
                    values = tuple(itertools.filterfalse(_is_pinned, values))
                accesses.use(values, may_be_opaque=True)
        elif short == "is_grad_enabled":
            accesses.asks_grad_mode = True
        elif kind == "getter" and function not in (None, *switches.ALL.values()) and not args:
            getter = self._reads.root(function, f"torch.{short}()")
            known = self._reads.probe(getter, reads.result, ((), ())).value
            if type(known) is bool and known != function():
                self._stop(Cause.ATTRIBUTE, f"asks `torch.{short}()`, which a capture changes")
        elif kind in ("getter", "setter"):
            self.asks_switches = True
        elif kind is None and "Script" in name:
            self._unknown("TorchScript", short, args, kwargs)
        elif kind is None:
            self._stop(Cause.SIDE_EFFECT, known_code.effect_of(name))

    def _unknown(self, home: str, name: str, args: Arguments, kwargs: Mapping[str, Any]) -> None:
        """An extension that gets tensors on the device launches kernels, which a graph repeats."""
        package, words = home.partition(".")[0], known_code.effect_of(f"{home}.{name}")
        if package in sys.stdlib_module_names and package != "ctypes":
            self._stop(Cause.SIDE_EFFECT, words)
            return
        self._accesses.use((args, kwargs), may_be_opaque=True)
        with modes.untraced():
            tensors = [t for t in trees.all_tensors((args, kwargs)) if t.device.type == cuda.TYPE]
        self._extension_gets(tensors)
        if tensors:
            self.extensions[package] = None
        else:
            self.extensions.setdefault(package, words + self.place())

    def _extension_gets(self, tensors: Sequence[Tensor]) -> None:
        self._accesses.effects += 1
        self._before_extension(tensors)

    def _draw(self, generator: Any) -> None:
        self._before_draw(generator)
        self._stop(Cause.HOST_RANDOM, _ON_THE_CPU)

    def hand_on(self, values: Iterable[Any]) -> None:
        """Follow torch's getting these, of which it may call any at any time."""
        for function in (v for v in values if callable(v) and not known_code.shows_its_effects(v)):
            name = getattr(function, "__qualname__", type(function).__name__)
            self._stop(Cause.SIDE_EFFECT, f"has torch call the compiled function `{name}`")

    def identify(self, *values: Any) -> None:
        for value in values:
            if (source := self._accesses.source_of(value)) is not None:
                source.is_fixed = True
            if isinstance(value, Tensor):
                self._accesses.effects += 1
                self.identified.add(id(value))


def _seed_of(generator: torch.Generator, _: None) -> int:
    return generator.initial_seed()


def _value_of_variable(variable: contextvars.ContextVar[Any], _: str) -> Any:
    try:
        return variable.get()
    except LookupError:
        return MISSING


@cached_by_class
def _can_receive(kind: type) -> bool:
    """A function has its module in that place, or pybind11's record of it."""
    return kind is not ModuleType and not kind.__name__.startswith(("PyCapsule", "pybind11_"))


@cached_by_class
def _definer(kind: type, name: str) -> type:
    """Return the compiled class that has this method."""
    members = ((base, vars(base).get(name)) for base in kind.__mro__)
    compiled = (b for b, m in members if m and not isinstance(m, (FunctionType, staticmethod)))
    return next(compiled, kind)


def _is_pinned(value: Any) -> bool:
    with modes.untraced():
        return isinstance(value, Tensor) and torch.cuda.is_available() and value.is_pinned()
