"""A snapshot that holds, flattened into identities and sizes that take little time to compare."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from torch import Tensor

from .._core.attributes import MISSING
from . import tensor_guard
from .expectations import Expectation, ExpectedContainer, ExpectedContents, ExpectedTensor
from .module_snapshot import Snapshot


class Tables:
    """Objects that must stay at their keys, keys that must stay away, and sizes that must stay."""

    def __init__(self) -> None:
        self.entries: list[tuple[Any, Any, Any]] = []
        self.absent: dict[int, tuple[Any, set[Any]]] = {}
        self.sizes: list[tuple[Any, int]] = []

    def all(self) -> list[Any]:
        rows: list[tuple[Any, ...]] = [*self.entries, *self.absent.values(), *self.sizes]
        return list({id(row[0]): row[0] for row in rows}.values())

    def hold(self) -> bool:
        try:
            for table, key, value in self.entries:
                if table[key] is not value:
                    return False
        except LookupError:
            return False
        for table, keys in self.absent.values():
            if not table.keys().isdisjoint(keys):
                return False
        for table, size in self.sizes:
            if len(table) != size:
                return False
        return True


class QuickIndex:
    """While all its checks pass, so would the snapshot's. If one fails, the snapshot decides."""

    def __init__(self, snapshot: Snapshot) -> None:
        self._busy = snapshot.busy_tables
        #: Python can report changes to dicts. Everything else is compared on each call.
        self.dicts, self._others = Tables(), Tables()
        self._contents: list[tuple[Expectation, Any]] = []
        tensors = [(guard, guard.tensor()) for guard in snapshot.loose]
        for dependency in snapshot.dependencies:
            key, value = dependency.key, dependency.find()
            for table in dependency.tables:
                if key in table:
                    self._of(table).entries.append((table, key, value))
                    break
                if isinstance(table, Mapping):
                    self._of(table).absent.setdefault(id(table), (table, set()))[1].add(key)
            for expected, part in () if value is MISSING else dependency.expected.parts(value):
                if isinstance(expected, ExpectedTensor):
                    tensors.append((expected.guard, part))
                elif isinstance(expected, ExpectedContents):
                    self._contents.append((expected, part))
                elif isinstance(expected, ExpectedContainer) and not isinstance(part, tuple):
                    self._of(part).entries += [(part, each, part[each]) for each in expected.items]
                    self._of(part).sizes += [(part, len(part))] * (expected.size is not None)
        for _, table, known in snapshot.hooks:
            self.dicts.entries += [(table, number, table[number]) for number in known]

        quick: Any = [tensor for guard, tensor in tensors if guard.is_quick]
        self._tensors_hold = tensor_guard.quick_check(quick)
        # The index must not keep alive what a weak guard watches.
        self._slow = [(g, None if t is g.tensor() else t) for g, t in tensors if not g.is_quick]
        self.trainable: list[Tensor] = [t for g, t in tensors if g.is_trainable and t is not None]
        self.sees_freezing = all(guard.is_quick for guard, _ in tensors if guard.is_trainable)
        if not (self._slow or self._contents or self._others.all()):
            self.contents_hold = self._tensors_hold  # type: ignore[method-assign]

    def contents_hold(self) -> bool:
        """Check all but the dicts."""
        for guard, tensor in self._slow:
            if guard.difference(guard.tensor() if tensor is None else tensor):
                return False
        for expected, value in self._contents:
            if expected.difference(value, ""):
                return False
        return self._others.hold() and self._tensors_hold()

    def _of(self, table: Any) -> Tables:
        return (
            self.dicts if isinstance(table, dict) and id(table) not in self._busy else self._others
        )
