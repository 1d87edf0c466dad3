"""SyncBatchNorm under capture, where torch takes it that no rank has an empty batch."""

from __future__ import annotations

import contextlib
from typing import Any

import torch
from torch import Tensor

from .._core.patching import patched

_gather = torch.batch_norm_gather_stats_with_counts


def allowing_empty_ranks() -> contextlib.AbstractContextManager[None]:
    return patched(torch, batch_norm_gather_stats_with_counts=_gather_with_empty_ranks)


def _gather_with_empty_ranks(batch: Tensor, mean: Tensor, invstd: Tensor, *others: Any) -> Any:
    """Eager waits for the counts, and leaves such a rank out. The kernel gives it no weight, as
    long as it comes last and has a finite variance."""
    *settings, counts = others
    is_empty, order = (counts < 1).sort(stable=True)
    invstd = invstd[order].masked_fill(is_empty[:, None], 1)
    return _gather(batch, mean[order], invstd, *settings, counts[order])  # type: ignore[call-arg]
