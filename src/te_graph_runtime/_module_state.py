"""The check on every call that a module is still as it was captured.

In a training step, each object that it reads is a cache miss. So it goes through the `Watchlist`
only when some dict has changed, or some hook was registered.
"""

from __future__ import annotations

from . import _changes, _settings, _torch
from ._watchlist import Watchlist
from .errors import Mismatch


class ModuleState:
    def __init__(self, watchlist: Watchlist) -> None:
        self._watchlist, self.pins = watchlist, watchlist.pins
        self._pins_hold = watchlist.pins.hold
        self._is_told = _changes.watch(watchlist.tables())
        self._empty = tuple(table for table in watchlist.tables() if not len(table))
        self._epoch: object = None
        self._has_contents = bool(watchlist.contents)
        self._hooks_registered = -1 if watchlist.hooks else None
        self._has_collectors = False

    def mismatch(self) -> Mismatch | None:
        epoch = _changes.epoch() if self._is_told else None
        if epoch is None or epoch is not self._epoch or (self._empty and any(self._empty)):
            if mismatch := self._watchlist.changed_tables():
                return mismatch
            self._epoch = epoch
        elif self._has_contents and (mismatch := self._watchlist.changed_contents()):
            return mismatch
        if self._hooks_registered is not None:
            if (registered := _torch.hooks_registered()) != self._hooks_registered:
                if mismatch := self._watchlist.changed_hooks():
                    return mismatch
                self._hooks_registered = registered
                self._has_collectors = self._watchlist.has_collectors
            if self._has_collectors and (wanted := _settings.collected_outputs()):
                return Mismatch("hook", f"transformers collects {wanted} with hooks inside it")
        return None if self._pins_hold() else self.pins.mismatch()
