"""The operators whose footprint is known: they use only their tensors, their temporaries and a
library's workspace, and write only where their schema says.

``tests/databases/operators.py`` checks each on a GPU, so add a name only with a sample there.
"""

from __future__ import annotations

import functools
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from .._compat import cuda, distributed, modes

#: They hand cuBLAS a workspace, which most of its kernels leave alone.
PRODUCTS = frozenset("addmm addmv baddbmm bmm dot mm mv".split())
#: Their results have the same bits on every launch, as have those of pointwise operators.
_DETERMINISTIC = PRODUCTS | frozenset(
    """
    _to_copy arange cat clone constant_pad_nd copy eye fill flip full full_like linspace masked_fill
    new_full new_ones new_zeros ones ones_like repeat roll scalar_tensor stack tril triu where zero
    zeros zeros_like

    all amax amin any argmax argmin linalg_vector_norm logsumexp max mean min prod sort std sum topk
    var var_mean cumprod floor_divide

    embedding gather index index_select select_backward slice_backward

    bernoulli native_dropout native_dropout_backward normal rand rand_like randint randn randn_like
    uniform

    _log_softmax _log_softmax_backward_data _safe_softmax _softmax _softmax_backward_data
    elu_backward gelu gelu_backward glu glu_backward hardsigmoid_backward hardswish
    hardswish_backward hardtanh_backward leaky_relu_backward log_sigmoid_backward
    log_sigmoid_forward mish_backward softplus_backward

    binary_cross_entropy binary_cross_entropy_backward binary_cross_entropy_with_logits huber_loss
    huber_loss_backward mse_loss mse_loss_backward nll_loss_backward nll_loss_forward smooth_l1_loss
    smooth_l1_loss_backward

    _fused_rms_norm _fused_rms_norm_backward cudnn_batch_norm cudnn_batch_norm_backward
    native_batch_norm native_batch_norm_backward native_group_norm native_group_norm_backward
    native_layer_norm native_layer_norm_backward

    _adaptive_avg_pool2d avg_pool2d convolution max_pool2d_with_indices upsample_bilinear2d
    upsample_nearest2d

    _scaled_dot_product_cudnn_attention _scaled_dot_product_efficient_attention
    _scaled_dot_product_flash_attention

    _amp_foreach_non_finite_check_and_unscale _amp_update_scale _foreach_add _foreach_addcdiv
    _foreach_addcmul _foreach_copy _foreach_div _foreach_lerp _foreach_maximum _foreach_mul
    _foreach_neg _foreach_norm _foreach_pow _foreach_reciprocal _foreach_sqrt _foreach_sub
    _foreach_zero _fused_adam _fused_adamw _fused_sgd
    """.split()
)
#: Their kernels may add with atomics, in any order.
_IN_ANY_ORDER = frozenset(
    """
    _adaptive_avg_pool2d_backward _scaled_dot_product_cudnn_attention_backward
    _scaled_dot_product_efficient_attention_backward _scaled_dot_product_flash_attention_backward
    avg_pool2d_backward convolution_backward cumsum embedding_dense_backward index_add index_put
    max_pool2d_with_indices_backward scatter scatter_add upsample_bilinear2d_backward
    upsample_nearest2d_backward
    """.split()
)
#: The namespaces of the operators whose kernels a capture is sure to see.
TORCHS = "aten", "prim", "profiler", "fsdp::", *distributed.OPERATORS
LISTED = _DETERMINISTIC | _IN_ANY_ORDER
_BY_DATA = frozenset((torch.Tag.dynamic_output_shape, torch.Tag.data_dependent_output))


@functools.cache
def name_of(operator: Any) -> str | None:
    """Return the name that an operator of torch's own shares with its in-place form."""
    namespace, _, name = modes.schema_of(operator).name.partition("::")
    return name.removesuffix("_") if namespace == "aten" else None


@functools.cache
def is_known(operator: Any) -> bool:
    name = name_of(operator)
    return name is not None and (name in LISTED or torch.Tag.pointwise in operator.tags)


def is_deterministic(operator: Any) -> bool:
    return is_known(operator) and name_of(operator) not in _IN_ANY_ORDER


def waits(operator: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> bool:
    """Say whether a call of one of torch's own operators brings a value from the device to the
    host, as far as its declaration and its arguments show."""
    name, given = name_of(operator), [each for each in args if isinstance(each, Tensor)]
    if not any(each.device.type == cuda.TYPE for each in given):
        return False
    if name == "index":
        return any(i is not None and i.dtype in (torch.bool, torch.uint8) for i in args[1])
    if name in ("_to_copy", "copy"):
        target = given[0].device if name == "copy" else kwargs.get("device") or given[0].device
        return bool(target.type != cuda.TYPE)
    if name == "repeat_interleave" and kwargs.get("output_size") is not None:
        return False
    return name == "_linalg_check_errors" or not _BY_DATA.isdisjoint(operator.tags)
