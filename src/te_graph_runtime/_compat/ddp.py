"""The insides of ``DistributedDataParallel``. Checked on torch 2.8 to 2.16."""

from __future__ import annotations

import functools
import weakref
from collections.abc import MutableMapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from . import modes, torch_private

Ddp = nn.parallel.DistributedDataParallel
#: With any of these set, it does more than reduce buckets in the backward.
_UNUSUAL = (
    *("mixed_precision", "buffer_hook", "_delay_all_reduce_params", "_use_python_reducer"),
    *("_require_manual_backward_finalization", "lazy_bucket_allocation"),
)
_OPTIMIZERS = "_in_backward_optimizers"
_OWN_METHODS = "forward", "_pre_forward", "_run_ddp_forward", "_post_forward"
#: By a module that finds its unused parameters: the reducer's marks for those that were used.
_marks: MutableMapping[nn.Module, Tensor | None] = weakref.WeakKeyDictionary()
#: By a reducer: its timings when it was last prepared for a backward.
_prepared: MutableMapping[Any, list[int]] = weakref.WeakKeyDictionary()


def obstacle(ddp: Any) -> str | None:
    """Say what keeps its reduction out of a graph for good."""
    if any(getattr(type(ddp), name) is not getattr(Ddp, name) for name in _OWN_METHODS):
        return "overrides the forward of DDP"
    if ddp._comm_hooks and any(hasattr(p, _OPTIMIZERS) for p in ddp._module_parameters):
        return "steps optimizers in its backward"
    return next((f"has DDP's `{name}`" for name in _UNUSUAL if vars(ddp).get(name)), None)


def unrest(ddp: Any) -> str | None:
    """Say what its next call or backward may do that later ones will not."""
    return set_up_to_come(ddp) or ("waits for a backward" if is_prepared(ddp) else None)


def set_up_to_come(ddp: Any) -> str | None:
    _note_preparations()
    if ddp._join_config.enable:
        return "is under `join`"
    if not finds_unused(ddp):
        if ddp._has_rebuilt_buckets:
            return None
        has_reduced = ddp.static_graph or any(ddp.reducer.get_backward_stats())
        return "has yet to rebuild its buckets" if has_reduced else None
    if ddp not in _marks:
        _marks[ddp] = None
        with torch_private.uncounted_hooks():
            ddp.register_forward_pre_hook(_find_marks)
    return "has yet to reduce its gradients" if _marks[ddp] is None else None


def is_prepared(ddp: Any) -> bool:
    """Say whether the next backward will reduce, even under ``no_sync``, for an earlier forward."""
    reducer = ddp.reducer
    if reducer in _prepared and _prepared[reducer] != reducer.get_backward_stats():
        del _prepared[reducer]
    return reducer in _prepared


@functools.cache
def _note_preparations() -> None:
    """A reducer does not tell whether it is prepared. But each reduction changes its timings."""
    kind: Any = torch._C._distributed_c10d.Reducer
    own = kind.prepare_for_backward

    @modes.never_compiled
    def prepare_for_backward(reducer: Any, outputs: Any) -> None:
        own(reducer, outputs)
        _prepared[reducer] = reducer.get_backward_stats()

    kind.prepare_for_backward = prepare_for_backward


def clones_its_outputs(ddp: Any) -> bool:
    return finds_unused(ddp) and bool(ddp._ddp_sink_clone)


def finds_unused(ddp: Any) -> bool:
    """Say whether the ranks tell each other in each backward which parameters they have used."""
    return bool(ddp.find_unused_parameters and not ddp.static_graph)


def marks_of(ddp: Any) -> Tensor | None:
    """Return, on the host, a 1 for each parameter that has had a gradient since the last
    reduction. Only a module that `finds_unused` keeps that."""
    return _marks.get(ddp) if finds_unused(ddp) else None


def reduced_marks_of(reducer: Any) -> Tensor:
    """Return where the ranks add up their marks."""
    return reducer._get_local_used_map()  # type: ignore[no-any-return]


def _find_marks(ddp: Any, _: Any) -> None:
    """To reset a reducer changes nothing else, just before a forward that prepares it anew."""
    if torch.is_grad_enabled() and ddp.require_backward_grad_sync and finds_unused(ddp):
        ddp.reducer._check_reducer_finalized()
        with modes.untraced(), _Disclosure() as disclosure:
            ddp.reducer._reset_state()
        _marks[ddp] = next(iter(disclosure.tensors), None)
        hooks = ddp._forward_pre_hooks
        del hooks[next(key for key, hook in hooks.items() if hook is _find_marks)]


class _Disclosure(modes.DispatchMode):
    """Has the reducer show its own tensors, where it means to zero them or to make their like."""

    def __init__(self) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.tensors: list[Tensor] = []

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func in (torch.ops.aten.zeros_like.default, torch.ops.aten.zero_.default):
            self.tensors.append(args[0])
            return args[0]
        return func(*args, **(kwargs or {}))


def buckets_of(reducer: Any) -> list[Any]:
    """Return a ``GradBucket`` over each of the reducer's own buffers, in the order of reduction."""
    with modes.untraced(), _Disclosure():
        return list(reducer._get_zeros_like_grad_buckets())


def parameters_of(ddp: Any, buckets: Sequence[Any]) -> list[Tensor]:
    """Return those that it reduces, in the order of their marks."""
    reduced = {id(each) for bucket in buckets for each in bucket.parameters()}
    return [each for each in ddp._module_parameters if id(each) in reduced]


def hook_objects(ddp: Any) -> list[Any]:
    """Return its communication hook and that one's state, if it has one in Python."""
    return [each for pair in ddp._comm_hooks for each in pair]


def has_a_hook(ddp: Any) -> bool:
    """If so, the hook is what divides by the number of ranks."""
    return bool(ddp.logger._get_ddp_logging_data().strs_map.get("comm_hook"))


def start_reducing(reducer: Any, bucket: Any) -> Any:
    """Return the future of the bucket's sum, or that of the communication hook."""
    return reducer._run_comm_hook(bucket)


class ReducerStandIn:
    """Takes the place of both the ``reducer`` and the ``logger`` for a forward."""

    def prepare_for_backward(self, outputs: Sequence[Tensor]) -> None:
        """The next backward is to reduce the gradients."""
        raise NotImplementedError

    def prepare_for_forward(self) -> None:
        """The real one counts the call, only to take timings."""

    set_runtime_stats_and_log = prepare_for_forward

    def _rebuild_buckets(self) -> bool:
        return False


def before_forward(ddp: Any, args: Sequence[Any], kwargs: Any) -> tuple[Any, Any]:
    """Do what its forward does first, and return the arguments for the module inside."""
    return ddp._pre_forward(*args, **kwargs)  # type: ignore[no-any-return]


#: The attribute of its class that has the module whose forward is running.
RUNNING = "_active_ddp_module"
