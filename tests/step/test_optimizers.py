"""Stock optimizers and schedulers, as their user made them."""

import copy
import io

import pytest
import torch
from torch import nn, optim
from torch.optim import lr_scheduler, swa_utils

from te_graph_runtime import graph_step
from tests.steps import EAGER, PARTS, UNITS, WHOLE, compared, losses, mlp, plain_step, state_of
from tests.support import DEVICE, WIDTH, randn

TIERS = {
    **dict.fromkeys(["Adadelta", "Adagrad", "Adam", "AdamW", "Adamax", "Muon"], WHOLE),
    **dict.fromkeys(["NAdam", "RAdam", "RMSprop", "Rprop", "SGD"], WHOLE),
    **dict.fromkeys(["Adafactor", "ASGD"], PARTS),
}
SCHEDULERS = {
    "ChainedScheduler": lambda o: [[lr_scheduler.LinearLR(o), lr_scheduler.ExponentialLR(o, 0.99)]],
    "ConstantLR": lambda o: [o, 0.5, 30],
    "CosineAnnealingLR": lambda o: [o, 100],
    "CosineAnnealingWarmRestarts": lambda o: [o, 15],
    "CyclicLR": lambda o: [o, 1e-4, 1e-2, 10],
    "ExponentialLR": lambda o: [o, 0.97],
    "LambdaLR": lambda o: [o, lambda step: min(step / 20, 1)],
    "LinearLR": lambda o: [o, 0.1, 1, 50],
    "MultiStepLR": lambda o: [o, [20, 70]],
    "MultiplicativeLR": lambda o: [o, lambda _: 0.98],
    "OneCycleLR": lambda o: [o, 1e-2, 101],
    "PolynomialLR": lambda o: [o, 80],
    "ReduceLROnPlateau": lambda o: [o, "min", 0.5, 4],
    "SequentialLR": lambda o: [o, [lr_scheduler.LinearLR(o), lr_scheduler.StepLR(o, 9)], [20]],
    "StepLR": lambda o: [o, 25, 0.3],
}


@pytest.mark.parametrize("is_scheduled", [False, True])
@pytest.mark.parametrize("name", [name for name in TIERS if hasattr(optim, name)])
@pytest.mark.long
def test_every_optimizer(name, is_scheduled):
    def program(wrap):
        model = mlp()
        matrices = [p for p in model.parameters() if name != "Muon" or p.dim() == 2]
        optimizer = getattr(optim, name)(matrices, lr=3e-3)
        scheduler = lr_scheduler.CosineAnnealingLR(optimizer, 120) if is_scheduled else None
        step = wrap(plain_step(model, optimizer, scheduler))
        return losses(step, 100), state_of(model, optimizer)

    step = compared(program, TIERS[name], tolerance=0)
    assert step.stats.replays >= 88


@pytest.mark.parametrize("is_inside", [False, True])
@pytest.mark.parametrize("name", SCHEDULERS)
@pytest.mark.long
def test_every_scheduler(name, is_inside):
    def program(wrap):
        model = mlp()
        optimizer = optim.AdamW(model.parameters(), 1e-2)
        scheduler = getattr(lr_scheduler, name)(*SCHEDULERS[name](optimizer))
        inner, history = plain_step(model, optimizer), []

        def advance(loss):
            scheduler.step(*[loss] * (name == "ReduceLROnPlateau"))

        @wrap
        def step(x):
            loss = inner(x)
            if is_inside:
                advance(loss)
            return loss

        for _ in range(100):
            loss = step(randn())
            if not is_inside:
                advance(loss)
            history.append((loss, scheduler.get_last_lr(), optimizer.param_groups[0]["lr"]))
        return history, state_of(model, optimizer)

    assert compared(program, tolerance=0).stats.replays >= 85


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("AdamW", {"fused": True}),
        ("Adam", {"foreach": False, "amsgrad": True}),
        ("SGD", {"fused": True, "momentum": 0.9}),
        ("NAdam", {"capturable": True}),
    ],
)
@pytest.mark.filterwarnings("ignore:This instance was constructed with capturable")
def test_a_rate_that_is_set_by_hand_and_starts_at_zero(name, options):
    def program(wrap):
        model = mlp(nn.ReLU())
        model[0].bias.data[0] = -100  # Its gradients are zero.
        groups = [{"params": model[0].parameters()}, {"params": model[-1].parameters()}]
        optimizer = getattr(optim, name)(groups, **options)
        step, history = wrap(plain_step(model, optimizer)), []
        for index in range(30):
            for number, group in enumerate(optimizer.param_groups):
                group["lr"] = index % 7 * 1e-3 * (1 + number)
            history.append(step(randn()))
        return history, state_of(model, optimizer)

    assert compared(program).stats.replays >= 23


def test_a_setting_that_changes_once_gets_a_new_graph():
    def program(wrap):
        optimizer = optim.SGD((model := mlp()).parameters(), 0.1, momentum=0.9)
        step = wrap(plain_step(model, optimizer))
        first = losses(step, 10)
        optimizer.param_groups[0].update(lr=0.01, momentum=0.5)
        return first, losses(step, 10), state_of(model, optimizer)

    assert compared(program).stats.replays >= 12


def test_checkpoints_groups_and_unfreezing_between_steps():
    def program(wrap):
        model = mlp()
        model[0].requires_grad_(False)
        optimizer = optim.Adam(model[-1].parameters(), 1e-2)
        scheduler = lr_scheduler.ExponentialLR(optimizer, 0.99)
        step = wrap(plain_step(model, optimizer))
        history, file = losses(step, 9), io.BytesIO()
        torch.save([model.state_dict(), optimizer.state_dict()], file)
        for _ in range(9):
            history.append(step(randn()))
            scheduler.step()
        saved = torch.load(io.BytesIO(file.getvalue()), weights_only=True)
        model.load_state_dict(saved[0])
        optimizer.load_state_dict(copy.deepcopy(saved[1]))
        history += losses(step, 9)
        optimizer.add_param_group({"params": model[0].requires_grad_().parameters(), "lr": 1e-3})
        history += losses(step, 9)
        model[-1].requires_grad_(False)
        return saved, history, losses(step, 9), state_of(model, optimizer)

    assert compared(program).stats.replays >= 20


def test_state_that_is_reset_between_steps():
    def program(wrap):
        optimizer = optim.Adam((model := mlp()).parameters(), 1e-2)
        history = losses(step := wrap(plain_step(model, optimizer)), 8)
        for state in optimizer.state.values():
            state["step"].data.fill_(0)
        history += losses(step, 4)
        optimizer.state.clear()
        return history, losses(step, 9), state_of(model, optimizer)

    compared(program, audit=False)


def test_eager_steps_in_between_keep_the_count():
    def program(wrap):
        optimizer = optim.Adam((model := mlp()).parameters(), 1e-2)
        eager = plain_step(model, optimizer)
        step = wrap(eager)
        return [(eager if i % 3 == 2 else step)(randn()) for i in range(30)], state_of(
            model, optimizer
        )

    compared(program)


def test_two_updates_of_one_optimizer_around_its_scheduler():
    def program(wrap):
        optimizer = optim.Adam((model := mlp()).parameters(), 1e-2)
        inner = plain_step(model, optimizer, lr_scheduler.ExponentialLR(optimizer, 0.9))
        return losses(wrap(lambda x: (inner(x), inner(2 * x)))), state_of(model, optimizer)

    compared(program)


def test_a_gan_with_two_optimizers_and_a_gradient_penalty():
    def program(wrap):
        generator, critic = mlp(), mlp(nn.Dropout(0.1))
        first, second = (optim.Adam(each.parameters(), 1e-3) for each in (generator, critic))

        @wrap
        def step(real):
            fake = generator(torch.randn_like(real))
            mixed = torch.lerp(real, fake.detach(), torch.rand_like(real)).requires_grad_()
            (slope,) = torch.autograd.grad(critic(mixed).sum(), mixed, create_graph=True)
            penalty = (slope.norm(dim=1) - 1).square().mean()
            second.zero_grad()
            (
                critic(fake.detach()).square().mean() - critic(real).tanh().mean() + penalty
            ).backward()
            second.step()
            critic.requires_grad_(False)
            first.zero_grad()
            (-critic(fake).mean()).backward()
            first.step()
            critic.requires_grad_(True)
            return {"penalty": penalty.detach(), "fake": fake.detach()}

        return losses(step), state_of(generator, first), state_of(critic, second)

    compared(program)


@pytest.mark.parametrize(
    ("options", "tier"),
    [({"fused": True}, WHOLE), ({}, WHOLE), ({"fused": True, "betas": None}, WHOLE)],
)
def test_grad_scaler_with_skipped_steps(options, tier):
    def program(wrap):
        model = mlp()
        optimizer = optim.AdamW(model.parameters(), 1e-2, fused=options.get("fused"))
        scheduler = lr_scheduler.OneCycleLR(optimizer, 1e-2, 50, cycle_momentum="betas" in options)
        scaler = torch.amp.GradScaler(DEVICE, 2.0**10, growth_interval=4)

        @wrap
        def step(x, weight):
            optimizer.zero_grad()
            loss = model(x).square().mean() * weight
            scaler.scale(loss).backward()
            scaler.step(optimizer)
            scaler.update()
            scheduler.step()
            return loss.detach(), scaler.get_scale()

        weights = torch.ones(30, device=DEVICE)
        weights[[7, 8, 15, 22]] = 1e38
        return [step(randn(), weight) for weight in weights], state_of(model, optimizer, scaler)

    assert compared(program, tier).stats.replays >= 20


@pytest.mark.parametrize("is_torchs", [False, True])
def test_an_average_of_the_weights(is_torchs):
    def program(wrap):
        model = mlp(nn.BatchNorm1d(16))
        inner = plain_step(model, optim.SGD(model.parameters(), 0.1))
        average = swa_utils.AveragedModel(model, multi_avg_fn=swa_utils.get_ema_multi_avg_fn(0.9))

        @wrap
        def step(x):
            loss = inner(x)
            if is_torchs:
                average.update_parameters(model)
            else:
                for mean, parameter in zip(average.parameters(), model.parameters(), strict=True):
                    mean.data.lerp_(parameter.data, 0.1)
            return loss

        return losses(step), state_of(model, average)

    compared(program)


@pytest.mark.parametrize(("name", "tier"), [("Adam", WHOLE), ("LBFGS", EAGER)])
def test_a_closure(name, tier):
    def program(wrap):
        options = {"max_iter": 2} if name == "LBFGS" else {}
        optimizer = getattr(optim, name)((model := mlp()).parameters(), 1e-2, **options)

        @wrap
        def step(x):
            def closure():
                optimizer.zero_grad()
                (loss := (model(x) - x).square().mean()).backward()
                return loss

            return optimizer.step(closure).detach()

        return losses(step, 12), state_of(model)

    compared(program, tier, tolerance=2e-3)


def test_sparse_gradients():
    def program(wrap):
        table = nn.Embedding(10, WIDTH, sparse=True, device=DEVICE)
        optimizer, model = optim.SparseAdam(table.parameters()), mlp()

        @wrap
        def step(rows):
            optimizer.zero_grad()
            model(table(rows)).square().sum().backward()
            optimizer.step()

        return [step(torch.randint(10, (4,), device=DEVICE)) for _ in range(24)], table.weight

    compared(program, PARTS if DEVICE == "cuda" else UNITS)  # The stand-in has no sparse tensors.


@pytest.mark.parametrize("kind", ["hook", "subclass", "bf16"])
def test_an_optimizer_with_a_hook_a_step_of_its_own_or_16_bit_weights(kind):
    def program(wrap):
        model, seen = mlp().to(torch.bfloat16 if kind == "bf16" else None), []

        class Logging(optim.Adam):
            def step(self):
                seen.append(model[0].weight.grad)
                super().step()

        optimizer = (Logging if kind == "subclass" else optim.Adam)(model.parameters(), 1e-2)
        step = wrap(plain_step(model, optimizer))
        history = [step(randn().to(model[0].weight.dtype)) for _ in range(8)]
        if kind == "hook":
            optimizer.register_step_post_hook(lambda *_: seen.append(model[0].weight.grad))
        history += [step(randn().to(model[0].weight.dtype)) for _ in range(8)]
        return history, seen, state_of(model, optimizer)

    compared(program, WHOLE if kind == "bf16" else PARTS, tolerance=0)


def test_an_optimizer_that_cannot_be_hashed():
    class Comparable(optim.SGD):
        __hash__ = None

    def run(wrap):
        torch.manual_seed(0)
        model = mlp()
        step = wrap(plain_step(model, Comparable(model.parameters(), 0.1, momentum=0.9)))
        return (losses(step, 20), model.state_dict()), step

    actual, step = run(graph_step)
    torch.testing.assert_close(actual, run(lambda step: step)[0])
    assert step.stats.replays
