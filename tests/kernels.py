"""Triton kernels, which torch's dispatcher never sees. Import them only where there is a GPU."""

import triton
import triton.language as tl
from triton.language.extra import libdevice


@triton.jit
def _accumulate(total, x, size: tl.constexpr):
    index = tl.arange(0, size)
    tl.store(total + index, tl.load(total + index) + tl.load(x + index))


def accumulate(total, x):
    _accumulate[(1,)](total, x, size=total.numel())


@triton.jit
def misnamed(in_ptr, out_ptr, size: tl.constexpr):
    index = tl.arange(0, size)
    tl.store(in_ptr + index, tl.load(out_ptr + index))


@triton.jit
def softmax_rows(x, scale, y, rows, size: tl.constexpr):
    index = tl.arange(0, size)
    for row in range(rows):
        powers = libdevice.tanh(tl.load(x + row * size + index) * tl.load(scale)).exp()
        tl.store(y + row * size + index, powers / tl.sum(powers))


@triton.jit
def summed(x, total, size: tl.constexpr):
    tl.atomic_add(total, tl.sum(tl.load(x + tl.arange(0, size))))


@triton.jit
def to_either(x, first, second, size: tl.constexpr):
    value = tl.load(x)
    tl.store(tl.where(value > 0, first, second), value)


@triton.jit
def advancing(x, y, rows, size: tl.constexpr):
    pointers = y + tl.arange(0, size)
    for _ in range(rows):
        tl.store(pointers, tl.load(x))
        pointers += size


@triton.jit
def through_a_table(table, x, size: tl.constexpr):
    total, index = tl.load(table).to(tl.pointer_type(tl.float32)), tl.arange(0, size)
    tl.store(total + index, tl.load(total + index) + tl.load(x + index))


@triton.jit
def at_a_distance(x, distance, size: tl.constexpr):
    index = tl.arange(0, size)
    tl.store(x + distance + index, tl.load(x + distance + index) + tl.load(x + index))


@triton.jit
def spinning(lock, x, size: tl.constexpr):
    while tl.atomic_cas(lock, 0, 1) == 1:
        pass
    tl.store(x, 1.0)


@triton.jit
def in_assembly(x, size: tl.constexpr):
    value = tl.inline_asm_elementwise("mov.b32 $0, $1;", "=r,r", [tl.load(x)], tl.float32, True, 1)
    tl.store(x, value)
