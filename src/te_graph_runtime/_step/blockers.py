"""What the objects that a step uses show about why it cannot be captured."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import Any

from torch import Tensor, nn

from .._compat import cuda, modes, node_hooks, torch_private
from .._core import memory
from .._first_use.blockers import trainable_bytes
from .._graphs import accumulators
from .._variables.python_trace import at
from .._variables.reachable import Reachable
from ..errors import Cause, Mismatch
from . import reduction
from .arguments import StepCall

HOOKED_ACCUMULATOR = Mismatch(Cause.HOOK, "a parameter's accumulator has a hook")
_UNSCHEDULED = ("params", "optimizer", "foreach", "fused")


def of_variables(reachable: Reachable, leaves: Sequence[Tensor], call: StepCall) -> Mismatch | None:
    tensors = *reachable.tensors.values(), *call.tensors
    devices = {tensor.device for tensor in tensors if tensor.device.type == cuda.TYPE}
    if not devices or any(t.requires_grad and t.device.type != cuda.TYPE for t in leaves):
        return Mismatch(Cause.NO_CUDA, "its model is not on a CUDA device")
    if len(devices) > 1:
        return Mismatch(Cause.DEVICE, "it uses several devices")
    for module, name in reachable.modules.items():
        if blocker := _of_module(module, f"`{name}`"):
            return blocker
    if not all(map(memory.is_plain, leaves)):
        return Mismatch(Cause.UNCAPTURABLE, "it has parameters that are sharded or quantized")
    if any(tensor.grad_fn is not None for tensor in tensors):
        return Mismatch(Cause.STORED_HISTORY, "it uses or keeps a tensor with a history")
    return HOOKED_ACCUMULATOR if has_hooked_accumulators(leaves) else None


def has_hooked_accumulators(leaves: Sequence[Tensor]) -> bool:
    """A capture gives the parameters other accumulators, and so would leave those hooks out."""
    trainable = (leaf for leaf in leaves if leaf.requires_grad)
    return any(accumulators.users_hooks(node_hooks.accumulator_of(leaf)) for leaf in trainable)


def _of_module(module: nn.Module, name: str) -> Mismatch | None:
    if isinstance(module, nn.parallel.DistributedDataParallel):
        if module.mixed_precision or trainable_bytes(module) > reduction.MOST_BYTES:
            words = f"as one graph, it would keep {name} from reducing gradients in its backward"
            return Mismatch(Cause.OVERLAP, words)
    elif isinstance(module, nn.DataParallel) or torch_private.is_managed_by_fsdp(module):
        return Mismatch(Cause.COLLECTIVE, f"{name} is spread over several devices")
    if modes.compiles_to_cuda_graphs(module):
        return Mismatch(Cause.UNCAPTURABLE, f"{name} has CUDA graphs from torch.compile")
    return None


def of_schedulers(reachable: Reachable, schedulers: Iterable[Any]) -> Mismatch | None:
    """A capture does not run a scheduler, so the Python after it would read what it had before."""
    for scheduler in schedulers:
        tables = vars(scheduler), *scheduler.optimizer.param_groups
        for each in reachable.in_variables:
            is_whole = any(id(table) in reachable.containers for table in tables)
            is_its = any(each.tables[0] is table for table in tables)
            if is_whole or (is_its and each.key not in _UNSCHEDULED):
                what = "the settings" if is_whole else f"`{each.name}`"
                site = "" if is_whole else at(reachable.sites.get(each.name))
                words = f"it uses {what}{site}, which its scheduler sets, and not get_last_lr()"
                return Mismatch(Cause.ATTRIBUTE, words)
    return None
