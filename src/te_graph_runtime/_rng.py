"""Random numbers for a checkpoint inside a graph.

Recomputation rewinds the generator on the host, which a graph does not record: the backward
graph would draw other dropout masks than the forward did. Warm-up measures where each rewind
lands. The capture swaps in a spare generator for each, and a replay first points the spares at
the same distance from where its own forward began.
"""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor

from . import _device, _te
from .errors import CaptureError

#: For each time a backward sets the generator: an offset from the forward's start, or None when
#: it returns to the generator's own position.
Plan = list[int | None]


@contextlib.contextmanager
def _intercepted(get: Callable[..., Tensor], set_: Callable[..., None]) -> Iterator[None]:
    original = torch.cuda.get_rng_state, torch.cuda.set_rng_state
    torch.cuda.get_rng_state, torch.cuda.set_rng_state = get, set_  # type: ignore[assignment]
    try:
        yield
    finally:
        torch.cuda.get_rng_state, torch.cuda.set_rng_state = original


def _refuse(*_: Any) -> None:
    raise CaptureError(
        "It sets the CUDA generator to a state of its own, which a graph cannot repeat. Draw those"
        " numbers outside the module and pass them in."
    )


class Observer:
    """Watches one eager forward and its backward."""

    def __init__(self) -> None:
        self.plan: Plan = []
        self._start = _device.generator().get_offset()
        self.has_seen_draws = False
        self._in_forward_sequence = True
        self._states: list[tuple[Tensor, int | None]] = []

    @contextlib.contextmanager
    def forward(self) -> Iterator[None]:
        with self._watching(_refuse):
            yield
        self._in_forward_sequence = False

    def backward(self) -> contextlib.AbstractContextManager[None]:
        return self._watching(self._set)

    @contextlib.contextmanager
    def _watching(self, set_: Callable[..., None]) -> Iterator[None]:
        generators = [_device.generator(), *_te.get_all_rng_states().values()]
        offsets = [generator.get_offset() for generator in generators]
        with _intercepted(self._get, set_):
            yield
        self.has_seen_draws |= offsets != [generator.get_offset() for generator in generators]

    def _get(self, *_: Any) -> Tensor:
        generator = _device.generator()
        offset = generator.get_offset() - self._start if self._in_forward_sequence else None
        self._states.append((generator.get_state(), offset))
        return self._states[-1][0]

    def _set(self, state: Tensor, *_: Any) -> None:
        offsets = [offset for known, offset in self._states if known is state]
        if not offsets:
            _refuse()
        _device.generator().set_state(state)
        self._in_forward_sequence = offsets[0] is not None
        if self.has_seen_draws:
            self.plan.append(offsets[0])


class Rewinds:
    """The spare generators of one backward graph."""

    def __init__(self, plan: Plan) -> None:
        self._plan = plan
        self._generator = _device.generator()
        self._offsets = [offset for offset in plan if offset is not None]
        self.spares = [self._generator.clone_state() for _ in self._offsets]

    @contextlib.contextmanager
    def captured(self) -> Iterator[None]:
        """Stand in for getting and setting the state, which CUDA does not allow in a capture."""
        own = self._generator.graphsafe_get_state() if self._plan else None
        spares = iter(self.spares)
        targets = iter([own if offset is None else next(spares) for offset in self._plan])

        def switch(*_: Any) -> None:
            if (target := next(targets, None)) is not None:
                self._generator.graphsafe_set_state(target)

        try:
            with _intercepted(lambda *_: torch.empty(0, dtype=torch.uint8), switch):
                yield
        finally:
            if own is not None:
                self._generator.graphsafe_set_state(own)

    def position(self) -> tuple[int, int]:
        return self._generator.initial_seed(), self._generator.get_offset()

    def rewind_to(self, position: tuple[int, int]) -> None:
        seed, start = position
        for spare, offset in zip(self.spares, self._offsets, strict=True):
            spare.manual_seed(seed)
            spare.set_offset(start + offset)
