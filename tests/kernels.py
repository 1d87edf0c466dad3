"""A Triton kernel, which torch's dispatcher never sees. Import it only where there is a GPU."""

import triton
import triton.language as tl


@triton.jit
def _accumulate(total, x, size: tl.constexpr):
    index = tl.arange(0, size)
    tl.store(total + index, tl.load(total + index) + tl.load(x + index))


def accumulate(total, x):
    _accumulate[(1,)](total, x, size=total.numel())
