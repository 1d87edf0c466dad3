"""The global settings by which torch picks a kernel or a path."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Hashable, Iterator, Mapping
from typing import Any

import torch

_C: Any = torch._C
Switches = Mapping[str, Callable[[], Any]]


def _getters(**names: str) -> dict[str, Callable[[], Any]]:
    """Not every release has every switch."""
    return {words: getattr(_C, name) for words, name in names.items() if hasattr(_C, name)}


#: For a getter, one that is ten times as fast and raises where it cannot tell.
_QUICKER: dict[Callable[[], Any], Callable[[], Any]] = {}


def _precision(words: str, operator: str, old: str) -> dict[str, Callable[[], Any]]:
    """From torch 2.9, the old getter raises once ``fp32_precision`` has been set."""
    if (new := getattr(_C, "_get_fp32_precision_getter", None)) is None:
        return {words: getattr(_C, old)}
    getter = functools.partial(new, "cuda", operator)
    if torch.__version__ >= "2.10":  # Before that, the old one also warns.
        _QUICKER[getter] = getattr(_C, old)
    return {words: getter}


#: Any operator may follow these.
GENERAL: Switches = _getters(
    deterministic_algorithms="_get_deterministic_algorithms", default_dtype="get_default_dtype"
)
PRODUCTS: Switches = _precision("matmul_precision", "matmul", "_get_cublas_allow_tf32") | _getters(
    reduced_fp16_reduction="_get_cublas_allow_fp16_reduced_precision_reduction",
    reduced_bf16_reduction="_get_cublas_allow_bf16_reduced_precision_reduction",
    fp16_accumulation="_get_cublas_allow_fp16_accumulation",
    blas_library="_get_blas_preferred_backend",
)
CUDNN: Switches = (
    _getters(
        cudnn="_get_cudnn_enabled",
        deterministic_cudnn="_get_cudnn_deterministic",
        cudnn_benchmark="_get_cudnn_benchmark",
    )
    | _precision("convolution_precision", "conv", "_get_cudnn_allow_tf32")
    | _precision("rnn_precision", "rnn", "_get_cudnn_allow_tf32")
)
ATTENTION: Switches = _getters(
    flash_attention="_get_flash_sdp_enabled",
    efficient_attention="_get_mem_efficient_sdp_enabled",
    cudnn_attention="_get_cudnn_sdp_enabled",
    math_attention="_get_math_sdp_enabled",
    reduced_attention_reduction="_get_math_sdp_allow_fp16_bf16_reduction",
    attention_priority="_get_sdp_priority_order",
)
ALL: Switches = {
    **GENERAL,
    **PRODUCTS,
    **CUDNN,
    **ATTENTION,
    **_getters(linalg_library="_get_linalg_preferred_backend"),
}

#: The implementations that recurrent layers and attention may use: each getter and its setter.
_KERNELS = {"cudnn_enabled": "cudnn_enabled"} | {
    f"{name}_sdp_enabled": f"sdp_use_{name}" for name in ("cudnn", "flash", "math", "mem_efficient")
}


def values(switches: Switches = ALL) -> dict[str, Any]:
    return {name: getter() for name, getter in switches.items()}


def state() -> Hashable:
    """Return something that is equal for as long as all of them are."""
    try:
        return tuple([v if type(v := get()) is not list else tuple(v) for get in _all_getters()])
    except RuntimeError:
        return repr(values())


@functools.cache
def _all_getters() -> list[Callable[[], Any]]:
    return quick_getters(ALL)


def quick_getters(switches: Switches) -> list[Callable[[], Any]]:
    """Return functions that show the same changes, though perhaps by raising RuntimeError."""

    def quickest(getter: Callable[[], Any]) -> Callable[[], Any]:
        if hasattr(getter(), "value"):  # pybind11's enums are slow to compare.
            return lambda: getter().value
        with contextlib.suppress(KeyError, RuntimeError):
            _QUICKER[getter]()
            return _QUICKER[getter]
        return getter

    return list(dict.fromkeys(map(quickest, switches.values())))


def kernel_choices() -> tuple[bool, ...]:
    return tuple(getattr(_C, f"_get_{name}")() for name in _KERNELS)


@contextlib.contextmanager
def choosing_kernels(choices: tuple[bool, ...]) -> Iterator[None]:
    with contextlib.ExitStack() as stack:
        for (getter, setter), choice in zip(_KERNELS.items(), choices, strict=True):
            stack.callback(set_ := getattr(_C, f"_set_{setter}"), getattr(_C, f"_get_{getter}")())
            set_(choice)
        yield
