"""TorchScript compiles a graphed model as it does the eager one, and leaves it graphed."""

import copy
import io

import pytest
import torch
from torch import nn

from te_graph_runtime import graph_layers, graph_model, graph_step, make_graphed_callables
from tests import launches
from tests.steps import losses
from tests.support import DEVICE, WIDTH, close, linear, randn
from tests.training import Layer, Net, train

pytestmark = [
    pytest.mark.filterwarnings("ignore:.*torch.jit"),
    pytest.mark.skipif(not hasattr(torch.jit, "script"), reason="torch 2.16 has no TorchScript"),
]


def layers_of(model):
    return (*model.stack, model.last)


ENTRIES = {
    "graph_model": graph_model,
    "graph_layers": lambda model: graph_layers(layers_of(model), lambda: model(randn(grad=True))),
    "graph_layers without a run": lambda model: graph_layers(layers_of(model)),
    "the whole as a callable": lambda model: make_graphed_callables(model, (randn(),)),
    "layers as callables": lambda model: make_graphed_callables(
        layers_of(model), [(randn(grad=True),)] * 3
    ),
}


@pytest.mark.parametrize("entry", ENTRIES)
def test_a_trained_model_is_scripted_and_goes_on_replaying(entry):
    model = Net()
    twin = copy.deepcopy(model)
    ENTRIES[entry](model)
    close(train(model), train(twin))
    before = [(module, dict(vars(module))) for module in model.modules()]

    scripted, expected, x = torch.jit.script(model), torch.jit.script(twin), randn()
    assert scripted.code == expected.code and not hasattr(scripted, "stats")
    assert scripted.last.up.weight is model.last.up.weight
    torch.jit.save(scripted.eval(), file := io.BytesIO())
    close(torch.jit.load(io.BytesIO(file.getvalue()))(x), expected.eval()(x))

    assert list(model.modules()) == [module for module, _ in before]
    assert all(vars(m)[name] is value for m, own in before for name, value in own.items())
    with launches.counted() as launched:
        close(train(model, first=12), train(twin, first=12))
    assert launched["backward"] >= 10 and not launched["capture"]


class Mixed(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer, self.done = Layer(0.0), torch.jit.script(linear())
        self.layers = nn.ModuleList([self.layer, Layer(0.0)])
        self.register_module("absent", None)

    def forward(self, x, scale: float = 2.0):
        for layer in self.layers:
            x = layer(x)
        return self.done(self.layer(x)) * scale

    @torch.jit.export
    def half_of(self, x):
        return self.layer(x) / 2


@pytest.mark.parametrize("is_reset", [False, True])
def test_defaults_exports_and_shared_or_scripted_parts(is_reset):
    model, x = Mixed(), randn()
    twin = copy.deepcopy(model)
    make_graphed_callables(model.layer, (x,))(x).sum().backward()
    assert model.layer.stats.replays == 1
    if is_reset:
        model.layer.reset()
    scripted = torch.jit.script(model)
    close((scripted(x), scripted.half_of(x)), (twin(x), twin.half_of(x)))


class Trainable(nn.Module):
    def __init__(self):
        super().__init__()
        self.linear = nn.Linear(WIDTH, WIDTH, device=DEVICE)

    def forward(self, x):
        return self.linear(x)

    @graph_step
    def evaluate(self, x):
        return self(x).detach()


def test_a_module_with_a_decorated_method():
    model, x = Trainable(), randn()
    torch.jit.script(Trainable())
    losses(model.evaluate, 8)
    close(torch.jit.script(model)(x), model.evaluate(x))
    assert model.evaluate.stats.replays
