"""Places in a module's attributes, and the ones at which forwards are known to keep state."""

from __future__ import annotations

import enum
import weakref
from collections.abc import Hashable, MutableMapping
from typing import Any, NamedTuple

from torch import Tensor, nn

from .._compat import torch_private

#: Stands for an attribute or an item that is not there.
MISSING: Any = object()
#: As a key, leads from an ordinary object to the table of its attributes.
FIELDS: Any = object()

#: The way from a module's ``__dict__`` through dicts and lists, as in ``("cache", "keys", 0)``.
Keys = tuple[Hashable, ...]


class Store(enum.Enum):
    """How a forward leaves a tensor on its module."""

    ASSIGN = "self.x = tensor"
    DATA = "self.x.data = tensor"
    APPEND = "self.x.append(tensor)"


class AttributePath(NamedTuple):
    """An attribute or a buffer of a module, or an item inside one."""

    module: nn.Module
    keys: Keys

    @property
    def name(self) -> str:
        """The attribute by which the forward gets there."""
        return str(self.keys[self.keys[0] == torch_private.BUFFERS])

    def get(self) -> Any:
        value: Any = vars(self.module)
        for key in self.keys:
            if key is FIELDS:
                value = getattr(value, "__dict__", MISSING)
                continue
            if isinstance(value, dict):
                value = value.get(key, MISSING)  # A defaultdict must not grow.
                continue
            try:
                value = value[key]
            except (LookupError, TypeError):
                return MISSING
        return value

    def store(self, how: Store, value: Any) -> None:
        if how is Store.ASSIGN:
            AttributePath(self.module, self.keys[:-1]).get()[self.keys[-1]] = value
        elif how is Store.DATA:
            self.get().data = value
        else:
            self.get().extend(value)


_state: MutableMapping[nn.Module, dict[Keys, Store]] = weakref.WeakKeyDictionary()
_caches: MutableMapping[nn.Module, set[Keys]] = weakref.WeakKeyDictionary()


def declare_state(path: AttributePath, how: Store) -> None:
    """Note that some forward changes this place on every call, so no graph may read it in place."""
    _state.setdefault(path.module, {})[path.keys] = how


def state_of(module: nn.Module) -> dict[AttributePath, Store]:
    return {AttributePath(module, keys): how for keys, how in _state.get(module, {}).items()}


def declare_cache(path: AttributePath) -> None:
    """Note that a forward fills this dict with what it lacks, so other keys do not concern it."""
    _caches.setdefault(path.module, set()).add(path.keys)


def caches_of(module: nn.Module) -> set[Keys]:
    return _caches.get(module, set())


def computed_for(root: nn.Module) -> dict[AttributePath, Tensor]:
    """Return the attributes in a module's tree that are tensors with a history."""
    return {
        AttributePath(module, (name,)): value
        for module in root.modules()
        for name, value in vars(module).items()
        if isinstance(value, Tensor) and value.grad_fn is not None
    }
