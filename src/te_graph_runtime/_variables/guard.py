"""The check on every call that all that a traced call has used is still as it was."""

from __future__ import annotations

import functools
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
from .python_trace import at
from .reachable import Reachable

_HOOKS = Mismatch(Cause.HOOK, "a hook was added or removed")
_FROZEN = Mismatch(Cause.MODE, "a parameter was frozen")


class VariableGuard:
    """Guards some of the variables that a walk has found."""

    def __init__(self, reachable: Reachable, variables: list[Dependency]) -> None:
        self._sites = reachable.sites
        # Globals change on every step. Reports of that would make every guard read all its dicts.
        busy = {id(table) for each in variables for table in each.tables} | {*reachable.containers}
        self._guards = [ModuleGuard(Snapshot(variables, busy))]

    def mismatch(self) -> Mismatch | None:
        for guard in self._guards:
            if (found := guard.mismatch()) is not None:
                return Mismatch(found.cause, functools.partial(self._located, found))
        return None

    def first_change(self) -> str:
        """Name the first variable that has changed, with the line that uses it."""
        for each in self._dependencies():
            if difference_of(each):
                return f"`{each.name}`{at(self._sites.get(each.name))}"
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

    def _located(self, mismatch: Mismatch) -> str:
        name = str(mismatch).split("`")[1:2]
        site = at(self._sites.get(name[0])) if name else ""
        return f"{mismatch} (it is used{site})" if site else str(mismatch)


class StepGuard(VariableGuard):
    """Guards all variables, and the modules, tensors and hooks too."""

    def __init__(self, reachable: Reachable) -> None:
        self.reachable = reachable
        super().__init__(reachable, [*reachable.in_variables, *self._of_quantization()])
        self._guards.append(ModuleGuard(Snapshot(reachable.in_modules, set())))
        self.storages = memory.storages_of(reachable.tensors.values())
        self._registered, self._hooks = torch_private.hooks_registered(), self._hook_numbers()
        self._in_use = [(table, len(table)) for table in self._hook_tables() if table]

    def mismatch(self) -> Mismatch | None:
        if found := super().mismatch():
            return found
        if any(map(ModuleGuard.has_frozen, self._guards)):
            return _FROZEN
        if self._registered != (registered := torch_private.hooks_registered()):
            if self._hook_numbers() != self._hooks:
                return _HOOKS
            self._registered = registered
        for table, size in self._in_use:
            if len(table) != size:
                return _HOOKS
        return None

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
