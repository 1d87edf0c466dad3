"""Python that a graph would freeze: a change gets a new graph, and an effect makes it live."""

import collections
import contextlib
import itertools
import logging
import math
import queue
import random
import re
import time

import pytest
import torch
from torch import nn, optim

from te_graph_runtime import FallbackError, graph_step
from tests.launches import unseen
from tests.steps import UNITS, WHOLE, compared, losses, mlp, plain_step, state_of
from tests.support import DEVICE, randn
from tests.variables import Settings, variables


def weighted(wrap, weight_of):
    """Return a step whose loss is multiplied by what a function returns, and its model."""
    optimizer = optim.SGD((model := mlp()).parameters(), 0.05)

    @wrap
    def step(x):
        optimizer.zero_grad()
        loss = (model(x) - x).square().mean() * weight_of()
        loss.backward()
        optimizer.step()
        return loss.detach()

    return step, model


@pytest.mark.parametrize("where", variables())
def test_a_changed_variable_gets_a_new_graph(where):
    def program(wrap):
        get, set_ = variables()[where]
        (step, model), history = weighted(wrap, get), []
        for value in (None, 0.5, 2.0):
            if value:
                set_(value)
            history += losses(step, 8)
        return history, state_of(model)

    assert compared(program, audit=False).stats.replays >= 14


def test_the_settings_modes_and_hooks_of_modules_are_guarded():
    def program(wrap):
        model = mlp(nn.Dropout(0.1), nn.LeakyReLU())
        step, hooks = wrap(plain_step(model, optim.SGD(model.parameters(), 0.05))), []
        changes = [
            lambda: setattr(model[2], "p", 0.5),
            model.eval,
            lambda: model.__setitem__(3, nn.GELU()),
            lambda: hooks.append(model[0].register_forward_hook(lambda *call: call[2] * 2)),
            lambda: hooks.append(model[0].weight.register_hook(torch.sign)),
            lambda: hooks.pop().remove(),
        ]
        return losses(step, 8), [(change() and 0, losses(step, 8))[1] for change in changes]

    assert compared(program, audit=False).stats.replays >= 32


def test_what_it_does_not_use_may_change_and_states_may_alternate():
    def program(wrap):
        box, history = Settings(), []
        step, model = weighted(wrap, lambda end="ain": box.plain * getattr(box, f"pl{end}"))
        for index in range(40):
            box.step, box.plain = index, [1.0, 0.5][index % 2]
            history.append(loss := step(randn()))
            box.loss = loss
        return history, state_of(model)

    assert compared(program).stats.replays >= 28


def effects():
    """Return functions with an effect, and what the report must say."""
    box, log, recent, counter = Settings(), [], collections.deque(maxlen=2), itertools.count()
    seen, host, rng, count = collections.Counter(), torch.zeros(()), random.Random(0), 0

    def count_up():
        nonlocal count
        count += 1
        return 1 / count

    def assign():
        box.step += 1
        return 1 / box.step

    def carry():
        box.kept = getattr(box, "kept", 0) / 2 + torch.rand((), device=DEVICE)
        return box.kept

    jobs, part = queue.SimpleQueue(), "ep"
    found = {
        "setattr": (
            lambda: setattr(box, f"st{part}", box.__dict__.get("st" + part) + 1) or 1,
            "changes",
        ),
        "queue": (lambda: jobs.put(1) or 1, "uses a queue"),
        "closure": (count_up, "changes `count`"),
        "attribute": (assign, "changes `box.step`"),
        "tensor": (carry, "changes `box.kept`"),
        "list": (lambda: log.append(1) or 1 / len(log), "changes `log`"),
        "deque": (lambda: recent.append(object()) or 1, "leaves a new object in `recent`"),
        "dict": (lambda: seen.update("a") or 1 / seen["a"], "changes `seen"),
        "iterator": (lambda: 1 / (1 + next(counter)), "advances an iterator"),
        "print": (lambda: print("step") or 1, "prints"),
        "logging": (lambda: logging.getLogger("training").warning("step") or 1, "logs a message"),
        "clock": (lambda: time.time() and 1, "reads the clock"),
        "random": (lambda: rng.random(), "draws random numbers on the CPU"),
        "seed": (lambda: torch.manual_seed(1) and 1, "sets a seed"),
    }
    return found | (
        {"host": (lambda: host.add_(0.1), "changes `host`")} if DEVICE == "cuda" else {}
    )


@pytest.mark.parametrize("name", effects())
def test_an_effect_happens_once_in_each_step(name, capsys, caplog):
    def program(wrap):
        step, model = weighted(wrap, effects()[name][0])
        caplog.clear()
        return losses(step), state_of(model), capsys.readouterr().out, len(caplog.records)

    step = compared(program)
    assert re.search(rf"{effects()[name][1]}.* at .*test_python.py:\d+", str(step))
    assert step.stats.replays >= 12


@pytest.mark.parametrize("as_argument", [False, True])
def test_a_scalar_that_changes_on_every_call_is_fed_to_the_graph(as_argument):
    def program(wrap):
        box, history = Settings(), []
        inner, model = weighted(lambda function: function, lambda: box.plain)
        step = wrap(lambda x, scale: inner(x * scale))
        for index in range(40):
            value = 0.5 + index / 100
            box.plain = 1.0 if as_argument else value
            history.append(step(randn(), value if as_argument else 1.0))
        return history, state_of(model)

    step = compared(program)
    words = "`scale` has a new value" if as_argument else "keeps changing: `box.plain`"
    assert words in str(step) and step.stats.replays >= 26


READS = {
    "item": lambda loss: loss.item(),
    "arithmetic": lambda loss: {"sum": round(2 * loss.item() / 3 + 1, 6), "is": loss.item() > 1},
    "list": lambda loss: loss.expand(2).tolist()[1],
    "numpy": lambda loss: loss.expand(2).cpu().numpy(),
    "class": lambda loss: [v for v in (loss.item() / 2, loss.cpu()) if isinstance(v, float)],
    "before a write": lambda loss: (loss.item(), loss.zero_()),
    "mean": lambda loss: loss.expand(2, 2).cpu().numpy().mean(0),
    "branch": lambda loss: 1 if loss.item() > 1 else 0,
    "bool": lambda loss: 1 if loss > 1 else 0,
    "format": lambda loss: len(f"{loss.item():.0e}"),
    "function": lambda loss: math.exp(loss.item()),
    "float": lambda loss: max(float(loss), 1.0),
    "reuse": lambda loss: loss * loss.item(),
}


@pytest.mark.parametrize("name", READS)
def test_a_value_from_the_gpu_is_the_real_one(name):
    def program(wrap):
        inner = plain_step(model := mlp(), optim.Adam(model.parameters()))
        finish = READS[name]
        return losses(wrap(lambda x: finish(inner(x))), 16), state_of(model)

    assert compared(program).stats.replays >= 9


@pytest.mark.parametrize("check", [lambda loss: math.isnan(loss.item()), torch.isnan])
def test_a_step_that_catches_every_error_around_a_read_still_trains(check):
    def program(wrap):
        optimizer = optim.SGD((model := mlp()).parameters(), 0.05)

        @wrap
        def step(x):
            loss = model(x).square().mean()
            with contextlib.suppress(Exception):
                assert not check(loss)
                loss.backward()
            optimizer.step()
            optimizer.zero_grad()

        return losses(step), state_of(model)

    compared(program, audit=False)


def test_the_skipped_modules_of_a_step_follow_its_variables_too():
    def program(wrap):
        box, history = Settings(), []

        class Scaled(nn.Module):
            def forward(self, x):
                return x * box.plain

        inner = plain_step(model := mlp(Scaled()), optim.SGD(model.parameters(), 0.05))
        step = wrap(lambda x: history.append(inner(x)) or len(history))
        for index in range(90):
            box.plain = 1 + index // 30
            step(randn())
        return history

    compared(program, audit=False)


def test_float_of_a_tensor_and_the_rate_may_be_returned():
    def program(wrap):
        optimizer = optim.Adam((model := mlp()).parameters())
        scheduler = optim.lr_scheduler.ExponentialLR(optimizer, 0.9)
        inner = plain_step(model, optimizer, scheduler)

        @wrap
        def step(x):
            before, loss = scheduler.get_last_lr()[0], inner(x)
            return float(loss), {"big": int(100 * loss), "lr": (before, scheduler.get_last_lr())}

        return losses(step)

    compared(program)


def test_a_rate_that_is_read_after_its_scheduler_is_never_stale():
    def program(wrap):
        optimizer = optim.Adam((model := mlp()).parameters())
        inner = plain_step(model, optimizer, optim.lr_scheduler.StepLR(optimizer, 12))
        return losses(wrap(lambda x: (inner(x), optimizer.param_groups[0]["lr"])), 30)

    compared(program)


def test_a_step_that_switches_modes_around_a_read():
    def program(wrap):
        model = mlp(nn.Dropout())
        optimizer = optim.Adam(model.parameters(), fused=True)
        scaler = torch.amp.GradScaler(DEVICE)

        @wrap
        def step(x):
            scaler.scale(loss := model(x).square().mean()).backward()
            scaler.unscale_(optimizer)
            model.eval().requires_grad_(False)
            if loss > 0:
                scaler.step(optimizer)
            scaler.update()
            model.train().requires_grad_(True).zero_grad()
            return loss.detach()

        return losses(step), state_of(model, optimizer)

    compared(program)


def test_a_gradient_penalty_in_a_live_step_gives_eagers_gradients():
    def program(wrap):
        optimizer, log = optim.SGD((model := mlp()).parameters(), 0.1), []

        @wrap
        def step(x):
            x = x.clone().requires_grad_()
            (slope,) = torch.autograd.grad(model(x).sum(), x, create_graph=True)
            (slope.square().sum() + model(x.detach()).sum()).backward()
            optimizer.step()
            log.append(slope.detach() * len(log))

        return losses(step, 16), log

    compared(program)


def test_the_error_policy_has_nothing_against_live_python():
    log = []
    step, _ = weighted(graph_step(on_fallback="error"), lambda: log.append(1) or len(log))
    losses(step)
    assert len(log) == 20 and step.tier == WHOLE


def test_an_audit_finds_what_no_guard_sees():
    hidden = [1]
    step, _ = weighted(graph_step(on_fallback="error"), unseen(lambda: hidden[0]))
    losses(step, 12)
    hidden[0] = 2
    with pytest.raises(FallbackError, match=r"has 1 for `mul` at .*test_python.py.* has 2"):
        losses(step, 30)
    assert step.stats.replays


@pytest.mark.gpu
def test_an_audit_finds_a_kernel_that_escapes_the_capture():
    from tests import kernels

    def program(wrap):
        total, source = torch.zeros(8, device=DEVICE), torch.zeros(8, device=DEVICE)

        def weight():
            source.uniform_(1, 2).mul_(total.zero_().add_(1))
            with torch.cuda.stream(torch.cuda.default_stream()):
                kernels.accumulate(total, source)
            return total[0]

        return losses(weighted(wrap, weight)[0])

    compared(program, UNITS, "escaped the capture")
