"""``graph_layers``."""

import copy

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

from te_graph_runtime import FallbackWarning, graph_layers
from tests.support import DEVICE, Block, both, close, linear, randn, step


class Model(nn.Module):
    """Calls its layers out of their listed order, one of them twice, with a keyword."""

    def __init__(self):
        super().__init__()
        self.stem = nn.Sequential(linear(), nn.BatchNorm1d(8, device=DEVICE), nn.Dropout(0.1))
        self.layers = nn.ModuleList(Block(0.25) for _ in range(3))

    def forward(self, x):
        x, mask = self.stem(x), x.detach() > 0
        for index in (2, 0, 1, 0):
            x = self.layers[index](x, mask=mask)
        return x


def twins():
    model = Model()
    return model, copy.deepcopy(model)


def test_one_call_trains_like_eager_and_leaves_no_trace():
    model, twin = twins()
    x = randn()
    torch.manual_seed(1)
    expected = randn()
    torch.manual_seed(1)
    handle = graph_layers(model.layers, lambda: model(x), on_fallback="error")
    close((randn(), model.state_dict()), (expected, twin.state_dict()))
    both((model, twin), step)
    both((model, twin), step)
    assert (handle.stats.replays, handle.stats.fallbacks) == (8, {})
    assert not nn.modules.module._global_forward_pre_hooks


@pytest.mark.parametrize("direct", [False, True])
def test_each_run_adds_a_shape(direct):
    model, twin = twins()
    runs = [lambda rows=rows: model(randn(rows, 8)) for rows in (3, 8, 3, 5)]
    handle = graph_layers(model.layers, *runs, direct_param_grads=direct)
    assert [len(graphed.replays) for graphed in handle] == [6, 3, 3]
    for rows in (5, 3, 8, 8, 3):
        both((model, twin), lambda each, rows=rows: step(each, randn(rows, 8)))
    assert handle.stats.replays == 20
    with pytest.warns(FallbackWarning, match=r"\(7, 8\)"):
        both(
            (model, twin), lambda each: step(each, randn(7, 8)), replays=[], fallbacks={"shape": 4}
        )
    assert handle.stats.fallbacks == {"shape": 4}


def test_two_shapes_in_flight_fall_back():
    model, twin = twins()
    runs = [lambda rows=rows: model(randn(rows, 8)) for rows in (3, 8)]
    handle = graph_layers(model.layers, *runs, on_fallback="silent")
    both(
        (model, twin),
        lambda m: (m(randn(3, 8)).sum() * m(randn(8, 8)).sum()).backward(),
        fallbacks={"order": 4},
    )
    assert handle.stats.fallbacks == {"order": 4}


def test_the_runs_autocast_is_captured():
    def forward(model, x):
        with torch.autocast(DEVICE, torch.bfloat16):
            return model(x)

    model = nn.Sequential(Block(), Block())
    twin = copy.deepcopy(model)
    graph_layers(model, lambda: forward(model, randn(grad=True)), on_fallback="error")
    both((model, twin), lambda each: step(lambda x: forward(each, x)))


def test_hooks_on_a_layer_run_around_each_replay():
    model, twin = twins()
    for each in (model, twin):
        each.layers[1].register_forward_pre_hook(lambda module, args: (args[0] * 2,))
        each.layers[1].register_forward_hook(lambda module, args, output: output + 1)
    graph_layers(model.layers, lambda: model(randn()), on_fallback="error")
    both((model, twin), step)


def test_the_handle_resets_on_exit():
    model, twin = twins()
    with graph_layers(model.layers, lambda: model(randn())) as handle:
        both((model, twin), step)
    both((model, twin), lambda each: step(each, randn(2, 8)), replays=[])
    assert handle.stats.replays == 4
    assert not any("forward" in vars(layer) for layer in model.layers)


def test_bad_calls_name_the_cause():
    model = Model()

    def run():
        return model(randn())

    with pytest.raises(TypeError, match="must be a function"):
        graph_layers(model.layers, run())
    with pytest.raises(TypeError, match="takes no `_order`"):
        graph_layers(model.layers, run, _order=[1, -1])
    with pytest.raises(ValueError, match=r"No run called Block\[3\]"):
        graph_layers([*model.layers, Block()], run)
    with pytest.raises(ValueError, match="part of another"):
        graph_layers([model.layers[0], model.layers[0].up], run)
    with pytest.raises(RuntimeError, match="take the backward out"):
        graph_layers(model.layers, lambda: run().sum().backward())
    assert not any(layer._forward_pre_hooks or layer._forward_hooks for layer in model.layers)


def test_layers_in_eval_mode_train_too():
    models = twins()
    for each in models:
        each.layers[0].eval()
    handle = graph_layers(models[0].layers, lambda: models[0](randn()), on_fallback="error")
    both(models, step)
    assert handle.stats.replays == 4


def test_a_run_in_the_other_mode_leaves_every_flag_as_it_was():
    model, twin = twins()

    def evaluate(each, x):
        with torch.no_grad():
            y = each.eval()(x).clone()
        each.train().layers[1].dropout.eval()
        return y

    evaluate(twin, randn())
    runs = lambda: evaluate(model, randn()), lambda: model(randn())
    handle = graph_layers(model.layers, *runs, on_fallback="error")
    both((model, twin), lambda each: (step(each), evaluate(each, randn())))
    assert handle.stats.replays == 8


def test_shapes_that_the_first_layers_cannot_tell_apart():
    def forward(model, rows):
        return model[1](model[0](randn(grad=True)).mean(0) + randn(rows, 8))

    model = nn.ModuleList([Block(), Block()])
    twin = copy.deepcopy(model)
    handle = graph_layers(
        model, lambda: forward(model, 2), lambda: forward(model, 6), on_fallback="error"
    )
    for rows in (2, 6, 2):
        both((model, twin), lambda each, rows=rows: forward(each, rows).square().sum().backward())
    assert [len(graphed.replays) for graphed in handle] == [1, 2]


def test_a_reentrant_checkpoint_around_several_layers():
    def run(model):
        return checkpoint(model, randn(grad=True), use_reentrant=True)

    model = nn.Sequential(Block(), Block())
    twin = copy.deepcopy(model)
    graph_layers(model, lambda: run(model), on_fallback="error")
    both((model, twin), lambda model: run(model).sum().backward())
