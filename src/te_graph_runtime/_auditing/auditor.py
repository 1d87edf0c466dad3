"""When and how one graph is checked against the forward that it was captured from."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from .._compat import megatron, torch_private
from .._replay.forward import ForwardReplay
from .._tracing.operator_trace import Operator, OperatorTrace, first_difference
from ..errors import Cause, Mismatch
from .comparison import Comparison

#: The calls between two audits about double, up to this number.
LONGEST_INTERVAL = 8191
#: The first audited call of a graph that differs from an audited one only in its shapes.
AFTER_A_PRECEDENT = 18
_NO_MEMORY = Mismatch(Cause.MEMORY, "its audit ran out of memory")


def next_audit(call: int) -> int:
    """Return the number of the audited call that follows this one. Powers of two would all miss a
    change that comes on every second or fourth call."""
    return 4 if call < 4 else call + min(call + 4 - call.bit_length(), LONGEST_INTERVAL)


class Auditor:
    """Audits calls 1, 4, 9, 18, 35 and so on of one graph, and retires it on a difference.

    The first is `compare`d: both routes run on copies, and are undone. Later ones run eagerly as
    real calls under `watch`, unless an eager call would not give what a replay does.
    """

    def __init__(self, replay: ForwardReplay) -> None:
        self._replay, self._record = replay, replay.record
        self._calls, self._due = 0, AFTER_A_PRECEDENT if self._record.follows_a_precedent else 1

    def is_due(self) -> bool:
        """Count a call that could replay, and say whether it is one to audit."""
        self._calls += 1
        if self._calls < self._due:
            return False
        self._due = next_audit(self._due)
        return True

    def hurry(self) -> None:
        """Audit the next call, and go on at the short intervals of a new graph."""
        if self._calls:
            self._calls, self._due = 3, 4

    def needs_a_real_call(self) -> bool:
        record = self._record
        is_first = self._calls == 1 and not record.has_collectives
        if is_first or record.without_eager_route or record.is_compiled:
            return False
        if torch_private.in_function_forward():  # A checkpoint would run the eager call twice.
            return False
        owned = record.backward.owned if record.backward else ()
        fills_main_grad = any(megatron.main_grad(parameter) is not None for parameter in owned)
        return not fills_main_grad

    def watch(self, run: Callable[[], Any]) -> tuple[Any, Mismatch | None]:
        with OperatorTrace() as trace:
            result = run()
        return result, self._verdict(self._difference(trace.operators))

    def compare(
        self,
        original: Callable[..., Any],
        call: tuple[Sequence[Any], Mapping[str, Any]],
        tensors: Sequence[Tensor],
        keywords: Mapping[str, Any],
    ) -> Mismatch | None:
        """`call` is for the `original` forward, and `tensors` and `keywords` for the replay."""
        if self._record.has_collectives:  # Another rank might not run them as often.
            return None
        try:
            comparison = Comparison(self._replay, original, call, tensors, keywords)
            words = self._difference(comparison.trace())
            if words is None and self._calls == 1:
                words = comparison.replay_and_compare()
        except torch.OutOfMemoryError:
            if self._record.without_eager_route:
                raise
            self._replay.guard.obstacle = _NO_MEMORY
            return _NO_MEMORY
        return self._verdict(words)

    def _difference(self, operators: Sequence[Operator]) -> str | None:
        if self._record.draws_on_the_host:  # That was reported, and makes any two calls differ.
            return None
        record = self._record
        fixed = {id(guard.tensor()) for guard in record.module_guard.snapshot.loose}
        if record.backward is not None and not record.without_eager_route:
            fixed.update(map(id, record.backward.owned))
        return first_difference(record.operators, operators, fixed)

    def _verdict(self, words: str | None) -> Mismatch | None:
        if words is None:
            return None
        self._replay.guard.obstacle = Mismatch(Cause.AUDIT, f"an audit retired its graph: {words}")
        return self._replay.guard.obstacle
