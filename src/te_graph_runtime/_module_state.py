"""What a graph has baked in about its module, and a quick check that it still holds."""

from __future__ import annotations

import operator
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from torch import Tensor, nn

from . import _memory, _te, _torch, _trees
from .errors import Mismatch

Attributes = dict[int, dict[str, Any]]

_SCALARS = (bool, int, float, str, type(None))
_MISSING = "nothing"
_address_of = Tensor.data_ptr
_requires_grad = operator.attrgetter("requires_grad")

#: Not a mismatch: the graph only computes a gradient that autograd will now drop.
FROZEN = Mismatch("parameter", "a parameter was frozen after the capture")


def attributes(module: nn.Module, objects: Iterable[Any]) -> Attributes:
    """Copy attribute tables before warm-up, to tell settings from what a forward itself writes."""
    owners = (*module.modules(), *module.parameters(), *objects)
    return {id(owner): dict(getattr(owner, "__dict__", {})) for owner in owners}


class ModuleState:
    """Watches parameters, buffers, children, modes, hooks and plain settings.

    The quick check is a few passes in C over parallel lists. Only when it fails does a slow one
    look for the cause, or find that the change is harmless.
    """

    def __init__(
        self,
        module: nn.Module,
        before: Attributes,
        foreign: Sequence[Tensor],
        objects: Sequence[_trees.Constant],
        managed: bool,
        moving: Sequence[Tensor] = (),
    ) -> None:
        """With `managed`, a framework runs the hooks and keeps its own attributes on the modules,
        so only declared constants count as settings. `moving` parameters may change address."""
        self._before = before
        self._tables: list[Mapping[str, Any]] = []
        self._keys: list[str] = []
        self._values: list[Any] = []
        self._labels: list[tuple[str, str]] = []
        self._sized: list[Mapping[Any, Any]] = []
        self._size_labels: list[Mismatch] = []
        for name, child in module.named_modules():
            self._watch_module(f"{name}." if name else "", child, managed)
        for constant in objects:
            self._watch_attributes(f"{constant.path}.", constant.value, "constant", _SCALARS)
        del self._before
        self._sizes = list(map(len, self._sized))

        named = {id(tensor): ("parameter", "a tensor that it uses", tensor) for tensor in foreign}
        for (cause, name), value in zip(self._labels, self._values, strict=True):
            if isinstance(value, Tensor):
                named.setdefault(id(value), (cause, f"`{name}`", value))
        skipped = set(map(id, moving))
        self._named = [item for key, item in named.items() if key not in skipped]
        self._tensors = [tensor for _, _, tensor in self._named]
        self._addresses = list(map(_address_of, self._tensors))
        # While the old memory is held, nothing new can take its address.
        self._held = [t.untyped_storage() for t in self._tensors if _memory.is_plain(t)]
        self._parameters = [(name, t) for cause, name, t in named.values() if cause == "parameter"]
        self._trainable = [tensor for _, tensor in self._parameters]
        self._flags = list(map(_requires_grad, self._trainable))

    def mismatch(self) -> Mismatch | None:
        try:
            if (
                all(
                    map(operator.is_, map(operator.getitem, self._tables, self._keys), self._values)
                )
                and list(map(_address_of, self._tensors)) == self._addresses
                and list(map(_requires_grad, self._trainable)) == self._flags
                and list(map(len, self._sized)) == self._sizes
            ):
                return None
        except KeyError:
            pass
        return self._explain()

    def _explain(self) -> Mismatch | None:
        for index, (cause, name) in enumerate(self._labels):
            old, new = self._values[index], self._tables[index].get(self._keys[index], _MISSING)
            if new is old:
                continue
            if cause != "parameter" and _is_equivalent(old, new):
                self._values[index] = new
            elif isinstance(old, _SCALARS):
                came = _trees.describe(new)
                return Mismatch(cause, f"`{name}` was captured as {old!r}, but is now {came}")
            else:
                return Mismatch(cause, f"`{name}` was replaced after the capture")
        for (cause, name, tensor), address in zip(self._named, self._addresses, strict=True):
            if tensor.data_ptr() != address:
                now = _trees.describe(tensor)
                return Mismatch(cause, f"{name} moved to other memory after the capture ({now})")
        for table, size, label in zip(self._sized, self._sizes, self._size_labels, strict=True):
            if len(table) != size:
                return label
        for (name, tensor), flag in zip(self._parameters, self._flags, strict=True):
            if tensor.requires_grad and not flag:
                return Mismatch(
                    "parameter", f"{name} was captured frozen, but now needs a gradient"
                )
        return FROZEN if list(map(_requires_grad, self._trainable)) != self._flags else None

    def _watch(self, table: Mapping[str, Any], key: str, cause: str, name: str) -> None:
        self._tables.append(table)
        self._keys.append(key)
        self._values.append(table[key])
        self._labels.append((cause, name))

    def _watch_size(self, table: Mapping[Any, Any], cause: str, detail: str) -> None:
        self._sized.append(table)
        self._size_labels.append(Mismatch(cause, f"{detail} after the capture"))

    def _watch_module(self, prefix: str, module: nn.Module, managed: bool) -> None:
        name = f"`{prefix[:-1]}`" if prefix else "the module"
        causes = ("parameter", "buffer", "submodule")
        for cause, table in zip(causes, _torch.registries(module), strict=True):
            for key in table.keys():  # A TorchScript module's tables are not iterable.
                self._watch(table, key, cause, prefix + key)
            if len(table) or isinstance(module, (nn.Sequential, nn.ModuleList, nn.ModuleDict)):
                self._watch_size(table, cause, f"{name} gained a {cause}")
        for key, parameter in module.named_parameters(recurse=False):
            self._watch_attributes(f"{prefix}{key}.", parameter, "buffer", ())
        if prefix:  # The root's own mode picks the graph, and its hooks run outside it.
            if "training" in vars(module):
                self._watch(vars(module), "training", "mode", f"{prefix}training")
            for hooks in () if managed else _torch.hook_tables(module):
                self._watch_size(hooks, "hook", f"the hooks of {name} changed")
        if isinstance(module, _te.MODULE_TYPES):  # These rewrite their attributes as they run.
            for table, key in _te.scaling_tables(module):
                self._watch(table, key, "fp8", prefix + key)
        elif managed:
            for key in vars(module).keys() & getattr(module, "__constants__", ()):
                self._watch(vars(module), key, "attribute", prefix + key)
        else:
            self._watch_attributes(prefix, module, "attribute", _SCALARS)

    def _watch_attributes(self, prefix: str, owner: Any, cause: str, scalars: Any) -> None:
        """Watch the tensors and public `scalars` that were the same before warm-up."""
        before = self._before.get(id(owner), {})
        for key, value in getattr(owner, "__dict__", {}).items():
            is_setting = isinstance(value, scalars) and key[0] != "_" and key != "training"
            if (is_setting or isinstance(value, Tensor)) and before.get(key, _MISSING) is value:
                self._watch(vars(owner), key, cause, prefix + key)


def _is_equivalent(old: Any, new: Any) -> bool:
    if isinstance(old, Tensor) and isinstance(new, Tensor):
        same_view = (old.shape, old.dtype, old.stride()) == (new.shape, new.dtype, new.stride())
        return same_view and _memory.is_plain(new) and old.data_ptr() == new.data_ptr()
    return _trees.is_equal(old, new)
