"""A captured optimizer gives eager's bits, whatever its numbers and its gradients do."""

import itertools

import pytest
import torch
from torch import nn, optim

from te_graph_runtime._steps import cohorts, formula
from tests.steps import PARTS, WHOLE, compared, losses, mlp, plain_step, state_of
from tests.support import DEVICE, WIDTH, randn

pytestmark = pytest.mark.slow


@pytest.mark.parametrize("foreach", [False, True])
@pytest.mark.parametrize("dtype", [torch.float64, torch.float32, torch.bfloat16])
@pytest.mark.parametrize("name", ["RAdam", "Adam", "NAdam"])
def test_bias_correction_has_eagers_bits(name, dtype, foreach):
    def program(wrap):
        model = mlp().to(dtype)
        optimizer = getattr(optim, name)(model.parameters(), 1e-2, (0.9, 0.9999), foreach=foreach)
        step = wrap(plain_step(model, optimizer))
        return [step(randn(dtype=dtype)) for _ in range(24)], state_of(model, optimizer)

    assert compared(program, tolerance=0).stats.replays >= 14


@pytest.mark.parametrize("way", [{"foreach": True}, {"foreach": False}, {"fused": True}])
@pytest.mark.parametrize("name", ["AdamW", "SGD"])
def test_every_setting_may_change_on_every_step(name, way):
    def program(wrap):
        optimizer = getattr(optim, name)((model := mlp()).parameters(), 1e-2, **way)
        step, (group,), history = wrap(plain_step(model, optimizer)), optimizer.param_groups, []
        for index in range(30):
            group.update(lr=1e-2 / (1 + index), weight_decay=0.1 + index / 100)
            momentum = 0.9 - index / 100
            group.update({"momentum": momentum} if name == "SGD" else {"betas": (momentum, 0.99)})
            history.append(step(randn()))
        return history, state_of(model, optimizer)

    assert compared(program, tolerance=0).stats.replays >= 24


@pytest.mark.parametrize("name", ["AdamW", "SGD", "RMSprop"])
def test_a_rate_in_a_tensor_on_the_host(name):
    def program(wrap):
        rate, model = torch.tensor(1e-2), mlp()
        optimizer = getattr(optim, name)(model.parameters(), rate)
        step = wrap(plain_step(model, optimizer))
        history = [(rate.fill_(1e-2 / (1 + index % 7)), step(randn()))[1] for index in range(24)]
        return history, state_of(model, optimizer)

    assert compared(program, tolerance=0).stats.replays >= 18


def test_a_step_that_sets_another_rate_for_its_second_update():
    def program(wrap):
        optimizer = optim.Adam((model := mlp()).parameters(), 1e-2)
        inner, (group,) = plain_step(model, optimizer), optimizer.param_groups

        def step(x):
            inner(x)
            group["lr"] = 1e-3
            loss = inner(x)
            group["lr"] = 1e-2
            return loss

        return losses(wrap(step)), state_of(model, optimizer)

    compared(program, tolerance=0)


@pytest.mark.parametrize("name", ["SGD", "Adam"])
def test_a_gradient_that_comes_from_outside_the_step(name):
    def program(wrap):
        model, probe = mlp(), nn.Linear(WIDTH, 1, device=DEVICE)
        optimizer = getattr(optim, name)([*model.parameters(), *probe.parameters()], 1e-2)

        @wrap
        def step(x):
            model(x).square().mean().backward()
            optimizer.step()

        for index in range(60):
            optimizer.zero_grad()
            if index >= 12 and index % 3:
                probe(randn()).square().mean().backward()
            step(randn())
        return state_of(model, probe, optimizer)

    assert compared(program, tolerance=0).stats.replays >= 40


@pytest.mark.parametrize("period", [1, 5])
@pytest.mark.parametrize("change", ["clear", "replace"])
def test_a_hook_that_changes_gradients_between_two_backwards(change, period):
    def program(wrap):
        optimizer, calls = optim.SGD((model := mlp()).parameters(), 1e-2, 0.9), []

        def hook(*_):
            calls.append(None)
            for parameter in model.parameters() if len(calls) % period == 0 else ():
                parameter.grad = None if change == "clear" else parameter.grad / 2

        optimizer.register_step_post_hook(hook)

        @wrap
        def step(x):
            optimizer.zero_grad()
            for half in x.chunk(2):
                model(half).square().mean().backward()
                optimizer.step()

        return losses(step), state_of(model, optimizer)

    compared(program, PARTS, tolerance=0)


def test_a_step_that_reads_what_a_hook_has_cleared():
    def program(wrap):
        model = mlp()
        first, second = (optim.SGD(model.parameters(), 1e-2, 0.9) for _ in range(2))
        first.register_step_post_hook(lambda *_: first.zero_grad())

        @wrap
        def step(x):
            model(x).square().mean().backward()
            first.step()
            model.zero_grad(set_to_none=False)

        return losses(step), state_of(model, first, second)

    compared(program, PARTS)


def test_an_optimizer_in_the_backward():
    def program(wrap):
        model = mlp()
        optimizers = {p: optim.Adam([p], 1e-2) for p in model.parameters()}

        def update(parameter):
            optimizers[parameter].step()
            optimizers[parameter].zero_grad()

        for parameter in model.parameters():
            parameter.register_post_accumulate_grad_hook(update)
        return losses(wrap(lambda x: model(x).square().mean().backward())), state_of(model)

    compared(program, WHOLE, tolerance=0)


@pytest.mark.parametrize("kind", ["register_prehook", "register_hook"])
def test_a_hook_on_an_accumulator_that_comes_later(kind):
    def program(wrap):
        model, seen = mlp(), []
        step = wrap(plain_step(model, optim.SGD(model.parameters(), 1e-2)))
        losses(step, 8)
        node = torch.autograd.graph.get_gradient_edge(model[0].weight).node
        getattr(node, kind)(lambda *grads: seen.append(grads[-1][0].clone()))
        return losses(step, 16), seen

    compared(program, WHOLE)


@pytest.mark.filterwarnings("ignore:optimizer contains a parameter group with duplicate")
def test_a_parameter_that_is_listed_twice_is_updated_twice():
    def program(wrap):
        optimizer = optim.SGD([*(model := mlp()).parameters(), model[0].bias], 0.1, foreach=False)
        return losses(wrap(plain_step(model, optimizer))), state_of(model)

    assert "lists a parameter twice" in str(compared(program, PARTS))


@pytest.mark.parametrize("effect", ["rate", "gradients"])
def test_a_hook_of_one_optimizer_that_changes_the_next(effect):
    def program(wrap):
        model, calls = mlp(), itertools.count()
        first, second = optim.SGD(model[0].parameters(), 0.1), optim.AdamW(model[2].parameters())

        @first.register_step_post_hook
        def hook(*_):
            if next(calls) % 9 == 8:
                second.param_groups[0]["lr"] *= 2 if effect == "rate" else 1
                effect == "gradients" and second.zero_grad()

        @wrap
        def step(x):
            model.zero_grad()
            model(x).square().mean().backward()
            first.step()
            second.step()

        return losses(step), state_of(model, second)

    compared(program, PARTS, tolerance=0)


@pytest.mark.gpu
def test_a_step_that_reads_its_optimizers_count():
    def program(wrap):
        inner = plain_step(model := mlp(), optimizer := optim.Adam(model.parameters()))
        step = wrap(lambda x: inner(x) * optimizer.state[model[0].weight]["step"].item())
        return losses(step)

    compared(program, WHOLE)


@pytest.mark.gpu
@pytest.mark.parametrize("name", ["Adam", "RMSprop", "SGD"])
def test_complex_parameters(name):
    def program(wrap):
        model = nn.Linear(8, 8, device="cuda", dtype=torch.complex64)
        optimizer = getattr(optim, name)(model.parameters(), 0.01)

        @wrap
        def step(x):
            optimizer.zero_grad()
            model(torch.complex(x, x)).abs().mean().backward()
            optimizer.step()

        return losses(step), state_of(model, optimizer)

    compared(program, tolerance=0)


@pytest.mark.parametrize("name", ["Adagrad", "Adamax", "AdamW", "RAdam", "RMSprop", "SGD"])
@pytest.mark.parametrize("foreach", [False, True])
def test_the_optimizers_python_soon_stops_running(name, foreach, monkeypatch):
    def program(wrap):
        optimizer = getattr(optim, name)((model := mlp()).parameters(), 0.01, foreach=foreach)
        scheduler = optim.lr_scheduler.CosineAnnealingLR(optimizer, 60)
        step = wrap(plain_step(model, optimizer, scheduler))
        history = losses(step, 42)
        probes.clear()
        return history + losses(step, 12), state_of(model, optimizer)

    probes, probe = [], cohorts.Cohort._probe
    monkeypatch.setattr(cohorts.Cohort, "_probe", lambda *args: probes.append(0) or probe(*args))
    assert compared(program, tolerance=0).stats.replays > 40 and not probes


def test_a_formula_follows_branches_and_refuses_what_it_cannot_follow():
    arithmetic = formula.Arithmetic([2.0, 3.0])
    x, y = arithmetic.inputs
    rule = arithmetic.formula([float(-(1 - x**y) / 4 if x < y else x), 0.5])
    assert rule(1.5, 2.0) == [-(1 - 1.5**2.0) / 4, 0.5] and rule(3.0, 2.0) is None
    assert round(x) == 2 and arithmetic.formula([]) is None


def test_a_formula_does_not_mistake_a_vanished_power_for_a_constant():
    arithmetic = formula.Arithmetic([0.5])
    rule = arithmetic.formula([float(1 - arithmetic.inputs[0] ** 2000)])
    assert rule(0.6) == [1.0] and rule(0.999) is None
