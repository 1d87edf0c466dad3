"""Static buffers that are in a caller's hands until a replay needs them back. No tensors here."""

from __future__ import annotations

from typing import Protocol


class GradBufferUser(Protocol):
    """Something that has handed out a graph's buffers instead of copies."""

    def reclaim(self) -> None:
        """Give whoever still has the buffers a copy."""


class Loans:
    """The loans of one pool. A lent buffer stays allocated from its graph's capture on, so only
    that graph and earlier ones can overwrite it."""

    def __init__(self) -> None:
        self._indices: dict[GradBufferUser, int] = {}
        #: A graph with a higher capture index than this overwrites nothing that is lent.
        self.latest = 0

    def lend(self, user: GradBufferUser, capture_index: int) -> None:
        self._indices[user] = capture_index
        if capture_index > self.latest:
            self.latest = capture_index

    def end(self, capture_index: int = 0) -> None:
        """End the loans that the graph at this index could overwrite; by default, all."""
        for user in [user for user, index in self._indices.items() if capture_index <= index]:
            user.reclaim()
            del self._indices[user]
        self.latest = max(self._indices.values(), default=0)
