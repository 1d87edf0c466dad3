"""What tracing needs of torch's insides: dispatch modes, operator schemas and tensor subclasses."""

from __future__ import annotations

import contextlib
import functools
import importlib
import sys
import warnings
from collections.abc import Callable, Iterable, Iterator
from types import FrameType
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor
from torch._functorch import pyfunctorch
from torch.autograd import forward_ad
from torch.utils._python_dispatch import (
    TorchDispatchMode,
    _disable_current_modes,
    _get_current_dispatch_mode_stack,
)

_C: Any = torch._C
Function = TypeVar("Function", bound=Callable[..., Any])
in_functorch, _in_jit_trace = _C._are_functorch_transforms_active, _C._is_tracing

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


class TransparentMode(DispatchMode):
    """A dispatch mode under which compiled code still runs its own kernels, if torch allows."""

    #: Before torch 2.9, compiled code runs its Python under any dispatch mode.
    KEEPS_COMPILED_CODE = hasattr(TorchDispatchMode, "ignore_compile_internals")

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        return True

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return True


class Schema(NamedTuple):
    """What an operator does with its arguments."""

    names: tuple[str, ...] = ()
    written: frozenset[str] = frozenset()
    is_view: bool = False
    is_copy: bool = False
    may_draw: bool = False
    is_collective: bool = False
    name: str = ""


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
    if "backward" not in name and ("training" in names or "stats" in name):  # Nor does batch norm.
        written.update(("running_mean", "running_var"))
    if "use_input_stats" in names:  # Nor does instance norm, which inference mode leaves whole.
        written.update(("running_mean", "running_var"))
    is_copy = name in ("aten::copy_", "aten::_to_copy")
    may_draw = torch.Tag.nondeterministic_seeded in operator.tags
    traits = is_view, is_copy, may_draw, "c10d" in operator.namespace or "group_name" in names
    return Schema(names, frozenset(() if is_view else written), *traits, name)


def is_wrapper(tensor: Tensor) -> bool:
    """Say whether a tensor keeps its data in other tensors, as a DTensor does."""
    return type(tensor).__torch_dispatch__ is not Tensor.__torch_dispatch__


#: Says whether a tensor only stands for zeros, as some second derivatives do. It has no memory.
is_symbolic_zero: Callable[[Tensor], bool] = Tensor._is_zerotensor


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


is_legacy_batched = _C._functorch.is_legacy_batchedtensor


def is_transformed() -> bool:
    """Say whether torch.func, forward-mode AD or torch.jit.trace must see each operator."""
    return in_functorch() or forward_ad._current_level >= 0 or _in_jit_trace()  # type: ignore[no-any-return]


def are_batched(grads: Iterable[Any]) -> bool:
    """Say whether a backward runs under ``vmap``, or has ``is_grads_batched=True``."""
    return in_functorch() or any(g is not None and is_legacy_batched(g) for g in grads)


@contextlib.contextmanager
def outside_vmap() -> Iterator[None]:
    legacy = _C.DispatchKeySet(_C._parse_dispatch_key("VmapMode"))
    with pyfunctorch.temporarily_clear_interpreter_stack(), _C._ExcludeDispatchKeyGuard(legacy):
        yield


@contextlib.contextmanager
def untraced() -> Iterator[None]:
    with without_torch_function(), _disable_current_modes():
        yield


def run_untraced(function: Callable[..., Any], args: Any, kwargs: dict[str, Any]) -> Any:
    """Call a function out of sight of any dispatch mode. This is quick where there is none."""
    with _disable_current_modes() if is_intercepted() else contextlib.nullcontext():
        return function(*args, **kwargs)


def is_compile_wrapper(frame: FrameType) -> bool:
    """Say whether a frame is the one through which ``torch.compile`` calls a function."""
    return frame.f_code.co_name == "compile_wrapper"


def is_compiled(module: Any) -> bool:
    """Say whether ``torch.compile`` has wrapped a module, or its ``compile()`` was called."""
    return "_orig_mod" in module._modules or vars(module).get("_compiled_call_impl") is not None


def never_compiled(function: Function, is_recursive: bool = True) -> Function:
    """Keep ``torch.compile`` from a callback that runs in the middle of compiled code, and if
    `is_recursive` from all that it calls."""
    frames = _C._dynamo.eval_frame
    skip = frames._FrameAction.SKIP
    inner = skip if is_recursive else frames._FrameAction.DEFAULT
    frames.set_code_exec_strategy(function.__code__, frames._FrameExecStrategy(skip, inner))
    return function


def import_dynamo() -> None:
    """Any dispatch mode does so. It copies Tensor's methods, so none may be patched at the time."""
    importlib.import_module("torch._dynamo")


def has_compiled_code() -> bool:
    """Say False if ``torch.compile`` has compiled nothing in this process."""
    home = sys.modules.get("torch._dynamo.utils")
    return home is not None and bool(home.orig_code_map.values)


def is_intercepted() -> bool:
    """Say whether a dispatch mode, such as a FLOP counter, wants to see each operator."""
    return bool(_C._len_torch_dispatch_stack())


def is_active(mode: TorchDispatchMode) -> bool:
    return any(each is mode for each in _get_current_dispatch_mode_stack())


def is_faking() -> bool:
    """Say whether operators only work out shapes, as they do for a DTensor's first such call."""
    return _C._get_dispatch_mode(_C._TorchDispatchModeKey.FAKE) is not None


def is_watched() -> bool:
    """Say whether something around a call must see its operators or its saved tensors."""
    has_hooks = _C._autograd._top_saved_tensors_default_hooks(False) is not None
    return has_hooks or is_intercepted() or is_transformed() or torch.is_anomaly_enabled()


def compiles_to_cuda_graphs(module: Any) -> bool:
    """Say whether a module was compiled with a mode, such as reduce-overhead, that has graphs."""
    calls = (vars(module).get(name) for name in ("forward", "_compiled_call_impl"))
    configs: Any = (getattr(call, "get_compiler_config", dict)() or {} for call in calls)
    return any(config.get("triton.cudagraphs") for config in configs)


@contextlib.contextmanager
def uncompiled() -> Iterator[None]:
    """Run the Python of compiled code, whose own kernels would bypass a mode."""
    is_loaded = "torch._dynamo" in sys.modules  # Importing it takes seconds.
    stance = torch.compiler.set_stance("force_eager") if is_loaded else contextlib.nullcontext()
    with stance, warnings.catch_warnings():
        warnings.filterwarnings("ignore", "flex_attention called without")
        yield
