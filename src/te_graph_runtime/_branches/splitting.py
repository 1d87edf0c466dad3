"""Run one operator as several that give the same bits, and that need not wait for each other."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from torch import Tensor

from .._compat import modes
from .._core import memory

#: The fused optimizers put this many tensors into one launch, so parts of this size add none.
PART = 36
#: These have separate kernels for the input's gradient, and end with a mask of the results wanted.
BACKWARDS = {f"aten::{n}_backward" for n in ("convolution", "native_layer_norm", "_fused_rms_norm")}
_WHOLE = ("aten::_foreach_max",)
Run = Callable[[Any, Sequence[Any], dict[str, Any]], Any]


def run_in_parts(run: Run, operator: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    """Return the operator's result, having passed it or each of its parts to `run`."""
    name = modes.schema_of(operator).name
    if name in BACKWARDS and not kwargs and all(args[-1][:2]) and memory.is_plain(args[0]):
        *inputs, (_, *others) = args
        data = run(operator, (*inputs, [True] + [False] * len(others)), kwargs)
        return data[0], *run(operator, (*inputs, [False, *others]), kwargs)[1:]
    if not _is_a_long_foreach(name, args):
        return run(operator, args, kwargs)
    results = [
        run(operator, [a[at : at + PART] if type(a) is list else a for a in args], kwargs)
        for at in range(0, len(args[0]), PART)
    ]
    return None if results[0] is None else [tensor for part in results for tensor in part]


def _is_a_long_foreach(name: str, args: Sequence[Any]) -> bool:
    if not name.startswith(("aten::_foreach_", "aten::_fused_ad", "aten::_fused_sgd")):
        return False
    if name.startswith(_WHOLE) or type(args[0]) is not list or len(args[0]) <= PART:
        return False
    # torch picks the kernel for all tensors at once, so a part must get the one that all would.
    # A tensor on the host holds one scalar for each of them.
    tensors = [
        item for arg in args if type(arg) is list for item in arg if isinstance(item, Tensor)
    ]
    kinds = {(tensor.dtype, tensor.device) for tensor in args[0]}
    return (
        len(kinds) == 1
        and all(memory.is_plain(each) and each.is_contiguous() and each.numel() for each in tensors)
        and not any(isinstance(arg, Tensor) and arg.numel() > 1 for arg in args)
        and not any(type(arg) is list and len(arg) not in (0, len(args[0])) for arg in args)
    )
