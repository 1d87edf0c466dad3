"""The check on every call that all that a traced call has used is still as it was."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from typing import Any

from .._compat import te, torch_private
from .._core import memory
from .._guards.dependencies import Dependency
from .._guards.expectations import ExpectedContainer, expect
from .._guards.module_guard import ModuleGuard
from .._guards.module_snapshot import Snapshot, difference_of
from .._guards.tensor_guard import TensorGuard
from ..errors import Cause, Mismatch
from . import tables
from .python_trace import Site, at
from .reachable import Reachable

_HOOKS = Mismatch(Cause.HOOK, "a hook was added or removed")
_FROZEN = Mismatch(Cause.MODE, "a parameter was frozen")


class VariableGuard:
    """Guards the variables, modules, tensors and hooks that a walk has found."""

    def __init__(self, reachable: Reachable) -> None:
        self.reachable = reachable
        self._guards = [_guard(reachable, [*reachable.in_variables, *self._of_quantization()])]
        self._guards.append(ModuleGuard(Snapshot(reachable.in_modules, set())))
        self.storages = memory.storages_of(reachable.tensors.values())
        self._registered, self._hooks = torch_private.hooks_registered(), self._hook_numbers()
        self._in_use = [(table, len(table)) for table in self._hook_tables() if table]

    def mismatch(self) -> Mismatch | None:
        for guard in self._guards:
            if (found := guard.mismatch()) is not None:
                return _located(found, self.reachable.sites)
            if guard.has_frozen():
                return _FROZEN
        if self._registered != (registered := torch_private.hooks_registered()):
            if self._hook_numbers() != self._hooks:
                return _HOOKS
            self._registered = registered
        for table, size in self._in_use:
            if len(table) != size:
                return _HOOKS
        return None

    def first_change(self) -> str:
        """Name the first variable that has changed, with the line that uses it."""
        for each in self._dependencies():
            if difference_of(each):
                return f"`{each.name}`{at(self.reachable.sites.get(each.name))}"
        return "its hooks, or which parameters are frozen"

    def rewinder(self) -> Callable[[], None]:
        """Return a function that gives the variables the values that they have now. The guard
        must hold."""
        places = [(each.tables[0], each.key) for each in self._dependencies()]
        parts = (part for each in self._dependencies() for part in each.expected.parts(each.find()))
        containers = [value for expected, value in parts if isinstance(expected, ExpectedContainer)]
        return tables.rewinder(places, containers)

    def _dependencies(self) -> Iterator[Dependency]:
        for guard in self._guards:
            yield from guard.snapshot.dependencies

    def _of_quantization(self) -> Iterator[Dependency]:
        """TE updates the scales of all modules in the process at once."""
        if any(isinstance(module, te.MODULE_TYPES) for module in self.reachable.modules):
            for table in te.global_scale_tables():
                name = "the list of TE's scales"
                yield Dependency(({0: table},), 0, expect(table, TensorGuard), Cause.FP8, name)

    def _hook_tables(self) -> Iterator[Mapping[int, Any]]:
        yield from torch_private.global_hook_tables()
        for module in self.reachable.modules:
            yield from torch_private.hook_tables(module)
        for tensor in self.reachable.tensors.values():
            yield from torch_private.tensor_hook_tables(tensor)

    def _hook_numbers(self) -> list[int]:
        return [number for table in self._hook_tables() for number in table]


def guard_of_variables(reachable: Reachable) -> Callable[[], Mismatch | None]:
    """Return a check that leaves out the modules' own attributes."""
    guard, sites = _guard(reachable, reachable.in_variables), reachable.sites
    return lambda: (found := guard.mismatch()) and _located(found, sites)


def _guard(reachable: Reachable, variables: list[Dependency]) -> ModuleGuard:
    # Globals change on every step. Reports of that would make every guard read all its dicts.
    busy = {id(table) for each in variables for table in each.tables} | {*reachable.containers}
    return ModuleGuard(Snapshot(variables, busy))


def _located(mismatch: Mismatch, sites: Mapping[str, Site | None]) -> Mismatch:
    def words() -> str:
        name = str(mismatch).split("`")[1:2]
        site = at(sites.get(name[0])) if name else ""
        return f"{mismatch} (it is used{site})" if site else str(mismatch)

    return Mismatch(mismatch.cause, words)
