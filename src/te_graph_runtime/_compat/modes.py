"""What tracing needs of torch's insides: dispatch modes, operator schemas and tensor subclasses."""

from __future__ import annotations

import contextlib
import functools
import warnings
from collections.abc import Iterator
from types import FrameType
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.autograd import forward_ad
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes

_C: Any = torch._C
_in_functorch, _in_jit_trace = _C._are_functorch_transforms_active, _C._is_tracing

#: Inside this context, no ``__torch_function__`` runs.
without_torch_function = _C.DisableTorchFunction
#: The modules whose frames lie between a call of a torch function and a mode that handles it.
FORWARDING_MODULES = (
    *("torch.overrides", "torch.functional", "torch.nn.functional", "torch._tensor"),
    *("torch._jit_internal", "torch._ops", "torch.utils._device"),
)
#: The module that replays the CUDA graphs of ``torch.compile(mode="reduce-overhead")``.
CUDAGRAPH_TREES = "torch._inductor.cudagraph_trees"
#: The argument in which cuDNN's recurrent layers keep their generator. Any such state will do.
DROPOUT_STATE = "dropout_state"


class DispatchMode(TorchDispatchMode):
    """A dispatch mode that lets higher-order operators, such as flex attention, through."""

    supports_higher_order_operators = True

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False


class Schema(NamedTuple):
    """What an operator does with its arguments."""

    names: tuple[str, ...] = ()
    written: frozenset[str] = frozenset()
    is_view: bool = False
    is_copy: bool = False
    may_draw: bool = False
    is_collective: bool = False


@functools.cache
def schema_of(operator: Any) -> Schema:
    if not hasattr(operator, "_schema"):
        return Schema()
    name, arguments = operator._schema.name, operator._schema.arguments
    names = tuple(argument.name for argument in arguments)
    is_view = operator.is_view or torch.Tag.inplace_view in operator.tags or "record_stream" in name
    written = {a.name for a in arguments if a.alias_info and a.alias_info.is_write}
    if name.endswith("_"):  # The collectives declare no writes.
        written.update(names[:1])
    if "training" in names and "backward" not in name:  # Nor does batch norm.
        written.update(("running_mean", "running_var"))
    is_copy = name in ("aten::copy_", "aten::_to_copy")
    may_draw = torch.Tag.nondeterministic_seeded in operator.tags
    traits = is_view, is_copy, may_draw, "c10d" in operator.namespace
    return Schema(names, frozenset(() if is_view else written), *traits)


def is_wrapper(tensor: Tensor) -> bool:
    """Say whether a tensor keeps its data in other tensors, as a DTensor does."""
    return type(tensor).__torch_dispatch__ is not Tensor.__torch_dispatch__


def inner_tensors(tensor: Any) -> dict[str, Tensor]:
    """Return, by attribute, the tensors in a wrapper or in one of TE's quantized storages."""
    if hasattr(tensor, "__tensor_flatten__"):
        names = tensor.__tensor_flatten__()[0]
    else:
        names = [name for name in vars(tensor) if name.startswith("_")]
    return {name: part for name in names if isinstance(part := getattr(tensor, name), Tensor)}


def sparse_parts(tensor: Tensor) -> tuple[Tensor, ...]:
    if tensor.layout is torch.sparse_coo:
        return tensor._indices(), tensor._values()
    if tensor.layout in (torch.sparse_csr, torch.sparse_bsr):
        return tensor.crow_indices(), tensor.col_indices(), tensor.values()
    return tensor.ccol_indices(), tensor.row_indices(), tensor.values()


def generator_id(generator: torch.Generator) -> int:
    """Identify a generator. The dispatcher gives a mode a new Python object each time."""
    return int(generator._cdata)  # type: ignore[attr-defined]


def is_transformed() -> bool:
    """Say whether torch.func, forward-mode AD or torch.jit.trace must see each operator."""
    return _in_functorch() or forward_ad._current_level >= 0 or _in_jit_trace()  # type: ignore[no-any-return]


@contextlib.contextmanager
def untraced() -> Iterator[None]:
    with without_torch_function(), _disable_current_modes():
        yield


def is_compile_wrapper(frame: FrameType) -> bool:
    """Say whether a frame is the one through which ``torch.compile`` calls a function."""
    return frame.f_code.co_name == "compile_wrapper"


def is_compiled(module: Any) -> bool:
    """Say whether ``torch.compile`` has wrapped a module, or its ``compile()`` was called."""
    return "_orig_mod" in module._modules or vars(module).get("_compiled_call_impl") is not None


def is_intercepted() -> bool:
    """Say whether a dispatch mode, such as a FLOP counter, wants to see each operator."""
    return bool(_C._len_torch_dispatch_stack())


def compiles_to_cuda_graphs(module: Any) -> bool:
    """Say whether a module was compiled with a mode, such as reduce-overhead, that has graphs."""
    calls = (vars(module).get(name) for name in ("forward", "_compiled_call_impl"))
    configs: Any = (getattr(call, "get_compiler_config", dict)() or {} for call in calls)
    return any(config.get("triton.cudagraphs") for config in configs)


@contextlib.contextmanager
def uncompiled() -> Iterator[None]:
    """Run the Python of compiled code, whose own kernels would bypass a mode."""
    with torch.compiler.set_stance("force_eager"), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "flex_attention called without")
        yield
