"""What the objects that a step uses show about why it cannot be captured."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from .._compat import cuda, fsdp2, modes, node_hooks, torch_private
from .._core import autograd_graph, memory, trees
from .._graphs import accumulators
from .._tracing import known_code, reads
from .._tracing.behaviour import Behaviour
from ..errors import Cause, Mismatch
from .arguments import StepCall

HOOKED_ACCUMULATOR = Mismatch(Cause.HOOK, "a parameter's accumulator has a hook")
FROZEN = Mismatch(Cause.MODE, "a parameter was frozen")


def of_objects(
    behaviour: Behaviour, leaves: Sequence[Tensor], call: StepCall, result: Any
) -> Mismatch | None:
    tensors = (
        *(each for each in behaviour.objects if isinstance(each, Tensor)),
        *leaves,
        *call.tensors,
    )
    devices = {tensor.device for tensor in trees.flatten((tensors, result))[0]}
    if not devices or any(t.requires_grad and t.device.type != cuda.TYPE for t in leaves):
        return Mismatch(Cause.NO_CUDA, "its model is not on a CUDA device")
    if len(devices) > 1:
        return Mismatch(Cause.DEVICE, "it uses several devices")
    has_fsdp = any(map(fsdp2.is_sharded, behaviour.modules))
    for module, name in behaviour.modules.items():
        if blocker := _of_module(module, f"`{name}`", has_fsdp):
            return blocker
    if not all(map(memory.is_plain_locally, leaves)):
        return Mismatch(Cause.UNCAPTURABLE, "it has parameters of a tensor subclass")
    if not all(map(autograd_graph.is_leaf, tensors)):
        return Mismatch(Cause.STORED_HISTORY, "it uses or keeps a tensor with a history")
    if any(isinstance(each, torch.cuda.Event) for each in behaviour.objects):
        return Mismatch(Cause.SIDE_EFFECT, "it records an event")
    return None


def of_hooks(leaves: Sequence[Tensor]) -> Mismatch | None:
    if not all(known_code.shows_its_effects(h) for t in leaves for h in torch_private.hooks_on(t)):
        return Mismatch(Cause.HOOK, "a parameter has a compiled function as a hook")
    return HOOKED_ACCUMULATOR if has_hooked_accumulators(leaves) else None


def has_hooked_accumulators(leaves: Sequence[Tensor]) -> bool:
    """A capture gives the parameters other accumulators, and so would leave those hooks out."""
    trainable = (leaf for leaf in leaves if leaf.requires_grad)
    return any(accumulators.users_hooks(node_hooks.accumulator_of(leaf)) for leaf in trainable)


def _of_module(module: nn.Module, name: str, has_fsdp: bool) -> Mismatch | None:
    is_inside_a_pass = torch_private.is_managed_by_fsdp(module) and not has_fsdp
    if isinstance(module, nn.DataParallel) or is_inside_a_pass:
        return Mismatch(Cause.COLLECTIVE, f"{name} is spread over several devices")
    if modes.compiles_to_cuda_graphs(module):
        return Mismatch(Cause.UNCAPTURABLE, f"{name} has CUDA graphs from torch.compile")
    return None


def of_updates(behaviour: Behaviour, optimizers: Iterable[Any]) -> Mismatch | None:
    """A capture leaves the counts as they are, so the Python after it would read an old one."""
    counts = {id(v) for each in optimizers for own in each.state.values() for v in own.values()}
    for read in behaviour.reads:
        if read.fetch is reads.data and id(read.owner.value) in counts:
            site = " at {}:{}".format(*read.site) if read.site else ""
            return Mismatch(
                Cause.ATTRIBUTE, f"it uses `{read.name}`{site}, which an optimizer sets"
            )
    return None
