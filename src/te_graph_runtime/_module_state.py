"""What a graph has baked in about its module, and a quick check that it still holds."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from torch import Tensor, nn

from . import _memory, _te, _torch, _trees
from .errors import Mismatch

Attributes = dict[int, dict[str, Any]]

_SCALARS = (bool, int, float, str, type(None))
_CONTAINERS = (nn.Sequential, nn.ModuleList, nn.ModuleDict, nn.ParameterList, nn.ParameterDict)
# These only record how a module was built. Each thing watched costs a cache miss on every call.
_INERT = {"training", "in_features", "out_features", "elementwise_affine"}
_MISSING: Any = object()

#: Not always a mismatch: the graph only computes a gradient that autograd will now drop.
FROZEN = Mismatch("parameter", "a parameter was frozen after the capture")


def attributes(module: nn.Module, objects: Iterable[Any]) -> Attributes:
    """Copy attribute tables before warm-up, to tell settings from what a forward itself writes."""
    owners = (*module.modules(), *module.parameters(), *objects)
    return {id(owner): dict(getattr(owner, "__dict__", {})) for owner in owners}


class ModuleState:
    """Watches parameters, buffers, children, modes, hooks and plain settings.

    The quick check loops over flat lists of plain tuples, which is the fastest form that Python
    has. Only when it fails does a slow one look for the cause, or find the change harmless.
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
        self._entries: list[tuple[Mapping[str, Any], str, Any]] = []
        self._entry_labels: list[tuple[str, str]] = []
        self._sizes: list[tuple[Mapping[Any, Any], int]] = []
        self._without_hooks: list[Mapping[Any, Any]] = []
        self._hooks_registered = -1
        self._size_labels: dict[int, Mismatch] = {}
        for name, child in module.named_modules():
            self._watch_module(f"{name}." if name else "", child, managed)
        for constant in objects:
            self._watch_attributes(f"{constant.path}.", constant.value, "constant", _SCALARS)
        del self._before

        self._tensor_labels = {id(t): ("parameter", "a tensor that it uses") for t in foreign}
        tensors = {id(tensor): tensor for tensor in foreign}
        for (cause, name), (_, _, value) in zip(self._entry_labels, self._entries, strict=True):
            if isinstance(value, Tensor):
                tensors[id(value)] = value
                self._tensor_labels.setdefault(id(value), (cause, f"`{name}`"))
        self._moving = [(tensor, tensors.pop(id(tensor)).requires_grad) for tensor in moving]
        self._tensors = [(t, t.data_ptr(), t.requires_grad) for t in tensors.values()]
        # While the old memory is held, nothing new can take its address.
        self._held = [t.untyped_storage() for t in tensors.values() if _memory.is_plain(t)]

    def mismatch(self) -> Mismatch | None:
        try:
            for table, key, value in self._entries:
                if table[key] is not value:
                    return self._explain()
        except KeyError:
            return self._explain()
        for tensor, address, trainable in self._tensors:
            if tensor.data_ptr() != address or tensor.requires_grad is not trainable:
                return self._explain()
        for table, size in self._sizes:
            if len(table) != size:
                return self._explain()
        if (registered := _torch.hooks_registered()) != self._hooks_registered:
            if any(self._without_hooks):
                return self._explain()
            self._hooks_registered = registered
        return self._trainability() if self._moving else None

    def _explain(self) -> Mismatch | None:
        for index, (table, key, old) in enumerate(self._entries):
            cause, name = self._entry_labels[index]
            if (new := table[key] if key in table else _MISSING) is old:
                continue
            if cause != "parameter" and _is_equivalent(old, new):
                self._entries[index] = table, key, new
            elif isinstance(old, _SCALARS) and new is not _MISSING:
                now = _trees.describe(new)
                return Mismatch(cause, f"`{name}` was captured as {old!r}, but is now {now}")
            else:
                return Mismatch(cause, f"`{name}` was replaced after the capture")
        for tensor, address, _ in self._tensors:
            if tensor.data_ptr() != address:
                (cause, name), now = self._tensor_labels[id(tensor)], _trees.describe(tensor)
                return Mismatch(cause, f"{name} moved to other memory after the capture ({now})")
        for table, size in (*self._sizes, *((table, 0) for table in self._without_hooks)):
            if len(table) != size:
                return self._size_labels[id(table)]
        return self._trainability([(tensor, flag) for tensor, _, flag in self._tensors])

    def _trainability(self, fixed: Sequence[tuple[Tensor, bool]] = ()) -> Mismatch | None:
        verdict = None
        for tensor, trainable in (*fixed, *self._moving):
            if tensor.requires_grad and not trainable:
                cause, name = self._tensor_labels[id(tensor)]
                return Mismatch(cause, f"{name} was captured frozen, but now needs a gradient")
            if trainable and not tensor.requires_grad:
                verdict = FROZEN
        return verdict

    def _watch(self, table: Mapping[Any, Any], key: Any, cause: str, name: str) -> None:
        self._entries.append((table, key, table[key]))
        self._entry_labels.append((cause, name))

    def _watch_size(self, table: Mapping[Any, Any], cause: str, detail: str) -> None:
        self._size_labels[id(table)] = Mismatch(cause, f"{detail} after the capture")
        if len(table) or cause != "hook":
            self._sizes.append((table, len(table)))
        else:
            self._without_hooks.append(table)

    def _watch_module(self, prefix: str, module: nn.Module, managed: bool) -> None:
        name = f"`{prefix[:-1]}`" if prefix else "the module"
        is_container = isinstance(module, _CONTAINERS)
        is_leaf_of_torch = type(module).__module__.startswith("torch.nn.modules.")
        causes = ("parameter", "buffer", "submodule")
        for cause, table in zip(causes, _torch.registries(module), strict=True):
            for key in table.keys():  # A TorchScript module's tables are not iterable.
                self._watch(table, key, cause, prefix + key)
            if is_container or (len(table) and not is_leaf_of_torch):
                self._watch_size(table, cause, f"{name} gained a {cause}")
        for key, parameter in module.named_parameters(recurse=False):
            self._watch_attributes(f"{prefix}{key}.", parameter, "buffer", ())
        if prefix:  # The root's own mode picks the graph, and its hooks run outside it.
            if "training" in vars(module):
                self._watch(vars(module), "training", "mode", f"{prefix}training")
            for hooks in () if managed else _torch.hook_tables(module):
                self._watch_size(hooks, "hook", f"the hooks of {name} changed")
                for number in hooks:
                    self._watch(hooks, number, "hook", f"{prefix}hook {number}")
        if isinstance(module, _te.MODULE_TYPES):  # These rewrite their attributes as they run.
            for table, key in _te.scaling_tables(module):
                self._watch(table, key, "fp8", prefix + key)
        elif managed:
            for key in (vars(module).keys() - _INERT) & set(getattr(module, "__constants__", ())):
                self._watch(vars(module), key, "attribute", prefix + key)
        else:
            self._watch_attributes(prefix, module, "attribute", _SCALARS)

    def _watch_attributes(self, prefix: str, owner: Any, cause: str, scalars: Any) -> None:
        """Watch the tensors and public `scalars` that were the same before warm-up."""
        before = self._before.get(id(owner), {})
        for key, value in getattr(owner, "__dict__", {}).items():
            is_setting = isinstance(value, scalars) and key[0] != "_" and key not in _INERT
            if (is_setting or isinstance(value, Tensor)) and before.get(key, _MISSING) is value:
                self._watch(vars(owner), key, cause, prefix + key)


def _is_equivalent(old: Any, new: Any) -> bool:
    if isinstance(old, Tensor) and isinstance(new, Tensor):
        same_view = (old.shape, old.dtype, old.stride()) == (new.shape, new.dtype, new.stride())
        return same_view and _memory.is_plain(new) and old.data_ptr() == new.data_ptr()
    return _trees.is_equal(old, new)
