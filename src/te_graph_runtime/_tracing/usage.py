"""What traced passes used, added up."""

from __future__ import annotations

import weakref
from collections.abc import Collection, Mapping, MutableMapping, MutableSet

import torch
from torch import Tensor, UntypedStorage, nn

from .._compat import cuda
from .attribute_trace import Names
from .memory_trace import MemoryTrace


class Usage:
    """Attributes, memory and generators. It keeps no memory alive, so temporaries drop out."""

    def __init__(self) -> None:
        self.reads: dict[nn.Module, Names] = {}
        self.memory: MutableMapping[UntypedStorage, dict[int, weakref.ref[Tensor]]]
        self.memory = weakref.WeakKeyDictionary()
        self.on_the_host: MutableSet[UntypedStorage] = weakref.WeakSet()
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
        self.on_the_host |= trace.used_on_the_host
        self.generators |= {k: g for k, g in trace.generators.items() if g.device.type == cuda.TYPE}
