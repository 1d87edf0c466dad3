"""The static gradients of steps' graphs, and the aliases of them that leaves are lent."""

from __future__ import annotations

import itertools
import sys
import weakref
from collections.abc import Callable, Collection, Iterable, Iterator, MutableMapping, Sequence
from typing import Any

import torch
from torch import Tensor, UntypedStorage

from .._compat import dtensors, storages, tensor_watches, torch_private
from .._core import memory, threads
from .._core.grads import grad_of, set_grads
from .._graphs import lent_storages


class SharedGradients:
    """What the graphs of one pool have in common."""

    def __init__(self, patience: int = 0) -> None:
        self.patience = patience
        #: Those of the graph that was launched last.
        self.lent: GradBuffers | None = None
        #: The numbers of the graphs whose gradients have been replaced.
        self.outdated: set[int] = set()
        self.homes: MutableMapping[object, GradBuffers] = weakref.WeakValueDictionary()

    @property
    def needs_homes(self) -> bool:
        """Once may be chance, as when another graph has taken over from eager code."""
        return len(self.outdated) > self.patience

    def recall(self) -> None:
        if self.lent is not None:
            self.lent.recall()
            self.lent = None


class GradBuffers:
    """Static gradients, and the `aliases` of them that are handed out."""

    def __init__(
        self, statics: Sequence[Tensor], shared: SharedGradients, owner: object = None
    ) -> None:
        """`owner` keeps their memory mapped. An alias of a DTensor is one too."""
        self.shared, self._owner = weakref.ref(shared), owner
        self._wrappers = list(map(dtensors.wrapper_like, statics))
        self.statics = list(map(dtensors.local_shard, statics))
        self._storages: list[UntypedStorage] = []
        storages.keep_attributes(self, self._storages)
        self._storages += map(self._storage_for, self.statics)
        self.aliases = list(map(self._alias, range(len(statics))))
        is_sharded = any(map(dtensors.is_dtensor, statics))
        self._shards = list(map(dtensors.local_shard, self.aliases)) if is_sharded else []
        self._counters = list(map(storages.use_counter, self._storages))
        #: An alias that the program has set an attribute on is never handed out again.
        self._attributes = list(map(vars, self.aliases))
        self._idle, self._has_streams = self._references(), False
        self._first_places = self._places()
        are_many = tensor_watches.are_worth_it(len(statics), tensor_watches.MANY_REFERRED_TO)
        self._can_watch = are_many and all(map(tensor_watches.can_watch, statics))
        self._watches: dict[bool, Callable[[], bool]] = {}
        self._are_in_place: Callable[[], bool] = bool

    def is_as_watched(self, is_lent: bool) -> bool:
        """Say True only if nothing has changed since `watch`, with leaves if it `is_lent`."""
        is_marked = self._has_streams or any(self._attributes)
        return self._watches.get(is_lent, bool)() and not is_marked

    def watch(self, leaves: Sequence[Tensor] = ()) -> None:
        """Nothing but the ``.grad`` of these leaves may refer to the aliases now."""
        if self._can_watch and bool(leaves) not in self._watches:
            watch = tensor_watches.of_references(self.aliases, self._storages, leaves)
            self._watches[bool(leaves)] = watch

    def displaced(self) -> Collection[int]:
        """Return the positions of the aliases that the program has given other data or strides."""
        if self._are_in_place():
            return ()
        if (now := self._places()) == self._first_places:
            if self._can_watch and not self._shards:
                self._are_in_place = tensor_watches.of_layouts(self.aliases, holds_them=False)
            return ()
        return {*_differing(now, self._first_places, range(len(self.aliases)))}

    def are_distinct_aliases(self, grads: Sequence[Any]) -> bool:
        """Say whether these are, and lie in their places, so that no two of them overlap."""
        distinct = {*map(id, grads)}
        are_own = len(distinct) == len(grads) and distinct.issubset(map(id, self.aliases))
        return are_own and not (self._shards or self.displaced())

    def take_back(self, leaves: dict[int, Tensor], others: Sequence[Tensor]) -> dict[int, Tensor]:
        """Give each leaf the one of `others` at its key, if it has an alias that nothing else has.
        No program can tell that such a gradient is another tensor now. Return the other leaves."""
        own = dict(zip(map(id, self.aliases), itertools.count()))
        found = zip(leaves, map(own.get, map(id, map(grad_of, leaves.values()))), strict=True)
        lent = {position: key for key, position in found if position is not None}
        set_grads(map(leaves.__getitem__, lent.values()), map(others.__getitem__, lent.values()))
        for position in self._in_use(lent):
            leaves[lent.pop(position)].grad = self.aliases[position]
        return {key: leaves[key] for key in leaves.keys() - lent.values()}

    def recall(self, positions: Collection[int] | None = None) -> None:
        """Give memory of their own to the aliases that anything refers to, and make new ones."""
        self._move_out(self._in_use(range(len(self.aliases)) if positions is None else positions))

    def before_export(self, storage: UntypedStorage) -> None:
        with threads.locked():
            self._move_out([at for at, each in enumerate(self._storages) if each is storage])

    def on_stream(self, storage: UntypedStorage, stream: torch.cuda.Stream) -> None:
        lent_storages.note_stream(storage, stream)
        self._has_streams = True

    def _in_use(self, positions: Collection[int]) -> list[int]:
        """Return those whose alias the program refers to, has marked or has displaced."""
        if self.is_as_watched(False):
            return []
        if (now := self._references()) == self._idle and not self._has_streams:
            self.watch()
            return []
        changed = {*_differing(now, self._idle, positions)}
        streamed = (at for at in positions if lent_storages.has_streams(self._storages[at]))
        return sorted(changed.union(streamed))

    def _move_out(self, positions: Sequence[int]) -> None:
        if not positions:
            return
        if storages.swap_memory is not None:
            lent_storages.move_out([self._storages[at] for at in positions])
        self._watches, self._are_in_place = {}, bool
        for at in positions:
            if storages.swap_memory is None:
                local = dtensors.local_shard(self.aliases[at])
                local.data = local.clone()
            storage = self._storages[at] = self._storage_for(self.statics[at])
            self.aliases[at] = self._alias(at)
            self._attributes[at] = vars(self.aliases[at])
            if self._shards:
                self._shards[at] = dtensors.local_shard(self.aliases[at])
            self._counters[at] = storages.use_counter(storage)
        self._has_streams = any(map(lent_storages.has_streams, self._storages))

    def _storage_for(self, static: Tensor) -> UntypedStorage:
        return lent_storages.over(static.untyped_storage(), (static, self._owner), self)

    def _references(self) -> tuple[list[Any], ...]:
        aliases = self.aliases
        objects: list[list[Any]] = [aliases, self._storages, *filter(None, [self._shards])]
        return (
            *([*map(sys.getrefcount, each)] for each in objects),
            [*map(weakref.getweakrefcount, aliases)],
            [*map(torch_private.use_count, aliases)],
            [count() for count in self._counters],
            [*map(len, self._attributes)],
            *self._places(),
        )

    def _places(self) -> tuple[list[Any], ...]:
        return memory.places_of(self._shards or self.aliases)

    def _alias(self, position: int) -> Tensor:
        static = self.statics[position]
        with torch.inference_mode(False):
            local = memory.over(self._storages[position], static, int(static.storage_offset()))
            return self._wrappers[position](local)


def _differing(
    now: Sequence[list[Any]], before: Sequence[list[Any]], positions: Iterable[int]
) -> Iterator[int]:
    rows = [pair for pair in zip(now, before, strict=True) if pair[0] != pair[1]]
    return (at for at in positions if any(new[at] != old[at] for new, old in rows))
