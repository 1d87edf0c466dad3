"""Give the caller outputs that no later replay changes, and copy them only if that is needed.

Note [Output ownership]
~~~~~~~~~~~~~~~~~~~~~~~
A forward graph writes to the same static buffers on every replay. Most outputs are dead long before
that, so they are *lent*: they lie in a storage of ours that points at the buffer without owning it.
Before any replay that could overwrite the buffer, the pool has us count that storage's users::

    a = layer(x)          a and our tensor use the storage, which points at the buffer
    kept = a.detach()[0]  so does kept, like anything else that autograd or the caller derives
    b = layer(y)          there are more users than ours, so the storage gets a copy of the buffer
                          as its memory, under all its tensors at once; b lies in a new storage

A move waits for the GPU, since any stream may still be reading the buffer. So after each one, the
caller gets plain copies for ever more calls. ``record_stream`` counts as keeping an output, and an
export through DLPack or the like moves it first.
"""

from __future__ import annotations

import math
from collections import defaultdict

import torch
from torch import Tensor, UntypedStorage

from .._compat import storages, torch_private
from .._core import memory, threads
from .._graphs import lent_storages
from .._graphs.records import CapturedLayer

#: After each move, this many times as many calls get copies as after the move before.
BACKOFF = 8


class OutputLender:
    """Hands over the root outputs of one entry, and is the one place that decides how."""

    def __init__(self, record: CapturedLayer) -> None:
        self._static, self._loans = record.outputs, record.forward.pool.loans
        self._index = record.forward.capture_index
        self._safe_until = record.last_index if record.shares_buffers else math.inf
        self._external = record.external_outputs
        #: The indices of the outputs that lie in each buffer.
        self._groups: dict[UntypedStorage, list[int]] = defaultdict(list)
        own = [i for i in range(len(self._static)) if i not in self._external]
        for index in filter(lambda i: _can_alias(self._static[i]), own):
            self._groups[self._static[index].untyped_storage()].append(index)
        self._keeps_aliasing = record.is_scheduled and not record.options.clone_outputs
        self._can_lend = bool(storages.swap_memory) and not (
            record.is_scheduled
            or record.options.clone_outputs
            or record.options.keep_graph  # An exported graph is launched without the pool.
            or sum(map(len, self._groups.values())) < len(own)
            or memory.storages_of(record.inputs) & self._groups.keys()
        )
        self._is_viewed = record.stored.shares_outputs
        self._pause, self._copies_left = 0, 0
        #: Whether the last call was lent the outputs, and the loan has not ended.
        self.is_lending = False
        #: What callers get aliases of. `users` equals `idle_users` while they hold none.
        self.lent = self._static
        self.idle_users: object = None
        self._aliases: list[UntypedStorage] = []
        storages.keep_attributes(self, self._aliases)
        storages.keep_attributes(self, list(self._groups))
        if self._can_lend:
            self._renew()

    def hand_over(self, stream: int, is_awaited: bool) -> tuple[tuple[Tensor, ...], bool]:
        """Return the outputs of the replay just launched, and whether they alias `lent`.

        `is_awaited` says that a backward will follow, so that a window protects the buffers.
        Nothing is lent on another `stream` than the default, as its callers tend to use several.
        """
        if self._can_lend and not stream:
            if not self._copies_left:
                self._loans.lend(self, self._index, self._safe_until)
                self.is_lending, lent = True, self.lent
                return (lent[0].detach(),) if len(lent) == 1 else tuple(
                    map(Tensor.detach, lent)
                ), True
            self._copies_left -= 1
        elif self._keeps_aliasing and is_awaited:
            torch_private.bump_versions(self.lent)  # A node that saved an old output will raise.
            return tuple(map(Tensor.detach, self.lent)), True
        return self._copies(), False

    def reclaim(self) -> None:
        self.is_lending = False
        if self.users() != self.idle_users:
            lent_storages.move_out(self._aliases)
            self._copies_left, self._pause = self._pause, BACKOFF * self._pause or 1
            self._renew()

    def before_export(self, storage: UntypedStorage) -> None:
        with threads.locked():
            if storage in self._aliases:
                self.reclaim()

    def on_stream(self, storage: UntypedStorage, stream: torch.cuda.Stream) -> None:
        lent_storages.note_stream(storage, stream)
        self.idle_users = None

    def _renew(self) -> None:
        self._aliases[:] = (lent_storages.over(buffer, buffer, self) for buffer in self._groups)
        with torch.inference_mode(False):
            moved = {
                index: _moved_to(alias, self._static[index])
                for alias, indices in zip(self._aliases, self._groups.values(), strict=True)
                for index in indices
            }
        self.lent = tuple(moved.get(index, each) for index, each in enumerate(self._static))
        self.users = storages.reference_counter(self._aliases)
        self.idle_users = self.users()

    def _copies(self) -> tuple[Tensor, ...]:
        if len(self._static) == 1 and not (self._external or self._is_viewed):
            return (self._static[0].clone(),)
        copies: dict[int, Tensor] = {i: self._static[i].detach() for i in self._external}
        for buffer, indices in self._groups.items():
            if len(indices) > 1 or self._is_viewed:  # They go on sharing memory, as in eager.
                storage = memory.copy_of(buffer)
                copies |= {index: _moved_to(storage, self._static[index]) for index in indices}
        return tuple(copies[i] if i in copies else t.clone() for i, t in enumerate(self._static))


def _can_alias(tensor: Tensor) -> bool:
    return memory.is_plain(tensor) and not (tensor.is_conj() or tensor.is_neg())


def _moved_to(storage: UntypedStorage, tensor: Tensor) -> Tensor:
    return memory.over(storage, tensor, int(tensor.storage_offset()))
