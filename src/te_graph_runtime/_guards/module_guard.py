"""The check on every call that a module is still as it was captured.

In a training step, each object that it reads is a cache miss. So it reads the dicts of a
`QuickIndex` only when some dict has changed, and the `Snapshot` only when the index fails.
"""

from __future__ import annotations

import contextlib
import operator
from collections.abc import Callable, Iterator

from .._compat import dict_versions, torch_private, transformers
from ..errors import Cause, Mismatch
from .module_snapshot import Snapshot
from .quick_index import QuickIndex

_requires_grad = operator.attrgetter("requires_grad")


class ModuleGuard:
    """The cheap part of the check: it asks a `Snapshot` only when something has moved."""

    def __init__(self, snapshot: Snapshot) -> None:
        self.snapshot = snapshot
        #: A further check, of what the forward's Python uses outside the modules.
        self.of_variables: Callable[[], Mismatch | None] | None = None
        self._hooks_registered = -1 if snapshot.hooks else None
        self._collectable: frozenset[str] = frozenset()
        self._epoch: object = None
        self._index()

    def mismatch(self) -> Mismatch | None:
        epoch = dict_versions.epoch() if self._is_told else None
        if epoch is None or epoch is not self._epoch or (self._empty and any(self._empty)):
            holds = self._dicts_hold()
            self._epoch = epoch if holds else None
        else:
            holds = True
        if not (holds and self._contents_hold()):
            if mismatch := self.snapshot.changed():
                return mismatch
            self._index()  # An equal value has taken a place, or a parameter was frozen.
        if self._hooks_registered is not None:
            if (registered := torch_private.hooks_registered()) != self._hooks_registered:
                if mismatch := self.snapshot.changed_hooks():
                    return mismatch
                self._hooks_registered = registered
                self._collectable = self.snapshot.collectable
            if self._collectable and (wanted := transformers.being_collected(self._collectable)):
                return Mismatch(Cause.HOOK, f"transformers collects {wanted} with hooks inside it")
        return None if self.of_variables is None else self.of_variables()

    @contextlib.contextmanager
    def forgetting_changes(self) -> Iterator[None]:
        """Stop watching what the block, a captured pass, changes itself, such as a counter."""
        snapshot, was_intact = self.snapshot, self._holds()
        intact = snapshot.dependencies if was_intact else snapshot.intact()
        yield
        if not self._holds():
            snapshot.forget_changed(intact)
            if snapshot.changed() is None:
                self._index()

    def _holds(self) -> bool:
        return self._dicts_hold() and self._contents_hold()

    def _index(self) -> None:
        index = QuickIndex(self.snapshot)
        self._dicts_hold = index.dicts.hold
        self._contents_hold: Callable[[], bool] = index.contents_hold
        tables = index.dicts.all()
        self._is_told = dict_versions.watch(tables)
        self._empty = tuple(table for table in tables if not len(table))
        self._epoch = None
        self._trainable = index.trainable
        #: If False, `has_frozen` would say so too whenever `mismatch` has just found nothing.
        self.may_have_frozen = self.has_frozen() or not index.sees_freezing

    def has_frozen(self) -> bool:
        """Say whether a tensor that was trainable at capture no longer is."""
        return not all(map(_requires_grad, self._trainable))
