"""Tensors that a module holds, as buffers or plain attributes, and what a forward does to them."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, MutableMapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from .._compat import te, torch_private
from .._core import memory, trees
from .._core.use_tracking import UseTrackingTensor
from ..errors import CaptureError, ReplayError

AttributeKey = tuple[int, str]


class TensorAttribute(NamedTuple):
    """A tensor in a module's table, as it was at one moment."""

    module: nn.Module
    table: MutableMapping[str, Any]
    key: str
    tensor: Tensor
    #: An alias of the memory that it had then, which ``tensor.data = ...`` does not follow.
    memory: Tensor
    version: int

    @property
    def place(self) -> AttributeKey:
        return id(self.table), self.key

    def was_assigned(self) -> bool:
        is_moved = memory.address(self.tensor) != memory.address(self.memory)
        return is_moved or self.key not in self.table or self.table[self.key] is not self.tensor

    def was_touched(self) -> bool:
        return self.was_assigned() or _version(self.tensor) != self.version

    def fits(self) -> bool:
        """Say whether what is in this place now could live in the old memory."""
        now = self.table.get(self.key)
        if not isinstance(now, Tensor) or now.requires_grad or self.tensor.requires_grad:
            return False
        return trees.describe(now) == trees.describe(self.memory)

    def put_back(self) -> None:
        if memory.address(self.tensor) != memory.address(self.memory):
            self.tensor.data = self.memory
        self.table[self.key] = self.tensor


def survey(module: nn.Module) -> dict[AttributeKey, TensorAttribute]:
    found = []
    for child in module.modules():
        tables = [torch_private.registries(child)[1]]
        tables += [] if isinstance(child, te.MODULE_TYPES) else [vars(child)]
        found += [
            TensorAttribute(
                child, table, key, value, memory.static_alias(value, False, None), _version(value)
            )
            for table in tables
            for key, value in table.items()
            if isinstance(value, Tensor)
        ]
    return {held.place: held for held in found}


@contextlib.contextmanager
def never_read(homeless: Sequence[TensorAttribute]) -> Iterator[None]:
    """Refuse a forward that reads what the last one stored, where no fixed memory can hold it."""
    probes = [UseTrackingTensor.over(held.tensor.detach()) for held in homeless]
    for held, probe in zip(homeless, probes, strict=True):
        held.table[held.key] = probe
    try:
        yield
    finally:
        for held, probe in zip(homeless, probes, strict=True):
            if held.table.get(held.key) is probe:
                held.put_back()
    for held, probe in zip(homeless, probes, strict=True):
        if probe.uses and held.was_assigned():
            raise CaptureError(
                f"It carries `{held.key}` from call to call, but that starts as None, changes its"
                " shape or needs a gradient. Give it its full size once, and store it detached."
            )


@contextlib.contextmanager
def written_back(
    homes: Sequence[TensorAttribute], stored: Sequence[TensorAttribute]
) -> Iterator[None]:
    """Under capture, turn ``self.mean = f(self.mean)`` into a write that each replay builds on.

    What is only `stored` follows the replays too, but autograd cannot follow it back.
    """
    for home in homes:
        home.table[home.key] = home.memory.clone()  # The backward may read the old value.
    try:
        yield
        for home in homes:
            home.memory.copy_(home.table[home.key])
    finally:
        for home in homes:
            home.put_back()
    for held in stored:
        if isinstance(value := held.table.get(held.key), Tensor) and value.requires_grad:
            held.table[held.key] = _dead_end(value, held.key)


def _dead_end(value: Tensor, name: str) -> Tensor:
    def refuse(_: Tensor) -> None:
        raise ReplayError(
            f"No gradient can flow through `{name}`, which a graphed forward stores on its module."
            " Return it from the forward."
        )

    alias = value.detach().requires_grad_()
    alias.register_hook(torch.utils.hooks.unserializable_hook(refuse))
    return alias


def _version(tensor: Tensor) -> int:
    return 0 if tensor.is_inference() else int(torch_private.version_of(tensor))
