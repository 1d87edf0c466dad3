"""Whose code is whose, and which of it is known well enough to need no trace.

Every list here names what is safe. Python that is in none is traced, and a compiled function that
is in none keeps its caller from being graphed.
"""

from __future__ import annotations

import enum
import functools
import os
import re
import sys
import sysconfig
from collections.abc import Mapping
from pathlib import Path
from types import CodeType, FrameType, FunctionType, MethodType
from typing import Any

from .._compat import private_code, transformers
from ..errors import PACKAGE


class Role(enum.Enum):
    """How a trace treats the functions of a module."""

    #: Always traced.
    USER = enum.auto()
    #: Traced, unless it is only a helper of known code.
    INSTALLED = enum.auto()
    #: Traced if its caller is.
    STANDARD = enum.auto()
    #: Known code. It depends only on its arguments and on settings that have guards of their own.
    KNOWN = enum.auto()
    #: Known code that hands its arguments on to a function of someone else's.
    FORWARDING = enum.auto()
    #: It runs once, as an import does. Nothing inside it is traced.
    SETUP = enum.auto()
    #: It is ours, or has a guard of its own. Nothing inside it is traced.
    GUARDED = enum.auto()


#: The longest listed part of a module's name decides.
ROLES: dict[str, Role] = {
    PACKAGE: Role.FORWARDING,
    **{f"{PACKAGE}.{each}": Role.KNOWN for each in ("_tracing", "_compat", "_core", "_branches")},
    f"{PACKAGE}._core.trees": Role.GUARDED,
    f"{PACKAGE}._tape": Role.KNOWN,
    f"{PACKAGE}._tape.segment": Role.INSTALLED,
    **dict.fromkeys(("numpy", "triton", "transformer_engine"), Role.KNOWN),
    **dict.fromkeys(("numpy.random", "numpy.lib.npyio", "numpy.lib._npyio_impl"), Role.INSTALLED),
    "pydantic._internal._dataclasses": Role.KNOWN,  # It builds TE's recipes.
    "transformer_engine.pytorch.optimizers": Role.INSTALLED,
    **dict.fromkeys(
        "abc enum inspect linecache re typing warnings _py_warnings".split(), Role.KNOWN
    ),
    **dict.fromkeys(("importlib._bootstrap", "_frozen_importlib", "importlib"), Role.KNOWN),
    **dict.fromkeys(private_code.KNOWN, Role.KNOWN),
    **dict.fromkeys(private_code.FORWARDING, Role.FORWARDING),
    **dict.fromkeys(private_code.TRACED, Role.INSTALLED),
    **dict.fromkeys(private_code.SETUP, Role.SETUP),
}
_STANDARD_LIBRARY = sysconfig.get_path("stdlib")
#: These keep their own books on the modules whose calls they schedule.
FRAMEWORKS = ("megatron.",)
#: They run wherever an object happens to die, and only take it out of a weak container.
_WEAK_CALLBACKS = (("_weakrefset", "_remove"), ("weakref", "remove"))

#: Compiled functions, by module, whose result follows from their arguments.
PURE_MODULES = frozenset(
    """
    _abc _bisect _collections _collections_abc _decimal _functools _heapq _json _operator _sre
    _string _struct _typing _warnings _weakref cmath collections decimal functools itertools math
    operator re types typing unicodedata weakref numpy
    """.split()
)
#: Those of NumPy, apart from these.
NUMPY_INPUT_AND_OUTPUT = frozenset("dump fromfile tofile".split())
#: Built-in functions and types that look no further into an argument than at its own items.
SHALLOW = frozenset(
    """
    dict enumerate iter list next reversed tuple zip chain islice product repeat
    zip_longest deque defaultdict OrderedDict SimpleNamespace eval exec __new__ __init__
    """.split()
)
#: Those that look at no more than an argument's class.
BLIND = frozenset(
    """
    callable isinstance issubclass object partial property staticmethod classmethod super type
    __build_class__ __init_subclass__ __subclasses__ mro ref ReferenceType MethodType method
    exc_info exception intern getrecursionlimit get_ident Context ContextVar mappingproxy
    """.split()
)
#: Those that may look at all that an argument contains.
DEEP = frozenset(
    """
    abs all any ascii bin bool bytearray bytes chr compile complex divmod filter float format
    frozenset fspath hash hex int map max memoryview min oct ord pow range repr round set slice
    sorted str sum
    """.split()
)
#: The built-in types whose methods do nothing but compute, or run Python that is traced.
PURE_TYPES = frozenset(
    """
    bool bytearray bytes complex float frozenset function generator int memoryview method object
    property range slice str type dict_keys dict_values dict_items BaseException classmethod
    staticmethod getset_descriptor member_descriptor
    """.split()
)
#: The attributes of an array or a tensor that do not depend on its values.
METADATA = frozenset(
    "shape dtype ndim size device itemsize nbytes dim numel layout is_cuda".split()
)
_EFFECTS = {
    "^(print|input|breakpoint)$": "prints",
    r"^(_io|io|posix|_socket|socket)\.|^open$": "uses a file",
    r"^(time|datetime)\.": "reads the clock",
    r"^_queue\.": "uses a queue",
    "seed": "sets a seed",
    "memory": "asks how much memory is in use",
}


def role_of(name: str | None, file: str | None = None) -> Role:
    part = name
    while part:
        if part in ROLES:
            return ROLES[part]
        part = part.rpartition(".")[0]
    package = (name or "").partition(".")[0]
    file = file or getattr(sys.modules.get(name or ""), "__file__", None) or ""
    # Each part of the name is a folder or the file, and a package's own file is one deeper.
    depth = (name or "").count(".") + 1 + file.endswith("__init__.py")
    if package == "torch" or _is_installed(file.rsplit(os.sep, depth)[0]):
        return Role.INSTALLED
    is_standard = file.startswith(_STANDARD_LIBRARY) or not file
    return Role.STANDARD if package in sys.stdlib_module_names and is_standard else Role.USER


@functools.cache
def _is_installed(folder: str) -> bool:
    """Say whether an installer has put packages into this folder."""
    return bool(folder) and any(Path(folder).glob("*.dist-info"))


def role_of_code(code: CodeType, variables: Mapping[str, Any]) -> Role:
    name = variables.get("__name__") or private_code.author_of(code)
    if private_code.is_compiled(code):
        return Role.USER
    if private_code.is_setup(code, name):
        return Role.SETUP
    if private_code.is_plumbing(code, name):
        return Role.FORWARDING
    if code.co_name == transformers.COLLECTING_HOOK:
        return Role.GUARDED
    if code in private_code.READING_CODE:
        return Role.INSTALLED
    if (name, code.co_name) in _WEAK_CALLBACKS:
        return Role.FORWARDING
    if str(name).startswith("namedtuple_"):
        return Role.STANDARD
    role = role_of(name, variables.get("__file__"))
    # A wrapper of a module hands on the use of its attributes.
    is_a_wrappers = role is Role.FORWARDING and code.co_name in ("__getattr__", "__setattr__")
    return Role.INSTALLED if is_a_wrappers and str(name).startswith("torch.") else role


def is_known(name: str | None) -> bool:
    """Say whether a module is one of those that no trace looks into."""
    return role_of(name) in (Role.KNOWN, Role.FORWARDING, Role.GUARDED)


def is_users(frame: FrameType) -> bool:
    """Say whether a frame runs anything else than known code and its helpers."""
    name = frame.f_globals.get("__name__")
    is_torchs = (name or "").partition(".")[0] == "torch"
    return role_of(name) in (Role.USER, Role.INSTALLED) and not is_torchs


def _unwrapped(function: Any) -> Any:
    while type(function) in (functools.partial, MethodType):
        function = function.func if type(function) is functools.partial else function.__func__
    return function


def is_python(function: Any) -> bool:
    return FunctionType in (kind := type(_unwrapped(function)), type(kind.__call__))


def shows_its_effects(function: Any) -> bool:
    """Say whether a callable that untraced code calls is Python, or only computes."""
    if is_python(function := _unwrapped(function)) or isinstance(function, type):
        return True
    owner = getattr(function, "__objclass__", None) or getattr(function, "__self__", None)
    home = getattr(function, "__module__", None) or getattr(owner, "__module__", None) or ""
    if home == "builtins" and not isinstance(owner, type):
        return function.__name__ in DEEP | BLIND | {"len", "id"}
    return home.partition(".")[0] in PURE_MODULES - {"collections", "_collections"} | {"torch"}


#: Beyond its frames lies only the line that has started a trainer.
_UNDER_A_TRAINER = f"{PACKAGE}._dispatch.live_trainer"


def line_among(frames: list[tuple[FrameType, int]]) -> str:
    """Return " at FILE:LINE" for the first of these that is the user's own, or else nearest it."""
    others = [(frame, line) for frame, line in frames if is_users(frame)]
    own = [each for each in others if role_of(each[0].f_globals.get("__name__")) is Role.USER]
    return next((f" at {frame.f_code.co_filename}:{line}" for frame, line in own + others), "")


def present_line() -> str:
    """Do the same for the frames of the running call."""
    frame: FrameType | None = sys._getframe(1)
    nearest = None
    while frame is not None and (home := frame.f_globals.get("__name__")) != _UNDER_A_TRAINER:
        if (role := _role_of_users(home)) is Role.USER:
            break
        nearest, frame = nearest or (role and frame), frame.f_back
    else:
        frame = nearest or None
    return f" at {frame.f_code.co_filename}:{frame.f_lineno}" if frame else ""


@functools.cache
def _role_of_users(name: str | None) -> Role | None:
    is_foreign = (name or "").partition(".")[0] not in ("torch", PACKAGE)
    return role if is_foreign and (role := role_of(name)) in (Role.USER, Role.INSTALLED) else None


def effect_of(function: str) -> str:
    """Say, to follow "it", what a compiled function of this full name does."""
    known = (words for pattern, words in _EFFECTS.items() if re.search(pattern, function))
    return next(known, f"calls the unknown function `{function}`")
