"""All that a graph has baked in, other than its arguments, and in words what has changed since."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from torch import Tensor

from .._compat import torch_private, transformers
from .._core import trees
from ..errors import PACKAGE, Cause, Mismatch
from .dependencies import Dependencies, Dependency
from .expectations import Expectation
from .tensor_guard import TensorGuard

_FORGETTABLE = (Cause.ATTRIBUTE, Cause.CONSTANT, Cause.BUFFER)


class Snapshot:
    """Attributes, tensors and hooks as they were at capture.

    This is the slow and complete check. `ModuleGuard` decides when it is needed.
    """

    def __init__(self, dependencies: list[Dependency], busy_tables: set[int]) -> None:
        """`busy_tables` are the ids of dicts that change all the time at other keys."""
        self.dependencies, self.busy_tables = dependencies, busy_tables
        self.loose: list[TensorGuard] = []
        self.hooks: list[tuple[str, Mapping[int, Any], dict[int, Any]]] = []
        #: What transformers' hooks inside the module can collect, as of the last `changed_hooks`.
        self.collectable: frozenset[str] = frozenset()

    def changed(self) -> Mismatch | None:
        for dependency in self.dependencies:
            if words := difference_of(dependency):
                return Mismatch(dependency.cause, words)
        for name, table, known in self.hooks:
            if not known.keys() <= table.keys():
                return _hooks_changed(name)
        for guard in self.loose:
            if words := guard.difference(guard.tensor()):
                cause = Cause.PARAMETER if guard.is_trainable else Cause.TENSOR
                return Mismatch(cause, f"a tensor that it uses from outside its modules {words}")
        return None

    def changed_hooks(self) -> Mismatch | None:
        for name, table, known in self.hooks:
            for number, hook in table.items():
                if output := transformers.output_collected_by(hook):
                    self.collectable |= {output}
                elif number not in known and not _is_ours(hook):
                    return _hooks_changed(name)
        return None

    @contextlib.contextmanager
    def as_captured(self) -> Iterator[None]:
        """Give the hooks, and the attributes that are plain values, what they had."""
        changed = [each for each in self.dependencies if type(each.expected) is Expectation]
        with contextlib.ExitStack() as stack:
            for each in filter(difference_of, changed):
                table, was = each.tables[0], each.expected.value
                if type(table) is dict and each.key in table and isinstance(was, trees.VALUE_TYPES):
                    stack.callback(table.__setitem__, each.key, table[each.key])
                    table[each.key] = was
            for _, hooks, known in self.hooks:
                if hooks != known:
                    stack.enter_context(torch_private.emptied([hooks]))
                    stack.callback(hooks.clear)  # type: ignore[attr-defined]
                    hooks.update(known)  # type: ignore[attr-defined]
            yield

    def intact(self) -> list[Dependency]:
        return [each for each in self.dependencies if not difference_of(each)]

    def forget_changed(self, among: Sequence[Dependency]) -> None:
        gone = {id(each) for each in among if each.cause in _FORGETTABLE and difference_of(each)}
        self.dependencies = [each for each in self.dependencies if id(each) not in gone]


class ModuleSnapshot(Snapshot):
    """That of what one module's forward used."""

    def __init__(
        self, source: Dependencies, leaves: Sequence[Tensor], objects: Sequence[trees.Constant]
    ) -> None:
        """`leaves` are trainable tensors that the module does not list."""
        super().__init__(list(source.of_modules()), source.busy_tables)
        for constant in objects:
            self.dependencies += source.of_object(constant.value, f"{constant.path}.")
        self.loose = source.loose_tensors(leaves)
        self.hooks = [(name, table, dict(table)) for name, table in source.hooks()]
        self._kept = source.kept


def difference_of(dependency: Dependency) -> str | None:
    name, value, expected = dependency.name, dependency.find(), dependency.expected
    words = expected.difference(value, name)
    if words and dependency.key in torch_private.REGISTRIES:
        owner = name.rpartition(".")[0]
        has_grown = len(value) > (getattr(expected, "size", None) or 0)
        if has_grown:
            return f"{f'`{owner}`' if owner else 'the module'} gained a {dependency.cause}"
    is_about_a_part = words and not words.startswith(f"`{name}`")
    return f"`{name}` was changed: {words}" if is_about_a_part else words


def _hooks_changed(name: str) -> Mismatch:
    return Mismatch(Cause.HOOK, f"the hooks of {name} changed after the capture")


def _is_ours(hook: object) -> bool:
    return (getattr(hook, "__module__", None) or "").startswith(f"{PACKAGE}.")
