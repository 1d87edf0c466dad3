"""Every private torch call that the runtime's own modules make. Checked on torch 2.8 to 2.16."""

from __future__ import annotations

import contextlib
import functools
import itertools
import operator
import sys
from collections import OrderedDict
from collections.abc import (
    Callable,
    Hashable,
    Iterable,
    Iterator,
    Mapping,
    MutableMapping,
    Sequence,
)
from types import FrameType
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils import _pytree
from torch.utils.hooks import RemovableHandle

from ..errors import PACKAGE

_C: Any = torch._C
_engine: Any = vars(torch.autograd.Variable)["_execution_engine"]

bump_versions: Callable[[tuple[Tensor, ...]], None] = _C._increment_version
foreach_add: Any = torch._foreach_add_
foreach_copy: Any = torch._foreach_copy_
foreach_norm = torch._foreach_norm
foreach_zero = torch._foreach_zero_
version_of = operator.attrgetter("_version")
tensor_hooks_of = operator.attrgetter("_backward_hooks")
accumulation_hooks_of = operator.attrgetter("_post_accumulate_grad_hooks")

#: The attributes in which a module keeps its parameters, buffers and children.
CHILDREN = "_modules"
REGISTRIES = "_parameters", "_buffers", CHILDREN
#: The others that torch keeps on every module, or on a compiled one, for hooks and the like.
MODULE_BOOKKEEPING = {*vars(nn.Module()), "_compiled_call_impl"} - {"training", *REGISTRIES}
#: The method by which DataParallel makes a shallow copy of a module for another device.
REPLICATE = "_replicate_for_data_parallel"
#: GradScaler hands these to a fused optimizer as attributes.
FROM_THE_SCALER = "grad_scale", "found_inf"

#: -1 unless a backward pass is running on this thread.
backward_id: Callable[[], int] = _C._current_graph_task_id
running_node: Callable[[], Any] = _C._current_autograd_node
after_this_backward: Callable[[Callable[[], None]], None] = _engine.queue_callback
#: False under ``torch.autograd.grad`` and ``backward(inputs=...)``.
accumulates_everywhere: Callable[[], bool] = _engine.is_checkpoint_valid
backward_keeps_graph: Callable[[], bool] = _C._autograd._get_current_graph_task_keep_graph
will_run: Callable[[Any], bool] = _C._will_engine_execute_node
use_count: Callable[[Tensor], int] = Tensor._use_count  # type: ignore[attr-defined]
next_node_number: Callable[[], int] = _C._autograd._get_sequence_nr
#: Called with False, returns the innermost (pack, unpack) pair or None.
saved_tensor_hooks: Callable[[bool], Any] = _C._autograd._top_saved_tensors_default_hooks

# The runtime is right without these, only slower. A torch may lack any of them.
#: Views made inside this context are plain aliases, which take half as long to create.
untracked_views: Any = getattr(_C, "_AutoDispatchBelowADInplaceOrView", contextlib.nullcontext)
dict_version: Any = getattr(getattr(_C._dynamo, "guards", None), "dict_version", None)
_TensorGuards: Any = getattr(getattr(_C._dynamo, "guards", None), "TensorGuards", None)
addresses_equal: Any = getattr(_C, "_tensors_data_ptrs_at_indices_equal", None)

# CPU builds lack these two.
raw_stream: Callable[[int], int] = getattr(_C, "_cuda_getCurrentRawStream", None)  # type: ignore[assignment]
stream_is_capturing: Callable[[], bool] = getattr(_C, "_cuda_isCurrentStreamCapturing", None)  # type: ignore[assignment]

# Layers that are alike share one, which then stays in the processor's cache. It holds no tensor.
_layout_guards: dict[Any, Any] = {}
_own_hook_ids = itertools.count(-1000, -1000)
_profiler: Any = torch.autograd.profiler


#: Every replay calls these three, and a partial is quicker than a function.
is_profiling: Callable[[], bool] = functools.partial(
    getattr, _profiler, "_is_profiler_enabled", False
)
#: Counts every hook of any kind that was ever registered, to skip looking for new ones.
hooks_registered: Callable[[], int] = functools.partial(getattr, RemovableHandle, "next_id")
#: Returns the DDP module whose forward is running.
running_ddp: Callable[[], nn.parallel.DistributedDataParallel | None] = functools.partial(
    getattr, nn.parallel.DistributedDataParallel, "_active_ddp_module"
)


def demangle(name: str) -> str:
    return str(getattr(_C, "_demangle", str)(name))


_forward_ad_enabled = _C._is_fwd_grad_enabled


def in_function_forward() -> bool:
    """Say whether the forward of an autograd function, a reentrant checkpoint's say, is running."""
    return not (_forward_ad_enabled() or torch.is_inference_mode_enabled())


@contextlib.contextmanager
def uncounted_hooks() -> Iterator[None]:
    """Give the block's hooks ids of their own, so that `hooks_registered` does not move."""
    count, RemovableHandle.next_id = RemovableHandle.next_id, next(_own_hook_ids)
    try:
        yield
    finally:
        RemovableHandle.next_id = count


def set_hook_table(tensor: Tensor, table: OrderedDict[int, Any]) -> None:
    tensor._backward_hooks = table
    tensor.grad_fn._register_hook_dict(tensor)  # type: ignore[union-attr]


def tensor_hook_tables(tensor: Tensor) -> Iterator[Mapping[int, Any]]:
    return filter(None, (tensor._backward_hooks, tensor._post_accumulate_grad_hooks))


def hooks_on(tensor: Tensor) -> list[Any]:
    return [hook for table in tensor_hook_tables(tensor) for hook in table.values()]


@contextlib.contextmanager
def emptied(tables: Iterable[Any]) -> Iterator[None]:
    """Set the hooks in these tables aside."""
    with contextlib.ExitStack() as stack:
        for table in tables:
            stack.callback(table.update, dict(table))
            table.clear()
        yield


def step_hooks(optimizer: Any) -> list[Any]:
    """Return the hooks, other than ours, that run around an optimizer's step."""
    home: Any = sys.modules[torch.optim.Optimizer.__module__]
    tables = [optimizer._optimizer_step_pre_hooks, optimizer._optimizer_step_post_hooks]
    tables += home._global_optimizer_pre_hooks, home._global_optimizer_post_hooks
    hooks = [hook for table in tables for hook in list(table.values())]
    return [hook for hook in hooks if not str(getattr(hook, "__module__", "")).startswith(PACKAGE)]


def is_a_schedulers(step: Any) -> bool:
    """Say whether this is the function that a scheduler puts around its optimizer's ``step``."""
    return getattr(step, "__globals__", None) is vars(torch.optim.lr_scheduler)


def is_own_optimizer(value: Any) -> bool:
    """Say whether an object is an optimizer, and not a wrapper of one such as Accelerate's."""
    is_one = isinstance(value, torch.optim.Optimizer) and isinstance(value, Hashable)
    return is_one and "_optimizer_step_pre_hooks" in vars(value)


def optimizer_twin(optimizer: Any, group: dict[str, Any], state: dict[Tensor, Any]) -> Any:
    """Return a shallow copy with one group, of the parameters in `state`. Its step does not refuse
    to be captured."""
    twin = object.__new__(type(optimizer))
    vars(twin).update(vars(optimizer), state=state, param_groups=[{**group, "params": [*state]}])
    for name in ("_cuda_graph_capture_health_check", "_accelerator_graph_capture_health_check"):
        vars(twin)[name] = bool
    vars(twin).pop("step", None)
    return twin


def step_without_hooks(optimizer: Any) -> None:
    step = type(optimizer).step
    while getattr(step, "hooked", False) and hasattr(step, "__wrapped__"):
        step = step.__wrapped__
    step(optimizer)


def has_freed_its_buffers(node: Any) -> bool:
    """Say whether a backward has been through a node that had saved tensors for it."""
    for name in dir(node):
        if name.startswith("_saved_") or name == "saved_tensors":
            try:
                getattr(node, name)
            except RuntimeError:
                return True
    return False


def saves_tensors(node: Any) -> bool:
    """Say whether a backward without ``retain_graph`` leaves a node unfit for another."""
    if isinstance(node, torch.autograd.function.FunctionCtx):
        return bool(node._raw_saved_tensors)  # type: ignore[attr-defined]
    return _has_saved_tensors(node.__class__)


@functools.cache
def _has_saved_tensors(kind: type) -> bool:
    return any(name.startswith("_raw_saved_") for name in dir(kind))


def is_wanted(node: Any) -> bool:
    """Say whether the running backward has any use for a gradient that is sent to a node."""
    try:
        return node is not None and will_run(node)
    except RuntimeError:  # It is a leaf that ``torch.autograd.grad`` may have been asked about.
        return True


def is_accumulator(node: Any) -> bool:
    return bool(node.name() == "torch::autograd::AccumulateGrad")


def is_builtin_node(node: Any) -> bool:
    """Say whether a node is one of torch's own derivatives, and not a custom function's."""
    return hasattr(_C._functions, type(node).__name__)


def function_home(node: Any) -> str | None:
    """Return the module that defines a node's ``autograd.Function``, if it has one."""
    function = getattr(type(node), "_forward_cls", None)
    return None if function is None else str(function.__module__)


def is_flattened_by_fsdp(module: nn.Module) -> bool:
    """Say whether a module is, or lies in, a unit of ``FullyShardedDataParallel``."""
    values = module, *module._parameters.values(), *vars(module).values()
    owners = (base_of(value) if isinstance(value, Tensor) else value for value in values)
    marks = (getattr(o, "__dict__", {}) for o in owners if isinstance(o, (Tensor, nn.Module)))
    return any(own.get("_fsdp_flattened") or own.get("_is_flat_param") for own in marks)


def node_number(node: Any) -> int:
    return int(node._sequence_nr())


def direct_apply(function: type[torch.autograd.Function]) -> Callable[..., Any]:
    """Return ``apply`` without the Python wrapper that inspects every argument for functorch."""
    return super(torch.autograd.Function, function).apply  # type: ignore[misc,no-any-return]


def direct_node_type(function: type[torch.autograd.Function]) -> type:
    """Return the class of a function's nodes, made to call its backward without looking for it."""
    node: Any = function._backward_cls  # type: ignore[attr-defined]
    node.apply = function.backward
    return node  # type: ignore[no-any-return]


def is_managed_by_fsdp(module: nn.Module) -> bool:
    return bool(vars(module).get("_is_fsdp_managed_module"))


def checkpoint_frame(pack_hook: Any) -> tuple[Any, bool] | None:
    """Return the record of torch's non-reentrant checkpoint that installed a pack hook, and
    whether it is recomputing. None for anyone else's hook."""
    hook = getattr(pack_hook, "__wrapped__", pack_hook)
    if getattr(hook, "__module__", None) != "torch.utils.checkpoint":
        return None
    cells = dict(zip(hook.__code__.co_freevars, hook.__closure__, strict=True))
    if "frame" in cells:
        return cells["frame"].cell_contents, False
    return cells["target_frame_ref"].cell_contents(), True


@contextlib.contextmanager
def without_saved_tensor_hooks() -> Iterator[list[Any]]:
    """Yield the pack hooks that it has taken off, the innermost first."""
    with contextlib.ExitStack() as stack:
        taken = []
        while (hooks := saved_tensor_hooks(True)) is not None:
            _C._autograd._pop_saved_tensors_default_hooks()
            stack.callback(_C._autograd._push_saved_tensors_default_hooks, *hooks)
            taken.append(hooks[0])
        yield taken


def reference_count(tensor: Tensor) -> int:
    """Count what holds a tensor's memory. It falls when autograd frees a saved alias."""
    return int(storage_users(tensor) + tensor._use_count() + base_of(tensor)._use_count())  # type: ignore[attr-defined]


def storage_users(tensor: Tensor) -> int:
    """Count the tensors that have this one's storage."""
    return int(_C._storage_Use_Count(tensor.untyped_storage()._cdata)) - 1  # Less its wrapper.


def base_of(tensor: Tensor) -> Tensor:
    """Return the tensor that this one is a view of, or else itself."""
    return tensor if tensor._base is None else tensor._base


def layout_check(tensors: Sequence[Tensor]) -> Callable[[], bool]:
    """Return a quick function that says True only if these distinct tensors still have their
    dtypes, shapes, strides and `requires_grad`. It may also say False under another autocast."""
    if _TensorGuards is None:
        return bool
    key = tuple((t.dtype, t.shape, t.stride(), t.requires_grad) for t in tensors)
    if (guards := _layout_guards.get(key)) is None or not guards.check(*tensors):
        guards = _TensorGuards(*tensors, dynamic_dims_sizes=None, dynamic_dims_strides=None)
        _layout_guards[key] = guards
    return functools.partial(guards.check, *tensors)


def swap_contents(first: Tensor, second: Tensor) -> None:
    """Exchange data and autograd state. Identity, class and Python attributes stay."""
    _C._swap_tensor_impl(first, second)


def reattach_hooks(tensor: Tensor) -> None:
    """Connect hook tables that were created while the tensor had other contents."""
    tensor._backward_hooks = tensor._backward_hooks
    if tensor._post_accumulate_grad_hooks is not None:
        tensor._post_accumulate_grad_hooks = tensor._post_accumulate_grad_hooks


def registries(module: nn.Module) -> tuple[MutableMapping[str, Any], ...]:
    """Return the tables of a module's own parameters, buffers and children."""
    return module._parameters, module._buffers, module._modules


def hook_tables(module: nn.Module) -> Iterator[MutableMapping[int, Any]]:
    yield module._forward_pre_hooks
    yield module._forward_hooks
    yield module._backward_pre_hooks
    yield module._backward_hooks


def is_a_hooks(frame: FrameType) -> bool:
    """Say whether this is a module's call, and has come to one of its hooks by now."""
    return frame.f_globals is vars(nn.modules.module) and "hook" in frame.f_locals


def hooks_lifted(module: nn.Module) -> contextlib.AbstractContextManager[None]:
    """Set a module's own hooks aside. They run outside its forward, so around every replay."""
    return emptied(hook_tables(module))


def reparametrizing_hooks(module: nn.Module) -> list[str]:
    """Return, for each of a module's own hooks from ``torch.nn.utils``, the weight that it sets."""
    hooks = module._forward_pre_hooks.values()
    own = (vars(hook) for hook in hooks if type(hook).__module__.startswith("torch.nn.utils."))
    return [each.get("name") or each["_tensor_name"] for each in own]


def global_hook_tables() -> tuple[MutableMapping[int, Any], ...]:
    home = nn.modules.module
    forward = home._global_forward_pre_hooks, home._global_forward_hooks
    return *forward, home._global_backward_pre_hooks, home._global_backward_hooks


def split_registered(value: Any) -> tuple[Any, list[Any]] | None:
    """Take apart one level of a container that torch knows, such as a named tuple.

    ``tree_flatten`` would leave its tensors in a reference cycle, and so keep them alive.
    """
    if (node := _pytree.SUPPORTED_NODES.get(_pytree._get_node_type(value))) is None:
        return None
    children, context = node.flatten_fn(value)
    return (node.type, context, len(children)), children


def join_registered(kind: Any, children: list[Any]) -> Any:
    return _pytree.SUPPORTED_NODES[kind[0]].unflatten_fn(children, kind[1])


def begin_allocating_to_pool(device: int, pool: Any) -> None:
    _C._cuda_beginAllocateCurrentStreamToPool(device, pool)


def end_allocating_to_pool(device: int, pool: Any) -> None:
    _C._cuda_endAllocateToPool(device, pool)


def release_pool(device: int, pool: Any) -> None:
    _C._cuda_releasePool(device, pool)


def launcher(graph: torch.cuda.CUDAGraph) -> Callable[[], None]:
    """Return ``replay`` without its Python wrapper, except while that has hooks to run."""
    launch: Callable[[], None] = super(torch.cuda.CUDAGraph, graph).replay
    starts = getattr(torch.cuda.graphs, "_global_replay_start_hooks", None)
    ends = getattr(torch.cuda.graphs, "_global_replay_end_hooks", None)
    return launch if starts is None else lambda: graph.replay() if starts or ends else launch()


#: Returns the tables of a module's children and of its parameters, given its ``__dict__``.
parts_of = operator.itemgetter(CHILDREN, "_parameters")
