"""An output from which another is computed gives eager's gradients, or the backward raises."""

import pytest
import torch

from te_graph_runtime import ReplayError
from tests.support import Lambda, both, pair, randn


def with_hidden_state():
    def forward(layer, x):
        hidden = layer(x).tanh()
        return layer(hidden), hidden, layer(x)

    return pair(Lambda(forward))


def hook(tensor):
    tensor.register_hook(lambda grad: None if grad is None else grad / 10)


@pytest.mark.parametrize("observe", [hook, torch.Tensor.retain_grad])
def test_to_observe_its_gradient_raises(observe):
    last, hidden, _ = with_hidden_state()[0](randn(grad=True))
    observe(hidden)
    loss = last.sum() + hidden.mean()
    if observe is hook:
        del hidden  # The hook lives on without it.
    with pytest.raises(ReplayError, match=r"hook or retain_grad.*disabled"):
        loss.backward()


@pytest.mark.parametrize(
    ("observed", "used"), [((), (0, 1, 2)), ((0, 2), (0, 1, 2)), ((1,), (1, 2))]
)
def test_all_else_is_as_in_eager(observed, used):
    def run(model):
        outputs = model(randn(grad=True))
        for index in observed:
            hook(outputs[index])
            outputs[index].retain_grad()
        sum(outputs[index].square().sum() for index in used).backward()
        return [outputs[index].grad for index in observed]

    both(with_hidden_state(), run)
