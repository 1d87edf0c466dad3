"""Calls that must see each operator run eagerly, and every eager call is counted and explained."""

import copy
import warnings

import pytest
import torch
from torch import nn
from torch.autograd import forward_ad

from te_graph_runtime import (
    CaptureError,
    FallbackWarning,
    graph_layers,
    make_graphed_callables,
)
from te_graph_runtime._compat import cuda
from tests.support import DEVICE, Block, Lambda, both, close, falls_back, linear, pair, randn, step


def dual(model):
    with forward_ad.dual_level():
        return forward_ad.unpack_dual(model(forward_ad.make_dual(randn(), randn()))).tangent


def traced(model):
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", DeprecationWarning)
        return torch.jit.trace(model, randn(), check_trace=False)(randn())


TRANSFORMS = {
    "grad": lambda model: torch.func.grad(lambda x: model(x).square().sum())(randn()),
    "vmap": lambda model: torch.vmap(model)(randn(3, 4, 8)),
    "jvp": lambda model: torch.func.jvp(model, (randn(),), (randn(),)),
    "forward_ad": dual,
    **({"jit.trace": traced} if hasattr(torch.jit, "trace") else {}),
}


@pytest.mark.parametrize("run", TRANSFORMS.values(), ids=TRANSFORMS)
def test_a_transform_runs_eagerly(run):
    models = pair(nn.Sequential(linear(), nn.Tanh()), on_fallback="silent")
    both(models, run, replays=[], fallbacks={"transform": 1})
    both(models, step)


def test_a_sparse_argument_runs_eagerly():
    def run(model):
        return model(randn(), torch.eye(4, device=DEVICE).roll(1, 1).to_sparse())

    def convolution():
        return Lambda(lambda layer, x, edges: edges @ layer(x))

    with pytest.warns(FallbackWarning, match="sparse"):
        models = pair(convolution(), (randn(), randn(4, 4).to_sparse()), on_fallback="warn")
    both(models, run, replays=[], fallbacks={"structure": 1})
    models = pair(convolution(), (randn(), randn(4, 4)))
    falls_back(models, "structure", "sparse", run)
    both(models, lambda model: model(randn(), randn(4, 4)))


@pytest.mark.gpu
def test_a_trainable_argument_on_the_host_runs_eagerly():
    def run(model):
        scale = torch.tensor(2.0, requires_grad=True)
        model(randn(), scale).sum().backward()
        return scale.grad

    def scaled():
        return Lambda(lambda layer, x, scale: layer(x) * scale)

    with pytest.warns(FallbackWarning, match="is on the CPU"):
        models = pair(scaled(), (randn(), torch.tensor(2.0, requires_grad=True)))
    both(models, run, replays=[], fallbacks={"no_cuda": 1})
    models = pair(scaled(), (randn(), torch.tensor(2.0)))
    falls_back(models, "constant", "Such calls", run)
    both(models, lambda model: model(randn(), torch.tensor(2.0)))


def test_the_async_allocator_is_refused_by_name(monkeypatch):
    monkeypatch.setattr(cuda, "allocator_backend", lambda: "cudaMallocAsync")
    with pytest.warns(FallbackWarning, match="backend:cudaMallocAsync"):
        models = pair()
    both(models, step, replays=[], fallbacks={"allocator": 1})


@pytest.mark.slow
@pytest.mark.parametrize("how", ["wrapped", "in place"])
def test_a_layer_with_graphs_of_its_own_is_refused_by_name(how):
    layer = Block()
    if how == "wrapped":
        layer = torch.compile(layer, mode="reduce-overhead")
    else:
        layer.compile(mode="reduce-overhead")
    with pytest.raises(CaptureError, match="reduce-overhead"):
        graph_layers([layer], lambda: layer(randn()))


def layers(*more_runs, training=True, **options):
    model = nn.Sequential(Block(), Block(), Block()).train(training)
    twin = copy.deepcopy(model)
    return (model, twin), graph_layers(
        model, lambda: model(randn(grad=True)), *more_runs, **options
    )


def test_one_warning_covers_all_layers_and_its_advice_fits_the_function():
    models, graphs = layers()
    with pytest.warns(FallbackWarning, match="give graph_layers a run with this one") as caught:
        both(models, lambda model: step(model, randn(2, 8)), replays=[], fallbacks={"shape": 3})
    assert len(caught) == 1
    both(models, lambda model: step(model, randn()))
    with torch.no_grad():
        models[0].eval()(randn())
    assert graphs.stats.eager == {"shape": 3, "no_graph": 3}
    assert "3 of 9 calls replayed (33%); eager: shape 3, no_graph 3" in str(graphs)


@pytest.mark.no_replay
@pytest.mark.parametrize("policy", ["warn", "error"])
def test_graphs_that_never_replay_are_reported_once(policy):
    models, _ = layers(training=False, on_fallback=policy)
    with pytest.warns(FallbackWarning, match="never replayed.* graphed in eval mode") as caught:
        for _ in range(3):
            both([model.train() for model in models], step, replays=[])
    assert len(caught) == 1


@pytest.mark.no_replay
def test_disabled_runs_the_layers_eagerly_under_any_policy():
    models, graphs = layers(on_fallback="error")
    with graphs.disabled():
        both(models, step, replays=[])
    assert graphs.stats.eager == {"disabled": 3}


def test_the_graphs_replay_again_after_disabled():
    models = pair(on_fallback="error")
    with models[0].forward.disabled():
        both(models, step, replays=[])
    both(models, step)


def test_the_phases_of_a_gan_all_replay():
    def critic_loss(model):
        return model[1](randn()).mean() - model[1](model[0](randn()).detach()).mean()

    def generator_loss(model):
        return model(randn()).mean()

    model = nn.Sequential(Block(), Block())
    twin = copy.deepcopy(model)
    graph_layers(model, lambda: critic_loss(model), lambda: generator_loss(model))
    for loss in (critic_loss, generator_loss) * 2:
        both((model, twin), lambda model, loss=loss: loss(model).backward())


def test_the_cause_is_that_of_the_nearest_graph():
    model = nn.Sequential(Block())
    graph_layers(model, lambda: model(randn()), lambda: model(randn(grad=True)))
    pending = model(randn(grad=True))
    with pytest.warns(FallbackWarning, match="still awaits its backward"):
        model(randn(grad=True))
    assert model[0].stats.fallbacks == {"order": 1} and pending.requires_grad


def test_capture_under_anomaly_mode():
    with torch.autograd.set_detect_anomaly(True):
        both(layers()[0], lambda model: step(model, randn()))
        assert torch.is_anomaly_enabled()


def test_a_layer_may_differentiate_inside_its_forward():
    def forces(layer, x):
        return torch.autograd.grad(layer(x).tanh().sum(), x, create_graph=True)[0]

    model = nn.Sequential(Lambda(forces))
    twin = copy.deepcopy(model)
    graph_layers(model, lambda: model(randn(grad=True)))
    both((model, twin), step)


def test_a_pool_handle_can_be_used_again_after_reset():
    pool = torch.cuda.graph_pool_handle()
    (graphed, twin), x = pair(pool=pool), randn()
    kept = graphed(x)
    graphed.reset()
    make_graphed_callables(graphed, (randn(2, 8),), pool=pool)
    both((graphed, twin), lambda model: step(model, randn(2, 8)))
    close(kept, twin(x))
