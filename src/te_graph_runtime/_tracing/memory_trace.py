"""Note the memory that a pass reads or writes without having made it, and the numbers it draws."""

from __future__ import annotations

import weakref
from collections.abc import Callable, Iterable, Iterator, MutableMapping, MutableSet
from typing import Any, NamedTuple

import torch
from torch import Tensor, UntypedStorage

from .._compat import cuda, modes
from .._core import memory
from . import generators


class Draw(NamedTuple):
    """Where a generator on the device stood before an operator drew from it."""

    seed: int
    position: bytes

    @classmethod
    def next_of(cls, generator: torch.Generator) -> Draw:
        return cls(generator.initial_seed(), generators.position(generator))


class MemoryTrace(modes.DispatchMode):
    """Sees each operator that goes through the dispatcher. It keeps no tensor or memory alive."""

    def __init__(
        self,
        before_write: Callable[[Tensor], None],
        before_draw: Callable[[torch.Generator], None],
    ) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._before_write, self._before_draw = before_write, before_draw
        self.made: MutableSet[UntypedStorage] = weakref.WeakSet()
        #: All other memory that it used, with the tensors through which it did, by id.
        self.used: MutableMapping[UntypedStorage, dict[int, weakref.ref[Tensor]]]
        self.used = weakref.WeakKeyDictionary()
        self.written: MutableSet[UntypedStorage] = weakref.WeakSet()
        #: Memory whose address went to a kernel that bypasses the dispatcher, such as Triton's.
        self.exposed: MutableSet[UntypedStorage] = weakref.WeakSet()
        #: Memory that the CPU itself read or wrote, which a graph does not repeat.
        self.used_on_the_host: MutableSet[UntypedStorage] = weakref.WeakSet()
        #: The generators, other than the default ones, that it drew from.
        self.generators: dict[int, torch.Generator] = {}
        self.draws: list[Draw] = []
        self.has_collectives = self.has_dropout_state = False

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, schema = kwargs or {}, modes.schema_of(func)
        with modes.without_torch_function():
            if func is torch.ops.aten.lift_fresh.default:
                self.made.add(args[0].untyped_storage())
            named = dict(zip(schema.names or range(len(args)), args, strict=False)) | kwargs
            inputs = self._note_arguments(schema, named)
            self.has_collectives |= schema.is_collective
            if schema.may_draw and cuda.available():
                result = self._drawing(named.get("generator"), lambda: func(*args, **kwargs))
            else:
                result = func(*args, **kwargs)
            if not schema.is_view:
                self.made |= memory.storages_of(tensors_in([result])) - inputs
        return result

    def has_made(self, tensor: Tensor) -> bool:
        return all(part.untyped_storage() in self.made for part in memory.parts(tensor))

    def expose(self, tensor: Tensor) -> None:
        """Note that the pass has taken a tensor's address."""
        with modes.untraced():
            for part in memory.parts(tensor):
                if (storage := part.untyped_storage()) not in self.made:
                    self.used.setdefault(storage, {})[id(part)] = weakref.ref(part)
                    self.exposed.add(storage)
                    if not isinstance(tensor, torch.nn.Parameter):
                        self._before_write(part)

    def hand_out(self, tensor: Tensor) -> None:
        """Note that the pass returned or stored a tensor, which needs no operator."""
        for part in memory.parts(tensor):
            if (storage := part.untyped_storage()) not in self.made:
                self.used.setdefault(storage, {})[id(part)] = weakref.ref(part)

    def _note_arguments(self, schema: modes.Schema, named: dict[Any, Any]) -> set[UntypedStorage]:
        inputs = set()
        for name, value in named.items():
            for tensor in tensors_in([value]):
                for part in memory.parts(tensor):
                    inputs.add(storage := part.untyped_storage())
                    if storage in self.made:
                        continue
                    users = self.used.setdefault(storage, {})
                    if name == modes.DROPOUT_STATE:
                        self.has_dropout_state = True
                    else:
                        users[id(part)] = weakref.ref(part)
                    if name in schema.written and named.get("training", True):
                        self.written.add(storage)
                        self._before_write(part)
                    if part.device.type != cuda.TYPE and not _is_left_to_cuda(schema, named, part):
                        self.used_on_the_host.add(storage)
        return inputs

    def _drawing(self, own: torch.Generator | None, run: Callable[[], Any]) -> Any:
        generator = own or cuda.default_generator()
        if own is not None:
            self._before_draw(own)
        before = Draw.next_of(generator)
        result = run()
        if Draw.next_of(generator) != before:
            if generator.device.type == cuda.TYPE:
                self.draws.append(before)
            if modes.generator_id(generator) != modes.generator_id(cuda.default_generator()):
                self.generators[modes.generator_id(generator)] = generator
        return result


def tensors_in(values: Iterable[Any]) -> Iterator[Tensor]:
    """Yield the tensors among an operator's arguments or results."""
    for value in values:
        if isinstance(value, Tensor):
            yield value
        elif isinstance(value, (list, tuple)):
            yield from tensors_in(value)


def _is_left_to_cuda(schema: modes.Schema, named: dict[Any, Any], tensor: Tensor) -> bool:
    """Say whether the CPU leaves a host tensor's data alone: it is viewed, or CUDA copies it."""
    return schema.is_view or (schema.is_copy and named.get("non_blocking") and tensor.is_pinned())  # type: ignore[return-value]
