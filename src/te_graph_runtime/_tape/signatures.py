"""What a torch call does, given its function, its constants and the forms of its tensors."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .._compat import cuda, modes, storages, torch_functions
from .._compat.torch_private import version_of
from .._core import memory
from .._tracing import known_operators
from .._tracing.memory_trace import tensors_in

READS, SIZED_BY_DATA = "it reads a value from the GPU", "its shape depends on the data"
WAITS, UNKNOWN = "it waits for the GPU", "it does more than compute tensors"
#: They reach memory outside the tensors that they get, or change a tensor's own layout.
_BEYOND_THEIR_TENSORS = ("as_strided", "as_strided_scatter", "set", "resize", "resize_as")


class Form(NamedTuple):
    """All that a call may depend on in a tensor, other than its values."""

    shape: tuple[int, ...]
    stride: tuple[int, ...]
    dtype: torch.dtype
    device: torch.device
    requires_grad: bool
    is_leaf: bool

    @classmethod
    def of(cls, t: Tensor) -> Form:
        return cls(t.shape, t.stride(), t.dtype, t.device, t.requires_grad, t.is_leaf)


class Result(NamedTuple):
    """One tensor that a call returns."""

    form: Form
    #: The position, among the call's tensors, of the one whose memory it has.
    source: int | None
    #: Whether it is that very tensor, and whether autograd knows it as a view.
    is_source: bool
    is_tracked: bool


@dataclass(eq=False)
class Signature:
    """What a real call has shown. Other calls that are alike may be put off unless it has an
    `obstacle`, which says why they must be made at once."""

    obstacle: str | None = None
    #: The number of its operators that launch kernels, and all of its operators.
    kernels: int = 0
    operators: tuple[Any, ...] = ()
    results: Sequence[Result | None] = ()
    #: The class of the sequence that it returns them in, if any.
    container: Callable[[list[Any]], Any] | None = None
    #: The positions of the tensors that get a new history, and of those that become leaves.
    rebased: Sequence[int] = ()
    made_leaves: Sequence[int] = ()
    #: The positions of the tensors that it writes to, and whether it draws random numbers.
    written: Sequence[int] = ()
    draws: bool = False
    #: Whether those and the generators are all that it changes.
    is_undoable: bool = True
    #: Whether it uses and changes more than its tensors, as a whole module does.
    is_opaque: bool = False
    #: The tape's count of runs when it was seen first.
    run: int = 0
    #: Whether a wait may have been a library's set-up, so that it deserves another look.
    is_doubtful: bool = False

    @functools.cached_property
    def is_differentiable(self) -> bool:
        made = (each for each in self.results if each and not each.is_source)
        return bool(self.rebased) or any(not each.form.is_leaf for each in made)


class _Operators(modes.DispatchMode):
    def __init__(self) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.signature = Signature()
        self.written: set[int] = set()

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        signature, name, kwargs = self.signature, known_operators.name_of(func), kwargs or {}
        result = func(*args, **kwargs)
        signature.operators += (func,)
        schema = modes.schema_of(func)
        named = dict(zip(schema.names, args, strict=False)) | kwargs
        written = tensors_in([named.get(each) for each in schema.written])
        self.written.update(_memory_of(each) for each in written if memory.is_plain(each))
        signature.draws |= schema.may_draw
        signature.is_undoable &= not (modes.DROPOUT_STATE in named and named.get("dropout"))
        if known_operators.waits(func, args, kwargs):
            is_sized = torch.Tag.dynamic_output_shape in func.tags
            signature.obstacle = SIZED_BY_DATA if is_sized else WAITS
            signature.kernels += is_sized
        elif name is None or (name in _BEYOND_THEIR_TENSORS and len(signature.operators) == 1):
            signature.obstacle, signature.kernels = UNKNOWN, signature.kernels + (name is None)
        elif not (schema.is_view or "empty" in name):
            given = tensors_in((*args, *kwargs.values(), result))
            signature.kernels += any(each.device.type == cuda.TYPE for each in given)
        return result


def observed(
    call: Callable[[], Any], tensors: Sequence[Tensor], runs_autograd: bool = False
) -> tuple[Any, Signature]:
    """Make a call that has these tensors among its arguments. Return its result and signature."""
    earlier = before(tensors)
    if runs_autograd:  # Under a mode it would take other paths than in eager.
        result, signature, waits = call(), Signature(kernels=1, draws=True), list[None]()
    else:
        with torch_functions.noting_waits() as waits, _Operators() as operators:
            result, signature = call(), operators.signature
        signature.written = [i for i, t in enumerate(tensors) if _memory_of(t) in operators.written]
    is_sequence = isinstance(result, (tuple, list))
    returned = list(result) if is_sequence else [result] * (result is not None)
    if not all(each is None or _is_on_the_device(each) for each in returned):
        is_a_read = signature.obstacle is WAITS
        signature.obstacle = READS if is_a_read else signature.obstacle or UNKNOWN
    if signature.obstacle is None:
        signature.container = type(result) if is_sequence else None
        try:
            signature.obstacle = _note_effects(signature, tensors, earlier) or _note_results(
                signature, tensors, returned, runs_autograd
            )
        except RuntimeError:  # It has written to a view that torch tells nothing of from now on.
            signature.obstacle = UNKNOWN
    if signature.obstacle is None and waits:
        signature.obstacle, signature.is_doubtful = WAITS, True
    return result, signature


def before(tensors: Sequence[Tensor]) -> list[tuple[Form, Any, int, int]]:
    """Return what shows the effects of a call on these."""
    return [
        (Form.of(t), t.grad_fn, t.data_ptr(), 0 if t.is_inference() else version_of(t))
        for t in tensors
    ]


def of_a_module(
    tensors: Sequence[Tensor], earlier: Sequence[Any], returned: Sequence[Tensor], kernels: int
) -> Signature:
    """It must leave its arguments alone, and return tensors with memory of their own."""
    results = [Result(Form.of(each), None, False, False) for each in returned]
    signature = Signature(None, kernels, (), results, list, draws=True, is_opaque=True, run=-1)
    are_plain = all(_is_on_the_device(t) and not (t.requires_grad and t.is_leaf) for t in returned)
    own = are_plain and set(map(_memory_of, returned)) - set(map(_memory_of, tensors))
    if not own or len(own) < len(returned) or before(tensors) != earlier:
        signature.obstacle = UNKNOWN
    return signature


def _is_on_the_device(value: Any) -> bool:
    if type(value) is not Tensor and type(value) is not torch.nn.Parameter:
        return False
    is_plain = memory.is_plain(value) and not (value.is_nested or value.is_quantized)
    return (
        is_plain
        and value.device == cuda.present_device()
        and not (value.is_conj() or value.is_neg())
    )


def _note_effects(
    signature: Signature, tensors: Sequence[Tensor], earlier: Sequence[tuple[Form, Any, int, int]]
) -> str | None:
    rebased, made_leaves = [], []
    for position, (tensor, (form, node, address, _)) in enumerate(
        zip(tensors, earlier, strict=True)
    ):
        now = Form.of(tensor)
        if now[:4] != form[:4] or tensor.data_ptr() != address:
            return UNKNOWN
        if now.requires_grad < form.requires_grad:
            return UNKNOWN
        if tensor.grad_fn is not node:
            rebased.append(position)
        elif now.requires_grad > form.requires_grad:
            made_leaves.append(position)
    signature.rebased, signature.made_leaves = rebased, made_leaves
    return None


def _note_results(
    signature: Signature, tensors: Sequence[Tensor], returned: Sequence[Any], runs_autograd: bool
) -> str | None:
    """Its results must all be views of its arguments, or else new or the arguments themselves."""
    if not (returned or signature.operators):
        return UNKNOWN
    given, made = list(map(_memory_of, tensors)), set()
    results: list[Result | None] = []
    for tensor in returned:
        if tensor is None:
            results.append(None)
            continue
        number, ids = _memory_of(tensor), list(map(id, tensors))
        if id(tensor) in ids:
            source: int | None = ids.index(id(tensor))
        elif number in given:
            source = given.index(number)
            if source and len({id(t) for t in tensors if _memory_of(t) == number}) > 1:
                return UNKNOWN
        elif number in made or not (signature.operators or runs_autograd):
            return UNKNOWN
        else:
            source = None
            made.add(number)
        is_tracked = source is not None and torch_functions.is_view(tensor)
        results.append(Result(Form.of(tensor), source, id(tensor) in ids, is_tracked))
    signature.results = results
    signature.kernels = signature.kernels or len(made) * any(map(_may_copy, signature.operators))
    has_views = any(each and each.source is not None and not each.is_source for each in results)
    return UNKNOWN if has_views and (made or signature.kernels) else None


def _may_copy(operator: Any) -> bool:
    """In inference mode, ``reshape`` and its like arrive whole, and are declared as views."""
    return modes.schema_of(operator).is_view


def _memory_of(tensor: Tensor) -> int:
    return storages.number(tensor.untyped_storage())
