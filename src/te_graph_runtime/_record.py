"""What the capture of one entry, a layer and a microbatch, leaves for its replays."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from . import _torch
from ._links import Courier, Link
from ._module_state import ModuleState
from ._options import Options
from ._packing import PackedGradients
from ._pool import Pool
from ._quantization import Quantization
from ._rng import Rewinds
from ._signature import Signature
from ._trees import Template


@dataclass(frozen=True, eq=False, slots=True)
class Graph:
    """A captured pass and its time in its pool's capture order."""

    cuda: torch.cuda.CUDAGraph
    launch: Callable[[], None]
    pool: Pool
    time: int

    def launch_as(self, label: str, stream: Any, event: Any) -> None:
        """Launch under a profiler's label, and on `stream` if one is given. The current stream
        then waits for `event`, which the graph records, or else for the whole graph."""
        named = torch.profiler.record_function if _torch.is_profiling() else contextlib.nullcontext
        with named(label):
            if stream is None or stream == (current := torch.cuda.current_stream()):
                self.launch()
                return
            stream.wait_stream(current)
            with torch.cuda.stream(stream):
                self.launch()
            if event is None:
                current.wait_stream(stream)
            else:
                current.wait_event(event)


@dataclass(eq=False, slots=True)
class Backward:
    graph: Graph
    #: One for each output, and one for each input; None where no gradient flows.
    grad_outputs: Sequence[Tensor | None]
    grad_inputs: Sequence[Tensor | None]
    #: The parameters whose gradients the caller will own, and those gradients.
    owned: Sequence[Tensor]
    packed: PackedGradients
    #: Parameters whose static gradient is handed out as it is.
    aliased: Sequence[tuple[Tensor, Tensor]]
    #: Parameters whose real gradient the graph adds to ``main_grad``.
    fused: Sequence[Tensor]
    rewinds: Rewinds
    link: Link | None
    #: Brings one of the previous graph's `grad_inputs`: the link's source, or else a buffer that
    #: is itself one of `grad_outputs`.
    courier: Courier | None


@dataclass(eq=False)
class Wgrad:
    graph: Graph
    modules: Sequence[nn.Module]
    gradients: Sequence[tuple[Tensor, Tensor, str]]


@dataclass(eq=False)
class Record:
    name: str
    options: Options
    #: The module's mode, and whether no backward was captured for it.
    training: bool
    is_for_inference: bool
    #: Whether a framework schedules the calls with `_order`.
    is_scheduled: bool
    signature: Signature
    state: ModuleState
    autocast: torch.dtype | None
    device: int
    forward: Graph
    inputs: Sequence[Tensor]
    link: Link | None
    #: Indices of the inputs that the forward writes to.
    mutated_inputs: Sequence[int]
    outputs: tuple[Tensor, ...]
    output_template: Template
    differentiable: Sequence[bool]
    #: Indices of the outputs that the backward reads.
    saved_outputs: Sequence[int]
    #: Parameters that it reads. An optimizer steps them all, so one is enough to watch.
    saved_parameters: Sequence[Tensor]
    #: With several outputs: for each, the ids of the parameters and the indices of the inputs
    #: that its gradient reaches.
    reach: Sequence[frozenset[int]]
    has_trainable_parameters: bool
    draws_random_numbers: bool
    #: Runs before each graph, for parameters that a graph reads from a staging buffer.
    stage: Callable[[], None] | None = None
    quantization: Quantization | None = None
    backward: Backward | None = None
    wgrad: Wgrad | None = None
    #: The time of the last graph of the same capture.
    horizon: int = 0
