import pytest
import torch

from te_graph_runtime import ReplayError, make_graphed_callables
from tests.support import Block, Lambda, both, close, linear, pair, randn, stack


def test_clone_outputs_keeps_earlier_results():
    def run(model):
        kept = []
        for _ in range(3):
            kept.append(model(randn(grad=True)))
            kept[-1].sum().backward()
            with torch.no_grad():
                kept.append(model(randn()))
        return kept

    both(pair(clone_outputs=True), run)


def test_outputs_otherwise_alias_the_graphs_buffers():
    graphed, _ = pair(Block().eval(), (randn(),))
    with torch.no_grad():
        assert graphed(randn()).data_ptr() == graphed(randn()).data_ptr()


def test_an_overwritten_output_that_autograd_saved_raises():
    (graphed, _), head = pair(), linear()
    loss = head(graphed(randn()).detach()).sum()
    graphed(randn())
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_so_does_one_that_inference_overwrote(mode):
    (graphed, _), head = pair(Block().eval(), (randn(),)), linear()
    with torch.no_grad():
        features = graphed(randn())
    loss = head(features).sum()
    with mode():
        graphed(randn())
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


def test_a_frozen_module_can_feed_a_head_twice():
    def run(model):
        weight = randn(grad=True)
        (weight * model(randn()) + weight * model(randn()).sin()).sum().backward()
        return weight.grad

    both(
        pair(Block().requires_grad_(False), (randn(),), on_fallback="error"),
        run,
        replays=["forward"],
    )


def test_changing_an_output_in_place_is_as_legal_as_in_eager():
    def run(model):
        model(randn(grad=True)).relu_().sum().backward()

    both(pair(), run)
    graphed, twin = pair(Lambda(lambda layer, x: layer(x).tanh()))
    for model in (graphed, twin):
        with pytest.raises(RuntimeError, match="modified by an inplace operation"):
            run(model)


def test_an_eval_capture_replays_with_grad_enabled_and_refuses_a_backward():
    model, twin = (each.eval() for each in stack(2))
    make_graphed_callables(tuple(model), ((randn(),), (randn(),)), on_fallback="error")
    x = randn()
    close(y := model(x), twin(x))
    with pytest.raises(ReplayError, match="captured in eval mode"):
        y.sum().backward()
