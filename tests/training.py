"""Models whose Python leaves no trace, and a loop that trains one beside its eager twin."""

import copy
import re
import time

import torch
from torch import nn

from te_graph_runtime import graph_model
from tests.support import DEVICE, WIDTH, close, grads, randn


class Layer(nn.Module):
    def __init__(self, dropout=0.2):
        super().__init__()
        self.norm, self.dropout = nn.LayerNorm(WIDTH), nn.Dropout(dropout)
        self.up, self.down = nn.Linear(WIDTH, 2 * WIDTH), nn.Linear(2 * WIDTH, WIDTH)
        self.scale = 1.0
        self.to(DEVICE)

    def forward(self, x):
        return x + self.down(self.dropout(torch.tanh(self.up(self.norm(x))))) * self.scale


class Net(nn.Module):
    """`middle` runs between a stack of layers and a last one."""

    def __init__(self, middle=None):
        super().__init__()
        self.stack = nn.Sequential(Layer(), Layer())
        self.middle, self.last = middle or nn.BatchNorm1d(WIDTH), Layer()
        self.to(DEVICE)

    def forward(self, x):
        return self.last(self.middle(self.stack(x)))


def timing_hook(*_):
    """No replay can stand in for it, so the modules around its own run live."""
    time.time()


def one_call(model, step):
    return model(randn()).square().mean()


def train(model, loss_of=one_call, steps=12, first=0):
    """Return each step's loss and gradients, and the final state."""
    optimizer, history = torch.optim.SGD(model.parameters(), lr=0.02), []
    for step in range(first, first + steps):
        torch.manual_seed(step)
        optimizer.zero_grad()
        loss = loss_of(model, step)
        if loss.requires_grad:
            loss.backward()
        history.append((loss.detach().clone(), copy.deepcopy(grads(model))))
        optimizer.step()
    return history, model.state_dict()


def trained(model, loss_of=one_call, steps=12, **options):
    """Train a model under `graph_model`, check it against its twin, and return the handle."""
    twin = copy.deepcopy(model)
    handle = graph_model(model, **options)
    close(train(model, loss_of, steps), train(twin, loss_of, steps))
    return handle


def graphed_units(handle):
    """Return the names of the units that have replayed, without the model's own."""
    return [unit.name.partition(".")[2] for unit in handle if unit.stats.replays]


def is_live(handle):
    """Say whether the whole model runs live, and all its kernels replayed in the last call."""
    return graphed_units(handle) == [""] and bool(re.search(r"replayed \(100%\), and", str(handle)))


def graph_count(handle):
    return sum(len(unit.replays) for unit in handle)
