"""Watch one real eager call for what its Python does that no replay would.

A capture runs a forward many times and a replay never, so this must be known before either. It
compares the state before and after, and so changes nothing about the call itself.
"""

from __future__ import annotations

import contextlib
import inspect
import itertools
from collections import deque
from collections.abc import Hashable, Iterable, Iterator, Mapping
from types import FunctionType, ModuleType
from typing import Any, NamedTuple

from torch import Tensor, nn

from .._compat import cuda, distributed, te, torch_private
from .._core import attachment, trees
from .._core.introspection import line_of
from .._tracing import generators
from ..errors import Cause, Mismatch

#: Of a long container, only the size and this many items at its end are compared.
_ITEMS = 32
_NOT_STATE = {*torch_private.MODULE_BOOKKEEPING, *torch_private.REGISTRIES, attachment.ATTACHMENT}


class Place(NamedTuple):
    """An attribute of a module, or a global or a closure's variable that its methods name."""

    module: nn.Module
    #: None for the random number generators on the host.
    name: str | None
    #: For a variable, a function that names it. Another's variable may have the same name.
    function: FunctionType | None = None


class Survey:
    """What one call changed, how long it took, and how much memory it left in use."""

    def __init__(self, module: nn.Module) -> None:
        self._module = module
        self.stopwatch = cuda.Stopwatch()
        self.changes: dict[Place, Hashable] = {}
        self._groups: set[Any] = set()
        self._kept: list[Any] = []  # So that no id is used twice.

    @contextlib.contextmanager
    def watching(self) -> Iterator[None]:
        before, allocated = dict(self._state()), cuda.allocated_bytes()
        with distributed.noting_groups(self._groups), self.stopwatch:
            yield
        self.allocated_bytes = cuda.allocated_bytes() - allocated
        self.changes = {place: now for place, now in self._state() if before.get(place, ()) != now}
        self._kept.clear()

    def blocker(self, earlier: Mapping[Place, Hashable]) -> tuple[nn.Module, Mismatch] | None:
        """Return a module that must stay eager, and why. A change counts if it leaves another
        value than it did in the `earlier` survey: a forward may well store its input's shape."""
        if self._groups:
            return self._module, Mismatch(Cause.COLLECTIVE, "it communicates with other ranks")
        for place, value in self.changes.items():
            if earlier.get(place, value) == value:
                continue
            if place.name is None:
                lines = (_line_naming(each, generators.DRAWS) for each in self._module.modules())
                words = f"it draws random numbers on the CPU{next(filter(None, lines), '')}"
                return place.module, Mismatch(Cause.HOST_RANDOM, words)
            line = _line_naming(place.module, f"^{place.name}$")
            words = f"{type(place.module).__name__} changes `{place.name}` on each call{line}"
            return place.module, Mismatch(Cause.SIDE_EFFECT, words)
        return None

    def _state(self) -> Iterator[tuple[Place, Hashable]]:
        values: list[Any] = []
        classes = set()
        for module in self._module.modules():
            if isinstance(module, te.MODULE_TYPES):  # These rewrite their attributes as they run.
                continue
            own = {
                name: value
                for name, value in vars(module).items()
                if name not in _NOT_STATE and not attachment.is_ours(value)
            }
            for name, value in own.items():
                yield Place(module, name), self._digest(value, tensors=False)
            functions = [value for value in own.values() if isinstance(value, FunctionType)]
            functions += _methods(type(module)) if type(module) not in classes else ()
            classes.add(type(module))
            values += own.values()
            for function in functions:
                for name, value in _variables(function):
                    values.append(value)
                    yield Place(module, name, function), self._digest(value, tensors=True)
        positions = map(generators.position, generators.on_the_host(values))
        yield Place(self._module, None), tuple(positions)

    def _digest(self, value: Any, tensors: bool, depth: int = 3) -> Hashable:
        """Without `tensors` they are left out, since a replay stores those on a module too."""
        if isinstance(value, trees.VALUE_TYPES):
            return repr(value) if value is not None else ()
        if isinstance(value, (nn.Module, ModuleType, type)) or not depth:
            return ()
        if isinstance(value, Tensor):
            self._kept.append(value)
            return id(value) if tensors else ()
        if isinstance(value, (dict, list, tuple, deque, set)):
            items: Any = value.values() if isinstance(value, dict) else value
            last = list(itertools.islice(items if type(items) is set else reversed(items), _ITEMS))
            if not tensors and last and any(True for _ in trees.all_tensors(last[0])):
                last = [item for item in last if not any(True for _ in trees.all_tensors(item))]
                return self._digests(last, tensors, depth)
            return (len(value), self._digests(last, tensors, depth)) if value else ()
        self._kept.append(value)
        fields = getattr(value, "__dict__", {}) if depth == 3 and not callable(value) else {}
        return id(value), self._digests(fields.values(), tensors, depth)

    def _digests(self, values: Iterable[Any], tensors: bool, depth: int) -> Hashable:
        return tuple(filter(None, (self._digest(value, tensors, depth - 1) for value in values)))


def _methods(kind: type) -> list[FunctionType]:
    """Return the functions that a class and its bases define, apart from those of torch."""
    classes = (each for each in kind.__mro__ if not each.__module__.startswith("torch."))
    members = (value for each in classes for value in vars(each).values())
    functions = (inspect.unwrap(value) for value in members if isinstance(value, FunctionType))
    return [function for function in functions if isinstance(function, FunctionType)]


def _variables(function: FunctionType) -> Iterator[tuple[str, Any]]:
    """Yield the globals and the closure's variables that a function names, if they hold data."""
    code, names = function.__code__, function.__globals__
    found = {name: names[name] for name in code.co_names if name in names}
    for name, cell in zip(code.co_freevars, function.__closure__ or (), strict=True):
        with contextlib.suppress(ValueError):  # It is empty.
            found[name] = cell.cell_contents
    return ((name, value) for name, value in found.items() if not callable(value))


def _line_naming(module: nn.Module, pattern: str) -> str:
    own = [value for value in vars(module).values() if isinstance(value, FunctionType)]
    methods = sorted(_methods(type(module)), key=lambda method: method.__name__ != "forward")
    functions = (f for f in (*own, *methods) if "init" not in f.__name__)
    return next(filter(None, (line_of(function, pattern) for function in functions)), "")
