"""The objects in which ``fully_shard`` keeps its books. Checked on torch 2.8 to 2.16."""

from __future__ import annotations

import sys
from collections.abc import Iterator
from typing import Any

from torch import Tensor, nn

from . import dtensors

#: The attributes in which gradients wait for a later backward, outside any ``.grad``.
ACCUMULATED, PARTIAL = "unsharded_accumulated_grad", "_partial_reduce_output"
#: The packages whose code reads or changes its books, or how DTensors compute.
HOMES = tuple(f"torch.distributed.{name}" for name in ("fsdp", "_composable", "tensor"))


def is_sharded(module: nn.Module) -> bool:
    fsdp = sys.modules.get("torch.distributed.fsdp")
    return fsdp is not None and isinstance(module, fsdp.FSDPModule)


def root_of(module: Any) -> nn.Module:
    """Return the sharded module whose forward begins the passes of this one."""
    states = module._get_fsdp_state()._state_ctx.all_states
    return states[0]._modules[0] if states else module  # type: ignore[no-any-return]


def holders_of(root: Any) -> list[Any]:
    """Return all its objects with attributes, but for those of single parameters."""
    state = root._get_fsdp_state()
    return [state._state_ctx, state._comm_ctx, *state._state_ctx.all_states, *groups_of(root)]


def groups_of(root: Any) -> list[Any]:
    found: list[Any] = []
    for own in map(vars, root._get_fsdp_state()._state_ctx.all_states):
        found += own.get("_fsdp_param_groups") or filter(None, [own.get("_fsdp_param_group")])
    return found


def parameters_of(root: Any) -> list[Any]:
    """Return an ``FSDPParam`` for each."""
    return [each for group in groups_of(root) for each in group.fsdp_params]


def unsharded_of(parameter: Any) -> Tensor | None:
    """Return the leaf that a pass uses. It is made in the first, and then only resized."""
    return vars(parameter).get("_unsharded_param")  # type: ignore[no-any-return]


def places_of(parameter: Any) -> Iterator[tuple[dict[str, Any], str]]:
    """Yield each table and key at which a module has it."""
    info = parameter._module_info
    names = info.param_name, *info.shared_param_names
    for module, name in zip((info.module, *info.shared_modules), names, strict=True):
        yield module._parameters, name


def free_unsharded(parameter: Any) -> None:
    if not kept_by(parameter):
        parameter.free_unsharded_param()


def kept_by(parameter: Any) -> list[Tensor]:
    """Return the memory of its whole form, if it keeps that between passes."""
    return [*parameter.all_gather_outputs] * getattr(parameter, "keep_unsharded_storage", False)


def gradient_slots_of(root: Any) -> Iterator[tuple[Any, str]]:
    """Yield the owner and the name of each attribute that may come to hold a gradient."""
    yield from ((each, PARTIAL) for each in groups_of(root))
    yield from ((each, ACCUMULATED) for each in parameters_of(root) if each.reduce_dtype)


def obstacle(root: Any) -> str | None:
    """Say what keeps its passes out of a graph for good."""
    if any(type(dtensors.local_shard(p.sharded_param)) is not Tensor for p in parameters_of(root)):
        return "gathers tensor subclasses"
    return None


def unrest(root: Any) -> str | None:
    """Say what an earlier pass has left for the next one to finish."""
    state = root._get_fsdp_state()
    if not state._state_ctx.all_states:
        return None  # Its first pass changes its books.
    if state._comm_ctx.post_forward_order:
        return "has had a forward with no backward"
    if not all(group.is_sharded for group in groups_of(root)):
        return "is unsharded"
    values = [value for holder in holders_of(root) for value in vars(holder).values()]
    return "has an event to wait for" if _have_an_event(values) else None


def _have_an_event(values: Any) -> bool:
    for value in values.values() if isinstance(values, dict) else values:
        if isinstance(value, (tuple, list, dict)):
            if _have_an_event(value):
                return True
        elif type(value).__name__ in ("Event", "Work"):
            return True
    return False
