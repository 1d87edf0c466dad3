"""Static buffers that are in a caller's hands until a replay needs them back. No tensors here."""

from __future__ import annotations

import math
from typing import Protocol


class Lender(Protocol):
    """Something that has handed out a graph's buffers instead of copies."""

    def reclaim(self) -> None:
        """Give whoever still has the buffers a copy."""


class Loans:
    """The loans of one pool. A lent buffer stays allocated from its graph's capture on, so that
    graph and earlier ones can overwrite it. So can later ones, if it was left to another shape."""

    def __init__(self) -> None:
        self._windows: dict[Lender, tuple[int, float]] = {}
        #: A graph whose capture index is in (latest, safe_until] overwrites nothing that is lent.
        self.latest, self.safe_until = 0, math.inf

    def lend(self, lender: Lender, capture_index: int, safe_until: float = math.inf) -> None:
        self._windows[lender] = capture_index, safe_until
        if capture_index > self.latest:
            self.latest = capture_index
        if safe_until < self.safe_until:
            self.safe_until = safe_until

    def end(self, capture_index: int = 0) -> None:
        """End the loans that the graph at this index could overwrite; by default, all."""
        windows, self._windows = self._windows, {}
        self.latest, self.safe_until = 0, math.inf
        for lender, (start, end) in windows.items():
            if start < capture_index <= end:
                self.lend(lender, start, end)
            else:
                lender.reclaim()
