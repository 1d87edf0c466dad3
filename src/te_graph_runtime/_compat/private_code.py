"""The modules and compiled functions of torch that a trace of Python need not look into."""

from __future__ import annotations

import functools
import re
from collections.abc import Iterator
from types import CodeType
from typing import Any

import torch
from torch import nn
from torch.utils.checkpoint import checkpoint_sequential

_C: Any = torch._C


def _in_torch(names: str) -> list[str]:
    return [f"torch.{name}" for name in names.split()]


#: They compute from their arguments, or keep state that changes no result.
KNOWN = _in_torch(
    """
    _C _VF _classes _custom_op _decomp _guards _higher_order_ops _inductor _jit_internal _library
    _linalg_utils _logging _lowrank _native _ops _prims _prims_common _refs _sources _subclasses
    _tensor _utils _utils_internal _vmap_internals accelerator amp.autocast_mode autograd compiler
    cpu cuda fft functional fx.experimental fx._symbolic_trace jit library linalg masked
    nested nn._reduction nn.attention nn.functional nn.grad nn.init nn.modules.utils nn.parallel
    nn.parameter nn.utils.clip_grad onnx overrides profiler signal sparse special storage
    torch_version types utils._device utils._foreach_utils utils._pytree utils._cxx_pytree
    utils._python_dispatch utils._stats utils._mode_utils utils._traceback utils.hooks
    utils.dlpack utils._ordered_set utils._config_module utils._sympy

    distributed._composable_state distributed._functional_collectives distributed._local_tensor
    distributed._mesh_layout distributed._pycute distributed.c10d_logger distributed.device_mesh
    distributed.distributed_c10d distributed.fsdp._fully_shard distributed.nn distributed.tensor
    distributed.utils
    """
)
#: They call a function that they are given, with the arguments that they are given.
FORWARDING = _in_torch(
    """
    _compile _dynamo _functorch autograd.function autograd.graph utils._contextlib utils.checkpoint
    distributed.algorithms._checkpoint nn.parallel.distributed
    """
)
#: The transforms of ``torch.func``, which also take their arguments apart.
TRANSFORMS = "torch._functorch."
#: The parts of those that do more.
TRACED = _in_torch("cuda.memory cuda.random accelerator.memory")
SETUP = _in_torch("nn.modules.lazy")

#: The methods of ``nn.Module`` whose work a trace knows.
MODULE_CALL = nn.Module.__call__.__code__
MODULE_STORE = nn.Module.__setattr__.__code__
#: These go by name, since torch.compile wraps them as soon as it has run.
MODULE_MAKERS = "__init__", "__setstate__"


def _with_inner(code: CodeType) -> set[CodeType]:
    return {code}.union(*(_with_inner(c) for c in code.co_consts if isinstance(c, CodeType)))


#: Forwarding code that first looks into what it is given.
READING_CODE = _with_inner(checkpoint_sequential.__code__)
#: These only find what a trace has followed by then.
MODULE_LOOKUPS = ("__getattr__", "_call_impl")
#: These go through a module's tree.
MODULE_WALKS = frozenset(
    """
    _named_members buffers children modules named_buffers named_children named_modules
    named_parameters parameters
    """.split()
)
_PLUMBING = """
    __delattr__ __getattr__ __init__ __setattr__ __setstate__ _call_impl _get_backward_hooks
    _get_backward_pre_hooks _maybe_warn_non_full_backward_hook _slow_forward _wrapped_call_impl
    inner remove_from
""".split()
#: The attribute in which ``Module.compile()`` leaves the call.
COMPILED_CALL = "_compiled_call_impl"
#: The attribute in which a function from ``torch.compile`` has the original.
COMPILED_FROM = "_torchdynamo_orig_callable"
#: What a communication hook returns. Under NCCL, its callbacks run at once.
FUTURE: type = _C.Future
#: Through this, ranks talk on the host.
STORE: Any = getattr(torch.distributed, "Store", ())
#: The attribute that counts a tensor's changes in place.
VERSION = "_version"
#: Attributes of DDP that change as it runs, and that a step guards with the rest of its state.
DDP_BOOKKEEPING = "require_forward_param_sync", "require_backward_grad_sync"

#: The homes of operators, and of the methods of tensors, streams, nodes and process groups.
_OPERATOR_HOMES = re.compile(
    r"torch\._C\.(_nn|_linalg|_special|_fft|_sparse|_nested|_distributed_c10d|_functorch|_autograd"
    r"|_profiler|_nvtx|_dynamo|_functions)\b|torch\.distributed\."
    r"|.*\b(_VariableFunctionsClass|TensorBase|_TensorMeta|Tensor|\w+Tensor|_FunctionBase|Size|dtype"
    r"|device|finfo|iinfo|StorageBase|\w*Stream\w*|\w*Event\w*|DisableTorchFunction\w*"
    r"|_DisableTorchDispatch|_InferenceMode|_AutoDispatch\w+|DispatchKeySet)\b"
    r"|torch\._C\.(_has_torch_function\w*|_log_api_usage_once|_infer_size|_fft|_increment_version)$"
    r"|torch\.autograd\.function\.\w+\.apply$"
)
_GETTER = re.compile(r"_?(cuda_)?(get|is|are|has|len|can|current|cudnn)")
#: Getters whose answer a call's key or the capture itself settles.
_SETTLED = re.compile(
    "(?i)autocast|stream|captur|tracing|functorch|dispatch|torch_function|graph_task|autograd"
    "|fwd_grad|anomaly|multithreading|device$|storage"
)
#: Setters that a context manager undoes, which the switches then show.
_SETTER = re.compile(
    r"_?set_.*(grad_enabled|autocast|sdp|tf32|precision|cudnn_(enabled|benchmark|deterministic)"
    r"|deterministic_algorithms|default_dtype|accumulation)|clear_autocast_cache|autocast_..crement"
)
#: These only look at a generator, or move it to where it has been.
GENERATOR_METHODS = frozenset(
    """
    Generator clone_state get_offset get_state graphsafe_get_state graphsafe_set_state initial_seed
    set_state
    """.split()
)


@functools.cache
def kind_of_function(full_name: str) -> str | None:
    """Sort a compiled function of torch as "operator", "settled", "getter", "setter" or None."""
    name = full_name.rpartition(".")[2]
    if _OPERATOR_HOMES.match(full_name):
        return "operator"
    if _SETTER.match(name):
        return "setter"
    if _GETTER.match(name):
        return "settled" if _SETTLED.search(name) else "getter"
    return None


def is_plumbing(code: CodeType, module: str | None) -> bool:
    """Say whether a function is the way of ``nn.Module`` to an attribute or to its forward."""
    return module == nn.Module.__module__ and (
        code.co_name in _PLUMBING or code.co_name in MODULE_WALKS
    )


def is_setup(code: CodeType, module: str | None) -> bool:
    """Say whether a function imports a module, or has ``torch.compile`` compile."""
    return code.co_name == "_find_and_load_unlocked" or (
        module == "torch._dynamo.convert_frame" and code.co_name == "_compile"
    )


def author_of(code: CodeType) -> str | None:
    """Return the module of torch that has generated a function which belongs to no module."""
    file = code.co_filename.partition(".py:codegen")
    return "torch._functorch" if file[1] and "_functorch" in file[0] else None


def is_compiled(code: CodeType) -> bool:
    """Say whether ``torch.compile`` has written this code, to call a graph that it compiled."""
    return any(name.startswith(("__compiled_fn", "__resume_at")) for name in code.co_names)


def guarded_expressions(code: CodeType) -> tuple[list[str], dict[str, Any]]:
    """Return all that ``torch.compile`` checks before it runs this code of its own, as expressions
    of the globals ``G`` and the locals ``L``, and the other names in them."""
    from torch._dynamo import eval_frame, guards, utils

    entries = eval_frame._debug_get_cache_entry_list(utils.orig_code_map[code])
    (entry,) = (each for each in entries if each.code is code)
    return list(_sources(entry.guard_manager.root)), dict(guards._get_closure_vars())


def _sources(manager: Any) -> Iterator[str]:
    children = list(manager.get_child_managers())
    for pair in getattr(manager, "get_key_value_managers", dict)().values():
        children += filter(None, pair)
    kinds = {type(guard).__name__ for guard in manager.get_leaf_guards()}
    if kinds & {"LENGTH_CHECK", "DICT_LENGTH"} or hasattr(manager, "get_key_value_managers"):
        yield f"len({manager.get_source()})"
    if kinds & {"DICT_CONTAINS", "SET_CONTAINS", "DICT_VERSION", "MAPPING_KEYS_MATCH"}:
        for guard in manager.get_leaf_guards():
            yield from (part.partition("#")[0] for part in guard.verbose_code_parts())
    if "NO_HASATTR" in kinds:
        parts = (p for guard in manager.get_leaf_guards() for p in guard.verbose_code_parts())
        yield from (part.partition("#")[0] for part in parts if "hasattr" in part)
    if "EQUALS_MATCH" in kinds:
        yield f"{manager.get_source()} == 0"
    elif not children:
        yield manager.get_source()
    for child in children:
        yield from _sources(child)
