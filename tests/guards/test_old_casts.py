"""An autocast block around a loop keeps its casts of the first weights, whatever is replayed."""

import contextlib
import dataclasses
import functools
import warnings
from collections.abc import Callable, Sequence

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


@dataclasses.dataclass
class Loop:
    """`blocks` has the number of steps in each outer block."""

    blocks: Sequence[int] = (4, 4, 4)
    outer: Callable = autocast
    around_the_forward: Callable = contextlib.nullcontext
    around_the_update: Callable = contextlib.nullcontext
    wrap_the_update: Callable = lambda step: step
    fused: bool = False
    microbatches: int = 1
    dtype: torch.dtype = torch.float32

    def run(self, entry=None):
        torch.manual_seed(0)
        model = nn.Sequential(nn.Linear(8, 8), nn.Tanh(), nn.Linear(8, 8)).to(DEVICE, self.dtype)
        optimizer = torch.optim.SGD(model.parameters(), 0.5, fused=self.fused)
        batches, losses = [randn(4, 8, dtype=self.dtype) for _ in range(sum(self.blocks))], []
        update = self.wrap_the_update(lambda: optimizer.step())

        def step(x):
            optimizer.zero_grad()
            for _ in range(self.microbatches):
                with self.around_the_forward():
                    loss = (model(x).float() - 1).square().mean()
                if entry == "live step":
                    assert loss.item() >= 0
                loss.backward()
            with self.around_the_update():
                update()
            return loss.detach()

        with self.outer(), self.around_the_forward():
            with autocast(enabled=torch.is_autocast_enabled(DEVICE), cache_enabled=False):
                handle = graphed(entry, model, batches[0])
        if entry in ENTRIES[-2:]:
            handle = step = graph_step(step)
        for steps in self.blocks:
            with self.outer():
                losses += [step(batches.pop()) for _ in range(steps)]
        return torch.stack(losses), handle


def graphed(entry, model, sample):
    if entry == "make_graphed_callables":
        return make_graphed_callables(model, (sample,))
    if entry == "graph_layers":
        return graph_layers([model], lambda: model(sample))
    return graph_model(model) if entry == "graph_model" else None


off = functools.partial(torch.autocast, DEVICE, torch.float16, enabled=False)
uncached = functools.partial(autocast, cache_enabled=False)
WITH_OLD_CASTS = {
    "plain": Loop(),
    "fused": Loop(fused=True),
    "accumulation": Loop(microbatches=5),
    "off for the update": Loop(around_the_update=off),
    "no cache for the update": Loop(around_the_update=uncached),
    "inference mode": Loop(around_the_update=torch.inference_mode),
    "an outer block that is off": Loop(outer=off, around_the_forward=autocast),
    "a compiled update": Loop(wrap_the_update=functools.partial(torch.compile, backend="eager")),
}
WITHOUT = {
    "a block for each step": Loop([1] * 16),
    "no cache": Loop([16], uncached),
    "nothing to cast": Loop([16], dtype=torch.bfloat16),
    "off": Loop([16], off),
}


@pytest.mark.parametrize("entry", ENTRIES)
@pytest.mark.parametrize("name", WITH_OLD_CASTS)
def test_a_block_around_each_epoch(entry, name):
    loop = WITH_OLD_CASTS[name]
    torch.compiler.reset()
    expected, _ = loop.run()
    fresh, _ = dataclasses.replace(loop, blocks=[1] * sum(loop.blocks)).run()
    assert not torch.allclose(expected, fresh, rtol=0.1)
    with pytest.warns(FallbackWarning, match="still has its casts.*End the autocast block"):
        actual, handle = loop.run(entry)
    assert handle.stats.eager["old_casts"] >= len(actual) - 2
    # Nothing can make up for the casts that a replay has left out before a compiled update.
    if name != "a compiled update" or entry not in ENTRIES[:2]:
        torch.testing.assert_close(actual, expected, rtol=2e-2, atol=0)


@pytest.mark.parametrize("entry", ENTRIES)
@pytest.mark.parametrize("name", WITHOUT)
def test_it_replays_where_no_cast_gets_old(entry, name):
    with warnings.catch_warnings():
        warnings.simplefilter("error", FallbackWarning)
        actual, handle = WITHOUT[name].run(entry)
    torch.testing.assert_close(actual, WITHOUT[name].run()[0], rtol=2e-2, atol=0)
    assert handle.stats.replays >= 8


@pytest.mark.parametrize("entry", ENTRIES)
def test_a_first_long_block_that_comes_late_is_reported(entry):
    with pytest.warns(FallbackWarning, match="still has its casts"):
        _, handle = Loop([1] * 12 + [4]).run(entry)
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


def test_a_step_that_only_accumulates():
    def run(wrap):
        torch.manual_seed(0)
        model, losses = nn.Linear(8, 8).to(DEVICE), []
        optimizer = torch.optim.SGD(model.parameters(), 0.1)

        @wrap
        def accumulate(x):
            (loss := (model(x).float() - 1).square().mean()).backward()
            return loss.detach()

        with autocast():
            for _ in range(3):
                losses += [accumulate(randn(4, 8, dtype=torch.float32)) for _ in range(8)]
                optimizer.step()
                optimizer.zero_grad()
        return torch.stack(losses), accumulate

    with pytest.warns(FallbackWarning, match="still has its casts"):
        actual, handle = run(graph_step)
    torch.testing.assert_close(actual, run(lambda step: step)[0], rtol=2e-2, atol=0)
    assert handle.stats.replays
