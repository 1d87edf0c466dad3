"""A program may keep views of a parameter across its update. Asking for their history raises."""

import pytest
import torch
from torch import nn

from te_graph_runtime import graph_model
from tests import entries
from tests.entries import ENTRIES, Program, net
from tests.steps import compared, state_of
from tests.support import WIDTH, randn


def split(self):
    return self.flat.split(WIDTH)


def sliced_without_grad(self):
    with torch.no_grad():
        return self.flat[:WIDTH], self.flat[WIDTH:]


def model_that_keeps(views):
    def forward(self, x):
        self.scale, self.shift = views(self)
        return self.last(self.linear(x) * self.scale + self.flat[WIDTH:])

    return net(forward, flat=nn.Parameter(randn(2 * WIDTH)))


@pytest.mark.parametrize("entry", ENTRIES)
@pytest.mark.parametrize("views", [split, sliced_without_grad])
def test_a_forward_that_keeps_them(views, entry):
    def make():
        model = model_that_keeps(views)
        return Program(model, state=lambda: hasattr(model, "shift"), steps=16)

    assert entries.replays(entries.compared(make, entry).launched)


@pytest.mark.parametrize("is_live", [False, True])
@pytest.mark.parametrize("views", [split, sliced_without_grad])
def test_a_step_that_reads_them_after_the_update(views, is_live):
    def program(wrap):
        model = model_that_keeps(views)
        optimizer = torch.optim.SGD(model.parameters(), 0.01)
        with torch.no_grad():
            given = model.flat[:2]

        @wrap
        def step(x, view):
            optimizer.zero_grad()
            model(x).square().mean().backward()
            optimizer.step()
            with torch.no_grad():
                total = model.shift.sum() + view.sum()
            return total.item() if is_live else total

        return [step(randn(), given) for _ in range(24)], state_of(model)

    compared(program)


def stale(views):
    owner = nn.ParameterDict({"flat": nn.Parameter(randn(2 * WIDTH))})
    view = views(owner)[0]
    with torch.no_grad():
        owner.flat.add_(1)
    return view


@pytest.mark.parametrize("entry", ENTRIES[1:])  # The first asks for `allow_unused_input`.
@pytest.mark.parametrize("views", [split, sliced_without_grad])
def test_a_forward_that_gets_one_and_detaches_it(views, entry):
    def make():
        model, view = net(lambda self, x, v: self.last(self.linear(x) * v.detach())), stale(views)
        return Program(model, arguments=lambda x: (x, view), steps=16)

    assert entries.replays(entries.compared(make, entry).launched)


def test_a_forward_that_differentiates_one_raises_as_eager_does():
    model = net(lambda self, x, v: self.last(self.linear(x) * v))
    graphs = graph_model(model)
    for _ in range(6):
        model(randn(), randn(WIDTH).requires_grad_()).sum().backward()
    assert graphs.stats.replays
    with pytest.raises(RuntimeError, match="is a view and its base"):
        model(randn(), stale(split))
