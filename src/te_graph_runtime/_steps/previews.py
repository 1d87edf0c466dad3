"""Let a function that is being captured show a tensor before its end.

Note [Previews]
~~~~~~~~~~~~~~~
A step that reads its loss before the backward would need a history for that loss, which only
autograd's nodes can carry from one graph to the next. A *preview* avoids that. The graph of the
whole function is captured in parts, one up to each read, and a part is launched when its value is
asked for::

    early part   forward                         the value of `loss` is read from its memory
    last part    backward, clipping, update

Nothing commits the caller to going on. The early parts change only generators and a little state,
which it puts back if it takes another path, and then it starts again from the top. If the last
step's gradients are still in use when they run, they lie in a pool of their own.
"""

from __future__ import annotations

from collections.abc import Callable

from torch import Tensor

#: While a capture runs, its function for `show`.
listeners: list[Callable[[Tensor, bool], None]] = []


def show(tensor: Tensor, ends_a_part: bool) -> None:
    """If no kernel has come since the last time, there is no part to end."""
    for listener in listeners:
        listener(tensor, ends_a_part)
