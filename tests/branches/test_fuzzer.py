"""Random models with branches must give the serial graph's bits, however the races fall."""

import contextlib
import functools
import io
import random

import pytest
import torch
from torch import nn, optim
from torch.nn import functional

from te_graph_runtime import describe, graph_step
from te_graph_runtime._branches import scheduler
from tests.steps import same

pytestmark = [pytest.mark.gpu, pytest.mark.real_clock]
SIZE = 32


def delayed(x):
    """Add nothing, slowly. It holds up its branch alone."""
    return x + (x.new_ones(1 << 16).sort().values.cumprod(0)[-1] - 1)


def written_in_halves(x, y):
    joined = torch.empty_like(x)
    joined[:, : SIZE // 2], joined[:, SIZE // 2 :] = y[:, SIZE // 2 :], x[:, : SIZE // 2]
    return joined


def attended(x, y):
    scores = (x @ y.T / SIZE).softmax(-1)
    return functional.dropout(scores, 0.1) @ y


LAYERS = [
    lambda: nn.Linear(SIZE, SIZE),
    lambda: nn.Sequential(nn.Linear(SIZE, 4096), nn.GELU(), nn.Linear(4096, SIZE)),
    lambda: nn.LayerNorm(SIZE),
    lambda: nn.RMSNorm(SIZE),
    lambda: nn.BatchNorm1d(SIZE),
    lambda: nn.Sequential(nn.Unflatten(1, (4, 8)), nn.Conv1d(4, 4, 3, padding=1), nn.Flatten()),
]
FUNCTIONS = [
    *(torch.add, attended, written_in_halves),
    lambda x, y: x.tanh() * y.sigmoid(),
    lambda x, y: (x + y).relu_(),
    lambda x, y: delayed(x) - y,
    lambda x, y: functional.dropout(x, 0.2) + torch.rand_like(y),
    lambda x, y: torch.cat([x, y], 1)[:, ::2],
    lambda x, y: x - y.mean(0),
]


class RandomModel(nn.Module):
    def __init__(self, rng, layers, functions):
        super().__init__()
        self.layers = nn.ModuleList(rng.choice(layers)() for _ in range(rng.randint(3, 24)))
        self.program = [
            (rng.choice(functions), rng.choice(range(len(self.layers))), rng.random(), rng.random())
            for _ in range(rng.randint(6, 24))
        ]

    def forward(self, x):
        values = [x]
        for function, layer, *picks in self.program:
            first, second = (values[int(pick * len(values))] for pick in picks)
            values.append(function(self.layers[layer](first.contiguous()), second))
        return sum(value.tanh().float().square().mean() for value in values[1:])


def run(seed, branches, layers=LAYERS, functions=FUNCTIONS, precision=contextlib.nullcontext):
    rng = random.Random(seed)
    torch.manual_seed(seed)
    dtype = rng.choice([torch.float32, torch.bfloat16])
    model = RandomModel(rng, layers, functions).to("cuda", dtype)
    optimizer = rng.choice([optim.AdamW, optim.SGD])(model.parameters(), 1e-2, fused=True)

    @graph_step(branches=branches, audit=False)
    def step(x):
        optimizer.zero_grad()
        with precision():
            loss = model(x)
        loss.backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        return loss.detach()

    with step:
        history = [step(torch.randn(16, SIZE, device="cuda", dtype=dtype)) for _ in range(10)]
        (row,) = describe(step, file=io.StringIO())
        assert row.branches == branches and row.replays >= 7
    return history, model.state_dict(), [p.grad for p in model.parameters()]


@pytest.fixture(autouse=True)
def wrong_times(monkeypatch):
    def schedule(needs, seconds, streams, real=scheduler.schedule):
        times = random.Random(len(needs))
        return real(needs, [times.uniform(1e-6, 1e-4) for _ in seconds], streams)

    monkeypatch.setattr(scheduler, "schedule", schedule)
    monkeypatch.setattr(torch.backends.cudnn, "deterministic", True)


def fuzz(seeds, run):
    for seed in seeds:
        print(f"seed {seed}")
        same(run(seed, 2 + seed % 7), run(seed, 1), tolerance=0)


@pytest.mark.parametrize("part", range(4))
def test_random_models(part, request):
    fuzz(range(part, request.config.getoption("--fuzz") // 3, 4), run)


def test_random_models_with_kernels_from_triton(request, monkeypatch):
    from tests import kernels

    def copied_by_hand(x, y):
        kernels.misnamed[(1,)](copy := torch.empty_like(x), x.detach().contiguous(), x.numel())
        return copy * y

    def fused(x, y):
        return functional.dropout(x @ y.T, 0.1).softmax(-1) @ (x * y).tanh()

    monkeypatch.setattr(torch._dynamo.config, "recompile_limit", 64)
    compiled = torch.compile(fused, dynamic=False)

    def of_new_tensors(x, y):
        return compiled(x.float().contiguous(), x.float() + y).to(x.dtype)

    functions = [*FUNCTIONS, *[copied_by_hand, of_new_tensors] * 4]
    fuzz(
        range(request.config.getoption("--fuzz") // 8), functools.partial(run, functions=functions)
    )


@pytest.mark.te
def test_random_models_with_tes_layers(request):
    import transformer_engine.pytorch as te
    from transformer_engine.common.recipe import DelayedScaling

    layers = [
        lambda: te.Linear(SIZE, SIZE),
        lambda: te.LayerNormLinear(SIZE, SIZE, normalization="RMSNorm"),
        lambda: te.LayerNormMLP(SIZE, 4096),
        *LAYERS[:3],
    ]

    def in_fp8(seed, branches):
        te.quantization.FP8GlobalStateManager.reset()
        precision = functools.partial(te.autocast, recipe=DelayedScaling())
        history, state, grads = run(seed, branches, layers, precision=precision)
        return history, [each for key, each in state.items() if "_extra" not in key], grads

    fuzz(range(request.config.getoption("--fuzz") // 8), in_fp8)
