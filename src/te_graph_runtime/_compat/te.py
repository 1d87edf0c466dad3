"""The one place that imports Transformer Engine (2.14 to 2.21), with stand-ins for its absence.

Importing TE takes seconds, so only `load` does. Until then, or until the program imports TE itself,
each of TE's names is a `_Late`, which acts as its stand-in. The first to be used afterwards binds
them all: every module of this package then has TE's own object in the place of the `_Late`.
"""

from __future__ import annotations

import contextlib
import functools
import importlib
import importlib.util
import sys
import warnings
from collections.abc import Callable, Iterator
from types import ModuleType
from typing import Any

import torch
from torch import nn
from torch.torch_version import TorchVersion

from ..errors import PACKAGE, user_stacklevel

AMAX_HISTORY = "amax_history"
INSTALL = "pip install --no-build-isolation 'transformer-engine[pytorch]'"
NEWEST_TESTED = "2.21.0"
_TOP, _PYTORCH = "transformer_engine", "transformer_engine.pytorch"

_imported = sys.modules.get
#: The `_PYTORCH` module that the names were last looked up in, and whether it had them all.
_examined: ModuleType | None = None
_is_bound = False
_error: str | None = None
_late_names: list[_Late] = []


class _Late(type):
    """One of TE's names, until it is bound. It is a class so that annotations can hold it."""

    _home: tuple[str, bool]
    _stand_in: Any
    _real: Any

    def _now(cls) -> Any:
        return cls._real if is_loaded() else cls._stand_in

    def __call__(cls, /, *args: Any, **kwargs: Any) -> Any:
        return cls._now()(*args, **kwargs)

    def __getattr__(cls, name: str) -> Any:
        return getattr(cls._now(), name)

    def __setattr__(cls, name: str, value: Any) -> None:
        setattr(cls._now(), name, value)

    def __instancecheck__(cls, value: Any) -> bool:
        return isinstance(value, cls._now())

    def __subclasscheck__(cls, kind: type) -> bool:
        return issubclass(kind, cls._now())


class _Absent:
    """Takes the place of a class that is not installed: nothing is an instance of it."""


class _NoQuantization:
    """Takes the place of ``FP8GlobalStateManager``."""

    is_fp8_enabled = is_first_fp8_module = staticmethod(bool)
    skip_fp8_weight_update_tensor = None
    # The generated code reaches these only with TE. The generator refuses any that is not listed.
    add_fp8_tensors_to_global_buffer: Any
    get_fp8_group: Any
    get_fp8_recipe: Any


def _take(module: str, name: str, otherwise: Any = _Absent, optional: bool = False) -> Any:
    """Return a name of TE. An `optional` one is missing from some supported releases."""
    _late_names.append(_Late(name, (), {"_home": (module, optional), "_stand_in": otherwise}))
    return _late_names[-1]


def _no_autocast(**_: Any) -> contextlib.AbstractContextManager[None]:
    return contextlib.nullcontext()


Recipe = _take("common.recipe", "Recipe")
DelayedScaling = _take("common.recipe", "DelayedScaling")
dist_group_type = _take("pytorch.constants", "dist_group_type")
autocast = _take("pytorch.quantization", "autocast", _no_autocast)
FP8GlobalStateManager = _take("pytorch.quantization", "FP8GlobalStateManager", _NoQuantization)
get_default_fp8_recipe = _take("pytorch.quantization", "get_default_fp8_recipe")
get_all_rng_states = _take("pytorch.distributed", "get_all_rng_states", dict)
graph_safe_rng_available = _take("pytorch.distributed", "graph_safe_rng_available", lambda: True)
stashes_scales = _take("pytorch.distributed", "is_fp8_activation_recompute_enabled")
restores_scales = _take("pytorch.distributed", "in_fp8_activation_recompute_phase")
TransformerEngineBaseModule = _take("pytorch.module.base", "TransformerEngineBaseModule")
BasicOperation = _take("pytorch.ops.op", "BasicOperation")
Sequential = _take("pytorch.ops", "Sequential")
OperationFuser = _take("pytorch.ops.fuser", "OperationFuser")
DotProductAttention = _take("pytorch.attention.dot_product_attention", "DotProductAttention")
LinearAttentionBase = _take(
    "pytorch.attention.linear_attention.base", "LinearAttentionBase", optional=True
)

MODULE_TYPES = (TransformerEngineBaseModule, BasicOperation, Sequential, LinearAttentionBase)

_flag: list[bool] = []

_is_graph_capturing = _take("pytorch.graph", "is_graph_capturing", _flag.__len__)
set_capture_start = _take("pytorch.graph", "set_capture_start", lambda: _flag.append(True))
set_capture_end = _take("pytorch.graph", "set_capture_end", _flag.clear)


def is_capturing() -> bool:
    """Say whether a capture of ours or of TE's is under way, warm-up included.

    TE's modules read TE's flag to skip amax updates and to choose an attention backend.
    """
    if _is_bound or _imported(_PYTORCH) is not _examined:
        return _is_graph_capturing()  # type: ignore[no-any-return]
    return True if _flag else False  # Every replay comes here, and bool() is slower.


def is_loaded() -> bool:
    """Say whether TE has been imported, by whomever, and works. This imports nothing."""
    if not _is_bound and (package := _imported(_PYTORCH)) is not _examined:
        _bind(package)
    return _is_bound


def load() -> None:
    """Import TE if it is installed. That may draw random numbers, as JAX's import does."""
    global _error
    try:
        if _error is None and (_imported(_TOP) or importlib.util.find_spec(_TOP)):
            importlib.import_module(_PYTORCH)  # The top-level package swallows this one's errors.
    except Exception as error:  # TE raises OSError, RuntimeError and AssertionError too.
        _error = f"{type(error).__name__}: {error}"


def load_error() -> str | None:
    """Return why TE does not work, if it is installed and something has tried it."""
    return None if is_loaded() else _error


def _bind(package: ModuleType | None) -> None:
    global _error, _examined, _is_bound
    if package is None or getattr(getattr(package, "__spec__", None), "_initializing", False):
        return
    try:
        for late in _late_names:
            type.__setattr__(late, "_real", _find(late))
    except Exception as error:  # It is a release that we do not support.
        _error, _examined = f"{type(error).__name__}: {error}", package
        return
    for name, module in sys.modules.copy().items():
        if name.partition(".")[0] == PACKAGE and module is not None:
            variables = vars(module)
            variables |= {k: v._real for k, v in variables.copy().items() if type(v) is _Late}
    _is_bound = True
    if _flag:  # TE was imported in the middle of a capture of ours.
        _flag.clear()
        set_capture_start()


def _find(late: _Late) -> Any:
    module, optional = late._home
    try:
        return getattr(importlib.import_module(f"{_TOP}.{module}"), late.__name__)
    except ModuleNotFoundError:
        if optional:
            return late._stand_in
        raise


def version() -> str | None:
    return getattr(_imported(_TOP), "__version__", None) if is_loaded() else None


@functools.cache
def warn_if_untested(installed: str | None) -> None:
    """Warn, once, about a TE that is newer than any that this library was tested with."""
    if installed and TorchVersion(installed.partition("+")[0]) > NEWEST_TESTED:
        warnings.warn(
            f"Transformer Engine {installed} is newer than {NEWEST_TESTED}, the newest that"
            " te-graph-runtime was tested with. Upgrade te-graph-runtime, or capture with"
            " audit=True to check replays against eager calls.",
            stacklevel=user_stacklevel(),
        )


def recipes() -> list[str]:
    """Return the names of the recipes that this TE has on this GPU."""
    checks = {
        "DelayedScaling": "is_fp8_available",
        "Float8CurrentScaling": "is_fp8_available",
        "Float8BlockScaling": "is_fp8_block_scaling_available",
        "MXFP8BlockScaling": "is_mxfp8_available",
        "NVFP4BlockScaling": "is_nvfp4_available",
    }
    manager = FP8GlobalStateManager
    return [name for name, check in checks.items() if is_loaded() and getattr(manager, check)()[0]]


def _state() -> Any:
    # TE 2.14 keeps the state on the class itself.
    return getattr(FP8GlobalStateManager, "quantization_state", FP8GlobalStateManager)


def weight_flag() -> torch.Tensor | None:
    """Return the tensor from which captured modules read whether to reuse cached FP8 weights."""
    return _state().skip_fp8_weight_update_tensor  # type: ignore[no-any-return]


def set_weight_flag(skip: bool) -> None:
    if (flag := weight_flag()) is None:
        flag = _state().skip_fp8_weight_update_tensor = torch.empty(1, device="cuda")
    flag.fill_(skip)


@contextlib.contextmanager
def private_weight_flag() -> Iterator[None]:
    """Keep one capture's flag from every other: a module that finds one caches its weights."""
    outer, _state().skip_fp8_weight_update_tensor = weight_flag(), None
    try:
        yield
    finally:
        _state().skip_fp8_weight_update_tensor = outer


def wgrad_hooks(module: nn.Module) -> list[Callable[[], None]]:
    """Return the live list of hooks that follow a module's delayed weight gradient."""
    return vars(module).get("wgrad_accumulation_and_reduce_hooks", [])  # type: ignore[no-any-return]


def wgrad_queue(module: nn.Module) -> Any:
    """Return the queue in which a module parks the inputs of its delayed wgrad, if any."""
    return getattr(vars(module).get("wgrad_store"), "context", None)


def own_delayed_recipe(module: nn.Module) -> Any:
    """Return the ``DelayedScaling`` under which a module last ran, if it did."""
    attributes = vars(module)
    recipe = attributes["fp8_meta"]["recipe"] if attributes.get("fp8") else None
    return recipe if isinstance(recipe, DelayedScaling) else None


def register_own_scales(module: nn.Module) -> None:
    """Have TE update the delayed scales that attention keeps under another kind of recipe."""
    manager, meta = FP8GlobalStateManager, vars(module)["fp8_meta"]
    recipe, meta["fp8_group"] = meta["recipe"], manager.get_fp8_group()
    key = manager.get_unique_autocast_key(recipe, meta["fp8_group"])
    _state().autocast_arguments[key] = recipe, meta["fp8_group"]
    manager.add_fp8_tensors_to_global_buffer(meta)


@contextlib.contextmanager
def as_if_capturing() -> Iterator[None]:
    """Keep the modules that run from updating global scales or using up the turn to do so."""
    with contextlib.ExitStack() as stack:
        if is_loaded():
            is_old = _state() is FP8GlobalStateManager
            name = "IS_FIRST_FP8_MODULE" if is_old else "is_first_fp8_module"
            stack.callback(setattr, _state(), name, getattr(_state(), name))
        stack.callback(set_capture_end)
        set_capture_start()
        yield


@contextlib.contextmanager
def recompute_stash_kept() -> Iterator[None]:
    """Drop the scales that TE's checkpoint sets aside in forwards that no backward follows."""

    def stashes() -> list[Any]:
        return getattr(_state(), "fp8_tensors_recompute_buffer", [])

    lengths = dict(enumerate(map(len, stashes())))
    try:
        yield
    finally:
        for index, stash in enumerate(stashes()):
            while len(stash) > lengths.get(index, 0):
                stash.pop()


def scaling_tables(module: nn.Module) -> Iterator[tuple[Any, str]]:
    """Yield each (table, key) on the way to a module's delayed-scaling tensors."""
    metas = [vars(module).get("fp8_meta"), *(vars(module).get("_fp8_metas") or {}).values()]
    for meta in filter(None, metas):
        for key in ("scaling_fwd", "scaling_bwd"):
            if getattr(meta.get(key), AMAX_HISTORY, None) is not None:
                if meta is not metas[0]:
                    yield vars(module), "_fp8_metas"
                yield meta, key
                # A CustomRecipe's state has the delayed scaling, if any, inside it.
                yield vars(vars(meta[key]).get("_ds_state", meta[key])), AMAX_HISTORY


def global_scale_tables() -> list[dict[str, list[torch.Tensor]]]:
    """Return the tables of the tensors that TE updates after a forward or a backward."""
    names = "global_amax_buffer", "global_amax_history_buffer", "global_scale_buffer"
    return [getattr(_state(), name) for name in names] if is_loaded() else []


def weight_cache(module: nn.Module) -> dict[str, Any]:
    """Return the live table of the quantized weights that a module reuses across microbatches."""
    return vars(module).get("_fp8_workspaces", {})  # type: ignore[no-any-return]


def quantizer_tensors(module: nn.Module) -> list[torch.Tensor]:
    """Return the scratch tensors of a module's quantizers, which go when its recipe changes."""
    tables = (vars(module).get(name) or {} for name in ("quantizers", "_quantizers"))
    quantizers = (each for table in tables for group in table.values() for each in group or ())
    values = (value for each in quantizers for value in getattr(each, "__dict__", {}).values())
    return [value for value in values if isinstance(value, torch.Tensor)]


def is_own(module: nn.Module) -> bool:
    """Say whether a module's forward is TE's."""
    return str(getattr(type(module).forward, "__module__", "")).startswith("transformer_engine.")


def fused_weights(module: nn.Module) -> list[torch.Tensor]:
    """Return the weights whose gradients a module itself writes to their ``main_grad``."""
    is_fused = vars(module).get("fuse_wgrad_accumulation")
    return [p for p in module.parameters(False) if is_fused and p.dim() > 1 and p.requires_grad]
