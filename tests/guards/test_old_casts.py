"""An autocast block around a loop keeps its casts of the first weights, whatever is replayed."""

import warnings

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

from te_graph_runtime import (
    FallbackWarning,
    graph_layers,
    graph_model,
    graph_step,
    make_graphed_callables,
)
from tests.support import DEVICE, randn

ENTRIES = "make_graphed_callables", "graph_layers", "graph_model", "graph_step", "live step"


def autocast(**options):
    return torch.autocast(DEVICE, torch.bfloat16, **options)


def train(entry, blocks, *, fused=False, microbatches=1, dtype=torch.float32, **options):
    """`blocks` has the number of steps in each autocast block."""
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(8, 8), nn.Tanh(), nn.Linear(8, 8)).to(DEVICE, dtype)
    optimizer = torch.optim.SGD(model.parameters(), 0.5, fused=fused)
    batches, losses = [randn(4, 8, dtype=dtype) for _ in range(sum(blocks))], []

    def step(x):
        optimizer.zero_grad()
        for _ in range(microbatches):
            loss = (model(x).float() - 1).square().mean()
            if entry == "live step":
                assert loss.item() >= 0
            loss.backward()
        optimizer.step()
        return loss.detach()

    with autocast(cache_enabled=False):
        handle = None
        if entry == "make_graphed_callables":
            handle = make_graphed_callables(model, (batches[0],))
        elif entry == "graph_layers":
            handle = graph_layers([model], lambda: model(batches[0]))
        elif entry == "graph_model":
            handle = graph_model(model)
        elif entry is not None:
            handle = step = graph_step(step)
    for steps in blocks:
        with autocast(**options):
            losses += [step(batches.pop()) for _ in range(steps)]
    return torch.stack(losses), handle


@pytest.mark.parametrize("entry", ENTRIES)
@pytest.mark.parametrize("options", [{}, {"fused": True}, {"microbatches": 5}], ids=str)
def test_a_block_around_each_epoch(entry, options):
    expected, _ = train(None, [4, 4, 4], **options)
    assert not torch.allclose(expected, train(None, [1] * 12, **options)[0], rtol=0.1)
    with pytest.warns(FallbackWarning, match="still has its casts.*End the autocast block"):
        actual, handle = train(entry, [4, 4, 4], **options)
    torch.testing.assert_close(actual, expected, rtol=2e-2, atol=0)
    assert handle.stats.eager["old_casts"] >= 10


@pytest.mark.parametrize("entry", ENTRIES)
@pytest.mark.parametrize(
    ("blocks", "options"),
    [([1] * 16, {}), ([16], {"cache_enabled": False}), ([16], {"dtype": torch.bfloat16})],
    ids=["a block for each step", "no cache", "nothing to cast"],
)
def test_it_replays_where_no_cast_gets_old(entry, blocks, options):
    with warnings.catch_warnings():
        warnings.simplefilter("error", FallbackWarning)
        actual, handle = train(entry, blocks, **options)
    torch.testing.assert_close(actual, train(None, blocks, **options)[0], rtol=2e-2, atol=0)
    assert handle.stats.replays >= 8


@pytest.mark.parametrize("entry", ENTRIES)
def test_a_first_long_block_that_comes_late_is_reported(entry):
    with pytest.warns(FallbackWarning, match="still has its casts"):
        _, handle = train(entry, [1] * 12 + [4])
    assert handle.stats.replays and handle.stats.eager["old_casts"] >= 2


@pytest.mark.parametrize("is_reentrant", [False, True])
def test_a_checkpoint_does_not_see_the_look_at_the_cache(is_reentrant):
    layer, x = nn.Linear(8, 8).to(DEVICE), randn(4, 8, dtype=torch.float32).requires_grad_()

    def gradient():
        with autocast():
            y = checkpoint(lambda x: layer(x.sin()).cos(), x, use_reentrant=is_reentrant)
        x.grad = None
        y.sum().backward()
        return x.grad

    expected, handle = gradient(), graph_model(layer)
    for _ in range(6):
        torch.testing.assert_close(gradient(), expected)
    assert handle.stats.replays
