"""Activation checkpointing, of both kinds and with dropout."""

import functools

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint, set_checkpoint_early_stop

from te_graph_runtime import FallbackError
from tests.support import Block, both, pair, randn, stack, step


@pytest.fixture(params=[False, True], ids=["non-reentrant", "reentrant"])
def checkpointed(request):
    return functools.partial(checkpoint, use_reentrant=request.param)


def drop(x):
    return nn.functional.dropout(x.sin(), 0.25)


@pytest.mark.parametrize("direct", [False, True])
def test_inside_a_graphed_module(checkpointed, direct):
    class Inner(nn.Module):
        def __init__(self):
            super().__init__()
            self.first, self.second = Block(0.5), Block(0.5)

        def forward(self, x):
            x = checkpointed(self.first, drop(x))
            return drop(checkpointed(lambda y: drop(checkpointed(self.second, y)), x))

    models = pair(Inner(), on_fallback="error", direct_param_grads=direct)
    for _ in range(3):
        both(models, lambda model: (step(lambda x: drop(model(drop(x)))), randn()))


@pytest.mark.parametrize("direct", [False, True])
@pytest.mark.parametrize("early_stop", [False, True])
@pytest.mark.parametrize("regions", ["each", "all", "mixed"])
def test_around_modules_that_share_a_pool(checkpointed, regions, early_stop, direct):
    def forward(model, x):
        if regions == "each":
            for block in model:
                x = checkpointed(lambda y, block=block: drop(block(drop(y))), x)
            return x
        if regions == "all":
            return checkpointed(lambda y: drop(model(y)), x)
        return model[2](checkpointed(lambda y: model[1](drop(model[0](y))), x))

    models = stack(dropout=0.5, on_fallback="error", direct_param_grads=direct)
    with set_checkpoint_early_stop(early_stop):
        for _ in range(2):
            both(models, lambda model: (step(functools.partial(forward, model)), randn()))


@pytest.mark.parametrize("joint", [False, True])
def test_two_forwards_before_their_backwards(checkpointed, joint):
    def run(model):
        losses = [
            model[2](checkpointed(lambda y: drop(model[:2](y)), randn(grad=True))).square().sum()
            for _ in range(2)
        ]
        for loss in [sum(losses)] if joint else losses:
            loss.backward()

    models = stack(dropout=0.5, on_fallback="silent")
    both(models, run, fallbacks={"order": 3})
    assert [block.stats.fallbacks for block in models[0]] == [{"order": 1}] * 3


@pytest.mark.no_replay
def test_a_forward_that_fell_back_is_recomputed_eagerly(checkpointed):
    models = pair(Block(0.5), on_fallback="silent")
    both(
        models,
        lambda m: step(lambda x: checkpointed(lambda y: drop(m(y)), x), randn(2, 8, grad=True)),
        replays=[],
        fallbacks={"shape": 1},
    )
    assert models[0].stats.replays == 0


@pytest.mark.parametrize("change", ["child", "mode"])
def test_a_recomputation_never_falls_back(checkpointed, change):
    graphed, _ = pair(Block(0.5), on_fallback="silent")
    loss = checkpointed(lambda x: drop(graphed(x)), randn(grad=True)).sum()
    {"child": graphed.dropout.eval, "mode": graphed.eval}[change]()
    with pytest.raises(FallbackError, match="same route"):
        loss.backward()


def test_other_saved_tensor_hooks_do_no_harm():
    def run(model):
        with torch.autograd.graph.save_on_cpu():
            return step(lambda x: drop(model(x)))

    both(stack(on_fallback="error"), run)


def test_offloading_inside_a_checkpoint():
    def offloaded(model, x):
        with torch.autograd.graph.save_on_cpu():
            y = model(x)
        return y.sin()

    def run(model):
        return step(functools.partial(checkpoint, offloaded, model, use_reentrant=False))

    models = pair(Block(0.5))
    for _ in range(3):
        both(models, run, replays=["forward", "backward"])
