"""What it takes to run a replayed forward again eagerly. See Note [Recomputation]."""

from __future__ import annotations

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, UntypedStorage, nn


@dataclass(frozen=True, eq=False, slots=True)
class EagerRoute:
    """The forward that one entry was captured from, and all that a run of it depends on."""

    #: The module's forward at the capture, and what calls the module under TE's autocast.
    forward: Callable[..., Any]
    call: Callable[..., Any]
    takes_first_microbatch: bool
    kernel_choices: Sequence[bool]
    #: A switch that a caller turns off to get kernels with a second derivative, and its name.
    switch: tuple[Callable[[], bool], str] | None
    #: The modules that it uses, each with its mode.
    modes: Mapping[nn.Module, bool]
    leaves: Sequence[Tensor]
    #: The lasting tensors that it only reads: those that its backward reads too, and the others.
    saved: Sequence[Tensor]
    others: Sequence[Tensor]
    #: The lasting memory that it may write, and the `state` among that on which its result depends.
    written: Collection[UntypedStorage]
    state: Sequence[Tensor]
    written_inputs: Collection[int]
    generators: Sequence[torch.Generator]
