"""The graphs stay inside the memory budget, and a graph that gains nothing is not kept."""

import copy

import pytest
import torch
from torch import nn

from te_graph_runtime import FallbackWarning, graph_model
from te_graph_runtime._compat import cuda
from te_graph_runtime._dispatch import eager_cost, learner
from tests import launches
from tests.support import DEVICE, WIDTH, close, randn
from tests.training import Layer, Net, graph_count, graphed_units, one_call, train, trained


def bytes_of_one(model, loss_of=one_call):
    with trained(model, loss_of, 3) as handle:
        return handle.memory_bytes


def three_layers():
    return nn.ModuleList(Layer() for _ in range(3))


def test_the_pool_that_has_gone_unused_longest_is_evicted():
    def loss_of(model, step):
        return one_call(model[step // 4], step)

    handle = trained(three_layers(), loss_of, memory_budget=2.5 * bytes_of_one(Layer()))
    assert [len(unit.replays) for unit in handle] == [0, 1, 1]


def test_pools_in_use_are_not_evicted_for_each_other():
    def loss_of(model, step):
        return one_call(model[step % 3], step)

    budget = 2.5 * bytes_of_one(Layer())
    with pytest.warns(FallbackWarning, match="would not fit.*Raise memory_budget"):
        handle = trained(three_layers(), loss_of, 30, memory_budget=budget)
    assert graphed_units(handle) == ["0", "1"] and handle.memory_bytes <= budget


def test_a_shape_that_is_too_large_runs_eagerly_and_the_others_replay():
    budget, model = 2 * bytes_of_one(Net()), Net()
    twin, handle = (
        copy.deepcopy(model),
        graph_model(model, memory_budget=budget, on_fallback="silent"),
    )

    def loss_of(each, step):
        assert handle.memory_bytes <= budget
        return each(randn((4, 3, budget // 64)[step % 3], WIDTH)).square().mean()

    close(train(model, loss_of, 30)[0][-1][0], train(twin, loss_of, 30)[0][-1][0])
    assert graph_count(handle) == 2 and handle.stats.eager["memory"] == 8


def test_running_out_of_memory_in_a_capture_means_eager():
    class Hungry(Layer):
        def forward(self, x):
            if cuda.is_capturing() and len(x) == 5:
                if DEVICE == "cpu":
                    raise torch.OutOfMemoryError
                torch.empty(1 << 40, device=DEVICE)
            return super().forward(x)

    def loss_of(model, step):
        return model(randn(4 + step % 3, WIDTH)).mean() + one_call(model, step)

    with pytest.warns(FallbackWarning, match="ran out of memory"):
        handle = trained(Net(Hungry()), loss_of, 18)
    assert handle.stats.eager["memory"] == 4 and graphed_units(handle) == [""]


def test_a_gpu_that_others_keep_busy_does_not_stop_small_kernels_from_being_graphed(monkeypatch):
    monkeypatch.setattr(cuda, "Stopwatch", launches.BusyGpu)
    assert trained(Net(), on_fallback="error").stats.replays == 10


def test_no_gain_is_reported_and_looked_at_again(monkeypatch):
    idle = cuda.Stopwatch
    monkeypatch.setattr(eager_cost, "LARGE_RESULTS", 0)
    monkeypatch.setattr(learner, "REFUSAL_LIFE", 6)

    def loss_of(model, step):
        monkeypatch.setattr(cuda, "Stopwatch", launches.BusyGpu if step < 6 else idle)
        return one_call(model, step)

    handle = trained(Net(), loss_of, 16, on_fallback="error")
    assert handle.stats.eager["no_gain"] == 7 and handle.stats.replays == 4
    assert "keeps the GPU busy" in str(handle)


@pytest.mark.gpu
@pytest.mark.real_clock
def test_a_model_that_keeps_the_gpu_busy_is_never_captured():
    model = nn.Sequential(*(nn.Linear(4096, 4096) for _ in range(4))).cuda()
    handle = trained(model, lambda model, _: model(randn(8192, 4096)).mean(), 6)
    assert handle.stats.eager["no_gain"] == 3 and not handle.memory_bytes


@pytest.mark.gpu
def test_memory_is_flat_with_a_hundred_shapes():
    model, budget, reserved = Net(), 64 << 20, []
    handle = graph_model(model, memory_budget=budget, on_fallback="silent")
    for step in range(10_000):
        model(randn(64 + 16 * (step * 37 % 100), WIDTH)).mean().backward()
        assert handle.memory_bytes <= budget
        if step in (7_500, 9_999):
            torch.cuda.empty_cache()
            reserved.append(torch.cuda.memory_reserved())
    assert handle.stats.share_replayed > 0.5 and reserved[1] <= reserved[0] + (4 << 20)
