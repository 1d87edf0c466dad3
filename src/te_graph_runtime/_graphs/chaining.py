"""Pass a tensor from one graph to the next without a copy from the host.

Note [Chaining]
~~~~~~~~~~~~~~~
A small copy costs the host several times what it costs the GPU, and each layer would need two: its
input, and its output's gradient. Take ``z = B(A(x))``, with A and B captured together.

Forward. Whether B really gets A's output shows only at replay. So B's graph begins with an
`InGraphCopy`, ``B.input = A.output if flag else B.input``, with the flag on the device:

- In ``B(A(x))`` the argument has the address of A's static output. The flag is on, and the host
  only launches the graph. The copy runs at launch, so it sees ``A(x).relu_()`` too.
- In ``B(A(x) * 2)`` it has another address. The host turns the flag off and copies as usual.

Backward. No caller holds a static gradient, so A's backward is captured to read the very buffer
in which B's backward leaves the gradient of its input. Autograd must still carry a tensor from B's
node to A's, and it gets the alias of a `SharedGradient`:

- If A's node receives that alias, the gradient is already in place.
- If A's output has another consumer, autograd delivers a sum, which the host copies as usual.
- If any other graph of the pool replays in between, it could overwrite the buffer. So the pool
  first has the alias copied out to memory of its own.
- If a hook has come since A's forward, which may keep what it is shown, B hands autograd a copy
  at once.

Where the buffer cannot be shared, the backward too begins with an `InGraphCopy`.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from .._core import memory

#: Above this size the switched copy takes the GPU longer than a plain one takes the host.
IN_GRAPH_BELOW_BYTES = 1 << 20


class Pair(NamedTuple):
    """A graph's static input, its place among the others, and what is likely to be loaded."""

    position: int
    target: Tensor
    source: Tensor


class InGraphCopy:
    """A copy at the start of a graph, which a flag on the device switches on."""

    def __init__(self, pair: Pair, flag: Tensor) -> None:
        """Capture the switched copy. `flag` holds False, and lies outside the pool."""
        index, target, source = pair
        self.index, self.source, self._flag, self._is_on = index, source, flag, False
        self._address, self._strides, self._dtype = source.data_ptr(), source.stride(), source.dtype
        torch.where(flag, source, target.data, out=target.data)

    def takes(self, tensor: Tensor | None) -> bool:
        """Switch the copy on if `tensor` is the source. If not, the caller loads the target."""
        is_source = tensor is self.source or (
            tensor is not None
            and tensor.data_ptr() == self._address
            and tensor.stride() == self._strides
            and tensor.dtype is self._dtype
        )
        if is_source is not self._is_on:
            self._flag.fill_(is_source)
            self._is_on = is_source
        return is_source


class SharedGradient:
    """Carries a static gradient through autograd, uncopied, to the graph that reads it in place."""

    def __init__(self, index: int, source: Tensor) -> None:
        self.index, self.source, self.alias = index, source, source.data

    def copy_out(self) -> None:
        """Move the alias that autograd holds to memory of its own."""
        with torch.inference_mode(False):
            self.alias.data = self.alias.clone()
            self.alias = self.source.data


def likely_pair(targets: Sequence[Tensor | None], sources: Sequence[Tensor | None]) -> Pair | None:
    """Pair the first target with the first source that looks like it, if there is one."""
    position, target = next(((i, t) for i, t in enumerate(targets) if t is not None), (0, None))
    if target is None or not (memory.is_plain(target) and target.is_floating_point()):
        return None
    for source in sources:
        if source is not None and memory.address(source) not in (0, memory.address(target)):
            if (source.shape, source.dtype) == (target.shape, target.dtype):
                return Pair(position, target, source)
    return None


def in_graph_copy(pair: Pair, flag: Tensor) -> InGraphCopy | None:
    is_worth_it = 0 < pair.target.nbytes <= IN_GRAPH_BELOW_BYTES and pair.target.element_size() > 1
    return InGraphCopy(pair, flag) if is_worth_it else None
