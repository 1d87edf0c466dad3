"""The options of all entry points: which values they take, and those that a capture acts on."""

from __future__ import annotations

import difflib
import inspect
import math
import numbers
import os
import reprlib
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field, fields
from typing import Any, NamedTuple

import torch

from .._compat import te
from .fallbacks import Policy

AUDIT_VARIABLE = "TE_GRAPH_RUNTIME_AUDIT"
#: The options that need TE when they are in use.
QUANTIZATION = (
    *("enabled", "calibrating", "recipe", "amax_reduction_group", "cache_quantized_params"),
    *("fp8_enabled", "fp8_calibrating", "fp8_recipe", "fp8_group", "fp8_weight_caching"),
)
_ON, _OFF = ("1", "true", "yes", "on"), ("", "0", "false", "no", "off")


@dataclass(frozen=True)
class Options:
    """Arguments of ``make_graphed_callables``, checked, with deprecated names resolved."""

    caches_weights: bool = False
    calibrating: bool = False
    reuses_buffers: bool = False
    retains_graph: bool = False
    on_fallback: str | None = None
    capture_error_mode: str = "thread_local"
    capture_stream: torch.cuda.Stream | None = None
    clone_outputs: bool = False
    direct_param_grads: bool = False
    keep_graph: bool = False
    audit: bool | None = None
    branches: int | str | None = None
    audits: bool = field(init=False)
    policy: Policy = field(init=False)

    def __post_init__(self) -> None:
        for name in (each.name for each in fields(self) if each.init and each.type == "bool"):
            object.__setattr__(self, name, bool(getattr(self, name)))  # 0, None or NumPy's.
        object.__setattr__(self, "policy", Policy.chosen(self.on_fallback))
        object.__setattr__(self, "audits", is_audited(self.audit))


def is_audited(argument: bool | None, by_default: bool = False) -> bool:
    """Return what the argument says or, without one, the environment."""
    if argument is not None:
        return bool(argument)
    value = os.environ.get(AUDIT_VARIABLE, "")
    if value.strip().lower() not in _ON + _OFF:
        raise ValueError(f"{AUDIT_VARIABLE} must be 1 or 0, not {value!r}.")
    return value.strip().lower() in _ON if value.strip() else by_default


def check(given: Mapping[str, Any]) -> None:
    """Refuse a bad value of any option among these, or of a variable that stands in for one.

    Samples, `_order` and `capture_time_hooks` must fit the modules, and are checked against those.
    """
    Policy.chosen(given.get("on_fallback"))
    for name, value in given.items():
        for rule in _RULES.get(name, ()):
            if not rule.accepts(_unwrapped(value)):
                raise rule.error(f"{name} must be {rule.wanted}, not {reprlib.repr(value)}.")
    is_audited(given.get("audit"))


def check_names(given: Collection[str], known: Collection[str], entry: str, advice: str) -> None:
    """Refuse a keyword that is not `known`. `advice` is for an option of another entry point."""
    for name in (name for name in given if name not in known):
        if name in _RULES or name in _CHECKED_ELSEWHERE:
            fix = advice
        elif alike := difflib.get_close_matches(name, known, n=1, cutoff=0.5):
            fix = f"did you mean `{alike[0]}`?"
        else:
            fix = f"it takes {', '.join(sorted(known))}."
        raise TypeError(f"`{name}` is no option of {entry}: {fix}")


class _Rule(NamedTuple):
    error: type[Exception]
    wanted: str
    accepts: Callable[[Any], object]


def _unwrapped(value: Any) -> Any:
    """Return a scalar of NumPy or torch as Python's."""
    return value.item() if getattr(value, "shape", None) == () else value


def _is_flag(value: Any) -> bool:
    return value is None or (isinstance(value, numbers.Real) and value in (0, 1))


def _is_whole(value: Any) -> bool:
    return isinstance(value, numbers.Integral) and not isinstance(value, bool)


def _are_flags(value: Any) -> bool:
    items = value if isinstance(value, (tuple, list)) else [value]
    return all(_is_flag(_unwrapped(item)) for item in items)


def _are_sizes(value: Any) -> bool:
    items = value if isinstance(value, Collection) else [value]
    return value is None or all(_is_whole(_unwrapped(item)) for item in items)


def _is_pool(value: Any) -> bool:
    return value is None or (isinstance(value, tuple) and [*map(type, value)] == [int, int])


def _is_hook(value: Any) -> bool:
    try:
        inspect.signature(value, follow_wrapped=False).bind()
    except TypeError:
        return value is None
    except ValueError:  # Some built-in functions have no signature.
        pass
    return True


def _for_te(wanted: str, accepts: Callable[[Any], bool]) -> _Rule:
    """Without TE only plain data is refused. For an object, the error is that TE is missing."""

    def accepts_for_now(value: Any) -> bool:
        if value is None or value is False:
            return True
        is_data = isinstance(value, (type, numbers.Number, Collection))
        return accepts(value) or not (is_data or te.is_loaded())

    return _Rule(TypeError, wanted, accepts_for_now)


_FLAG = _Rule(TypeError, "True or False", _is_flag)
_FLAGS = _Rule(TypeError, "True or False, or a tuple with one for each module", _are_flags)
_HOOK = _Rule(TypeError, "a function that takes no arguments, or None", _is_hook)
_RECIPE = _for_te("one of TE's recipes, as in DelayedScaling()", lambda v: isinstance(v, te.Recipe))
_GROUP = _for_te("a process group, as in dist.group.WORLD", lambda v: hasattr(v, "rank"))
_CHECKED_ELSEWHERE = ("on_fallback", "capture_time_hooks", "_order")

#: By the name of an option, the rules that its value must pass in turn.
_RULES: dict[str, Sequence[_Rule]] = {
    **dict.fromkeys(("allow_unused_input", "retain_graph_in_backward", "keep_graph"), (_FLAG,)),
    **dict.fromkeys(("clone_outputs", "_reuse_graph_input_output_buffers"), (_FLAG,)),
    **dict.fromkeys(("clone_param_grads_on_return", "_clone_param_grads_on_return"), (_FLAG,)),
    **dict.fromkeys(("calibrating", "fp8_calibrating", "direct_param_grads"), (_FLAG,)),
    **dict.fromkeys(("cache_quantized_params", "fp8_weight_caching"), (_FLAG,)),
    **dict.fromkeys(("enabled", "fp8_enabled"), (_FLAGS,)),
    **dict.fromkeys(("recipe", "fp8_recipe"), (_RECIPE,)),
    **dict.fromkeys(("amax_reduction_group", "fp8_group"), (_GROUP,)),
    **dict.fromkeys(("pre_warmup_hook", "post_warmup_hook"), (_HOOK,)),
    "audit": [_Rule(TypeError, "True, False or None", lambda v: v is None or isinstance(v, bool))],
    "num_warmup_iters": [
        _Rule(TypeError, "an integer, such as 3", _is_whole),
        _Rule(ValueError, "0 or more", lambda v: v >= 0),
    ],
    "_num_layers_per_chunk": [_Rule(TypeError, "an integer or a list of integers", _are_sizes)],
    "pool": [_Rule(TypeError, "a torch.cuda.graph_pool_handle() or a MemPool's id", _is_pool)],
    "capture_error_mode": [
        _Rule(
            ValueError,
            '"thread_local", "global" or "relaxed"',
            lambda v: isinstance(v, str) and v in ("thread_local", "global", "relaxed"),
        )
    ],
    "capture_stream": [
        _Rule(
            ValueError,
            "a torch.cuda.Stream() other than the default stream",
            lambda v: v is None or getattr(v, "cuda_stream", 0),
        )
    ],
    "branches": [
        _Rule(
            ValueError,
            'a number from 1 to 32, "auto" or None',
            lambda v: 1 <= v <= 32 if _is_whole(v) else v is None or (type(v), v) == (str, "auto"),
        )
    ],
    "memory_budget": [
        _Rule(
            TypeError,
            "a number of bytes, such as 4 * 2**30",
            lambda v: v is None or _is_whole(v) or isinstance(v, float),
        ),
        _Rule(ValueError, "in bytes, such as 4 * 2**30", lambda v: not v or 1 < v < math.inf),
    ],
}
