"""Choose for each call how the parameters' gradients leave a backward graph.

See Note [Gradient ownership].
"""

from __future__ import annotations

import functools
from collections.abc import Sequence

import torch
from torch import Tensor

from .._core import memory
from .._graphs.accumulators import Accumulators
from .._graphs.records import CapturedLayer
from .direct_gradients import DirectGradients
from .main_gradients import MainGradients

#: What takes the gradients of a call whose parameters are not inputs of its node.
Writer = DirectGradients | MainGradients


class GradientRoutes:
    """The writers of one entry, and the accumulator nodes of its parameters."""

    def __init__(self, record: CapturedLayer) -> None:
        assert record.backward is not None
        self._record, backward = record, record.backward
        self._backward, self._is_direct = backward, record.options.direct_param_grads
        chunks = backward.packed.chunks
        self.direct: DirectGradients | None = None
        if backward.owned and all(chunk.layout is torch.strided for chunk in chunks):
            if self._is_direct or all(map(memory.is_plain, chunks)):
                self.direct = DirectGradients(
                    backward.owned,
                    backward.packed,
                    fills_main_grad=self._is_direct,
                    lends=self._is_direct and backward.is_lasting,
                    may_keep_memory=record.stage is None,  # FSDP frees them to save memory.
                )
        # Autograd would otherwise create and destroy one for every parameter on every step.
        self.accumulators: Accumulators | None = None

    @functools.cached_property
    def _main(self) -> MainGradients | None:
        return MainGradients.of(self._record.name, self._backward)

    @functools.cached_property
    def writer(self) -> Writer | None:
        """What takes the gradients of a direct call, whose node has no edge for each of them."""
        return self._main or (self.direct if self._is_direct else None)

    @functools.cached_property
    def aliased_when_direct(self) -> Sequence[tuple[Tensor, Tensor]]:
        """The parameters that are inputs of a direct call's node all the same."""
        return (self._main or self._backward).aliased

    def may_write_grad(self, raw_stream: int) -> bool:
        """Say whether a backward with edges may write ``.grad``, and hand autograd None.

        The accumulators still run, and so do DDP's hooks after them. But a hook in Python, on the
        parameter or on its accumulator, must be shown the gradient. FSDP would reduce one that it
        finds before the backward of a second call has come.
        """
        return (
            self.direct is not None
            and not self._is_direct
            and self._record.stage is None
            and self._main is None
            and self.accumulators is not None
            and self.accumulators.all_run_on(raw_stream)
            and not self.accumulators.have_hooks()
            and self.direct.sees_no_hooks()
            and not torch.is_anomaly_enabled()
        )
