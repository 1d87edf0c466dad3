"""Memory that CUDA's libraries keep for themselves, that graphs point to, and that torch may free.

Nothing in torch keeps a cuFFT plan alive for a graph, nor the cuBLAS workspace of a stream that the
captured code has forked to. So the calls that free them are counted.
"""

from __future__ import annotations

import enum
import functools
from collections import Counter
from collections.abc import Callable, Collection
from typing import Any

import torch

from ..errors import Cause, Mismatch


class Kind(enum.Enum):
    """Each value says what has become of that memory."""

    FFT_PLANS = "torch's cache of cuFFT plans was cleared or is full, which frees what it reads"
    WORKSPACES = "torch has freed cuBLAS's workspace for a stream that it uses"
    ANY_FFT_PLANS = "the same for plans that an operator from outside torch may have made"


_frees: Counter[Kind] = Counter()


def guard(kinds: Collection[Kind], device: int) -> Callable[[], Mismatch | None] | None:
    """Return the check for a graph that has just been captured, if it needs one."""
    if not (kinds and torch.cuda.is_available()):
        return None
    plans = torch.backends.cuda.cufft_plan_cache[device]
    has_plans = Kind.FFT_PLANS in kinds or (Kind.ANY_FFT_PLANS in kinds and plans.size)
    watched = [Kind.FFT_PLANS] * bool(has_plans) + [Kind.WORKSPACES] * (Kind.WORKSPACES in kinds)
    if not watched:
        return None
    _count_frees()
    counts = {kind: _frees[kind] for kind in watched}

    def mismatch() -> Mismatch | None:
        if has_plans and plans.size >= plans.max_size:  # From now on, a new plan evicts an old one.
            _frees[Kind.FFT_PLANS] += 1
        for kind, count in counts.items():
            if _frees[kind] != count:
                return Mismatch(Cause.LIBRARY, kind.value)
        return None

    return mismatch


@functools.cache
def _count_frees() -> None:
    limit = vars(torch.backends.cuda.cuFFTPlanCache)["max_size"]
    for owner, name, kind in (
        (torch, "_cufft_clear_plan_cache", Kind.FFT_PLANS),
        (limit, "setter", Kind.FFT_PLANS),
        (torch._C, "_cuda_clearCublasWorkspaces", Kind.WORKSPACES),
    ):
        setattr(owner, name, functools.partial(_free, kind, getattr(owner, name)))


def _free(kind: Kind, function: Callable[..., Any], *args: Any) -> Any:
    _frees[kind] += 1
    if kind is Kind.FFT_PLANS:
        torch.cuda.synchronize(args[0])  # A launch may still be reading them.
    return function(*args)
