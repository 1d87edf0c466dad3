"""How Megatron-Core, which is never imported here, manages gradients and random numbers."""

from __future__ import annotations

import inspect
import sys
from collections.abc import Mapping
from typing import Any

from torch import Tensor

#: A buffer that takes the parameter's gradient in place of ``.grad``.
MAIN_GRAD = "main_grad"
_DDP = "megatron.core.distributed.distributed_data_parallel"
_RANDOM = "megatron.core.tensor_parallel.random"


def main_grad(parameter: Tensor) -> Tensor | None:
    grad = getattr(parameter, MAIN_GRAD, None)
    return grad if isinstance(grad, Tensor) else None


def is_under_ddp(parameter: Tensor) -> bool:
    return hasattr(parameter, "grad_added_to_main_grad") and main_grad(parameter) is not None


def has_placeholder_grad(parameter: Tensor) -> bool:
    """Say whether the real gradient went to ``main_grad``, leaving a dummy for autograd."""
    return (
        getattr(parameter, "grad_added_to_main_grad", False)
        and hasattr(parameter, MAIN_GRAD)
        and not getattr(parameter, "zero_out_wgrad", False)
    )


def mark_added_to_main_grad(parameter: Tensor) -> None:
    vars(parameter)["grad_added_to_main_grad"] = True


def has_delayed_wgrad(parameter: Tensor) -> bool:
    """Say whether the parameter's module looks after its gradient itself, after the backward."""
    return getattr(parameter, "skip_backward_post_hook", False)


def rng_states() -> dict[str, Any]:
    """Return the live table of Megatron-Core's RNG tracker."""
    tracker = getattr(sys.modules.get(_RANDOM), "_CUDA_RNG_STATE_TRACKER", None)
    return getattr(tracker, "states_", {})


class GradientHook:
    """The hook by which Megatron-Core's DDP adds a gradient to ``main_grad`` and reduces it."""

    def __init__(self, parameter: Tensor, ddp: Any) -> None:
        self._parameter, self._ddp = parameter, ddp
        self._group = ddp.param_to_bucket_group[parameter]
        self.overlaps: bool = ddp.ddp_config.overlap_grad_reduce

    @classmethod
    def among(cls, hooks: Mapping[int, Any], parameter: Tensor) -> GradientHook | None:
        """Recognise it if it is the only hook on a parameter's accumulator, and does no more."""
        if len(hooks) != 1 or getattr(parameter, "zero_out_wgrad", False):
            return None
        (hook,) = hooks.values()
        if getattr(hook, "__module__", None) != _DDP:
            return None
        ddp = inspect.getclosurevars(hook).nonlocals.get("self")
        is_known = parameter in getattr(ddp, "param_to_bucket_group", ())
        return cls(parameter, ddp) if is_known and hasattr(ddp, "force_all_reduce") else None

    def is_awaited(self) -> bool:
        """Say whether this backward is the one after which the bucket is reduced."""
        return self.overlaps and self._group.is_last_microbatch  # type: ignore[no-any-return]

    def has_run(self) -> bool:
        return self._parameter in self._group.per_param_grad_ready_counts

    def announce(self) -> None:
        """Say that the gradient is in ``main_grad``. The last of a bucket starts its reduction."""
        self._group.register_grad_ready(self._parameter, self._ddp.force_all_reduce)
