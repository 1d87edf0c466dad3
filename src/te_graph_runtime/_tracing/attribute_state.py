"""A module's attributes at one moment: what has been stored there since, and the way back."""

from __future__ import annotations

import enum
import operator
from collections import deque
from collections.abc import Collection, Iterator, Sequence
from types import ModuleType
from typing import Any, NamedTuple

from torch import Tensor, nn

from .._compat import te, torch_private
from .._core import attachment, memory, trees
from .._core.attributes import FIELDS, MISSING, AttributePath, Keys, Store

_NOT_ITS_OWN = {*torch_private.MODULE_BOOKKEEPING, *torch_private.REGISTRIES, "training"}
_CONTAINERS = (dict, list, deque)
# The fields of other objects are followed one level down. They may lead to a whole trainer.
_NO_RECORDS = (*_CONTAINERS, Tensor, ModuleType, enum.Enum)
# Most attributes are of these types, which have nothing inside them to copy or to compare.
_SCALARS = frozenset((type(None), bool, int, float, str))


class Change(NamedTuple):
    """Tensors that a pass has left on a module. For an append, `value` is the new items."""

    path: AttributePath
    how: Store
    value: Any
    previous: Any


class AttributeState:
    """Shallow copies of a module's attributes and buffers, and of the dicts and lists in them."""

    def __init__(self, module: nn.Module, is_deep: bool = True) -> None:
        """Unless `is_deep`, containers are a framework's own bookkeeping, and are left alone."""
        self._module, self._is_deep = module, is_deep
        self._values = self._own()
        self._contents: dict[int, Any] = {}
        #: For each tensor, an alias of its memory that ``tensor.data = ...`` does not follow.
        self._memory: dict[int, Tensor] = {}
        for value in self._values.values():
            if type(value) not in _SCALARS:
                self._copy(value)
                if is_deep and (fields := _fields(value)) is not None:
                    self._copy(fields)

    def tensors(self) -> dict[AttributePath, Tensor]:
        """Return the tensors that were attributes or buffers themselves."""
        items = self._values.items()
        return {AttributePath(self._module, k): v for k, v in items if isinstance(v, Tensor)}

    def paths(self) -> list[AttributePath]:
        """Return the attributes and buffers that the module has now, and its mode."""
        return [AttributePath(self._module, keys) for keys in (*self._own(), ("training",))]

    def changes(self) -> Iterator[Change]:
        for keys, value in self._own().items():
            if type(value) not in _SCALARS:
                yield from self._changes(keys, self._values.get(keys, MISSING), value)

    def reassigned(self) -> set[str]:
        """Return the names of the attributes that are new, gone, or other than they were."""
        now = self._own()
        pairs = (
            (keys, self._values.get(keys, MISSING), now.get(keys, MISSING))
            for keys in {*self._values, *now}
        )
        return {str(k[-1]) for k, old, new in pairs if not (old is new or _is_equal(old, new))}

    def restore(self, names: Collection[str]) -> None:
        for keys in {*self._values, *self._own()} if names else ():
            if keys[-1] in names:
                table = AttributePath(self._module, keys[:-1]).get()
                if keys in self._values:
                    table[keys[-1]] = self._refill(self._values[keys], set())
                else:
                    del table[keys[-1]]

    def _own(self) -> dict[Keys, Any]:
        attributes, buffers = vars(self._module), torch_private.registries(self._module)[1]
        own: dict[Keys, Any] = {}
        if isinstance(buffers, dict):  # A TorchScript module's is not.
            own = {(torch_private.BUFFERS, name): value for name, value in buffers.items()}
        if not isinstance(self._module, te.MODULE_TYPES):  # These rewrite theirs as they run.
            own |= {(name,): v for name, v in attributes.items() if name not in _NOT_ITS_OWN}
        return own

    def _copy(self, value: Any) -> None:
        if type(value) is Tensor and memory.is_plain(value) and not value.requires_grad:
            self._memory[id(value)] = value.data
        elif self._is_deep and isinstance(value, _CONTAINERS) and id(value) not in self._contents:
            is_dict = isinstance(value, dict)
            copy = self._contents[id(value)] = dict(value) if is_dict else list(value)
            for item in copy.values() if isinstance(copy, dict) else copy:
                self._copy(item)

    def _changes(self, keys: Keys, old: Any, new: Any, within: Any = ()) -> Iterator[Change]:
        path = AttributePath(self._module, keys)
        if old is not new:
            if isinstance(new, Tensor) or (self._is_deep and [*trees.all_tensors(new)]):
                yield Change(path, Store.ASSIGN, new, old)
        elif (fields := _fields(new)) is not None:
            yield from self._changes((*keys, FIELDS), fields, fields, within)
        elif self._has_moved(new):
            yield Change(path, Store.DATA, new.data, self._memory[id(new)])
        elif (before := self._contents.get(id(new))) is not None and id(new) not in within:
            if not isinstance(new, dict):
                if added := _appended(before, new):
                    if [*trees.all_tensors(added)]:
                        yield Change(path, Store.APPEND, added, before)
                    return
                before = dict(enumerate(before))
            for key, item in new.items() if isinstance(new, dict) else enumerate(new):
                if type(item) not in _SCALARS:
                    was = before.get(key, MISSING)
                    yield from self._changes((*keys, key), was, item, (*within, id(new)))

    def _has_moved(self, value: Any) -> bool:
        alias = self._memory.get(id(value))
        if alias is None:
            return False
        return memory.address(alias) != memory.address(value) or alias.shape != value.shape

    def _refill(self, value: Any, done: set[int]) -> Any:
        if self._has_moved(value):
            value.data = self._memory[id(value)]
        elif (fields := _fields(value)) is not None:
            self._refill(fields, done)
        elif (before := self._contents.get(id(value))) is not None and id(value) not in done:
            done.add(id(value))
            is_dict = isinstance(value, dict)
            was, now = ([*c, *c.values()] if is_dict else list(c) for c in (before, value))
            for item in was:
                self._refill(item, done)
            if len(was) != len(now) or any(map(operator.is_not, was, now)):
                value.clear()
                (value.update if is_dict else value.extend)(before)
        return value


def _fields(value: Any) -> dict[str, Any] | None:
    """Return the attributes of an object that only holds data, such as a dataclass."""
    if callable(value) or isinstance(value, _NO_RECORDS) or attachment.is_ours(value):
        return None
    fields = getattr(value, "__dict__", None)
    return fields if type(fields) is dict else None


def _is_equal(old: Any, new: Any) -> bool:
    return not isinstance(old, Tensor) and trees.is_equal(old, new)


def _appended(before: Sequence[Any], now: Any) -> list[Any]:
    """Return the items that were added at the end, if that is all that happened."""
    items = list(now)
    is_full = len(items) == getattr(now, "maxlen", None)
    for dropped in range(len(before) + 1 if is_full else 1):
        kept = before[dropped:]
        if all(map(operator.is_, kept, items)):
            return items[len(kept) :]
    return []
