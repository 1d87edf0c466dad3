"""Build ``_order`` for pipeline schedules."""

from __future__ import annotations

from collections.abc import Sequence

from ._core import schedule


class PipelineOrder(list[int]):
    """The list that `pipeline_order` returns, to be passed as ``_order``.

    It also knows where each graph is among the samples and among the returned callables. Its
    attributes and methods count chunks, microbatches and layers from 0.

    Attributes
    ----------
    entries
        The ``(chunk, microbatch, layer)`` of each sample, in the order that ``sample_args`` needs.
    layers_per_chunk
        The value to pass as ``_num_layers_per_chunk``.
    """

    def __init__(self, order: Sequence[int], layers_per_chunk: Sequence[int]) -> None:
        super().__init__(order)
        #: The value for ``_num_layers_per_chunk``.
        self.layers_per_chunk = list(layers_per_chunk)
        microbatches = self.count(1)
        #: The (chunk, microbatch, layer) of each sample, in the order that ``sample_args`` needs.
        self.entries = [
            (chunk, microbatch, layer)
            for chunk, size in enumerate(layers_per_chunk)
            for microbatch in range(microbatches)
            for layer in range(size)
        ]
        self._positions = {entry: position for position, entry in enumerate(self.entries)}

    def graph_index(self, chunk: int, microbatch: int, layer: int = 0) -> int:
        """Return a graph's index among the returned callables. `layer` counts within its chunk."""
        try:
            return self._positions[chunk, microbatch, layer]
        except KeyError:
            raise IndexError(
                f"There is no chunk {chunk}, microbatch {microbatch}, layer {layer}: the order has"
                f" {self.count(1)} microbatches, and layers_per_chunk={self.layers_per_chunk}."
            ) from None

    def passes(self) -> list[tuple[str, int, int]]:
        """Return the order as a list of ``("forward" or "backward", chunk, microbatch)``."""
        return list(schedule.passes(self))


def pipeline_order(
    microbatches: int,
    chunks: int = 1,
    stages: int = 1,
    rank: int = 0,
    *,
    layers_per_chunk: int | Sequence[int] = 1,
    group_size: int | None = None,
) -> PipelineOrder:
    """Return the one-forward-one-backward order of a rank, interleaved if it has several chunks.

    See ``docs/custom_framework_integration.md#pipelines`` for an example.

    Parameters
    ----------
    microbatches
        The number of microbatches in a step.
    chunks
        The number of model chunks on this rank, which is Megatron-Core's virtual pipeline size.
    stages
        The number of pipeline ranks.
    rank
        This rank's position among them, counted from 0.
    layers_per_chunk
        The number of graphed layers in a chunk. Give one number, or one for each chunk.
    group_size
        How many microbatches pass through one chunk before the next chunk starts. None means as
        many as there are `stages`.

    Returns
    -------
    PipelineOrder
        The value for the ``_order`` of `make_graphed_callables`.
    """
    group = stages if group_size is None else group_size
    sizes = [layers_per_chunk] * chunks if isinstance(layers_per_chunk, int) else layers_per_chunk
    counts = {"microbatches": microbatches, "chunks": chunks, "stages": stages, "group_size": group}
    for name, count in counts.items():
        if not isinstance(count, int) or count < 1:
            raise ValueError(f"{name} must be a positive integer, but got {count!r}.")
    if rank not in range(stages):
        raise ValueError(f"rank must be from 0 to {stages - 1}, but got {rank!r}.")
    if len(sizes) != chunks:
        raise ValueError(f"layers_per_chunk must have {chunks} sizes, but got {layers_per_chunk}.")

    visits = [
        chunk
        for first in range(0, microbatches, group)
        for chunk in range(chunks)
        for _ in range(min(group, microbatches - first))
    ]
    later_stages = stages - rank - 1
    lead = later_stages if chunks == 1 else 2 * later_stages + (chunks - 1) * group
    order = []
    for time in range(len(visits) + lead):
        if time < len(visits):
            order.append(visits[time] + 1)
        if time >= lead:
            order.append(visits[time - lead] - chunks)
    return PipelineOrder(order, sizes)
