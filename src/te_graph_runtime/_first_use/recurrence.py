"""When a kind of call has recurred enough to be worth a capture. No tensors and no clock here.

Time is counted in calls of one unit, and cost in the time of one eager call. So a run makes the
same choices whenever it gets the same calls.
"""

from __future__ import annotations

from collections.abc import Hashable
from dataclasses import dataclass, field
from typing import Any

#: What a capture costs, and what a replay saves.
CAPTURE_COST, REPLAY_SAVING = 20, 0.5
#: What captures may cost beyond what replays have saved: at first, and for each further call.
ADVANCE, ALLOWANCE = 8 * CAPTURE_COST, 0.02
#: A kind that comes less often than once in this many calls is rare.
RARE = 24
#: A rare kind is captured after this many calls all the same.
RARE_KIND_CALLS = 20
REMEMBERED_KINDS = 512


@dataclass
class Kind:
    """What is known of the calls of one kind that no graph has served."""

    calls: int = 0
    #: Rises by one with each of them, and falls as other calls pass.
    level: float = 0
    last_call: int = 0
    #: A survey that has found nothing wrong, and when it was made.
    survey: Any = None
    surveyed_at: int = 0
    seemed_gpu_bound: bool = False
    #: What the last survey saw change, and to what.
    changes: dict[Any, Any] = field(default_factory=dict)

    @property
    def recurs(self) -> bool:
        return self.level > 1.5 or self.calls >= RARE_KIND_CALLS - 1

    @property
    def is_due(self) -> bool:
        return self.level > 2.5 or self.calls >= RARE_KIND_CALLS


class Recurrence:
    """The kinds of call that one unit has run eagerly, and what its captures have cost."""

    def __init__(self) -> None:
        self._kinds: dict[Hashable, Kind] = {}
        self._captures = 0.0

    def note(self, key: Hashable, call: int) -> Kind:
        """Count the unit's call number `call`, which is of this kind."""
        kind = self._kinds[key] = self._kinds.pop(key, Kind())
        if len(self._kinds) > REMEMBERED_KINDS:
            del self._kinds[next(iter(self._kinds))]
        kind.level = max(kind.level - (call - kind.last_call) / RARE, 0) + 1
        kind.calls, kind.last_call = kind.calls + 1, call
        return kind

    def can_afford_a_capture(self, calls: int, replays: int) -> bool:
        credit = ADVANCE + ALLOWANCE * calls + REPLAY_SAVING * replays
        return (self._captures + 1) * CAPTURE_COST <= credit

    def charge(self, key: Hashable) -> None:
        """Pay for a capture. If this kind needs another, it must recur anew."""
        self._captures += 1
        self.forget(key)

    def refund(self) -> None:
        """The last capture was of a new shape with a precedent, which costs half as much."""
        self._captures -= 0.5

    def forget(self, key: Hashable) -> None:
        self._kinds.pop(key, None)
