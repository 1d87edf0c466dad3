"""The order of passes that a call describes, checked before any GPU work."""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence
from typing import NamedTuple

from .._enums import StrEnum


class Pass(StrEnum):
    """The kinds of graph. A wgrad computes the weight gradients that a backward left for later."""

    FORWARD = "forward"
    BACKWARD = "backward"
    WGRAD = "wgrad"


class Step(NamedTuple):
    """One pass of one layer. `entry` indexes the samples and `layer` the modules."""

    kind: Pass
    entry: int
    layer: int


def steps(
    layers: int,
    entries: int,
    order: Sequence[float] | None = None,
    layers_per_chunk: int | Sequence[int] | None = None,
) -> list[Step]:
    """Return every pass in order: as `order` says, or forwards and then backwards in reverse."""
    if order is None:
        if entries != layers:
            raise ValueError(
                f"Expected one tuple of sample_args for each of the {layers} modules, but got"
                f" {entries}. Several microbatches per module need `_order`."
            )
        forwards = [Step(Pass.FORWARD, layer, layer) for layer in range(layers)]
        return forwards + [Step(Pass.BACKWARD, layer, layer) for layer in reversed(range(layers))]

    items = passes(order)
    chunks, microbatches = (1 + max(column) for column in list(zip(*items, strict=True))[1:])
    sizes = _chunk_sizes(layers, chunks, layers_per_chunk)
    if entries != layers * microbatches:
        raise ValueError(
            f"`_order` has {microbatches} microbatches, so {layers} modules need"
            f" {layers * microbatches} tuples of sample_args, but got {entries}."
        )
    firsts = [0, *itertools.accumulate(sizes)]
    return [
        Step(kind, firsts[chunk] * microbatches + microbatch * sizes[chunk] + i, firsts[chunk] + i)
        for kind, chunk, microbatch in items
        for i in range(sizes[chunk])[:: 1 if kind is Pass.FORWARD else -1]
    ]


def _chunk_sizes(
    layers: int, chunks: int, layers_per_chunk: int | Sequence[int] | None
) -> list[int]:
    if layers_per_chunk is None:
        layers_per_chunk = layers // chunks
    sizes = (
        [layers_per_chunk] * chunks if isinstance(layers_per_chunk, int) else [*layers_per_chunk]
    )
    if len(sizes) != chunks or sum(sizes) != layers or min(sizes) < 0:
        raise ValueError(
            f"`_order` has {chunks} chunks, so `_num_layers_per_chunk` must be {chunks} sizes that"
            f" add up to the {layers} modules, but it comes to {sizes}."
        )
    return sizes


def passes(order: Sequence[float]) -> list[tuple[Pass, int, int]]:
    """Return the (kind, chunk, microbatch) of each item, counting from zero."""
    if not isinstance(order, (list, tuple)) or not order:
        raise ValueError(f"`_order` must be a list of chunk numbers, but got {order!r}.")
    done: dict[int, dict[Pass, int]] = {}
    items = []
    for position, item in enumerate(order):
        where = f"`_order[{position}]` is {item!r}"
        kind = _kind(item, where)
        chunk = abs(math.ceil(item)) - 1
        counts = done.setdefault(chunk, dict.fromkeys(Pass, 0))
        if kind is Pass.BACKWARD and counts[Pass.BACKWARD] == counts[Pass.FORWARD]:
            raise ValueError(f"{where}, but chunk {chunk + 1} has no forward left to go back over.")
        if kind is Pass.WGRAD and counts[Pass.WGRAD] != counts[Pass.BACKWARD] - 1:
            raise ValueError(f"{where}, but a wgrad goes between a backward and its chunk's next.")
        items.append((kind, chunk, counts[kind]))
        counts[kind] += 1
    microbatches = max(counts[Pass.FORWARD] for counts in done.values())
    for chunk in range(max(done) + 1):
        forwards, backwards, wgrads = done[chunk].values() if chunk in done else (0, 0, 0)
        if not forwards == backwards == microbatches or wgrads not in (0, microbatches):
            raise ValueError(
                f"`_order` must give every chunk {microbatches} forwards and backwards, and as many"
                f" wgrads or none, but chunk {chunk + 1} has {forwards}, {backwards} and {wgrads}."
            )
    return items


def _kind(item: object, where: str) -> Pass:
    if type(item) is int and item:
        return Pass.FORWARD if item > 0 else Pass.BACKWARD
    if isinstance(item, float) and item < -1 and item % 1 == 0.5:
        return Pass.WGRAD
    raise ValueError(
        f"{where}. For chunk n, counted from 1, use the integer n for a forward, -n for a backward"
        " and -n - 0.5 for a delayed wgrad."
    )
