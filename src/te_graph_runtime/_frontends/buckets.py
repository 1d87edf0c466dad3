"""Sort the calls that `graph_layers` saw into captures. A *bucket* is the calls of one run."""

from __future__ import annotations

import itertools

from .call_tracer import ObservedCall

Bucket = list[ObservedCall]


def segments(buckets: list[Bucket]) -> list[list[Bucket]]:
    """Split the layers into stretches, each with its distinct variants, the largest first.

    A call picks its graph by its own arguments. Where the early layers cannot tell two runs apart,
    as an encoder cannot tell two target lengths, their graphs must stay valid beside either.
    """
    spans = [slice(None)]
    if len({tuple(call.layer for call in bucket) for bucket in buckets}) == 1:
        keys = ([call.key for call in column] for column in zip(*buckets, strict=True))
        groups = itertools.groupby(list(map(column.index, column)) for column in keys)
        ends = itertools.accumulate(len(list(group)) for _, group in groups)
        spans = list(itertools.starmap(slice, itertools.pairwise([0, *ends])))
    return [
        sorted(
            {tuple(call.key for call in bucket[span]): bucket[span] for bucket in buckets}.values(),
            key=lambda variant: -sum(call.size for call in variant),
        )
        for span in spans
    ]
