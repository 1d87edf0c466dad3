import copy
import warnings

import pytest
import torch
from torch import nn

from te_graph_runtime import FallbackError, FallbackWarning, make_graphed_callables
from te_graph_runtime._compat import cuda
from tests.support import DEVICE, Block, both, close, pair, randn, step


@pytest.fixture
def no_device(monkeypatch):
    monkeypatch.setattr(cuda, "available", lambda: False)


def test_without_a_device_the_callables_are_eager(no_device):
    with pytest.warns(FallbackWarning, match="no CUDA device"):
        graphed, twin = pair()
    both((graphed, twin), step, replays=[], fallbacks={"no_cuda": 1})
    assert (graphed.stats.replays, graphed.stats.fallbacks) == (0, {"no_cuda": 1})
    graphed.backward_dw(), graphed.reset()


def test_without_a_device_some_things_must_raise(no_device):
    with pytest.raises(FallbackError, match="no CUDA device"):
        pair(on_fallback="error")
    with pytest.raises(FallbackError, match="cannot stand in for `_order`"):
        make_graphed_callables((Block(),), ((randn(),),), _order=[1, -1], on_fallback="silent")


def test_a_module_on_another_kind_of_device_is_eager():
    elsewhere = "cpu" if DEVICE == "cuda" else "meta"
    x = torch.ones(2, device=elsewhere)
    with pytest.warns(FallbackWarning, match=f"it is on {elsewhere}"):
        graphed = make_graphed_callables(nn.Linear(2, 3, device=elsewhere), (x,))
    assert graphed(x).shape == (3,)


@pytest.mark.no_replay
@pytest.mark.parametrize(("variable", "argument"), [("ERROR", None), ("silent", "error")])
def test_the_argument_overrides_the_variable(monkeypatch, variable, argument):
    monkeypatch.setenv("TE_GRAPH_RUNTIME_FALLBACK", variable)
    graphed, _ = pair(on_fallback=argument)
    with pytest.raises(FallbackError, match=r"Block: `x` was captured as .*\(4, 8\).*\(2, 8\)"):
        graphed(randn(2, 8))


def test_bad_policies_are_refused(monkeypatch):
    with pytest.raises(ValueError, match="on_fallback must be one of"):
        pair(on_fallback="loud")
    monkeypatch.setenv("TE_GRAPH_RUNTIME_FALLBACK", "loud")
    with pytest.raises(ValueError, match="TE_GRAPH_RUNTIME_FALLBACK must be one of"):
        pair()


@pytest.mark.no_replay
def test_one_warning_for_each_cause_at_the_users_line():
    graphed, _ = pair()
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        for rows in (1, 2, 3):
            graphed(randn(rows, 8)), graphed(randn(), scale=2.0)
    assert [(w.category, w.filename) for w in caught] == [(FallbackWarning, __file__)] * 2
    assert graphed.stats.fallbacks == {"shape": 3, "keyword": 3}


@pytest.mark.no_replay
def test_the_other_mode_is_eager_without_a_report():
    models = pair(Block(dropout=0.5), on_fallback="error")
    both([model.eval() for model in models], lambda model: step(model, randn(3, 8)), replays=[])
    assert (models[0].stats.replays, models[0].stats.fallbacks) == (0, {})


def test_inside_another_capture_it_is_eager_without_a_report():
    graphed, twin = pair(on_fallback="error")
    both((graphed, twin), step)
    x, whole, stream = randn(), torch.cuda.CUDAGraph(), torch.cuda.Stream()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        step(copy.deepcopy(twin))
    graphed.zero_grad(), twin.zero_grad()
    with torch.cuda.graph(whole):
        graphed(x).square().sum().backward()
    whole.replay()
    step(twin, x)
    close(graphed.up.weight.grad, twin.up.weight.grad)
    assert (graphed.stats.replays, graphed.stats.fallbacks) == (1, {})


def test_a_graphed_child_is_captured_into_its_parent():
    child, twin = pair(on_fallback="error")
    parent = make_graphed_callables(nn.Sequential(child), (randn(grad=True),))
    both((parent, nn.Sequential(twin)), step)
    assert (parent.stats.replays, child.stats.replays) == (1, 0)


def test_a_modules_own_attributes_are_not_replaced():
    module = Block()
    module.stats, module.reset = "mine", nn.Tanh()
    graphed, _ = pair(module)
    step(graphed)
    assert (graphed.stats, type(graphed.reset), graphed.forward.stats.replays) == (
        "mine",
        nn.Tanh,
        1,
    )
