"""Walk from a function and its arguments to all that a traced call has used, and that is left.

Note [Variables]
~~~~~~~~~~~~~~~~
A `PythonTrace` says what each line used of which object, temporaries included. The walk starts from
what lasts, which is the globals on those lines, the function and its arguments, and follows only
those uses. Each place on the way becomes a dependency::

    def step(self, x):                        self.model       and all modules and tensors in it
        loss = self.model(x).loss             cfg, cfg.beta    but not cfg.epoch, which no line uses
        (loss * cfg.beta).backward()          nothing of `loss`, to which nothing leads any more

Where a line cannot be followed, more is guarded and not less. A container that is used other than
with a constant key is guarded whole. An object that came out of one, or out of a call, has each
attribute guarded whose name is on any line. One that a temporary may have held has those guarded
that were used through any temporary. Compiled code shows no lines, so all that its functions
name is guarded, and all attributes of its modules.
"""

from __future__ import annotations

import builtins
import contextlib
import importlib.util
import re
import sys
from collections import deque
from collections.abc import Mapping, Sequence
from types import CodeType, FunctionType, ModuleType
from typing import Any, NamedTuple

from torch import Tensor, nn
from torch.optim import Optimizer
from torch.optim.swa_utils import AveragedModel

from .._compat import cuda, modes, te, torch_private
from .._core import attachment, trees
from .._core.attributes import MISSING
from .._guards.dependencies import CAUSES, Dependency, of_te_module
from .._guards.expectations import (
    Expectation,
    ExpectedContainer,
    ExpectedContents,
    ExpectedEnds,
    ExpectedTensor,
)
from .._guards.tensor_guard import TensorGuard
from ..errors import Cause
from . import bytecode, effects, tables
from .bytecode import Item, Path
from .hidden_code import Uses, code_in, forward_methods, nested_code
from .python_trace import PythonTrace, Site, at, is_traced

#: Of a longer container only the ends are guarded, and of more bytes on the host only the address.
MOST_ITEMS, MOST_BYTES = 4096, 1 << 20
_CONTAINERS = (dict, list, tuple, deque)
#: Through these, code that is not traced copies or dumps an object.
_WHOLE_STATE = (bytecode.EVERY, "__reduce_ex__", "__pydantic_serializer__")
_NO_RECORDS = (*_CONTAINERS, *trees.VALUE_TYPES, Tensor, FunctionType, ModuleType, type)
_STRUCTURE = {*torch_private.MODULE_BOOKKEEPING, *torch_private.REGISTRIES, attachment.ATTACHMENT}


class _Origin(NamedTuple):
    """What messages call an object, and the line that led to it."""

    name: str
    site: Site | None
    uses: Uses = Uses.TRACED


class Reachable:
    """The dependencies of one traced call, as things are now. See Note [Variables]."""

    def __init__(self, trace: PythonTrace, roots: Mapping[str, Any]) -> None:
        self._trace = trace
        #: Those in modules, which seldom change, and those in all other objects.
        self.in_modules: list[Dependency] = []
        self.in_variables: list[Dependency] = []
        self.sites: dict[str, Site | None] = {}
        self.modules: dict[nn.Module, str] = {}
        self.tensors: dict[int, Tensor] = {}
        self.objects: dict[int, Any] = {}
        #: The containers that are guarded whole.
        self.containers: dict[int, Any] = {}
        self.kept: list[Any] = []
        #: What the call did that no variable shows, to follow "it".
        self.effects = [f"logs a message{at(trace.logged_at)}"] if trace.logged_at else []
        self._places: set[tuple[int, Any, bool]] = set()
        self._visited: set[tuple[int, Uses]] = set()
        self._module_tables: set[int] = set()
        self._methods: set[tuple[type, str]] = set()
        self._guards: dict[int, TensorGuard] = {}
        self._pending: list[tuple[Any, _Origin]] = []
        #: The objects that were used as a whole, so that a temporary may have held them.
        self._ends: dict[int, Any] = {}
        self._handed_on: list[tuple[Any, _Origin]] = []
        lines = [bytecode.lines_of(code)[number] for code, number in trace.sites]
        self._attributes = {name for line in lines for name in line.attributes | line.strings}
        self._keys = {key for line in lines for key in line.keys}
        self._locals = {name for line in lines for name, _ in line.locals}
        self._lines = list(trace.sites)
        self._codes = {code for code, _ in trace.sites}
        self.keywords = {name for code in self._codes for name in bytecode.keywords_in(code)}
        self._pending += [(value, _Origin(name, None)) for name, value in roots.items()]
        for (site, variables), line in zip(trace.sites.items(), lines, strict=True):
            self._follow_globals(line, variables, site, Uses.TRACED)
            self._follow_imports(line, variables, site)
        self._walk()
        strays = self._stray_attributes(lines)
        while self._handed_on:
            value, origin = self._handed_on.pop()
            for name in strays.intersection(self._unseen_attributes(value, Uses.BY_NAME)):
                self._follow(value, (name,), origin._replace(uses=Uses.BY_NAME))
            self._walk()
        del self._trace, self._visited, self._guards

    def first_site_of(self, pattern: str) -> Site | None:
        """Return the first line that ran and that has a global or an attribute of such a name."""
        for code, number in self._lines:
            line = bytecode.lines_of(code)[number]
            if any(re.match(pattern, name) for name in (*line.attributes, *dict(line.globals))):
                return code, number
        return None

    def _walk(self) -> None:
        while self._pending:
            self._visit(*self._pending.pop())

    def _stray_attributes(self, lines: Sequence[bytecode.Line]) -> set[Any]:
        """Return the names that were used of something that came out of a temporary."""
        names: set[Any] = set()
        for line in lines:
            names |= line.attributes.difference(*(p for _, p in (*line.globals, *line.locals)))
        of_temporaries = (uses for key, uses in self._trace.uses.items() if key not in self.objects)
        return names.union(*(path[1:] for uses in of_temporaries for path in uses))

    def _visit(self, value: Any, origin: _Origin) -> None:
        if (target := tables.unproxied(value)) is not value:
            self._pending.append((target, origin._replace(uses=max(origin.uses, Uses.BY_NAME))))
            return
        if isinstance(value, trees.VALUE_TYPES) or value is MISSING:
            return
        if id(value) in self._trace.returned and origin.uses is Uses.TRACED:
            origin = origin._replace(uses=Uses.BY_NAME)
        if (id(value), origin.uses) in self._visited:
            return
        self._visited.add((id(value), origin.uses))
        if isinstance(value, Tensor):
            self._guard(value)
        elif isinstance(value, nn.Module):
            self._visit_module(value, origin)
        self.objects[id(value)] = value
        for path, (name, site) in self._trace.uses.get(id(value), {}).items():
            self._follow(value, path, _Origin(self._name_of(value, name), site))
        if isinstance(value, _CONTAINERS) or isinstance(value, ModuleType):
            return
        self._pending += [(each, origin._replace(uses=uses)) for each, uses in code_in(value)]
        for table, key in tables.hidden_places(value):
            self._depend([table], key, origin._replace(uses=max(origin.uses, Uses.BY_NAME)), True)
        if isinstance(value, FunctionType):
            self._visit_function(value, origin)
        elif isinstance(value, type) and is_traced(value.__module__):  # For short-lived instances.
            for name in (tables.class_data(value) & self._attributes) - _STRUCTURE:
                self._follow(value, (name,), origin._replace(name=value.__name__))
        elif not isinstance(value, (Tensor, type)) and not attachment.is_ours(value):
            for name in self._unseen_attributes(value, origin.uses):
                self._follow(
                    value, (name,), origin._replace(name=self._name_of(value, origin.name))
                )

    def _unseen_attributes(self, value: Any, uses: Uses) -> list[str]:
        own = tables.own_attributes(value)
        if not is_traced(type(value).__module__) and not isinstance(value, nn.Module):
            return [name for name, each in own.items() if isinstance(each, trees.VALUE_TYPES)]
        if isinstance(value, te.MODULE_TYPES):  # These rewrite theirs as they run.
            return []
        if uses is Uses.BY_NAME:
            shared = () if isinstance(value, nn.Module) else tables.class_data(type(value))
            return list(({*own, *shared} & self._attributes) - _STRUCTURE)
        return list(own.keys() - _STRUCTURE) if uses is Uses.UNSEEN else []

    def _visit_function(self, function: FunctionType, origin: _Origin) -> None:
        code, is_unseen = function.__code__, origin.uses is Uses.UNSEEN
        is_library = not is_traced(function.__globals__.get("__name__"))
        uses = Uses.UNSEEN if is_unseen else Uses.TRACED
        for name, cell in zip(code.co_freevars, function.__closure__ or (), strict=True):
            table, inner = tables.Slots(cell), _Origin(name, (code, code.co_firstlineno), uses)
            if is_library:  # A decorator, such as no_grad.
                if callable(content := table.get("cell_contents")):
                    self._pending.append((content, inner))
            elif is_unseen or (code in self._codes and name in self._locals):
                self.kept.append(table)
                site = self._first_use(code, name)
                self._depend([table], "cell_contents", inner._replace(site=site), is_unseen)
        if code in self._codes:
            self._pending += [(each, origin) for each in function.__defaults__ or ()]
        for inner_code in nested_code(code) if is_unseen and not is_library else ():
            for number, line in bytecode.lines_of(inner_code).items():
                self._follow_globals(line, function.__globals__, (inner_code, number), uses)

    def _visit_module(self, module: nn.Module, origin: _Origin) -> None:
        own, is_unseen = vars(module), origin.uses is Uses.UNSEEN
        if is_unseen:
            kind: Any = type(module)
            self._pending += [(each, origin) for each in forward_methods(kind)]
        elif modes.is_compiled(module):
            self._pending.append((module, origin._replace(uses=Uses.UNSEEN)))
        name = self.modules.get(module, origin.name)
        uses = Uses.UNSEEN if is_unseen else Uses.TRACED
        children = torch_private.registries(module)[2].items()
        self._pending += [(child, _Origin(f"{name}.{key}", None, uses)) for key, child in children]
        if module in self.modules:
            return
        self.modules[module] = name
        self._module_tables.add(id(own))
        for registry, cause in CAUSES.items():
            items = {key: self._shallow(each) for key, each in own[registry].items()}
            if (
                isinstance(module, AveragedModel)
                and "n_averaged" in items.keys() - self._attributes
            ):
                items["n_averaged"] = Expectation(module.n_averaged)  # Only a host call uses it.
            if isinstance(own[registry], dict):  # A TorchScript module's is not.
                expected = ExpectedContainer(own[registry], items, False)
                self.in_modules.append(
                    Dependency((own,), registry, expected, cause, f"{name}.{registry}")
                )
        self._pending += [(each, origin) for each in torch_private.registries(module)[0].values()]
        self._depend_on_method(type(module), "forward")
        for key in ("training", "forward"):
            self._depend([own], key, _Origin(f"{name}.{key}", None), True)
        for table in torch_private.hook_tables(module):
            self._pending += [(hook, _Origin(name, None, uses)) for hook in table.values()]
        if isinstance(module, te.MODULE_TYPES):
            self.in_modules += of_te_module(module, f"{name}.", self._guard, self.kept)

    def _follow_globals(
        self, line: bytecode.Line, variables: dict[str, Any], site: Site, uses: Uses
    ) -> None:
        for name, path in line.globals:
            origin = _Origin(name, site, uses)
            if name in variables and not name.startswith("__"):
                self._follow(self._depend([variables], name, origin, _is_end(path)), path, origin)
            else:
                self._note_effect(effects.of_using(vars(builtins).get(name)), origin)

    def _follow_imports(self, line: bytecode.Line, variables: dict[str, Any], site: Site) -> None:
        for relative, names in line.imports:
            with contextlib.suppress(ImportError, KeyError):  # The import has failed too.
                name = importlib.util.resolve_name(relative, variables.get("__package__"))
                for each in {name, name.partition(".")[0]}:
                    self._pending.append((sys.modules[each], _Origin(each, site)))
                for each in names:
                    self._follow(sys.modules[name], (each,), _Origin(name, site))

    def _follow(self, value: Any, path: Path, origin: _Origin) -> None:
        """Make a dependency of each step of a path from a value, and of the whole of its end."""
        if path == ("defaults", "get") and isinstance(value, Optimizer):  # As in its zero_grad.
            for key in self._attributes.intersection(value.defaults):  # A rate there may change.
                self._follow(value, ("defaults", Item(key)), origin)
            return
        for index, step in enumerate(path, 1):
            if isinstance(value := tables.unproxied(value), trees.VALUE_TYPES) or value is MISSING:
                return
            is_end, owner = _is_end(path[index:]), value
            if isinstance(step, Item) and isinstance(owner, dict) and step.key in owner:
                origin = origin._replace(name=f"{origin.name}[{step.key!r}]")
                value = self._depend([owner], step.key, origin, is_end)
                continue
            self._note_effect(effects.of_using(owner) or effects.of_calling(owner, step), origin)
            self._depend_on_contents(owner, origin)
            if step in _WHOLE_STATE:
                self._follow_every_attribute(owner, origin)
                return
            if isinstance(step, str):
                origin = origin._replace(name=f"{origin.name}.{step}")
                value = self._attribute(owner, step, origin, is_end)
            elif type(owner) in (list, tuple) and step.key in range(-len(owner), len(owner)):
                origin, value = origin._replace(name=f"{origin.name}[{step.key}]"), owner[step.key]
            else:
                return
        self._note_effect(effects.of_using(tables.unproxied(value)), origin)
        self._depend_on_contents(value, origin)
        if id(value) not in self._ends and not isinstance(value, _NO_RECORDS):
            self._ends[id(value)] = value
            self._handed_on.append((value, origin))

    def _follow_every_attribute(self, owner: Any, origin: _Origin) -> None:
        if isinstance(owner, (Tensor, *te.MODULE_TYPES)) or not is_traced(_home_of(owner)):
            return
        kind = owner if isinstance(owner, type) else type(owner)
        names = tables.class_data(kind) | {*getattr(kind, "__slots__", ())}
        if isinstance(owner, (nn.Module, ModuleType)):
            names.update(name for name in vars(owner) if not name.startswith("__"))
        elif not isinstance(owner, type):
            names.add("__dict__")
        for name in names - _STRUCTURE:
            self._follow(owner, (name,), origin._replace(uses=max(origin.uses, Uses.BY_NAME)))

    def _attribute(self, owner: Any, name: str, origin: _Origin, is_end: bool) -> Any:
        if name == "__dict__":
            if not isinstance(owner, nn.Module):
                return tables.own_attributes(owner)
            for key in (vars(owner).keys() & self._attributes) - _STRUCTURE:
                self._follow(owner, (key,), origin)
            return MISSING
        if isinstance(owner, nn.Module) and name not in vars(owner):
            for table in torch_private.registries(owner):
                if name in table:
                    return table[name]
        order = tables.lookup_order(owner, name)
        found = tables.lookup(order[-1], name) if order else MISSING
        if isinstance(owner, (ModuleType, type)):
            if not is_traced(_home_of(owner)) or name.startswith("__"):
                return found
            if hasattr(type(found), "__get__") and not isinstance(found, FunctionType):
                return getattr(owner, name, MISSING)
        elif name not in tables.own_attributes(owner):
            if isinstance(owner, Tensor) or hasattr(type(found), "__get__"):  # Such as a method.
                self._pending.append((found, origin))
                self._depend_on_method(type(owner), name)
                return MISSING
        return MISSING if name in _STRUCTURE else self._depend(order, name, origin, is_end)

    def _depend_on_method(self, kind: type, name: str) -> None:
        if (kind, name) not in self._methods and is_traced(kind.__module__):
            self._methods.add((kind, name))
            order = tables.lookup_order(kind, name)
            if isinstance(tables.lookup(order[-1], name), FunctionType):
                self._depend(order, name, _Origin(f"{kind.__name__}.{name}", None), True)

    def _depend(
        self, order: Sequence[Mapping[Any, Any]], key: Any, origin: _Origin, is_end: bool
    ) -> Any:
        """Guard a key of the first of these tables that has it, and return its value."""
        value = tables.lookup(order[-1], key)
        if (place := (id(order[0]), key, is_end)) not in self._places:
            self._places.add(place)
            self.kept.append(order)
            expected = self._whole(value, origin) if is_end else self._shallow(value)
            cause = Cause.TENSOR if isinstance(value, Tensor) else Cause.ATTRIBUTE
            is_in_a_module = id(order[0]) in self._module_tables
            found = self.in_modules if is_in_a_module else self.in_variables
            found.append(Dependency(order, key, expected, cause, origin.name))
            self.sites[origin.name] = origin.site
        self._pending.append((value, origin))
        return value

    def _depend_on_contents(self, value: Any, origin: _Origin) -> None:
        if id(value) not in self.containers and (isinstance(value, _CONTAINERS) or _is_data(value)):
            self._depend([{origin.name: value}], origin.name, origin, True)

    def _shallow(self, value: Any) -> Expectation:
        return (
            ExpectedTensor(self._guard(value)) if isinstance(value, Tensor) else Expectation(value)
        )

    def _whole(self, value: Any, origin: _Origin, within: tuple[int, ...] = ()) -> Expectation:
        if _is_data(value):
            self.containers[id(value)] = value
            is_small = getattr(value, "nbytes", 0) <= MOST_BYTES
            return ExpectedContents(value) if is_small else Expectation(value)
        if not isinstance(value, _CONTAINERS) or id(value) in within:
            return self._shallow(value)
        if within and isinstance(value, dict) and self._trace.uses.get(id(value)):
            for name in self._keys.intersection(value):  # As for a parameter group.
                self._follow(value, (Item(name),), origin)
            return Expectation(value)
        if len(value) > MOST_ITEMS:
            return ExpectedEnds(value)
        self.containers[id(value)] = value
        items = {}
        for key, item in value.items() if isinstance(value, dict) else enumerate(value):
            inner = _Origin(origin.name + "[...]", origin.site, max(origin.uses, Uses.BY_NAME))
            items[key] = self._whole(item, inner, (*within, id(value)))
            self._pending.append((item, inner))
        return ExpectedContainer(value, items, False)

    def _guard(self, tensor: Tensor) -> TensorGuard:
        if (guard := self._guards.get(id(tensor))) is None:
            is_on_the_host = tensor.device.type not in (cuda.TYPE, "meta")
            by_value = is_on_the_host and tensor.nbytes <= MOST_BYTES and not tensor.is_pinned()
            guard = self._guards[id(tensor)] = TensorGuard(tensor, by_value=by_value)
            self.tensors[id(tensor)] = tensor
            self._pending += [(hook, _Origin("", None)) for hook in torch_private.hooks_on(tensor)]
        return guard

    def _note_effect(self, words: str | None, origin: _Origin) -> None:
        if words and origin.uses is not Uses.UNSEEN:
            self.effects.append(words + at(origin.site))

    def _name_of(self, value: Any, otherwise: str) -> str:
        return self.modules[value] if isinstance(value, nn.Module) else otherwise

    def _first_use(self, code: CodeType, name: str) -> Site | None:
        lines = bytecode.lines_of(code).items()
        return next(((code, n) for n, line in lines if n and name in dict(line.locals)), None)


def _home_of(value: Any) -> str:
    if isinstance(value, ModuleType):
        return value.__name__
    return (value if isinstance(value, type) else type(value)).__module__


def _is_end(rest: Path) -> bool:
    """Say whether a container is used as a whole, if this much of a path follows it."""
    return not (rest and isinstance(rest[0], Item))


def _is_data(value: Any) -> bool:
    return isinstance(value, set) or type(value).__name__ == "ndarray"
