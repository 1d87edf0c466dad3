"""FSDP2: graphs read sharded layers' parameters from one staging buffer.

FSDP frees a layer's unsharded storage after each pass and allocates it anew for the next, so no
graph can read it. A replay first copies the parameters into a buffer that all layers share, which
costs the memory of the largest layer and not of all.
"""

from __future__ import annotations

import contextlib
import sys
from collections.abc import Iterator, Mapping, MutableMapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from . import _attach, _memory, _torch
from .errors import CaptureError

#: A parameter table, a key and the unsharded parameter that FSDP puts there for a pass.
Slot = tuple[MutableMapping[str, Any], str, Tensor]

_ALIGNMENT_BYTES = 256
_active: dict[nn.Module, Staging] = {}


class Staging:
    """One layer's part of the staging buffer."""

    def __init__(self, parameters: Sequence[Tensor], buffer: Tensor) -> None:
        self.parameters, self.views, offset = list(parameters), [], 0
        for parameter in parameters:
            start = offset // parameter.element_size()
            self.views.append(_memory.over(buffer.untyped_storage(), parameter, start))
            offset += _padded_size(parameter)

    def load(self) -> None:
        if not self.parameters[0].untyped_storage().nbytes():
            raise RuntimeError("The layer is sharded: call it as layer(...), so FSDP's hooks run.")
        _torch.foreach_copy(self.views, self.parameters)


def staging_of(module: nn.Module) -> Staging | None:
    return _active.get(module)


def is_sharded(module: nn.Module) -> bool:
    fsdp = sys.modules.get("torch.distributed.fsdp")
    return fsdp is not None and isinstance(module, fsdp.FSDPModule)


def slots(module: nn.Module) -> list[Slot]:
    tables = (_torch.registries(child)[0] for child in module.modules())
    return [(table, key, p) for table in tables for key, p in table.items() if p is not None]


@contextlib.contextmanager
def prepared(modules: Sequence[nn.Module]) -> Iterator[None]:
    """Make the ``fully_shard`` modules among `modules` capturable while the context lasts."""
    with contextlib.ExitStack() as stack:
        unsharded = {}
        for module in dict.fromkeys(modules):
            if is_sharded(module) and module not in _active:
                sharded: Any = module
                sharded.unshard()
                unsharded[module] = slots(module)
                sharded.reshard()
                stack.enter_context(_attach.hooks_lifted(module))
        stack.enter_context(staged(unsharded))
        yield


@contextlib.contextmanager
def staged(seen: Mapping[nn.Module, Sequence[Slot]]) -> Iterator[None]:
    """Give each layer the parameters that it has during a pass, with the buffer as their memory."""
    moving = {
        module: [slot for slot in found if slot[0][slot[1]] is not slot[2]]
        for module, found in seen.items()
    }
    unique = {
        m: list({id(p): p for _, _, p in found}.values()) for m, found in moving.items() if found
    }
    with contextlib.ExitStack() as stack:
        for module in seen:
            _refuse_nested(module)
        if unique:
            size = max(sum(map(_padded_size, parameters)) for parameters in unique.values())
            buffer = torch.zeros(
                size, dtype=torch.uint8, device=next(iter(unique.values()))[0].device
            )
        for module, parameters in unique.items():
            _active[module] = staging = Staging(parameters, buffer)
            stack.callback(_active.pop, module)
            for parameter, view in zip(parameters, staging.views, strict=True):
                stand_in = view.data.requires_grad_(parameter.requires_grad)
                _torch.swap_contents(parameter, stand_in)
                stack.callback(_torch.swap_contents, parameter, stand_in)
            for table, key, parameter in moving[module]:
                stack.callback(table.__setitem__, key, table[key])
                table[key] = parameter
        yield


def _padded_size(parameter: Tensor) -> int:
    if not _memory.is_plain(parameter):
        raise CaptureError(
            f"An unsharded parameter is a {type(parameter).__name__}. Only plain tensors can be"
            " staged, so FSDP on top of tensor parallelism or FP8 all-gather is not supported."
        )
    return parameter.nbytes + -parameter.nbytes % _ALIGNMENT_BYTES


def _refuse_nested(module: nn.Module) -> None:
    for name, child in module.named_modules():
        if name and is_sharded(child):
            raise CaptureError(
                f"`{name}` inside {type(module).__name__} is sharded on its own, and a graph cannot"
                " hold its all-gather. Graph the innermost fully_shard modules."
            )
