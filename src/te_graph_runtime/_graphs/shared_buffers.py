"""Static buffers that several shapes of the same layers have in common."""

from __future__ import annotations

from collections.abc import Hashable

import torch
from torch import Tensor

from .._core import memory


class SharedBuffers:
    """Lets each capture put its static tensors over those of an earlier, larger one.

    Only one shape is in flight at a time, so a capture that is given these also leaves all its
    memory in the pool for the next one to use.
    """

    def __init__(self) -> None:
        self._storages: dict[Hashable, torch.UntypedStorage] = {}

    def take(self, key: Hashable, fresh: Tensor) -> Tensor:
        """Return a tensor like `fresh` over the buffer for `key`, or else `fresh` itself."""
        if not memory.is_plain(fresh):
            return fresh
        storage = self._storages.get(key)
        if storage is not None and storage.nbytes() >= fresh.untyped_storage().nbytes():
            return memory.over(storage, fresh, 0)
        self._storages[key] = fresh.untyped_storage()
        return fresh
