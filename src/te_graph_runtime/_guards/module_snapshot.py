"""What a graph has baked in about its module, and in words what has changed since."""

from __future__ import annotations

from collections.abc import Collection, Hashable, Mapping, Sequence
from typing import Any

from torch import Tensor, nn

from .._compat import te, torch_private
from .._core import memory, trees
from ..errors import Cause, Mismatch
from . import settings
from .address_guard import AddressGuard

_CONTAINERS = (nn.Sequential, nn.ModuleList, nn.ModuleDict, nn.ParameterList, nn.ParameterDict)
_MODELESS = (nn.Linear, nn.LayerNorm, nn.RMSNorm, nn.Embedding, nn.GELU, nn.SiLU, nn.ReLU)
_MISSING: Any = object()


class ModuleSnapshot:
    """Parameters, buffers, children, modes, hooks and settings, as they were at capture."""

    def __init__(
        self,
        module: nn.Module,
        before: settings.Snapshot,
        *,
        foreign: Sequence[Tensor],
        objects: Sequence[trees.Constant],
        stored: Collection[tuple[int, str]],
        moving: Sequence[Tensor],
        managed: bool,
    ) -> None:
        """`stored` are places that the forward only writes to, and `moving` parameters may change
        their address. With `managed`, a framework runs the modules' hooks itself."""
        self._before, self._stored, self._managed = before, stored, managed
        #: A table, a key, and the object that must still be there, or the contents that must.
        self._entries: list[tuple[Mapping[Any, Any], Any, Any]] = []
        self.contents: list[tuple[Mapping[str, Any], str, Any]] = []
        self._labels: dict[tuple[int, Any], tuple[Cause, str]] = {}
        self._sizes: list[tuple[Mapping[Any, Any], int]] = []
        self._size_labels: dict[int, Mismatch] = {}
        #: Attribute tables in which a new key could hide something of the class.
        self._shadowable: dict[int, tuple[str, type, set[str]]] = {}
        self.hooks: list[tuple[str, Mapping[int, Any], set[int]]] = []
        #: Whether transformers has hooks inside the module, as of the last `changed_hooks`.
        self.has_collectors = False
        for name, child in module.named_modules():
            self._watch_module(f"{name}." if name else "", child)
        if self.hooks:
            self.hooks += [
                ("all modules", table, set(table)) for table in torch_private.global_hook_tables()
            ]
        for constant in objects:
            self._watch_settings(f"{constant.path}.", constant.value, Cause.CONSTANT)
            self._watch_old_tensors(f"{constant.path}.", constant.value, Cause.CONSTANT)
        del self._before

        tensors: dict[Hashable, tuple[Tensor, Cause, str]] = {
            id(tensor): (tensor, Cause.PARAMETER, "a tensor that it uses") for tensor in foreign
        }
        for table, key, value in self._entries:
            if isinstance(value, Tensor):
                cause, name = self._labels[id(table), key]
                tensors[id(table), key] = value, cause, f"`{name}`"
        self.addresses = AddressGuard(tensors, moving)

    def tables(self) -> list[Mapping[Any, Any]]:
        watched: list[tuple[Any, ...]] = [*self._entries, *self.contents, *self._sizes]
        return [table for table, *_ in watched]

    def changed_tables(self) -> Mismatch | None:
        try:
            for table, key, value in self._entries:
                if table[key] is not value:
                    return self._explain()
        except KeyError:
            return self._explain()
        for table, size in self._sizes:
            if len(table) != size:
                return self._explain()
        return self.changed_contents()

    def changed_contents(self) -> Mismatch | None:
        try:
            for table, key, value in self.contents:
                if table[key] != value:
                    return self._explain()
        except (KeyError, RuntimeError):  # Gone, or now compared with a tensor.
            return self._explain()
        return None

    def changed_hooks(self) -> Mismatch | None:
        for name, table, known in self.hooks:
            for number, hook in table.items():
                if settings.is_idle_hook(hook):
                    self.has_collectors = True
                elif number not in known:
                    return Mismatch(Cause.HOOK, f"the hooks of {name} changed after the capture")
        return None

    def _explain(self) -> Mismatch | None:
        """Return the first change to a table that matters. Accept those that do not."""
        for watched in (self._entries, self.contents):
            for index, (table, key, old) in enumerate(watched):
                if (new := table[key] if key in table else _MISSING) is old:
                    continue
                cause, name = self._labels[id(table), key]
                if cause is not Cause.PARAMETER and _is_equivalent(old, new):
                    watched[index] = table, key, settings.contents(new)
                    if isinstance(new, Tensor):
                        self.addresses.replace((id(table), key), new)
                elif all(
                    isinstance(v, settings.SCALARS) or settings.is_plain_container(v)
                    for v in (old, new)
                ):
                    return Mismatch(cause, f"`{name}` was captured as {old!r}, but is now {new!r}")
                else:
                    return Mismatch(cause, f"`{name}` was replaced after the capture")
        for index, (table, size) in enumerate(self._sizes):
            if len(table) != size:
                if mismatch := self._size_labels.get(id(table)) or self._shadowed(table):
                    return mismatch
                self._sizes[index] = table, len(table)
        return None

    def _shadowed(self, table: Mapping[str, Any]) -> Mismatch | None:
        prefix, kind, known = self._shadowable[id(table)]
        for key in table.keys() - known:
            is_our_forward = key == "forward" and not prefix
            if hasattr(kind, key) and not (is_our_forward or settings.is_inert(key, table[key])):
                return Mismatch(Cause.ATTRIBUTE, f"`{prefix}{key}` was set after the capture")
        return None

    def _watch(self, table: Mapping[Any, Any], key: Any, cause: Cause, name: str) -> None:
        if (id(table), key) not in self._stored:
            value = table[key]
            watched = self.contents if settings.is_plain_container(value) else self._entries
            watched.append((table, key, settings.contents(value)))
            self._labels[id(table), key] = cause, name

    def _watch_module(self, prefix: str, module: nn.Module) -> None:
        name, attributes = f"`{prefix[:-1]}`" if prefix else "the module", vars(module)
        is_custom = not settings.is_torchs(module)
        causes = (Cause.PARAMETER, Cause.BUFFER, Cause.SUBMODULE)
        for cause, table in zip(causes, torch_private.registries(module), strict=True):
            for key in table.keys():  # A TorchScript module's tables are not iterable.
                self._watch(table, key, cause, prefix + key)
            if isinstance(module, _CONTAINERS) or (len(table) and is_custom):
                self._sizes.append((table, len(table)))
                self._size_labels[id(table)] = Mismatch(cause, f"{name} gained a {cause}")
        for key, parameter in module.named_parameters(recurse=False):
            self._watch_old_tensors(f"{prefix}{key}.", parameter, Cause.BUFFER)
        if prefix:  # The root's own mode picks the graph, and its hooks run outside it.
            if "training" in attributes and type(module) not in _MODELESS:
                self._watch(attributes, "training", Cause.MODE, f"{prefix}training")
            for hooks in () if self._managed else torch_private.hook_tables(module):
                self.hooks.append((name, hooks, set(hooks)))
                for number in hooks:
                    self._watch(hooks, number, Cause.HOOK, f"{prefix}hook {number}")
        if isinstance(module, te.MODULE_TYPES):  # These rewrite their attributes as they run.
            for table, key in te.scaling_tables(module):
                self._watch(table, key, Cause.FP8, prefix + key)
            return
        self._watch_settings(prefix, module, Cause.ATTRIBUTE)
        if self._managed:
            return
        for key, value in attributes.items():
            if isinstance(value, Tensor):
                self._watch(attributes, key, Cause.ATTRIBUTE, prefix + key)
        if prefix or is_custom:
            self._sizes.append((attributes, len(attributes)))
            self._shadowable[id(attributes)] = prefix, type(module), set(attributes)

    def _watch_settings(self, prefix: str, owner: Any, cause: Cause) -> None:
        for key in settings.of(owner, self._before, self._managed):
            if prefix or key != "forward":
                self._watch(vars(owner), key, cause, prefix + key)

    def _watch_old_tensors(self, prefix: str, owner: Any, cause: Cause) -> None:
        """Watch the tensor attributes that are the same as before warm-up."""
        for key, value in self._before.get(id(owner), {}).items():
            if isinstance(value, Tensor) and vars(owner).get(key) is value:
                self._watch(vars(owner), key, cause, prefix + key)


def _is_equivalent(old: Any, new: Any) -> bool:
    if isinstance(old, Tensor) and isinstance(new, Tensor):
        same_view = (old.shape, old.dtype, old.stride()) == (new.shape, new.dtype, new.stride())
        return same_view and memory.is_plain(new) and old.data_ptr() == new.data_ptr()
    if settings.is_plain_container(old):
        return settings.is_plain_container(new) and bool(old == new)
    return trees.is_equal(old, new)
