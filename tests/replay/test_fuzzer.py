"""Random modules with state, run by random programs that keep outputs, against eager.

``--fuzz N`` sets the number of seeds. A failure names its seed, which repeats it.
"""

import copy
import random

import pytest
import torch
from torch import Tensor, nn

from te_graph_runtime import graph_layers, make_graphed_callables
from tests import launches
from tests.support import DEVICE, WIDTH, grads, randn

pytestmark = pytest.mark.long

SEEDS_IN_A_TEST = 10
ROWS = (4, 6, 3)


def average(self, y):
    if self.training:
        self.mean = 0.5 * self.mean + y.detach().mean(0)
    return y - self.mean


def average_data(self, y):
    self.drift.data = 0.5 * self.drift + y.detach().mean(0)
    return y + self.drift


def average_in_place(self, y):
    self.level.lerp_(y.detach().mean(0), 0.25)
    return y + self.level


def recurrence(self, y):
    h, c = self.pair or (0, 1)
    y = y + h * c
    self.pair = y.detach().mean(0).sin(), y.detach().mean().cos()
    return y


def statistic(self, y):
    self.statistic = y.square().mean()
    return y


def log(self, y):
    self.log.append(y.detach()[0])
    return y


def tally(self, y):
    if torch.is_grad_enabled():
        self.tally += y.detach().sum()
    return y


FEATURES = {
    "average": average,
    "average_data": average_data,
    "average_in_place": average_in_place,
    "recurrence": recurrence,
    "statistic": statistic,
    "log": log,
    "tally": tally,
    "tanh": lambda self, y: y.tanh(),
    "dropout": lambda self, y: self.dropout(y),
    "norm": lambda self, y: self.norm(y),
    "gains": lambda self, y: y * self.gains[0] * self.gains[1],
    "optional": lambda self, y: y + getattr(self, "steer", 0),
}
EXTRAS = {
    "nothing": lambda x, y: None,
    "a view": lambda x, y: y[:, 0],
    "itself": lambda x, y: y,
    "the input": lambda x, y: x,
    "detached": lambda x, y: y.detach(),
    "a root at zero": lambda x, y: (y * 0).square().sum().sqrt(),
}
STATE = ("mean", "drift", "level", "pair", "statistic", "log", "tally", "last")


class Layer(nn.Module):
    def __init__(self, rng):
        super().__init__()
        self.linear, self.dropout = nn.Linear(WIDTH, WIDTH), nn.Dropout(0.25)
        self.norm = nn.BatchNorm1d(WIDTH)
        for name in ("mean", "drift", "level"):
            self.register_buffer(name, torch.randn(WIDTH))
        self.register_buffer("tally", torch.zeros(()))
        self.pair, self.log, self.gains = None, [], [1.5, randn(WIDTH)]
        self.features = rng.sample(list(FEATURES), rng.randint(0, 4))
        self.extra, self.remembers = rng.choice(list(EXTRAS)), rng.random() < 0.2

    def forward(self, x):
        if self.remembers:
            self.last = x.detach()
        y = self.linear(x)
        for name in self.features:
            y = FEATURES[name](self, y)
        return (y := y * 0.5), EXTRAS[self.extra](x, y)


class Model(nn.ModuleList):
    def forward(self, x):
        extras = []
        for layer in self:
            x, extra = layer(x)
            extras.append(extra)
        return x, extras


def forward(model, rng, kept, rows=None):
    y, extras = model(x := randn(rows or rng.choice((4, 4, 4, *ROWS)), WIDTH, grad=True))
    for tensor in (x, y, *extras):
        if tensor is not None and rng.random() < 0.3:
            kept.append(
                rng.choice([Tensor.detach, lambda t: t.data, lambda t: t.detach()[None]])(tensor)
            )
    used = [e for e in extras if e is not None and e.ndim and rng.random() < 0.5]
    return y.square().mean() + sum(extra.mean() for extra in used)


def train(model, rng, kept):
    (loss := forward(model, rng, kept)).backward()
    kept.append(loss.detach())


def two_forwards(model, rng, kept):
    target = forward(model, rng, kept).detach()
    (forward(model, rng, kept) - target).square().backward()


def validate(model, rng, kept):
    with rng.choice([torch.no_grad, torch.no_grad, torch.enable_grad])():
        kept.append(forward(model.train(rng.random() < 0.3), rng, kept, 4).detach())
    model.train()


def update(model, rng, kept):
    kept.append(copy.deepcopy(grads(model)))
    with torch.no_grad():
        for parameter in (p for p in model.parameters() if p.grad is not None):
            parameter.sub_(0.01 * parameter.grad.clamp(-1, 1))
    model.zero_grad()


def keep_state(model, rng, kept):
    layer = rng.choice(model)
    kept.extend(getattr(layer, name, None) for name in ("mean", "pair", "statistic", "last"))


CHANGES = (
    lambda layer: setattr(layer, "pair", None),
    lambda layer: setattr(layer, "mean", randn(WIDTH)),
    lambda layer: setattr(layer, "log", []),
    lambda layer: layer.log.clear(),
    lambda layer: layer.level.zero_(),
    lambda layer: layer.gains[1].mul_(0.5),
    lambda layer: layer.gains.__setitem__(0, 0.75),
    lambda layer: setattr(layer, "steer", randn(WIDTH)),
    lambda layer: setattr(layer, "level", randn(WIDTH)),
)


def change(model, rng, kept):
    rng.choice(CHANGES)(rng.choice(model))


ACTIONS = (train, train, train, two_forwards, validate, update, keep_state, change)


def program(model, seed):
    rng, kept = random.Random(seed), []
    torch.manual_seed(seed)
    for _ in range(3):
        forward(model, rng, kept, 4).backward()
    for action in rng.choices(ACTIONS, k=12):
        action(model, rng, kept)
    state = [getattr(layer, name, None) for layer in model for name in STATE]
    return kept, state, grads(model), dict(model.named_buffers())


def capture(model, rng):
    options = {
        name: rng.random() < 0.25 for name in ("direct_param_grads", "clone_outputs", "audit")
    }
    options["on_fallback"] = "silent"
    if rng.random() < 0.3:
        make_graphed_callables(tuple(model), [(randn(grad=True),) for _ in model], **options)
        return

    @torch.no_grad()
    def evaluation():
        model.eval()(randn())
        model.train()

    runs = [lambda n=n: model(randn(n, WIDTH, grad=True)) for n in ROWS[: rng.randint(1, 2)]]
    graph_layers(model, *runs, *[evaluation] * rng.randint(0, 1), **options)


def pytest_generate_tests(metafunc):
    metafunc.parametrize("first", range(0, metafunc.config.getoption("fuzz"), SEEDS_IN_A_TEST))


def test_random_programs_equal_eager(first):
    for seed in range(first, first + SEEDS_IN_A_TEST):
        torch.manual_seed(seed)
        rng = random.Random(seed)
        model = Model(Layer(rng) for _ in range(rng.randint(1, 3))).to(DEVICE)
        twin = copy.deepcopy(model)
        capture(model, rng)
        with launches.counted() as launched:
            actual = program(model, seed)
        torch.testing.assert_close(
            actual,
            program(twin, seed),
            rtol=1e-3,
            atol=1e-4,
            msg=lambda m, s=seed: f"seed {s}: {m}",
        )
        assert launched["forward"] and launched["backward"], f"seed {seed} never replayed"
        assert not any(layer.stats.fallbacks["audit"] for layer in model), f"seed {seed}"
