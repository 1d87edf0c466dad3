"""How a result is rebuilt from the tensors that a graph computes, which are its *roots*.

Most outputs are roots. One that is an argument, another output or a view of either is *picked*
instead: made after the replay in the way that the forward made it. Autograd then knows that they
share memory, as it does in eager, and a change in place to one reaches the others' gradients.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .._compat import cuda, torch_private
from .._core import memory, trees
from .._core.autograd_graph import node_of

#: Makes one output from a call's roots and its inputs.
Pick = Callable[[Sequence[Tensor], Sequence[Tensor]], Tensor]


class _Source(NamedTuple):
    """The root or the input that an output is, or is a view of."""

    is_input: bool
    position: int
    tensor: Tensor


class OutputLayout:
    """The structure of a result, and a pick for each tensor unless all are the roots in order."""

    def __init__(
        self, result: Any, inputs: Sequence[Tensor], is_external: Callable[[Tensor], bool]
    ) -> None:
        """`inputs` are those that may be picked. `is_external` knows memory that outlives calls."""
        self.template = trees.template("output", result, host=True)
        tensors = list(trees.all_tensors(result))
        sources = _sources(tensors, inputs)
        self.is_direct = all(
            source and source.tensor is tensor and source[:2] == (False, index)
            for index, (tensor, source) in enumerate(zip(tensors, sources, strict=True))
        )
        self.is_one_tensor = self.is_direct and isinstance(self.template, trees.TensorSpec)
        self._picks = [
            _pick(tensor, source) if source else renewer(tensor, is_external(tensor))
            for tensor, source in zip(tensors, sources, strict=True)
        ]

    def build(self, roots: Sequence[Tensor], inputs: Sequence[Tensor]) -> Any:
        tensors = roots if self.is_direct else [pick(roots, inputs) for pick in self._picks]
        return self.template.build(iter(tensors))


def roots_of(
    result: Any, inputs: Sequence[Tensor], nodes: Sequence[object] | None = None
) -> list[Tensor]:
    """`nodes` has each input's ``grad_fn`` from before the call, unless they were all leaves."""
    sources = filter(None, _sources(list(trees.all_tensors(result)), inputs, nodes))
    return list({each.position: each.tensor for each in sources if not each.is_input}.values())


def renewer(static: Tensor, is_external: bool) -> Pick:
    """Return a pick that gives what a replay has left in a tensor, for the caller to keep."""
    static = static.detach()
    if is_external:
        return lambda *_: static.detach()
    if static.device.type == cuda.TYPE or not static.is_pinned():
        return lambda *_: static.clone()

    device = torch.cuda.current_device()

    def copy_when_written(*_: Any) -> Tensor:
        torch.cuda.current_stream(device).synchronize()
        return torch.empty_like(static, pin_memory=True).copy_(static)

    return copy_when_written


def _sources(
    tensors: Sequence[Tensor], inputs: Sequence[Tensor], nodes: Sequence[object] | None = None
) -> list[_Source | None]:
    """Return where each tensor comes from; None for one on the host."""
    nodes = nodes or [None] * len(inputs)
    unchanged = ((i, t) for i, t in enumerate(inputs) if node_of(t) is nodes[i])
    known = {id(t): _Source(True, i, t) for i, t in unchanged}
    views: dict[int, dict[int, Tensor]] = defaultdict(dict)
    for tensor in filter(_is_plain_view, tensors):
        views[id(torch_private.base_of(tensor))][id(tensor)] = tensor
    sources: list[_Source | None] = []
    count = 0
    for tensor in tensors:
        if tensor.device.type != cuda.TYPE:
            sources.append(None)
            continue
        base = torch_private.base_of(tensor)
        sharers = views[id(base)]
        is_shared = id(tensor) in sharers and (id(base) in known or _may_overlap(sharers))
        root = base if is_shared else tensor
        if id(root) not in known:
            known[id(root)], count = _Source(False, count, root), count + 1
        sources.append(known[id(root)])
    return sources


def _is_plain_view(tensor: Tensor) -> bool:
    """Say whether ``as_strided`` of its base gives this tensor, and the same gradient."""
    base = torch_private.base_of(tensor)
    if not (memory.is_plain(tensor) and memory.is_plain(base)):
        return False
    if tensor is base:
        return True
    if (tensor.dtype, tensor.requires_grad) != (base.dtype, base.requires_grad):
        return False
    if tensor.is_conj() or tensor.is_neg() or (tensor.requires_grad and tensor.grad_fn is None):
        return False
    node: Any = tensor.grad_fn
    while node is not base.grad_fn and node is not None and not torch_private.is_accumulator(node):
        if not torch_private.is_builtin_node(node):
            return False
        node = node.next_functions[0][0]
    return True


def _may_overlap(views: dict[int, Tensor]) -> bool:
    """The pieces of one ``split`` or ``unbind`` do not, and those have one node."""
    nodes = {view.grad_fn for view in views.values()}
    return len(views) > 1 and (len(nodes) > 1 or None in nodes)


def _pick(tensor: Tensor, source: _Source) -> Pick:
    is_input, position, base = source
    if tensor is base:
        return lambda roots, inputs: (inputs if is_input else roots)[position]
    shape, strides, base_strides = tensor.shape, tensor.stride(), base.stride()
    offset = tensor.storage_offset() - base.storage_offset()

    def view(roots: Sequence[Tensor], inputs: Sequence[Tensor]) -> Tensor:
        whole = (inputs if is_input else roots)[position]
        if whole.stride() != base_strides:
            whole = whole.new_empty_strided(whole.shape, base_strides).copy_(whole)
        return whole.as_strided(shape, strides, whole.storage_offset() + offset)

    return view
