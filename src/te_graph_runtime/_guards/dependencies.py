"""Turn what traced passes used into the list of things that a graph depends on."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor, UntypedStorage, nn

from .._compat import cuda, megatron, modes, te, torch_private
from .._core import attachment, attributes, memory, trees
from .._core.attributes import MISSING, Store
from .._tracing.usage import Usage
from ..errors import Cause
from .expectations import Expectation, expect
from .tensor_guard import TensorGuard

CAUSES = dict(
    zip(torch_private.REGISTRIES, (Cause.PARAMETER, Cause.BUFFER, Cause.SUBMODULE), strict=True)
)
_ATTACHED = (attachment.ATTACHMENT, torch_private.REPLICATE)


class Dependency(NamedTuple):
    """A key, the tables in which it is looked up in turn, and what must be found."""

    tables: Sequence[Mapping[Any, Any]]
    key: Any
    expected: Expectation
    cause: Cause
    name: str

    def find(self) -> Any:
        for table in self.tables:
            if self.key in table:
                return table[self.key]
        return MISSING


@dataclass(eq=False)
class Dependencies:
    """Collects them for one root module, as things are now."""

    root: nn.Module
    usage: Usage
    #: Parameters that may change their address.
    moving: Collection[int]
    #: Whether a framework runs the modules' hooks itself, and keeps its bookkeeping on them.
    managed: bool

    def __post_init__(self) -> None:
        self._names = {m: f"{name}." if name else "" for name, m in self.root.named_modules()}
        self._covered: set[UntypedStorage] = set()
        #: Memory that must outlive the graph, though no change to it can be told.
        self.kept: list[Any] = []
        #: The ids of dicts that a framework writes to all the time. Reports of their changes would
        #: make every guard read all its dicts.
        self.busy_tables: set[int] = set()
        if self.managed:
            self.busy_tables = {id(vars(each)) for each in (self.root, *self.root.parameters())}

    def of_modules(self) -> Iterator[Dependency]:
        for module, names in self.usage.reads.items():
            is_scripted = isinstance(module, torch.jit.ScriptModule)
            for each in module.modules() if is_scripted else (module,):
                yield from self._of_module(each, names)

    def of_object(self, owner: Any, prefix: str) -> Iterator[Dependency]:
        """Yield the attributes of an argument that is passed by identity."""
        for key, value in getattr(owner, "__dict__", {}).items():
            if not isinstance(owner, nn.Module) and self._counts(owner, key, value):
                yield self._on(vars(owner), key, Cause.CONSTANT, prefix + key)

    def hooks(self) -> Iterator[tuple[str, Mapping[int, Any]]]:
        """Yield the hook tables of the modules that were called. The root's run outside it."""
        reads = () if self.managed else self.usage.reads.items()
        called = [module for module, names in reads if "forward" in names]
        for module in (module for module in called if module is not self.root):
            name = f"`{self._prefix(module)[:-1]}`"
            yield from ((name, table) for table in torch_private.hook_tables(module))
        if set(called) - {self.root}:
            yield from (("all modules", table) for table in torch_private.global_hook_tables())

    def loose_tensors(self, leaves: Sequence[Tensor]) -> list[TensorGuard]:
        """Guard the `leaves`, and all else that was used and that no attribute has led to."""
        guards = [self._guard(leaf) for leaf in leaves]
        for storage, users in list(self.usage.memory.items()):
            if storage in self._covered or not storage.nbytes():
                continue
            self.kept.append(storage)
            for tensor in () if self.managed else [user() for user in users.values()]:
                if tensor is not None:
                    guards.append(self._guard(tensor, not isinstance(tensor, nn.Parameter)))
        return guards

    def _of_module(self, module: nn.Module, names: Collection[str]) -> Iterator[Dependency]:
        prefix, own = self._prefix(module), vars(module)
        registries = {name: own[name] for name in torch_private.REGISTRIES}
        paths = attributes.state_of(module)
        state = {path.keys: how for path, how in paths.items()}
        self._covered |= memory.storages_of(trees.all_tensors([path.get() for path in paths]))
        is_te = isinstance(module, te.MODULE_TYPES)
        if is_te or isinstance(module, torch.jit.ScriptModule):
            # Compiled code reads their tensors, and TE's rewrite their attributes as they run.
            names = ["training", *(key for table in registries.values() for key in table.keys())]
        elif "__dict__" in names:
            names = [*names, *own]
        if is_te:
            yield from of_te_module(module, prefix, self._guard, self.kept)
            for weight in te.weight_cache(module).values():
                self._covered |= memory.storages_of(modes.inner_tensors(weight).values())
        for name in (name for name in names if name not in torch_private.MODULE_BOOKKEEPING):
            if (
                name.startswith("__")
                or name in _ATTACHED
                or (module is self.root and name in ("training", "forward"))
            ):
                continue
            home = next((key for key, table in registries.items() if name in table), None)
            keys = (name,) if name in own or home is None else (home, name)
            if state.get(keys, Store.APPEND) is not Store.APPEND:
                continue
            table = own if len(keys) == 1 else registries[keys[0]]
            if name in table and not attachment.is_ours(value := table[name]):
                cause = CAUSES.get(keys[0], Cause.MODE if name == "training" else Cause.ATTRIBUTE)
                if cause is not Cause.ATTRIBUTE or self._counts(module, name, value):
                    expected = expect(value, self._guard, keys, state, attributes.caches_of(module))
                    yield Dependency((table,), name, expected, cause, prefix + name)
                    yield from self._of_parameter(value, f"{prefix}{name}.")
            elif not self.managed:
                tables = (own,) if hasattr(type(module), name) else (own, *registries.values())
                yield Dependency(tables, name, Expectation(MISSING), Cause.ATTRIBUTE, prefix + name)

    def _of_parameter(self, value: Any, prefix: str) -> Iterator[Dependency]:
        """Yield the tensors that hang on a parameter. Fused kernels write to ``main_grad``."""
        for key, item in vars(value).items() if isinstance(value, nn.Parameter) else ():
            if isinstance(item, Tensor):
                if key == megatron.MAIN_GRAD or (memory.is_plain(value) and self._was_used(item)):
                    yield self._on(vars(value), key, Cause.BUFFER, prefix + key)

    def _counts(self, owner: Any, key: str, value: Any) -> bool:
        if not self.managed:
            return True
        if isinstance(value, Tensor):
            return self._was_used(value)
        return type(value) is float or key in getattr(type(owner), "__constants__", ())

    def _was_used(self, tensor: Tensor) -> bool:
        return any(storage in self.usage.memory for storage in memory.storages_of([tensor]))

    def _on(self, table: Mapping[str, Any], key: str, cause: Cause, name: str) -> Dependency:
        return Dependency((table,), key, expect(table[key], self._guard), cause, name)

    def _guard(self, tensor: Tensor, weak: bool = False) -> TensorGuard:
        storages = memory.storages_of([tensor])
        self._covered |= storages
        by_value = tensor.device.type not in (cuda.TYPE, "meta") and (
            not tensor.is_pinned() or any(s in self.usage.on_the_host for s in storages)
        )
        return TensorGuard(tensor, may_move=id(tensor) in self.moving, by_value=by_value, weak=weak)

    def _prefix(self, module: nn.Module) -> str:
        return self._names.get(module, f"{type(module).__name__}.")


def of_te_module(
    module: nn.Module, prefix: str, guard: Callable[[Tensor], TensorGuard], kept: list[Any]
) -> Iterator[Dependency]:
    """Yield its scales and cached weights, and add to `kept` the memory that must stay."""
    for table, key in te.scaling_tables(module):
        is_tensor = isinstance(table[key], Tensor)
        expected = expect(table[key], guard) if is_tensor else Expectation(table[key])
        yield Dependency((table,), key, expected, Cause.FP8, prefix + key)
    for key, weight in (cache := te.weight_cache(module)).items():
        kept.append(memory.storages_of(modes.inner_tensors(weight).values()))
        yield Dependency((cache,), key, Expectation(weight), Cause.FP8, f"{prefix}{key} in FP8")
    kept += te.quantizer_tensors(module)
