"""The launches that bypass torch's dispatcher, from Inductor, Triton and TE, and their memory.

Checked against the sources of torch 2.8 to 2.16, and run on torch 2.11 with TE 2.16 and 2.21.
"""

from __future__ import annotations

import enum
import functools
import itertools
import os
import sys
import traceback
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.torch_version import TorchVersion

from ..errors import PACKAGE
from . import te, triton_ir


class Uses(NamedTuple):
    """The tensors of one launch. Whatever it allocates or returns counts as written too."""

    reads: Sequence[Tensor]
    writes: Sequence[Tensor]
    #: Whether it may go beyond those tensors, to the ends of their storages.
    has_whole_storages: bool
    is_deterministic: bool
    #: It is written only by kernels whose parameters point into it.
    workspace: Tensor | None = None


#: Gets a call's arguments, keywords and result. It returns None unless it knows all of the memory.
UsesOf = Callable[[Sequence[Any], Mapping[str, Any], Any], Uses | None]

_ACTIVATIONS = "gelu", "relu", "silu"
#: The functions of TE's extension that ``tests/databases/foreign.py`` checks on a GPU, each with
#: the positions of the arguments that it only reads. Quantizers always count as written.
TE_FUNCTIONS: dict[str, Sequence[int]] = {
    "generic_gemm": (0, 2, 7),
    "quantize": (0, 3),
    **dict.fromkeys(("bgrad_quantize", "dequantize", "fp8_transpose"), (0,)),
    **dict.fromkeys((*_ACTIVATIONS, "geglu", "swiglu"), (0,)),
    **dict.fromkeys((f"d{name}" for name in (*_ACTIVATIONS, "geglu", "swiglu")), (0, 1)),
    **dict.fromkeys((f"dbias_d{name}" for name in _ACTIVATIONS), (0, 1)),
    "layernorm_fwd": range(3),
    "layernorm_bwd": range(5),
    "rmsnorm_fwd": range(2),
    "rmsnorm_bwd": range(4),
    **dict.fromkeys(("fused_attn_fwd", "fused_attn_bwd"), range(64)),
    "fused_amax_and_scale_update_after_reduction": (),
}
#: The homes of the quantized tensors and quantizers that it checks: FP8 with one scale a tensor.
_TE_FORMATS = [
    f"transformer_engine.pytorch.tensor.{name}"
    for name in ("float8_tensor", "storage.float8_tensor_storage")
]
_LOOPS = "POINTWISE", "REDUCTION", "PERSISTENT_REDUCTION"
_AROUND_A_MODE = f"{PACKAGE}.", "torch._dynamo.", "torch._compile"
_OLDEST_TE, _WORKSPACE = "2.16", 12
_VALUES = (type(None), bool, int, float, str, enum.Enum, torch.dtype, torch.Generator)


class Launcher(NamedTuple):
    """A function that launches kernels."""

    owner: Any
    name: str
    uses_of: UsesOf
    #: Gets a call's arguments beforehand, and returns the compiler's buffers that it defines anew.
    buffers_of: Callable[[Sequence[Any]], Sequence[Tensor]] = lambda _: ()


def launchers() -> Iterator[Launcher]:
    """Yield those that have been imported."""
    if inductor := sys.modules.get("torch._inductor.runtime.triton_heuristics"):
        yield Launcher(inductor.CachingAutotuner, "run", _of_inductor, _defined_by_inductor)
    if triton := sys.modules.get("triton.runtime.jit"):
        yield Launcher(triton.JITFunction, "run", _of_triton)
    if (extension := sys.modules.get("transformer_engine_torch")) and _is_a_known_te():
        # It has the extension's functions too, but for some that it wraps under the same name.
        copy = sys.modules["transformer_engine.pytorch.cpp_extensions"]
        for name in filter(vars(extension).__contains__, TE_FUNCTIONS):
            is_copied = vars(copy).get(name) is vars(extension)[name]
            for home in (extension, copy) if is_copied else (extension,):
                yield Launcher(home, name, functools.partial(_of_te, name))


def is_called_by_inductor() -> bool:
    """Say whether the operator that a mode is handling comes right from generated code."""
    homes = (str(frame.f_globals.get("__name__")) for frame, _ in traceback.walk_stack(None))
    callers = (each for each in homes if not each.startswith(_AROUND_A_MODE))
    return next(callers, "").startswith("torch._inductor.runtime.compile_tasks.")


def _of_inductor(args: Sequence[Any], kwargs: Mapping[str, Any], _: Any) -> Uses | None:
    if any(isinstance(each, Tensor) for each in kwargs.values()):
        return None
    kernel = args[0]
    may_scatter = any(name.startswith("out_ptr") for name in kernel.mutated_arg_names)
    return _of_kernel(_ttir_of(kernel), args[1:], kernel.custom_kernel, may_scatter)


def _defined_by_inductor(args: Sequence[Any]) -> Sequence[Tensor]:
    """Its loops fill every output that it does not declare a mutation, and so need nothing of
    what that held. The kernel's own code must agree."""
    kernel, tensors = args[0], [each for each in args if isinstance(each, Tensor)]
    if kernel.custom_kernel or kernel.heuristic_type.name not in _LOOPS:
        return ()
    names = [name for name, kind in kernel.triton_meta["signature"].items() if kind.startswith("*")]
    pointers = triton_ir.pointers_of(_ttir_of(kernel))
    if pointers is None or not len(names) == len(tensors) == len(pointers.are_read):
        return ()
    rows = zip(names, tensors, pointers.are_read, pointers.are_written, strict=True)
    return [
        tensor
        for name, tensor, is_read, is_written in rows
        if is_written and not is_read and name.startswith("out_ptr")
        if name not in kernel.mutated_arg_names
    ]


def _ttir_of(kernel: Any) -> str:
    if len(kernel.launchers) != 1 or not (key := getattr(kernel.launchers[0], "cache_hash", None)):
        return ""
    cache = sys.modules["torch._inductor.runtime.cache_dir_utils"].triton_cache_dir
    return _ttir_in(os.path.join(cache(torch.cuda.current_device()), key))


@functools.lru_cache(1024)
def _ttir_in(folder: str) -> str:
    return "".join(each.read_text("utf-8") for each in Path(folder).glob("*.ttir"))


def _of_triton(args: Sequence[Any], kwargs: Mapping[str, Any], compiled: Any) -> Uses | None:
    parameters = args[0].signature.parameters
    given = {**dict(zip(parameters, args[1:], strict=False)), **kwargs}
    values = [given.get(name, each.default) for name, each in parameters.items()]
    return _of_kernel(getattr(compiled, "asm", {}).get("ttir", ""), values, True, True)


def _of_kernel(
    text: str, values: Sequence[Any], is_written_by_hand: bool, may_scatter: bool
) -> Uses | None:
    tensors = [each for each in values if isinstance(each, Tensor)]
    if (pointers := triton_ir.pointers_of(text)) is None or len(pointers.are_read) != len(tensors):
        return None
    if is_written_by_hand and (pointers.has_indices or _has_a_distance(values, tensors)):
        return None
    written = list(itertools.compress(tensors, pointers.are_written))
    may_race = pointers.has_atomics or (may_scatter and pointers.has_indices)
    return Uses(tensors, written, True, not may_race)


def _has_a_distance(values: Sequence[Any], tensors: Sequence[Tensor]) -> bool:
    """Say whether a kernel gets a number that is no position in any of its tensors, and so could
    lead to another allocation."""
    sizes = (each.untyped_storage().nbytes() // each.element_size() for each in tensors)
    largest = max(sizes, default=0)
    for value in (getattr(each, "value", each) for each in values):  # A constexpr wraps one.
        if isinstance(value, (tuple, list)) and _has_a_distance(value, tensors):
            return True
        if isinstance(value, int) and not -1 <= value <= largest:
            return True
    return False


def _is_a_known_te() -> bool:
    release = TorchVersion(".".join((te.version() or "0").split(".")[:2]))
    return bool(release >= _OLDEST_TE and release <= te.NEWEST_TESTED)


def _of_te(name: str, args: Sequence[Any], kwargs: Mapping[str, Any], result: Any) -> Uses | None:
    reads, writes, workspace = list[Tensor](), list[Tensor](), None
    for at, value in (*enumerate(args), *kwargs.items(), (None, result)):
        if name == "generic_gemm" and at == _WORKSPACE and isinstance(value, Tensor):
            workspace = value
        elif not _gather(value, reads if at in TE_FUNCTIONS[name] else writes, writes):
            return None
    return Uses(reads, writes, False, False, workspace)


def _gather(value: Any, found: list[Tensor], written: list[Tensor]) -> bool:
    """Add an argument's tensors to those `found`. Say whether it has nothing else on the device."""
    kind = type(value)
    if kind in (Tensor, torch.nn.Parameter):
        found.append(value)
    elif kind in (list, tuple):
        return all(_gather(each, found, written) for each in value)
    elif isinstance(value, _VALUES) or hasattr(kind, "__members__"):
        return True
    elif kind.__module__ in _TE_FORMATS:
        inner = [each for each in vars(value).values() if isinstance(each, Tensor)]
        return _gather(inner, written if hasattr(kind, "update_quantized") else found, written)
    else:
        return False
    return True
