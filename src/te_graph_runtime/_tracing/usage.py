"""What traced passes used, added up."""

from __future__ import annotations

import weakref
from collections.abc import Collection, Mapping, MutableMapping, MutableSet

import torch
from torch import Tensor, UntypedStorage, nn

from .._compat import cuda, library_memory, torch_private
from .attribute_trace import Names
from .memory_trace import MemoryTrace


class Usage:
    """Attributes, memory and generators. It keeps no memory alive, so temporaries drop out."""

    def __init__(self) -> None:
        self.reads: dict[nn.Module, Names] = {}
        self.memory: MutableMapping[UntypedStorage, dict[int, weakref.ref[Tensor]]]
        self.memory = weakref.WeakKeyDictionary()
        self.on_the_host: MutableSet[UntypedStorage] = weakref.WeakSet()
        #: What forwards may write, and of that what their results depend on.
        self.written: MutableSet[UntypedStorage] = weakref.WeakSet()
        self.state: MutableSet[UntypedStorage] = weakref.WeakSet()
        self.libraries: set[library_memory.Kind] = set()
        #: Those on the device, other than the default one.
        self.generators: dict[int, torch.Generator] = {}

    def add(
        self,
        reads: Mapping[nn.Module, Names],
        trace: MemoryTrace,
        ignored: Collection[UntypedStorage] = (),
    ) -> None:
        for module, names in reads.items():
            self.reads.setdefault(module, {}).update(names)
        for storage, users in trace.used.items():
            if storage not in ignored:
                self.memory.setdefault(storage, {}).update(users)
        self.libraries |= trace.libraries.kinds
        self.on_the_host |= trace.used_on_the_host
        self.generators |= {k: g for k, g in trace.generators.items() if g.device.type == cuda.TYPE}

    def add_writes(self, trace: MemoryTrace) -> None:
        """Note what a forward that has been added writes."""
        written = (trace.written | trace.dropout_states) & self.memory.keys()  # type: ignore[operator]
        self.written |= written
        self.state |= (written & trace.read) | trace.dropout_states

    def tensors_read(self) -> list[Tensor]:
        """Return the lasting tensors that no forward writes, and whose changes can be told."""
        tables = (users for storage, users in self.memory.items() if storage not in self.written)
        alive = (t for users in tables for user in users.values() if (t := user()) is not None)
        found = {id(base): base for base in map(torch_private.base_of, alive)}.values()
        return [tensor for tensor in found if not tensor.is_inference()]
