"""Delayed weight gradients, on a module that has only the two methods of the protocol."""

import copy

import pytest
from torch import nn

from te_graph_runtime import FallbackError, ReplayError, make_graphed_callables
from tests.delayed import Delayed, full_step
from tests.support import WIDTH, Block, both, pair, randn, step


def test_backward_dw_runs_for_a_plain_module():
    def run(model):
        model.total.zero_()
        full_step(model)
        return model.total

    both(pair(Delayed("total")), run)


def test_weights_keep_training_after_zero_grad():
    models = pair(Delayed())
    for _ in range(3):
        for model in models:
            model.zero_grad()
        both(models, full_step)


@pytest.mark.parametrize("mode", ["add", "sum", "assign", "keep"])
def test_an_existing_gradient_is_treated_as_the_module_would(mode):
    models = pair(Delayed(mode))
    assert models[0].weight.grad is None
    for _ in range(3):
        both(models, full_step)


@pytest.mark.parametrize("order", [(0, 1, 2), (2, 1, 0), (1, 0, 2)])
def test_wgrads_of_a_stack_run_in_any_order(order):
    model = nn.Sequential(*(Delayed(inner=True) for _ in range(3)))
    twin = copy.deepcopy(model)
    make_graphed_callables(tuple(model), tuple((randn(grad=True),) for _ in model))

    def run(model):
        step(model)
        for index in order:
            model[index].backward_dw()

    both((model, twin), run)
    both((model, twin), run)


def test_buffer_reuse_spares_what_a_late_wgrad_reads():
    model = nn.ModuleList([Delayed(), Delayed()])
    twin = copy.deepcopy(model)
    order = [1, 2, -2, -1, 1, 2, -2.5, -1.5, -2, -1, -2.5, -1.5]
    graphs = make_graphed_callables(
        tuple(model),
        tuple((randn(grad=True),) for _ in range(4)),
        _order=order,
        _num_layers_per_chunk=[1, 1],
        _reuse_graph_input_output_buffers=True,
    )

    def run(layers):
        first, second = (graphs[::2], graphs[1::2]) if layers is model else (layers, layers)
        first[1](first[0](randn(grad=True))).square().sum().backward()
        second_loss = second[1](second[0](randn(grad=True))).square().sum()
        first[1].backward_dw(), first[0].backward_dw()
        second_loss.backward()
        second[1].backward_dw(), second[0].backward_dw()

    both((model, twin), run)


def test_eager_cannot_stand_in_and_each_wgrad_runs_once():
    graphed, _ = pair(Delayed())
    with pytest.raises(FallbackError, match="delayed wgrad"):
        graphed(randn(2, WIDTH))
    with pytest.raises(ReplayError, match="once after each backward"):
        graphed.backward_dw()
    step(graphed)
    with pytest.raises(FallbackError, match="backward_dw"):
        step(graphed)


@pytest.mark.no_replay
def test_after_reset_the_modules_own_backward_dw_runs():
    models = pair(Delayed())
    models[0].reset()
    both(models, full_step, replays=[])


def test_an_input_gradient_that_is_what_the_wgrad_reads():
    class Residual(nn.Module):
        def __init__(self):
            super().__init__()
            self.delayed = Delayed()
            self.register_buffer("features", randn())

        def forward(self, x):
            return x.view(x.shape) + self.delayed(self.features)

    def run(model):
        result = step(lambda x: model[1](model[0](x) * 3))
        getattr(model[1], "backward_dw", model[1].delayed.backward_dw)()
        return result

    model = nn.Sequential(Block(), Residual())
    twin = copy.deepcopy(model)
    make_graphed_callables(tuple(model), tuple((randn(grad=True),) for _ in model))
    both((model, twin), run)
