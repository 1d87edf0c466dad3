"""Gradients pass from one step's graph to the graphs that clip them and update, as in a trainer."""

import weakref

import pytest
from torch import nn, optim

from te_graph_runtime._compat import tensor_watches, torch_private
from tests.steps import compared, mlp, state_of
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

    def step(self, meddle=None, before=None, parts=1, set_to_none=True):
        """`meddle` gets a weight `before` the second backward, the clipping or the update."""
        self.count, kept = self.count + 1, None
        for stage in (*range(parts), "clip", "update"):
            kept = meddle(self.weight) if stage == before else kept
            if type(stage) is int:
                self.backward(randn(2 + self.count % 2, WIDTH).to(self.weight.dtype))
            else:
                self.finish(stage)
        kept, grad = kept() if callable(kept) else kept, self.weight.grad
        seen = grad.clone(), dict(vars(grad)), kept is grad
        self.optimizer.zero_grad(set_to_none)
        return seen, kept


def backed_up(weight):
    old, weight.grad.data = weight.grad.data, weight.grad * 50
    return old


MEDDLING = {
    "kept": lambda weight: weight.grad,
    "kept weakly": lambda weight: weakref.ref(weight.grad),
    "viewed": lambda weight: weight.grad[1:],
    "edited": lambda weight: weight.grad.mul_(50).sum(),
    "replaced": lambda weight: setattr(weight, "grad", weight.grad * 50),
    "given other data": lambda weight: setattr(weight.grad, "data", weight.grad * 50),
    "backed up": backed_up,
    "transposed": lambda weight: weight.grad.t_().sum(),
    "marked": lambda weight: setattr(weight.grad, "is_scaled", True),
}


@pytest.mark.filterwarnings("ignore:grad and param do not obey")
@pytest.mark.parametrize("depth", [2, tensor_watches.MANY_REFERRED_TO])
@pytest.mark.parametrize("parts", [1, 2])
def test_a_gradient_that_the_program_touches_in_between(parts, depth):
    def program(wrap):
        loop, history = Loop(wrap, depth), {}
        for _ in range(12):
            loop.step(parts=parts)
        for name, meddle in MEDDLING.items():
            for before in (*range(1, parts), "clip", "update"):
                history[name, before] = [
                    loop.step(meddle, when, parts) for when in (before, None, None)
                ]
        return history, state_of(loop.model, loop.optimizer)

    assert compared(program, audit=False).stats.replays >= 100


def halve_the_data(weight):
    weight.grad.data = weight.grad.data / 2


@pytest.mark.parametrize("set_to_none", [False, True])
@pytest.mark.parametrize("meddle", [halve_the_data, MEDDLING["marked"], backed_up])
def test_a_step_that_alters_a_gradient_itself(meddle, set_to_none):
    def program(wrap):
        optimizer, history = optim.SGD((model := mlp()).parameters(), 1e-3), []

        @wrap
        def step(x):
            model(x).square().mean().backward()
            meddle(model[0].weight)
            optimizer.step()

        for _ in range(24):
            step(randn())
            history.append(dict(vars(model[0].weight.grad)))
            optimizer.zero_grad(set_to_none)
        return history, state_of(model)

    assert compared(program).stats.replays >= 14


@pytest.mark.parametrize("start", [0, 20])
def test_gradients_that_share_memory(start):
    def program(wrap):
        first, second = (nn.Parameter(randn(WIDTH)) for _ in range(2))

        def halve():
            first.grad.mul_(0.5), second.grad.mul_(0.5)

        halve, history = wrap(halve), []
        for at in range(40):
            first.grad = randn(WIDTH)
            second.grad = first.grad.detach() if start <= at < start + 4 else randn(WIDTH)
            halve()
            history += first.grad, second.grad
        return history

    compared(program)


def test_gradients_that_a_step_leaves_in_the_same_memory():
    def program(wrap):
        first, second = (nn.Parameter(randn(WIDTH)) for _ in range(2))

        @wrap
        def step(x):
            first.grad = second.grad = None
            (first * x).square().sum().backward()
            second.grad = first.grad.detach()

        history = [step(randn(WIDTH)) or (first.grad, second.grad) for _ in range(24)]
        for kept, _ in history:
            kept.neg_()
        return history

    compared(program)


@pytest.mark.parametrize("marked", [range(20, 24), range(20), range(0, 40, 3)], ids=str)
@pytest.mark.parametrize("is_replaced", [False, True])
def test_a_step_that_reads_a_mark_on_a_gradient(marked, is_replaced):
    def program(wrap):
        weight, history = nn.Parameter(randn(WIDTH)), []
        weight.grad = randn(WIDTH)

        @wrap
        def scale():
            weight.grad.mul_(getattr(weight.grad, "factor", 0.9))

        for at in range(40):
            weight.grad = randn(WIDTH) if is_replaced else weight.grad
            vars(weight.grad).pop("factor", None)
            if at in marked:
                weight.grad.factor = 1.25
            scale()
            history.append(weight.grad.clone())
        return history

    compared(program, audit=False)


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
