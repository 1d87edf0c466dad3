"""Models and comparisons for the runtime's tests. Eager PyTorch is the oracle."""

import copy
import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from torch import nn

import te_graph_runtime
from te_graph_runtime import FallbackWarning, make_graphed_callables

ROOT = Path(__file__).parent.parent
DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
WIDTH = 8


def randn(*shape, grad=False, dtype=None):
    return torch.randn(shape or (4, WIDTH), device=DEVICE, dtype=dtype).requires_grad_(grad)


class Block(nn.Module):
    """Reads its input and several activations in backward, and counts its Python runs."""

    def __init__(self, dropout=0.0):
        super().__init__()
        self.norm = nn.LayerNorm(WIDTH)
        self.up, self.down = nn.Linear(WIDTH, 2 * WIDTH), nn.Linear(2 * WIDTH, WIDTH)
        self.dropout = nn.Dropout(dropout)
        self.runs = 0
        self.to(DEVICE)

    def forward(self, x, mask=None, scale=1.0):
        self.runs += 1
        y = self.down(self.dropout(torch.tanh(self.up(self.norm(x))))) * scale
        return x + (y if mask is None else y * mask)


class Lambda(nn.Module):
    """Calls `function(linear, ...)`."""

    def __init__(self, function):
        super().__init__()
        self.linear, self.function = nn.Linear(WIDTH, WIDTH, device=DEVICE), function

    def forward(self, *args, **kwargs):
        return self.function(self.linear, *args, **kwargs)


def linear(**options):
    return nn.Linear(WIDTH, WIDTH, device=DEVICE, **options)


def pair(module=None, args=None, **options):
    """Return a graphed module and its eager twin."""
    module = Block() if module is None else module
    twin = copy.deepcopy(module)
    return make_graphed_callables(module, args or (randn(grad=True),), **options), twin


def stack(depth=3, dropout=0.0, **options):
    """Return a sequence of blocks that were captured together, and its eager twin."""
    model = nn.Sequential(*(Block(dropout) for _ in range(depth)))
    twin = copy.deepcopy(model)
    make_graphed_callables(tuple(model), tuple((randn(grad=True),) for _ in model), **options)
    return model, twin


def close(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=1e-4, atol=1e-5)


def grads(module):
    return {name: parameter.grad for name, parameter in module.named_parameters()}


def same_grads(module, twin):
    close(grads(module), grads(twin))


def both(models, run):
    """Run a function on each model with the same random numbers, and compare all that it did."""
    seed = int(torch.randint(1 << 30, ()))
    results = []
    for model in models:
        torch.manual_seed(seed)
        results.append(run(model))
    close(*results)
    same_grads(*models)
    close(*(dict(model.named_buffers()) for model in models))


def step(model, x=None, **kwargs):
    """Run a forward and a backward. Return copies of the output and the input's gradient."""
    x = randn(grad=True) if x is None else x.detach().clone().requires_grad_(x.requires_grad)
    y = model(x, **kwargs)
    y.float().square().sum().backward()
    return y.detach().clone(), x.grad


def falls_back(models, cause, match, run=step):
    """Check that a call warns once, is counted, and gives eager's result."""
    with pytest.warns(FallbackWarning, match=match) as caught:
        both(models, run)
        both(models, run)
    assert [warning.category for warning in caught].count(FallbackWarning) == 1
    assert models[0].stats.fallbacks == {cause: 2}


def python(*arguments, path=(), **variables):
    """Run Python in a new process that sees the package under test, but no stand-in."""
    source = Path(te_graph_runtime.__file__).parent.parent
    paths = [*map(str, path), str(source), os.environ.get("PYTHONPATH", "")]
    environment = {**os.environ, "PYTHONPATH": os.pathsep.join(paths), **variables}
    command = [sys.executable, *map(str, arguments)]
    result = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=500)
    assert result.returncode == 0, result.stdout + result.stderr
    return result
