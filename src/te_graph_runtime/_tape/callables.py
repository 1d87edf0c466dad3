"""What a call that the torch function mode may not see means for the calls that are pending."""

from __future__ import annotations

import builtins
import enum
import functools
import itertools
import sys
from collections.abc import Callable
from types import BuiltinMethodType, FunctionType, MethodType, MethodWrapperType, ModuleType
from typing import Any

import torch

from .._compat import cuda, torch_functions

#: The modules of the standard library through which other threads, processes or code get a turn.
_HANDING_OVER = frozenset(
    "_thread _queue _multiprocessing _posixsubprocess _ctypes ctypes _asyncio select signal".split()
)
_WAITING = frozenset("sleep fork forkpty system _exit execv execve".split())
_NO_LOCKS = frozenset("get_ident get_native_id _local allocate_lock RLock lock".split())
#: They call their first argument.
_APPLYING = (map, filter, functools.reduce, itertools.starmap)
_CACHED = type(functools.cache(bool))
REMEMBERED = 4096
#: It serves as ``id`` does. That takes four times as long where a library has added an audit hook.
key_of: Callable[[Any], int] = object.__hash__


class Verdict(enum.IntEnum):
    """What must happen before a call."""

    HARMLESS = enum.auto()
    #: It changes the `Context`.
    SETS_CONTEXT = enum.auto()
    #: It ends an autocast, whose casts later calls must not share.
    CLEARS_CASTS = enum.auto()
    #: It may rely on all earlier kernels having been launched.
    CUT = enum.auto()
    #: It may also launch kernels itself, or change how they are launched.
    FOREIGN = enum.auto()
    #: The function that makes it would act otherwise under a mode.
    AVOIDS_MODES = enum.auto()
    #: A debugger is about to take the place of the watch.
    ENDS_THE_WATCH = enum.auto()


_FIXED: dict[int, Verdict] = {
    **dict.fromkeys(map(key_of, torch_functions.CONTEXT_SETTERS), Verdict.SETS_CONTEXT),
    **dict.fromkeys(map(key_of, torch_functions.MODE_TESTS), Verdict.AVOIDS_MODES),
    key_of(torch.clear_autocast_cache): Verdict.CLEARS_CASTS,
    key_of(sys.settrace): Verdict.ENDS_THE_WATCH,
    key_of(sys.breakpointhook): Verdict.ENDS_THE_WATCH,
    key_of(breakpoint): Verdict.ENDS_THE_WATCH,
}
#: By their keys, callables and classes of callables that are harmless whatever they get.
harmless: dict[int, Any] = {}
harmless_classes: dict[int, type] = {}
#: Those that are harmless unless they get a tensor.
getters: dict[int, Any] = {}
#: By the keys of the classes that they are bound to, and their names: those classes.
_harmless_methods: dict[tuple[int, int, str], Any] = {}


def verdict_on(function: Any, first: Any) -> Verdict:
    """`first` is the call's first argument, or for a method its object."""
    if (fixed := _FIXED.get(key_of(function))) is not None:
        return fixed
    if len(harmless) + len(harmless_classes) + len(_harmless_methods) > REMEMBERED:
        for table in (harmless, harmless_classes, _harmless_methods):
            table.clear()
    kind: Any = type(function)
    if kind is MethodWrapperType or (kind is BuiltinMethodType and function.__module__ is None):
        return _of_a_builtin(function, first)
    if kind is MethodType:
        return verdict_on(function.__func__, function.__self__)
    if kind is functools.partial:
        return verdict_on(function.func, function.args[0] if function.args else first)
    if kind is _CACHED:
        return verdict_on(function.__wrapped__, first)
    if kind is FunctionType or type(kind.__call__) is FunctionType or not callable(function):
        harmless_classes[key_of(kind)] = kind
        return Verdict.HARMLESS
    if type(kind.__call__) is property:
        return verdict_on(function.__call__, first)
    return _of_any_other(function, first)[0]


def _of_a_builtin(function: Any, first: Any) -> Verdict:
    """One that is bound, as by ``super()``, is a new object each time. Its class tells the same."""
    owner = function.__self__
    home = owner if issubclass(type(owner), type) else type(owner)
    if (key := (key_of(home), key_of(type(owner)), function.__qualname__)) in _harmless_methods:
        return Verdict.HARMLESS
    verdict, is_general = _of_any_other(function, first)
    if verdict is Verdict.HARMLESS and is_general:
        _harmless_methods[key] = home
    return verdict


def _of_any_other(function: Any, first: Any) -> tuple[Verdict, bool]:
    """Also say whether it is a method with that verdict for any object of its class."""
    if any(function is each for each in _APPLYING):
        return verdict_on(first, None) if callable(first) else Verdict.HARMLESS, False
    owner = None if isinstance(function, type) else getattr(function, "__self__", None)
    is_of_pybind = type(owner).__name__.startswith(("PyCapsule", "pybind11_"))
    is_bound = not (owner is None or is_of_pybind or isinstance(owner, (ModuleType, type)))
    verdict, is_general = _of_compiled(function, owner if is_bound else first)
    # A method that is bound to a class is made anew each time, unless torch has it as a function.
    lasts = not is_bound and (
        not isinstance(owner, type) or torch_functions.is_an_operator(function)
    )
    if verdict is Verdict.HARMLESS and lasts and hasattr(function, "__name__"):
        if is_general:
            harmless[key_of(function)] = function
        elif function is not torch_functions.SET_EVAL_FRAME and not hasattr(
            function, "__objclass__"
        ):
            getters[key_of(function)] = function
    return verdict, is_general and (is_bound or isinstance(owner, type))


def may_launch(function: Any) -> bool:
    """Say whether a function that is foreign is likely to launch kernels, or to call back."""
    owner = getattr(function, "__self__", None)
    if isinstance(owner, type) and issubclass(owner, torch.autograd.Function):
        return True
    home = _home_of(getattr(function, "func", function))
    is_scripted = isinstance(function, (torch.ScriptMethod, torch.jit.ScriptFunction))
    return is_scripted or (not home.startswith("torch") and not isinstance(function, type))


def name_of(function: Any) -> str:
    function = (
        getattr(function, "func", function) if type(function) is functools.partial else function
    )
    owner = getattr(function, "__self__", None)
    name = str(getattr(function, "__name__", type(function).__name__))
    return f"{owner.__name__}.{name}" if isinstance(owner, type) else name


def _of_compiled(function: Any, first: Any) -> tuple[Verdict, bool]:
    """Also say whether the verdict holds for any arguments."""
    if isinstance(function, type):
        if type(function.__new__) is FunctionType:
            return Verdict.HARMLESS, True
        function = getattr(function.__new__, "__self__", None) or function
    elif getattr(function, "__name__", None) == "__new__":
        function = getattr(function, "__self__", function)
    elif torch_functions.is_an_operator(function):
        return Verdict.HARMLESS, True
    home, name = _home_of(function), getattr(function, "__name__", "")
    package = home.partition(".")[0]
    if package == "torch":
        return _of_torchs(function, name, first), False
    if package == "numpy":
        return Verdict.HARMLESS, True
    if package not in sys.stdlib_module_names:
        return Verdict.FOREIGN, True
    is_a_turn = (home in _HANDING_OVER and name not in _NO_LOCKS) or name in _WAITING
    if hasattr(function, "argtypes"):  # It is a function that ctypes has found.
        return Verdict.FOREIGN, True
    return Verdict.CUT if is_a_turn else Verdict.HARMLESS, True


def _of_torchs(function: Any, name: str, first: Any) -> Verdict:
    if torch.Generator in (function, type(first)):
        is_on_the_host = type(first) is torch.Generator and first.device.type != cuda.TYPE
        return Verdict.HARMLESS if is_on_the_host else Verdict.CUT
    if type(first) in (torch.Size, torch.device) or torch_functions.looks_at_metadata(name):
        return Verdict.HARMLESS
    if torch_functions.is_harmless(name) and not isinstance(first, torch.Tensor):
        return Verdict.HARMLESS
    is_an_order = any(word in name.lower() for word in ("synchronize", "seed", "memory", "cache"))
    return Verdict.CUT if is_an_order or "Event" in type(first).__name__ else Verdict.FOREIGN


def _home_of(function: Any) -> str:
    if isinstance(home := getattr(function, "__module__", None), str):
        return home
    owner = getattr(function, "__objclass__", None) or getattr(function, "__self__", function)
    if isinstance(owner, ModuleType):
        return owner.__name__
    if owner is None:  # A static method shows only the name of its class.
        kind = function.__qualname__.partition(".")[0]
        return "builtins" if hasattr(builtins, kind) else "torch" * kind.startswith("Tensor")
    kinds = *getattr(owner, "__mro__", ()), *type(owner).__mro__
    name = getattr(function, "__name__", "__call__")
    found = (k for k in kinds if name in vars(k) and type(vars(k)[name]) is not FunctionType)
    return str(next(found, kinds[0]).__module__)
