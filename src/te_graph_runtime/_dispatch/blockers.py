"""What keeps a module from being graphed whole, so that only its parts can be."""

from __future__ import annotations

import itertools
import traceback
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from torch import nn

from .._compat import ddp, dtensors, modes, torch_private, transformers
from .._core import memory
from .._core.introspection import line_of
from .._graphs import delayed_wgrad, diagnosis
from .._tracing import known_code
from .._tracing.known_code import Role
from .._tracing.python_trace import Refusal
from ..errors import PACKAGE, Cause, Mismatch

#: Under DDP, a unit may hold the gradients of so many buckets, or this share of them all. Smaller
#: units would overlap more of the reduction, but each has a pool, which grows by 20 MiB at a time.
DDP_BUCKETS, DDP_SHARE = 10, 1 / 4
#: For these, a module is left to its parts. For any other cause, it runs live.
FOR_PARTS = Cause.OVERLAP, Cause.COLLECTIVE, Cause.MEMORY, Cause.WARMUP
_WRAPPERS = (nn.parallel.DistributedDataParallel, nn.DataParallel)
# Their hooks only compute a weight from others, which a graph repeats.
_HARMLESS_HOOKS = (f"{PACKAGE}.", "torch.nn.utils.", "torch.nn.modules.lazy")


class Blockers:
    """Those that a look at a module shows, and those that its calls have revealed."""

    def __init__(self, name_of: Callable[[nn.Module], str]) -> None:
        self._name_of = name_of
        #: The modules whose capture a hook of the user's inside them may have made fail.
        self._suspecting: set[nn.Module] = set()
        self._revealed: dict[tuple[object, bool], Mismatch] = {}

    def reveal(self, culprit: object, training: bool, blocker: Mismatch) -> None:
        """Block a module, or all of a class, in one mode, and so all modules around it."""
        self._revealed[culprit, training] = blocker

    def suspect_hooks(self, module: nn.Module) -> Mismatch | None:
        """After a failure, have the user's hooks split this module. Return one that now does."""
        if module in self._suspecting:
            return None
        self._suspecting.add(module)
        return next((each for each in self._all_of(module) if each.cause is Cause.HOOK), None)

    def of(self, module: nn.Module) -> Mismatch | None:
        found = list(self._all_of(module))
        return next(
            (each for each in found if each.cause in FOR_PARTS), found[0] if found else None
        )

    def _all_of(self, module: nn.Module) -> Iterator[Mismatch]:
        for table in torch_private.global_hook_tables():
            yield from _of_hooks(table, "every module", False)
        for child in module.modules():
            for key in (child, type(child)):
                if revealed := self._revealed.get((key, module.training)):
                    yield revealed
            name = f"`{self._name_of(child)}`"
            for table in torch_private.hook_tables(child) if child is not module else ():
                yield from _of_hooks(table, name, module not in self._suspecting)
            if isinstance(child, _WRAPPERS):
                yield Mismatch(Cause.OVERLAP, f"{name} reduces gradients over the devices")
            if modes.compiles_to_cuda_graphs(child):
                yield Mismatch(Cause.UNCAPTURABLE, f"{name} has CUDA graphs from torch.compile")
            if delayed_wgrad.is_needed(child):
                yield Mismatch(Cause.UNCAPTURABLE, f"{name} delays its weight gradients")
            if any(dtensors.local_shard(p) is not p for p in child.parameters(False)):
                yield Mismatch(Cause.COLLECTIVE, f"{name} has parameters that lie on several ranks")
        if wrapper := torch_private.running_ddp():
            share = DDP_SHARE * memory.trainable_bytes(wrapper)
            limit = max(DDP_BUCKETS * wrapper.bucket_bytes_cap, share)
            if memory.trainable_bytes(module) > limit and any(True for _ in module.children()):
                words = "one graph of it would keep DDP from reducing gradients in its backward"
                yield Mismatch(Cause.OVERLAP, words)


def of_outputs(reach: Sequence[frozenset[int]], inputs: int) -> Mismatch | None:
    """`reach` has, for each output of a capture, the positions of the inputs and the ids of the
    parameters behind it. A backward from any would tell DDP that all gradients are complete."""
    if (wrapper := torch_private.running_ddp()) is None or ddp.finds_unused(wrapper):
        return None
    pairs = itertools.permutations({each.difference(range(inputs)) for each in reach}, 2)
    if any(second and first.isdisjoint(second) for first, second in pairs):
        return Mismatch(Cause.OVERLAP, "DDP may get a backward from each of its outputs")
    return None


def of_failure(module: nn.Module, error: Exception) -> tuple[object, Mismatch, bool]:
    """Return the innermost module that was running when a capture failed, why it did, and whether
    a hook may be to blame. For a wait it is that module's class, which spares the others a capture
    that would fail too."""
    inside = set(module.modules())
    # The first has caught it. A look at its variables would keep the error, and so all its callers.
    frames = [frame for frame, _ in traceback.walk_tb(error.__traceback__)][1:]
    owners = (frame.f_locals.get("self") for frame in frames)
    running = [each for each in owners if isinstance(each, nn.Module) and each in inside]
    culprit = running[-1] if running else module
    may_be_a_hook = not running or any(map(torch_private.is_a_hooks, frames))
    if isinstance(error, Refusal):
        return culprit, error.obstacle, may_be_a_hook
    kind = type(culprit)
    is_its_code = diagnosis.has_waited(error) and not kind.__module__.startswith("torch.")
    subject = "it" if kind.__module__.startswith(f"{PACKAGE}.") else kind.__name__
    blocker = Mismatch(Cause.UNCAPTURABLE, f"{subject} {diagnosis.summary(error)}")
    return kind if running and is_its_code else culprit, blocker, may_be_a_hook


def _of_hooks(table: Any, owner: str, is_trusted: bool) -> Iterator[Mismatch]:
    for hook in table.values():
        if output := transformers.output_collected_by(hook):
            if transformers.being_collected([output]):
                yield Mismatch(Cause.HOOK, f"transformers collects `{output}` from {owner}")
        elif (
            is_trusted
            and known_code.role_of(getattr(getattr(hook, "func", hook), "__module__", None))
            is Role.USER
        ):
            continue  # It is traced like the rest of the forward.
        elif not (_is_harmless(hook) or transformers.only_requires_grad(hook)):
            yield Mismatch(Cause.HOOK, f"{owner} has a hook{line_of(hook)}")


def _is_harmless(hook: Any) -> bool:
    return (getattr(hook, "__module__", None) or "").startswith(_HARMLESS_HOOKS)
