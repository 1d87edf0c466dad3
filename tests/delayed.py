"""A module that delays its weight gradients, with only the two methods of the protocol."""

import collections

import torch
from torch import nn

from tests.support import WIDTH, randn, step


class _Deferring(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, weight, queue):
        ctx.save_for_backward(x, weight)
        ctx.queue = queue
        return x @ weight.t()

    @staticmethod
    def backward(ctx, grad):
        x, weight = ctx.saved_tensors
        ctx.queue.append((x, grad))
        return grad @ weight, None, None


class Delayed(nn.Module):
    def __init__(self, mode="add", inner=False):
        super().__init__()
        self.weight = nn.Parameter(randn(WIDTH, WIDTH) / 3)
        self.total = torch.zeros_like(self.weight.data)
        self.queue, self.mode, self.inner = collections.deque(), mode, inner

    def forward(self, x):
        y = _Deferring.apply(x.sin() if self.inner else x, self.weight, self.queue)
        return y.tanh() if self.inner else y

    def need_backward_dw(self):
        return True

    @torch.no_grad()
    def backward_dw(self):
        x, grad = self.queue.popleft()
        wgrad = grad.t() @ x
        if self.mode == "total":
            self.total += wgrad
        elif self.weight.grad is None or self.mode == "assign":
            self.weight.grad = wgrad
        elif self.mode == "add":
            self.weight.grad.data += wgrad
        elif self.mode == "sum":
            self.weight.grad = self.weight.grad + wgrad


def full_step(model, x=None):
    result = step(model, x)
    model.backward_dw()
    return result
