"""Numbers that change from run to run, which would take a segment for each value.

Where the result has the same bits, such a number is fed from a scalar on the device. A kernel that
gets it by value works in float32 on narrower tensors, so these do the same. Any other call with a
new number is made at once.
"""

from __future__ import annotations

import sys
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from .._compat import cuda
from .._compat.subscripts import GET_ITEM, SET_ITEM
from ..errors import PACKAGE
from .host_data import Rewritten

#: A number is taken to be changing once this many runs have had a new value for it.
CHANGES = 3
REMEMBERED_SITES = 4096
_BASIC = int, slice, type(None), type(...)
_FLOATS = (torch.float16, torch.bfloat16, torch.float32, torch.float64)


def _wide(tensor: Tensor) -> Tensor:
    return tensor.to(torch.promote_types(tensor.dtype, torch.float32))


def times(x: Tensor, number: Tensor) -> Tensor:
    return (_wide(x) * number).to(x.dtype)


def plus(x: Tensor, number: Tensor) -> Tensor:
    return (_wide(x) + number).to(x.dtype)


def taken_from(x: Tensor, number: Tensor) -> Tensor:
    return (number - _wide(x)).to(x.dtype)


def plus_a_multiple(x: Tensor, other: Tensor, number: Tensor) -> Tensor:
    return torch.addcmul(_wide(x), _wide(other), number).to(x.dtype)


def towards(x: Tensor, other: Tensor, number: Tensor) -> Tensor:
    return torch.lerp(_wide(x), _wide(other), number).to(x.dtype)


def assign(x: Tensor, index: Any, number: Any) -> None:
    """torch would upload the number, and wait for that."""
    x[index] = torch.full((), number, dtype=x.dtype, device=x.device)


def _in_place(function: Callable[..., Tensor]) -> Callable[..., Tensor]:
    def update(x: Tensor, *others: Tensor) -> Tensor:
        return x.copy_(function(x.clone() if x.requires_grad else x, *others))

    return update


def _itself(number: Any, like: Mapping[str, Any]) -> Tensor:
    return torch.full((), number, **like)


def _negative(number: Any, like: Mapping[str, Any]) -> Tensor:
    return torch.full((), -number, **like)


def _inverse(number: Any, like: Mapping[str, Any]) -> Tensor:
    """On a GPU, torch divides by multiplying with an inverse, which releases round differently."""
    return torch.ones((), **like).div_(number)


#: By a function's name: what takes its place, and how its number is given to that.
_WITH_A_TENSOR: dict[str, Any] = {
    **dict.fromkeys(("mul", "multiply", "rmul"), (times, _itself)),
    **dict.fromkeys(("div", "divide", "true_divide", "truediv"), (times, _inverse)),
    **dict.fromkeys(("add", "radd"), (plus, _itself)),
    **dict.fromkeys(("sub", "subtract"), (plus, _negative)),
    "rsub": (taken_from, _itself),
}
_WITH_TWO: dict[str, Any] = {
    "add": (plus_a_multiple, _itself),
    "sub": (plus_a_multiple, _negative),
    "lerp": (towards, _itself),
}
_IN_PLACE = {each: _in_place(each) for each in (times, plus, plus_a_multiple, towards)}
#: The functions that take the place of torch's.
STAND_INS = frozenset((assign, taken_from, *_IN_PLACE, *_IN_PLACE.values()))


@dataclass
class _Site:
    values: set[Hashable] = field(default_factory=set)
    last_run: int = -1
    changes: int = 0


class Numbers:
    """Knows the places in the program at which a number keeps changing."""

    def __init__(self) -> None:
        self._sites: dict[Hashable, _Site] = {}

    def fed(
        self, function: Any, args: Sequence[Any], kwargs: Mapping[str, Any], run: int
    ) -> Rewritten | None:
        """Return the call with its number on the device, if that changes and may be fed."""
        name = getattr(function, "__name__", "")
        if function is SET_ITEM and _assigns_a_number(*args):
            if not self._keeps_changing(args[0], args[2], run):
                return assign, args, {}
            return (
                function,
                (*args[:2], torch.full((), args[2], dtype=args[0].dtype, device=args[0].device)),
                {},
            )
        if name in ("mul", "add") and len(args) == 2 and isinstance(args[1], Tensor):
            args = args[::-1] if _is_a_number(args[0], args[1]) and not kwargs else args
        if (found := _parts_of(name, args, kwargs)) is None:
            return None
        (stand_in, make), tensors, number = found
        if not (isinstance(number, Tensor) or self._keeps_changing(tensors[0], number, run)):
            return None
        like = {"dtype": torch.promote_types(tensors[0].dtype, torch.float32)}
        scalar = make(float(number), {**like, "device": tensors[0].device})
        return stand_in, (*tensors, scalar), {}

    def is_a_moving_slice(self, function: Any, args: Sequence[Any], run: int) -> bool:
        """Say whether a call takes a view of a tensor, each time at another place."""
        if function is not GET_ITEM:
            return False
        index = args[1] if type(args[1]) is tuple else (args[1],)
        parts = [
            p for i in index for p in ((i.start, i.stop, i.step) if type(i) is slice else (i,))
        ]
        is_basic = all(type(each) is int or each is None or each is ... for each in parts)
        if not is_basic:
            return False
        # One of another size, as for the positions of a longer batch, belongs to other shapes.
        sizes = [(i.stop or 0) - (i.start or 0) for i in index if type(i) is slice]
        return self._keeps_changing(args[0], tuple(parts), run, *sizes)

    def _keeps_changing(self, tensor: Tensor, value: Hashable, run: int, *sizes: int) -> bool:
        if len(self._sites) > REMEMBERED_SITES:
            self._sites.clear()
        site = self._sites.setdefault((call_site(), tensor.shape, *sizes), _Site())
        if site.changes < CHANGES and value not in site.values:
            site.values.add(value)
            site.changes, site.last_run = site.changes + (site.last_run != run), run
        return site.changes >= CHANGES


def call_site() -> Hashable:
    """Identify the instruction, outside torch and this package, that has made the running call."""
    frame: Any = sys._getframe(1)
    while frame.f_back and str(frame.f_globals.get("__name__")).startswith(("torch.", PACKAGE)):
        frame = frame.f_back
    return id(frame.f_code), frame.f_lasti


def _assigns_a_number(x: Tensor, index: Any, value: Any) -> bool:
    """Under a mask, torch passes the number by value."""
    parts = index if type(index) is tuple else (index,)
    are_plain = all(
        p.dtype is torch.int64 if isinstance(p, Tensor) else type(p) in _BASIC for p in parts
    )
    return are_plain and type(value) in (int, float, bool) and x.device.type == cuda.TYPE


def _is_a_number(value: Any, beside: Tensor) -> bool:
    if isinstance(value, Tensor):
        is_a_scalar = value.is_cpu and cuda.TYPE != "cpu" and not value.dim()
        keeps_dtype = beside.dim() or value.dtype == beside.dtype or not value.is_floating_point()
        return is_a_scalar and bool(keeps_dtype) and not (value.requires_grad or value.is_complex())
    return type(value) in (float, int)


def _parts_of(
    name: str, args: Sequence[Any], kwargs: Mapping[str, Any]
) -> tuple[Any, Sequence[Tensor], Any] | None:
    is_in_place = name.startswith("__i") or (name.endswith("_") and not name.endswith("__"))
    base = name[3:-2] if name.startswith("__i") else name.strip("_")
    values = [*args, *kwargs.values()]
    table = {2: _WITH_A_TENSOR, 3: _WITH_TWO}.get(len(values), {})
    keywords = [["weight"], []] if base == "lerp" else [["alpha"] * (table is _WITH_TWO)]
    if base not in table or list(kwargs) not in keywords:
        return None
    *tensors, number = values
    if not all(
        type(t) in (Tensor, torch.nn.Parameter) and t.layout is torch.strided for t in tensors
    ):
        return None
    first = tensors[0]
    are_alike = all((t.dtype, t.device.type) == (first.dtype, cuda.TYPE) for t in tensors)
    if not (are_alike and first.dtype in _FLOATS and _is_a_number(number, first)):
        return None
    if base == "lerp" and torch.is_grad_enabled():  # Its backward works with a Python float.
        return None
    stand_in, make = table[base]
    return (_IN_PLACE[stand_in] if is_in_place else stand_in, make), tensors, number
