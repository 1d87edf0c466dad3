"""FSDP2: graphs read sharded layers' parameters from one staging buffer.

FSDP frees a layer's unsharded storage after each pass and allocates it anew for the next, so no
graph can read it. A replay first copies the parameters into a buffer that all layers share, which
costs the memory of the largest layer and not of all.
"""

from __future__ import annotations

import contextlib
from collections.abc import Iterable, Iterator, Mapping, MutableMapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from .._compat import dtensors, fsdp2, torch_private
from .._core import memory
from .._graphs.shared_buffers import SharedBuffers
from ..errors import CaptureError

_ALIGNMENT_BYTES = 256


class ParameterRef(NamedTuple):
    """A parameter table, a key and the unsharded parameter that FSDP puts there for a pass."""

    table: MutableMapping[str, Any]
    key: str
    parameter: Tensor


class Staging:
    """One layer's part of the staging buffer."""

    def __init__(self, parameters: Sequence[Tensor], buffer: Tensor) -> None:
        self.parameters, self.views, offset = list(parameters), [], 0
        #: Their data. Under tensor parallelism, that is this rank's part.
        self.locals = list(map(dtensors.local_shard, parameters))
        for local in self.locals:
            start = offset // local.element_size()
            self.views.append(memory.over(buffer.untyped_storage(), local, start))
            offset += _padded_size(local)

    def load(self) -> None:
        if not self.locals[0].untyped_storage().nbytes():
            raise RuntimeError("The layer is sharded: call it as layer(...), so FSDP's hooks run.")
        torch_private.foreach_copy(self.views, self.locals)


def parameter_refs(module: nn.Module) -> list[ParameterRef]:
    tables = (torch_private.registries(child)[0] for child in module.modules())
    return [ParameterRef(t, key, p) for t in tables for key, p in t.items() if p is not None]


@contextlib.contextmanager
def prepared(modules: Sequence[nn.Module]) -> Iterator[dict[nn.Module, Staging]]:
    """Make the ``fully_shard`` modules among `modules` capturable while the context lasts."""
    with contextlib.ExitStack() as stack:
        unsharded = {}
        for module in dict.fromkeys(modules):
            if fsdp2.is_sharded(module):
                sharded: Any = module
                sharded.unshard()
                unsharded[module] = parameter_refs(module)
                sharded.reshard()
                stack.enter_context(torch_private.hooks_lifted(module))
        yield stack.enter_context(staged(unsharded))


@contextlib.contextmanager
def staged(seen: Mapping[nn.Module, Sequence[ParameterRef]]) -> Iterator[dict[nn.Module, Staging]]:
    """Give each layer the parameters that it has during a pass, with the buffer as their memory."""
    moving = {
        module: [ref for ref in found if ref.table[ref.key] is not ref.parameter]
        for module, found in seen.items()
    }
    with _staged(seen, moving, SharedBuffers()) as stagings:
        yield stagings


def staged_in_forward(
    module: nn.Module, buffers: SharedBuffers
) -> contextlib.AbstractContextManager[dict[nn.Module, Staging]]:
    """Do the same inside a pass, for which FSDP has put a module's parameters in place itself."""
    managed = filter(torch_private.is_managed_by_fsdp, module.modules())
    found = parameter_refs(module) if any(True for _ in managed) else []
    return _staged([module], {module: found}, buffers)


@contextlib.contextmanager
def _staged(
    seen: Iterable[nn.Module],
    moving: Mapping[nn.Module, Sequence[ParameterRef]],
    buffers: SharedBuffers,
) -> Iterator[dict[nn.Module, Staging]]:
    unique = {
        m: list({id(p): p for _, _, p in found}.values()) for m, found in moving.items() if found
    }
    with contextlib.ExitStack() as stack:
        for module in seen:
            _refuse_nested(module)
        if unique:
            size = max(sum(map(_padded_size, parameters)) for parameters in unique.values())
            device = next(iter(unique.values()))[0].device
            buffer = buffers.take("staging", torch.zeros(size, dtype=torch.uint8, device=device))
        stagings = {}
        for module, parameters in unique.items():
            stagings[module] = staging = Staging(parameters, buffer)
            for local, view in zip(staging.locals, staging.views, strict=True):
                stand_in = view.data.requires_grad_(local.requires_grad)
                torch_private.swap_contents(local, stand_in)
                stack.callback(torch_private.swap_contents, local, stand_in)
            for table, key, parameter in moving[module]:
                stack.callback(table.__setitem__, key, table[key])
                table[key] = parameter
        yield stagings


def _padded_size(parameter: Tensor) -> int:
    if not memory.is_plain(parameter := dtensors.local_shard(parameter)):
        raise CaptureError(
            f"An unsharded parameter is a {type(parameter).__name__}. Only plain tensors can be"
            " staged, so FP8 all-gather is not supported."
        )
    return parameter.nbytes + -parameter.nbytes % _ALIGNMENT_BYTES


def _refuse_nested(module: nn.Module) -> None:
    for name, child in module.named_modules():
        if name and fsdp2.is_sharded(child):
            raise CaptureError(
                f"`{name}` inside {type(module).__name__} is sharded on its own, and a graph cannot"
                " hold its all-gather. Graph the innermost fully_shard modules."
            )
