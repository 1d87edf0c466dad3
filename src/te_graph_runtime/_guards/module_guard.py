"""The check on every call that a module is still as it was captured.

In a training step, each object that it reads is a cache miss. So it goes through the
`ModuleSnapshot` only when some dict has changed, or some hook was registered.
"""

from __future__ import annotations

from .._compat import dict_versions, torch_private, transformers
from ..errors import Cause, Mismatch
from .module_snapshot import ModuleSnapshot


class ModuleGuard:
    """The cheap part of the check: it asks a `ModuleSnapshot` only when a counter has moved."""

    def __init__(self, snapshot: ModuleSnapshot) -> None:
        self._snapshot, self.addresses = snapshot, snapshot.addresses
        self._addresses_hold = snapshot.addresses.hold
        tables = snapshot.tables()
        self._is_told = dict_versions.watch(tables)
        self._empty = tuple(table for table in tables if not len(table))
        self._epoch: object = None
        self._has_contents = bool(snapshot.contents)
        self._hooks_registered = -1 if snapshot.hooks else None
        self._has_collectors = False

    def mismatch(self) -> Mismatch | None:
        epoch = dict_versions.epoch() if self._is_told else None
        if epoch is None or epoch is not self._epoch or (self._empty and any(self._empty)):
            if mismatch := self._snapshot.changed_tables():
                return mismatch
            self._epoch = epoch
        elif self._has_contents and (mismatch := self._snapshot.changed_contents()):
            return mismatch
        if self._hooks_registered is not None:
            if (registered := torch_private.hooks_registered()) != self._hooks_registered:
                if mismatch := self._snapshot.changed_hooks():
                    return mismatch
                self._hooks_registered = registered
                self._has_collectors = self._snapshot.has_collectors
            if self._has_collectors and (wanted := transformers.collected_outputs()):
                return Mismatch(Cause.HOOK, f"transformers collects {wanted} with hooks inside it")
        return None if self._addresses_hold() else self.addresses.mismatch()
