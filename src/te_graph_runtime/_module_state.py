"""The check on every call that a module is still as it was captured."""

from __future__ import annotations

import gc
from operator import attrgetter, getitem, is_

from torch import Tensor

from . import _settings, _torch
from ._watchlist import Watchlist
from .errors import Mismatch

_address_of = Tensor.data_ptr
_requires_grad = attrgetter("requires_grad")


class ModuleState:
    """A `Watchlist` as columns, which is asked for the cause only when one of them differs."""

    def __init__(self, watchlist: Watchlist) -> None:
        self._watchlist = watchlist
        self._registries = tuple(watchlist.registries)
        self._fixed, self._addresses = tuple(watchlist.fixed), watchlist.addresses
        self._trainable, self._frozen = tuple(watchlist.trainable), tuple(watchlist.frozen)
        self._hooks_registered = -1 if watchlist.hooks else None
        self._has_collectors = False
        self._read_columns()

    def mismatch(self) -> Mismatch | None:
        gc.get_referents(*self._registries)
        try:
            is_same = (
                all(map(is_, map(getitem, self._tables, self._keys), self._values))
                and [*map(_address_of, self._fixed)] == self._addresses
                and [*map(len, self._sized)] == self._sizes
            )
            for table, key, contents in self._contents:
                is_same = is_same and table[key] == contents
        except (KeyError, RuntimeError):  # Gone, or now compared with a tensor.
            is_same = False
        if is_same is not True:
            if mismatch := self._watchlist.changed():
                return mismatch
            self._read_columns()
        if self._frozen and any(map(_requires_grad, self._frozen)):
            return self._watchlist.unfrozen()
        if self._hooks_registered is not None:
            if (registered := _torch.hooks_registered()) != self._hooks_registered:
                if mismatch := self._watchlist.changed_hooks():
                    return mismatch
                self._hooks_registered = registered
                self._has_collectors = self._watchlist.has_collectors
            if self._has_collectors and (wanted := _settings.collected_outputs()):
                return Mismatch("hook", f"transformers collects {wanted} with hooks inside it")
        return None

    def has_frozen(self) -> bool:
        """Say whether a parameter that was trainable at capture no longer is."""
        return not all(map(_requires_grad, self._trainable))

    def _read_columns(self) -> None:
        entries, sizes = self._watchlist.entries, self._watchlist.sizes
        self._tables, self._keys, self._values = (tuple(e[i] for e in entries) for i in range(3))
        self._contents = tuple(self._watchlist.contents)
        self._sized, self._sizes = tuple(t for t, _ in sizes), [size for _, size in sizes]
