"""`branches` on each entry point. Without a GPU the graphs stay serial, and say why."""

import copy
import io

import pytest
import torch
from torch import nn, optim

from te_graph_runtime import FallbackWarning, describe, graph_layers, graph_step
from te_graph_runtime._branches import brancher, scheduler
from te_graph_runtime._compat import driver
from te_graph_runtime._compat.driver import Edge
from tests.steps import compared, losses, plain_step, state_of
from tests.support import DEVICE, WIDTH, both, close, pair, randn, step
from tests.training import train, trained

pytestmark = pytest.mark.real_clock
TAKEN = 3 if DEVICE == "cuda" else 1


class Towers(nn.Module):
    def __init__(self, middle=torch.tanh):
        super().__init__()
        self.first, self.middle = nn.Linear(WIDTH, WIDTH), middle
        self.towers = nn.ModuleList(nn.Linear(WIDTH, WIDTH) for _ in range(3))
        self.to(DEVICE)

    def forward(self, x):
        x = self.first(x)
        return sum(nn.functional.dropout(self.middle(each(x)), 0.1).sin() for each in self.towers)


def branches_of(graphed):
    return {row.branches for row in describe(graphed, file=io.StringIO())}


def program(wrap, middle=torch.tanh):
    optimizer = optim.Adam((model := Towers(middle)).parameters(), fused=True)
    return losses(wrap(plain_step(model, optimizer)), 26), state_of(model, optimizer)


def test_branches_reach_every_graph():
    models = pair(Towers(), branches=3)
    for _ in range(3):
        both(models, step)
    describe(models[0], file=(printed := io.StringIO()))
    assert branches_of(models[0]) == {TAKEN}
    assert printed.getvalue().count("3 branches" if TAKEN > 1 else "no branches, as") == 2


def test_graph_layers():
    twin = copy.deepcopy(model := nn.Sequential(Towers(), Towers()))
    handle = graph_layers(model, lambda: model(randn()), branches=3)
    close(train(model), train(twin))
    assert branches_of(handle) == {TAKEN}


def test_graph_model(monkeypatch):
    monkeypatch.setattr("te_graph_runtime._dispatch.eager_cost.GPU_BOUND", 1e6)
    assert branches_of(trained(Towers(), branches=3)) == {TAKEN}


def test_graph_step():
    assert branches_of(compared(program, tolerance=0, branches=3)) == {TAKEN}


@pytest.mark.parametrize("value", [0, True, 2.0, "many"])
def test_a_bad_value_is_refused(value):
    with pytest.raises(ValueError, match="branches must be"):
        pair(branches=value)


@pytest.mark.gpu
@pytest.mark.parametrize("least_gain", [-1e6, 1])
def test_auto_keeps_a_layers_branches_only_if_they_gain(least_gain, monkeypatch):
    monkeypatch.setattr(brancher, "LEAST_GAIN", least_gain)
    models = pair(Towers(), branches="auto")
    for _ in range(24):
        both(models, step)
    for row in describe(models[0], file=io.StringIO()):
        assert (row.branches > 1) == (least_gain < 0) and row.critical_path_seconds and row.gain


@pytest.mark.gpu
def test_a_rewired_graph_keeps_the_data_of_each_edge():
    graph, x = torch.cuda.CUDAGraph(keep_graph=True), torch.zeros(1, device=DEVICE)
    with torch.cuda.graph(graph):
        x.add_(1).add_(1).add_(1)
    first, second, third = driver.nodes(raw := graph.raw_cuda_graph())
    programmatic = 1 | 1 << 16
    driver.set_edges(raw, wanted := [Edge(first, second, programmatic), Edge(second, third)])
    assert sorted(driver.edges(raw)) == sorted(wanted)
    graph.replay()


@pytest.mark.gpu
def test_a_lost_dependency_is_reported_and_costs_no_step(monkeypatch):
    def careless(accesses, real=scheduler.dependencies):
        return [set() if index % 3 == 2 else needs for index, needs in enumerate(real(accesses))]

    monkeypatch.setattr(scheduler, "dependencies", careless)
    twin = copy.deepcopy(model := Towers())
    graphed = graph_step(lambda x: model(x).detach(), branches=3, audit=False)
    results = []
    with pytest.warns(FallbackWarning, match="differ with branches"):
        for function in (graphed, lambda x: twin(x).detach()):
            torch.manual_seed(0)
            results.append(losses(function, 8))
    close(*results)
    assert branches_of(graphed) == {1} and graphed.stats.replays


@pytest.mark.gpu
def test_a_fork_to_another_stream_is_a_barrier():
    total, stream = torch.zeros(4 * WIDTH, device=DEVICE), torch.cuda.Stream()

    def middle(x):
        stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(stream):
            total.add_(x.detach().flatten())
        torch.cuda.current_stream().wait_stream(stream)
        return x + total.view_as(x) / 100

    def with_middle(wrap):
        total.zero_()
        return program(wrap, middle), total.clone()

    assert branches_of(compared(with_middle, tolerance=0, branches=3)) == {3}
