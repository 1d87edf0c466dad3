"""The attributes that Megatron-Core and TE put on a parameter to manage its gradient."""

from __future__ import annotations

from torch import Tensor

#: A buffer that takes the parameter's gradient in place of ``.grad``.
MAIN_GRAD = "main_grad"


def main_grad(parameter: Tensor) -> Tensor | None:
    grad = getattr(parameter, MAIN_GRAD, None)
    return grad if isinstance(grad, Tensor) else None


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
