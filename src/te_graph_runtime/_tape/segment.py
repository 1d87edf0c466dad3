"""Segments in the form in which they get graphs. A trace follows this module, so that it finds the
lasting tensors, but not the program that it calls."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from torch import Tensor, nn

from .binding import Binding


class Segment(nn.Module):
    """The programs of one structure, with one set of lasting tensors."""

    def __init__(self, binding: Binding, objects: Sequence[Any]) -> None:
        super().__init__()
        self.run, self.objects = binding.run, tuple(objects)
        for number, each in enumerate(self.objects):
            if isinstance(each, nn.Parameter):
                self.register_parameter(str(number), each)

    def forward(self, variant: int, /, *inputs: Tensor) -> tuple[Tensor | None, ...]:
        return self.run(variant, inputs, [*self.objects])


def with_leaves(function: Any, leaves: Sequence[Tensor], /, *args: Any, **kwargs: Any) -> Any:
    return function([*leaves], *args, **kwargs)
