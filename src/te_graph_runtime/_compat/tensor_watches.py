"""Tell in one step that none of many tensors has changed, from the words of torch's own objects.

A tensor in Python points to a ``TensorImpl``, which has its layout and points to a ``StorageImpl``
and an ``AutogradMeta``. Experiments find the words that matter, and then show that each kind of
change is seen. If they fail, there are no watches, and callers ask each tensor.
"""

from __future__ import annotations

import functools
import weakref
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, UntypedStorage

from . import modes, storages
from .host_memory import WORD, Fields, WordWatch, word, words

_C: Any = torch._C
#: It is quicker to ask fewer tensors than this for their layouts, or for their references too.
MANY, MANY_REFERRED_TO = 64, 8
#: With more dimensions than this, a tensor's sizes lie outside its ``TensorImpl``.
_INLINE_DIMENSIONS = 5
#: Python's objects begin with their count of references, and in torch's it follows the vtable.
_IN_PYTHON, _IN_TORCH = 0, 1
_MOST_WORDS = 26


class _Positions(NamedTuple):
    """Of words: in the Python object, the ``TensorImpl``, the ``StorageImpl`` and the meta."""

    impl: int
    #: From the pointer to the storage up to the dispatch keys, and the first of the sizes.
    layout: range
    sizes: int
    meta: int
    #: Those of the ``DataPtr``, whose deleter shows that the memory is to be copied on a write.
    address: range
    grad: int
    #: Those of ``grad_fn`` and of the flag.
    needs_grad: Sequence[int]


def can_watch(tensor: Any) -> bool:
    is_plain = type(tensor) in (Tensor, torch.nn.Parameter) and tensor.layout is torch.strided
    if not is_plain or tensor.is_nested:
        return False
    return bool(tensor.dim() <= _INLINE_DIMENSIONS)


def are_worth_it(count: int, least: int = MANY) -> bool:
    return count >= least and _positions() is not None


def of_layouts(
    tensors: Sequence[Tensor], at: Any = None, holds_them: bool = True
) -> Callable[[], bool]:
    """Return a function that says whether these still have their addresses, dtypes, shapes,
    strides and `requires_grad`. Unless it `holds_them`, the caller must keep them alive."""
    at = at or _positions()
    # A view also needs a gradient if its base does.
    owners = [*tensors, *{id(b): b for t in tensors if (b := t._base) is not None}.values()]
    metas = list(filter(None, (word(each._cdata, at.meta) for each in owners)))
    watch = WordWatch(
        [(list(map(id, owners)), [at.impl])],
        [
            *_layouts(tensors, at),
            ([each._cdata for each in owners[len(tensors) :]], [at.meta]),
        ],
        [([word(t._cdata, at.layout[0]) for t in tensors], at.address), (metas, at.needs_grad)],
    )
    vars(watch)["owners"] = owners if holds_them else owners[len(tensors) :]
    return watch.holds


def _layouts(tensors: Sequence[Tensor], at: _Positions) -> list[Fields]:
    impls: dict[int, list[int]] = defaultdict(list)
    for each in tensors:
        impls[each.dim()].append(each._cdata)
    return [(alike, _words_of_a_layout(at, count)) for count, alike in impls.items()]


def _words_of_a_layout(at: _Positions, dimensions: int) -> list[int]:
    """The number of dimensions comes before the sizes, and the strides and the rest after them."""
    strides, rest = (at.sizes + count * _INLINE_DIMENSIONS for count in (1, 2))
    shape = *range(at.sizes - 1, at.sizes + dimensions), *range(strides, strides + dimensions)
    return [at.layout[0], at.meta, *shape, *range(rest, at.layout.stop)]


def of_references(
    tensors: Sequence[Tensor],
    memory: Sequence[UntypedStorage],
    leaves: Sequence[Tensor] = (),
    at: Any = None,
) -> Callable[[], bool]:
    """Return a function that says whether the tensors and storages still have as many references
    as now, the tensors the same layouts, and the leaves the same ``.grad``. The caller must keep
    them alive."""
    at = at or _positions()
    impls, owners = [each._cdata for each in tensors], [each._cdata for each in leaves]
    metas = list(filter(None, (word(each, at.meta) for each in owners)))
    levels: list[list[Fields]] = [
        [
            (list(map(id, (*tensors, *memory))), [_IN_PYTHON]),
            (list(map(id, (*tensors, *leaves))), [at.impl]),
            (list(map(id, tensors)), [Tensor.__weakrefoffset__ // WORD]),
        ],
        [
            ([*impls, *map(storages.number, memory)], [_IN_TORCH]),
            (owners, [at.meta]),
            *_layouts(tensors, at),
        ],
    ]
    return WordWatch(*levels, *[[(metas, [at.grad])]] * bool(metas)).holds


@functools.cache
def _positions() -> _Positions | None:
    with modes.untraced(), torch.inference_mode(False), torch.enable_grad():
        try:
            found = _find_positions()
            return found if WORD == 8 and all(_experiments(found)) else None
        except (ValueError, AttributeError, StopIteration):
            return None


def _blank() -> Tensor:
    return torch.zeros(3, 3, device="cpu", dtype=torch.float32)


def _find_positions() -> _Positions:
    """No word is followed as a pointer before its value has shown what it is. One that torch leaves
    unset may hold anything, so the tensor has all its inline sizes and gets two gradients."""
    shape = (3, *[1] * (_INLINE_DIMENSIONS - 1))
    tensor, grad, other = (torch.zeros(shape, device="cpu", dtype=torch.float32) for _ in range(3))
    impl = words(id(tensor), 6).index(tensor._cdata)
    storage = storages.number(tensor.untyped_storage())
    keys = _C._dispatch_keys(tensor).raw_repr()
    before = words(tensor._cdata, _MOST_WORDS)
    layout = range(before.index(storage), before.index(keys) + 1)
    tensor.grad = grad
    (meta,) = (at for at in layout if word(tensor._cdata, at) != before[at])
    without = words(address := word(tensor._cdata, meta), _MOST_WORDS)
    tensor.requires_grad_()
    flag = next(at for at, was in enumerate(without) if word(address, at) != was)
    position, tensor.grad = words(storage, 4).index(tensor.data_ptr()), other
    changes = list(zip(without, words(address, _MOST_WORDS), strict=True))
    of_grad = changes.index((grad._cdata, other._cdata))
    return _Positions(
        impl,
        layout,
        before.index(3, layout.start),
        meta,
        range(position, position + 3),
        of_grad,
        (of_grad + 1, flag),
    )


def _with_a_gradient(grad: Tensor) -> Tensor:
    (leaf := _blank()).grad = grad
    return leaf


def _give_a_history(tensor: Tensor) -> None:
    tensor.requires_grad_(False).add_(_blank().requires_grad_())


def _experiments(at: _Positions) -> Iterator[bool]:
    """Yield for each kind of change whether a watch holds before it, and no longer after it."""
    of_a_layout: list[Callable[[Any], Any]] = [
        *(Tensor.t_, Tensor.requires_grad_, _give_a_history, torch._lazy_clone),
        lambda tensor: tensor.untyped_storage().resize_(64),
        lambda tensor: tensor.as_strided_((2, 3), (3, 1)),
        lambda tensor: tensor.as_strided_((3, 3), (2, 1)),
        lambda tensor: tensor.as_strided_((3, 3), (3, 0)),
        lambda tensor: tensor.unsqueeze_(2),
        lambda tensor: setattr(tensor, "data", tensor.view(torch.int32)),
        lambda tensor: setattr(tensor, "data", _blank()),
        lambda tensor: _C._swap_tensor_impl(tensor, _blank()),
    ]
    for change in of_a_layout:
        holds = of_layouts([tensor := _blank().requires_grad_().requires_grad_(False)], at)
        was_held, _ = holds(), change(tensor)
        yield was_held and not holds()
    of_a_gradient: list[Callable[[Any], Any]] = [
        lambda leaf: leaf.grad,
        lambda leaf: leaf.grad.detach(),
        lambda leaf: _with_a_gradient(leaf.grad),
        lambda leaf: leaf.grad.untyped_storage(),
        lambda leaf: setattr(leaf, "grad", None),
        lambda leaf: weakref.ref(leaf.grad),
        lambda leaf: leaf.grad.t_().dim(),
    ]
    for change in of_a_gradient:
        grads = [_blank()]
        leaf, memory = _with_a_gradient(grads[0]), [grads[0].untyped_storage()]
        holds = of_references(grads, memory, [leaf], at)
        was_held, _ = holds(), change(leaf)
        yield was_held and not holds()
