"""Gradients pass from one step's graph to the graphs that clip them and update, as in a trainer."""

import pytest
from torch import nn, optim

from te_graph_runtime._compat import tensor_watches, torch_private
from tests.steps import compared, state_of
from tests.support import DEVICE, WIDTH, randn

pytestmark = pytest.mark.slow


class Loop:
    """Its backward has a graph for each of two batch sizes, so its gradients lie in two places."""

    def __init__(self, wrap, depth=2):
        self.model = model = nn.Sequential(*(nn.Linear(WIDTH, WIDTH) for _ in range(depth)))
        self.optimizer = optimizer = optim.SGD([*model.to(DEVICE).parameters()][::-1], 0.01, 0.9)
        self.weight, self.count = model[-1].weight, 0

        def backward(x):
            (model(x) - x).square().mean().backward()

        def finish(part):
            if part == "clip":
                return nn.utils.clip_grad_norm_(model.parameters(), 0.01)
            return optimizer.step()

        self.backward, self.finish = wrap(backward), wrap(finish)

    def step(self, meddle=lambda weight: None, parts=1, set_to_none=True):
        self.count += 1
        for _ in range(parts):
            self.backward(randn(2 + self.count % 2, WIDTH).to(self.weight.dtype))
        kept = meddle(self.weight)
        norm = self.finish("clip")
        self.finish("update")
        seen = self.weight.grad.clone(), dict(vars(self.weight.grad)), kept is self.weight.grad
        self.optimizer.zero_grad(set_to_none)
        return norm, seen, kept


MEDDLING = {
    "kept": lambda weight: weight.grad,
    "viewed": lambda weight: weight.grad[1:],
    "edited": lambda weight: weight.grad.mul_(2).sum(),
    "replaced": lambda weight: setattr(weight, "grad", weight.grad * 2),
    "given other data": lambda weight: setattr(weight.grad, "data", weight.grad * 2),
    "marked": lambda weight: setattr(weight.grad, "is_scaled", True),
}


@pytest.mark.parametrize(
    ("name", "depth"), [*((name, 2) for name in MEDDLING), ("marked", tensor_watches.MANY // 2)]
)
def test_a_gradient_that_the_program_touches_in_between(name, depth):
    def program(wrap):
        loop = Loop(wrap, depth)
        history = [loop.step() for _ in range(18)]
        history += [loop.step(MEDDLING[name]) for _ in range(2)]
        return history, [loop.step() for _ in range(3)], state_of(loop.model, loop.optimizer)

    assert compared(program, audit=False).stats.replays >= 8


@pytest.mark.parametrize("options", [{"parts": 2}, {"set_to_none": False}], ids=str)
def test_gradients_that_are_added_to(options):
    def program(wrap):
        loop = Loop(wrap)
        history = [loop.step(**options if at >= 18 else {}) for at in range(36)]
        return history, state_of(loop.model, loop.optimizer)

    assert compared(program).stats.replays >= 16


def test_a_model_that_changes_its_dtype():
    def program(wrap):
        loop = Loop(wrap)
        history = [loop.step() for _ in range(18)]
        loop.model.double(), loop.optimizer.state.clear()
        return history, [loop.step() for _ in range(24)], state_of(loop.model, loop.optimizer)

    assert compared(program).stats.replays >= 16


def test_clipping_and_the_update_share_one_copy(monkeypatch):
    copies, copy = [], torch_private.foreach_copy

    def counted(targets, sources):
        copies.append(len(targets))
        copy(targets, sources)

    def program(wrap):
        loop = Loop(wrap)
        history = [loop.step() for _ in range(24)]
        with monkeypatch.context() as patch:
            patch.setattr(torch_private, "foreach_copy", counted)
            return history, [loop.step() for _ in range(4)]

    compared(program, audit=False)
    assert copies.count(4) == 4
