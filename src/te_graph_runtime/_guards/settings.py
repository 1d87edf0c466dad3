"""Which of a module's attributes and hooks a graph depends on."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from typing import Any

from torch import Tensor, nn

from .._compat import torch_private, transformers
from .._core import attachment
from ..errors import PACKAGE

#: Attribute tables by the id of their owner, with plain containers copied.
Snapshot = dict[int, dict[str, Any]]

SCALARS = (bool, int, float, str, type(None))
_CONTAINERS = (list, tuple, set, dict)
_LONGEST_CONTAINER = 64
_MISSING = object()
# Each thing watched costs a cache miss on every call. These are nn.Module's own, or only a record
# of how a module was built.
_INERT = {*torch_private.MODULE_BOOKKEEPING, "in_features", "out_features", "elementwise_affine"}


def snapshot(module: nn.Module, objects: Iterable[Any]) -> Snapshot:
    """Copy attribute tables before warm-up, to tell settings from what a forward itself writes."""
    return {
        id(owner): {
            key: contents(value)
            for key, value in getattr(owner, "__dict__", {}).items()
            if not is_inert(key, value)
        }
        for owner in (*module.modules(), *module.parameters(), *objects)
    }


def is_plain_container(value: Any) -> bool:
    if type(value) not in _CONTAINERS or len(value) > _LONGEST_CONTAINER:
        return False
    return all(
        isinstance(item, SCALARS) for item in (value.values() if type(value) is dict else value)
    )


def contents(value: Any) -> Any:
    return type(value)(value) if is_plain_container(value) else value


def is_torchs(owner: Any) -> bool:
    return type(owner).__module__.startswith("torch.nn.modules.")


def of(owner: Any, before: Snapshot, managed: bool) -> Iterator[str]:
    """Yield the keys of the attributes, other than tensors, that warm-up left as they were.

    A framework that has `managed` modules keeps its bookkeeping on them, so there only floats and
    declared constants count.
    """
    earlier, constants = before.get(id(owner), {}), getattr(type(owner), "__constants__", ())
    for key, value in getattr(owner, "__dict__", {}).items():
        old = earlier.get(key, _MISSING)
        if old is _MISSING or isinstance(value, Tensor) or is_inert(key, value):
            continue
        if managed:
            counts = key in constants or type(value) is float
        elif is_torchs(owner):
            counts = key[0] != "_" and (isinstance(value, SCALARS) or callable(value))
        else:
            counts = type(value) not in _CONTAINERS or is_plain_container(value)
        if counts and (old is value or (is_plain_container(value) and old == value)):
            yield key


def is_inert(key: str, value: Any) -> bool:
    return key in _INERT or attachment.is_ours(key, value)


def is_idle_hook(hook: Any) -> bool:
    """Say whether a hook changes nothing: one of ours, or one by which transformers collects."""
    home = getattr(hook, "__module__", None) or ""
    return transformers.is_collecting_hook(hook) or home.startswith(f"{PACKAGE}.")
