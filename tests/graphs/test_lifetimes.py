"""No graph outlives memory that it points to, and a failed capture keeps none."""

import copy
import gc

import pytest
import torch
from torch import nn, optim

from te_graph_runtime import graph_model, graph_step
from tests.graphs import newer_torch
from tests.steps import WHOLE, losses, plain_step, same
from tests.support import DEVICE, ROOT, WIDTH, grads, python, randn

pytestmark = pytest.mark.gpu


def reserved():
    gc.collect()
    torch.cuda.empty_cache()
    return torch.cuda.memory_reserved()


class Spectrum(nn.Module):
    def __init__(self):
        super().__init__()
        self.linear = nn.Linear(WIDTH, 4099, device=DEVICE)

    def forward(self, x):
        return torch.fft.rfft(self.linear(x), norm="ortho").abs()[:, 7 : 7 + WIDTH]


@pytest.mark.parametrize("entry", ["step", "model"])
@pytest.mark.parametrize("how", ["cleared", "shrunk"])
def test_cufft_plans_that_torch_frees(entry, how):
    def run(entry):
        torch.manual_seed(0)
        step = plain_step(model := Spectrum(), optim.SGD(model.parameters(), 0.1))
        if entry == "step":
            step = handle = graph_step(step)
        elif entry == "model":
            handle = graph_model(model)
        first, plans = losses(step, 8), torch.backends.cuda.cufft_plan_cache
        replays, size = entry and handle.stats.replays, plans.max_size
        if how == "cleared":
            plans.clear()
        else:
            plans.max_size = 1
        for length in (4111, 4127, 5003):
            torch.fft.rfft(randn(4, length))
        plans.max_size = size
        second = losses(step, 8)
        assert entry is None or handle.stats.replays > replays > 0
        return first, second

    same(run(entry), run(None))


def workspaces_freed_with_another_graph():
    newer_torch.free_workspaces_with_each_graph()
    layers = nn.Linear(512, 512), nn.Tanh(), nn.Linear(512, 64)
    twin = copy.deepcopy(model := nn.Sequential(*layers).to(DEVICE, torch.bfloat16))
    x = randn(1 << 15, 512, dtype=torch.bfloat16)  # cuBLAS splits sums that are this long.

    def backward(model, x):
        model.zero_grad()
        model(x).float().square().mean().backward()

    for _ in range(32):  # Every stream of torch's pool then has a workspace.
        with torch.cuda.stream(torch.cuda.Stream()):
            torch.cuda.synchronize()
            backward(twin, x)
    torch.cuda.synchronize()
    step, validate = graph_step(backward), graph_step(torch.no_grad()(lambda m, x: m(x).sum()))
    for each in (step, validate) * 6:
        each(model, x)
    validate.reset()
    reserved()
    others = [torch.ones(1 << 23, device=DEVICE) for _ in range(24)]
    replays = step.stats.replays
    step(model, x), backward(twin, x)
    assert all(each.eq(1).all() for each in others)
    same(grads(model), grads(twin), 2e-2)
    assert step.tier == WHOLE and step.stats.replays > replays > 0


def an_aborted_capture(is_newer):
    def lost_bytes(wrap):
        before = reserved()
        step = wrap(lambda x: (y := x.expand(1 << 26).exp())[y > 0].sum())
        for _ in range(6):
            step(randn(1))
        del step
        return reserved() - before

    if is_newer:
        newer_torch.stop_allocating_in_an_aborted_capture()
    assert lost_bytes(graph_step(on_fallback="silent")) < 128 << 20


@pytest.mark.parametrize(
    "call",
    [
        "workspaces_freed_with_another_graph()",
        "an_aborted_capture(is_newer=False)",
        "an_aborted_capture(is_newer=True)",
    ],
)
def test_as_on_a_newer_torch(call):
    python("-c", f"from tests.graphs.test_lifetimes import *; {call}", path=[ROOT])
