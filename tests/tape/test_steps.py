"""What people write in a step, with no edit and no warning."""

import dataclasses
import io
import math
import random
import re
import time
import warnings

import numpy as np
import pytest
import torch
from torch import distributions, nn, optim
from torch.nn import functional

from te_graph_runtime import FallbackWarning, describe, graph_step
from te_graph_runtime._dispatch import admission
from tests import launches
from tests.steps import PARTS, UNITS, compared, losses, mlp, plain_step, state_of
from tests.support import DEVICE, WIDTH, randn
from tests.tape.stepping import checked
from tests.training import Layer, Net


def test_meters_timers_and_a_progress_bar():
    tqdm = pytest.importorskip("tqdm").tqdm

    def setup(s):
        s.bar, s.total, s.on_the_gpu = tqdm(file=io.StringIO()), 0.0, 0

    def body(s, x):
        start, loss = time.perf_counter(), s.descend(s.loss(x))
        s.total += loss.item()
        s.on_the_gpu = s.on_the_gpu + loss * len(x)
        s.bar.set_postfix(loss=f"{loss:.3f}", seconds=time.perf_counter() - start)
        s.bar.update()
        s.log.append((s.total, s.on_the_gpu, s.bar.n))

    checked(body, setup=setup)


def test_torchmetrics():
    torchmetrics = pytest.importorskip("torchmetrics")

    def setup(s):
        s.mean = torchmetrics.MeanMetric().to(DEVICE)
        s.error = torchmetrics.MeanSquaredError().to(DEVICE)

    def body(s, x):
        y = s.model(x)
        s.mean.update(s.descend(y.square().mean()))
        s.error.update(y.detach(), x)
        if s.i % 12 == 5:
            s.log.append((s.mean.compute(), s.error.compute()))
            s.mean.reset()

    checked(body, setup=setup, steps=28)


def test_printing_every_few_steps_and_warning_on_each(capsys):
    def body(s, x):
        loss = s.loss(x)
        if s.i % 3 == 0:
            print(f"{s.i}: {loss.item():.2f}")
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            warnings.warn("again", stacklevel=1)
        s.log.append((len(caught), capsys.readouterr().out))
        return s.descend(loss)

    checked(body, steps=30)


def test_a_spike_is_skipped_and_both_paths_get_graphs():
    def body(s, x):
        loss = s.loss(x * (10 if s.i % 3 == 2 else 1))
        if not math.isfinite(loss.item()) or loss > 10:
            return (loss.detach() / 2).sqrt()
        return s.descend(loss)

    checked(body, steps=36, least=24)


@pytest.mark.parametrize("at", [9, 19])
def test_a_path_that_is_new_is_right_in_the_middle_of_a_step(at):
    def body(s, x):
        hidden = s.model[:2](x)
        loss = (s.model[2:](hidden) - x).square().mean()
        if loss.item() > 0 and s.i == at:
            (slope,) = torch.autograd.grad(loss, hidden, create_graph=True)
            loss = loss + slope.square().sum()
        if s.i == at + 1:
            hidden.retain_grad()
        result = s.descend(loss)
        return result, hidden.grad if s.i == at + 1 else None

    checked(body, steps=26)


def test_an_inner_loop_stops_on_a_divergence_and_its_scheduler_is_on_time():
    def setup(s):
        s.scheduler = optim.lr_scheduler.ExponentialLR(s.optimizer, 0.99)

    def body(s, x):
        before = s.model(x).detach()
        for _ in range(4):
            s.descend(s.loss(x))
            s.scheduler.step()
            s.log.append(s.optimizer.param_groups[0]["lr"])
            if (s.model(x).detach() - before).abs().mean() > 0.02 + 0.01 * (s.i % 3):
                break

    checked(body, setup=setup)


def test_distributions_validate_and_raise_where_they_do_in_eager():
    def body(s, x):
        logits = s.model(x * math.nan if s.i == 14 else x)
        try:
            policy = distributions.Categorical(logits=logits)
        except ValueError:
            return "refused"
        noise = distributions.Normal(logits, logits.sigmoid())
        return s.descend(-policy.log_prob(x.argmax(1)).mean() + noise.rsample().square().mean())

    checked(body)


def test_a_check_in_linalg_raises_at_its_own_line():
    def body(s, x):
        y = s.model(x)
        gram = y.T @ y + torch.eye(WIDTH, device=DEVICE) * (-100 if s.i == 15 else 1)
        try:
            factor = torch.linalg.cholesky(gram)
        except torch.linalg.LinAlgError:
            return None
        return s.descend(factor.diagonal().log().mean())

    assert re.search(r"cholesky` at .*test_steps.py:\d+, as it waits", str(checked(body, UNITS)))


def test_a_division_by_a_value_stays_inside_the_try():
    def body(s, x):
        loss = s.descend(s.loss(x))
        try:
            return 1 / (loss * (s.i % 2 == 0)).item()
        except ZeroDivisionError:
            return None

    checked(body)


NUMBERS = {
    "times": lambda y, n: y * n,
    "reflected": lambda y, n: n * y,
    "over": lambda y, n: y / n,
    "plus": lambda y, n: n + y,
    "minus": lambda y, n: y - n,
    "from": lambda y, n: n - y,
    "alpha": lambda y, n: torch.add(y, y.sin(), alpha=n),
    "in place": lambda y, n: (y + 1).mul_(n).sub_(y, alpha=n),
    "whole": lambda y, n: y / int(100 * n),
    "numpy": lambda y, n: y * np.float32(n),
}


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("name", NUMBERS)
def test_a_number_that_changes_gives_eagers_bits(name, dtype):
    def body(s, x):
        y = NUMBERS[name](s.model(x).to(dtype), 0.7 + s.i / 37)
        s.log.append(y.detach())
        return s.descend(y.float().square().mean())

    # The CPU divides, and rounds a number to the tensor's dtype, where a GPU does not.
    rounding = 1e-5 if dtype is torch.float32 else 0.2
    checked(body, steps=16, tolerance=0 if DEVICE == "cuda" else rounding)


def test_an_update_by_hand_and_an_average_with_changing_rates():
    def setup(s):
        s.log += [p.detach().clone() for p in s.model.parameters()]

    def body(s, x):
        s.model.zero_grad()
        s.loss(x).backward()
        with torch.no_grad():
            for parameter, mean in zip(s.model.parameters(), s.log, strict=True):
                parameter.data.add_(parameter.grad, alpha=-0.1 / (1 + s.i))
                mean.lerp_(parameter, 1 / (2 + s.i))

    checked(body, setup=setup, tolerance=0 if DEVICE == "cuda" else 1e-5)


def test_any_other_call_with_a_changing_number_runs_by_itself():
    step = checked(lambda s, x: s.descend(s.model(x).clamp(max=1 / (1 + s.i)).exp().mean()), UNITS)
    assert re.search(r"`clamp` at .*test_steps.py:\d+, as its shapes or numbers", str(step))


def test_arguments_that_are_never_used_and_a_batch_object():
    class Batch:
        def __init__(self):
            self.x = randn()

    def program(wrap):
        inner = plain_step(model := mlp(), optim.Adam(model.parameters()))
        step = wrap(lambda batch, name: inner(batch.x))
        return [step(Batch(), f"file {i}.png") for i in range(24)], state_of(model)

    assert compared(program).stats.replays >= 14


def test_host_data():
    def setup(s):
        s.rng, s.table = np.random.default_rng(0), randn(32, WIDTH)
        s.batches = iter([torch.randn(4, WIDTH) for _ in range(30)])
        random.seed(0)

    def body(s, x):
        rows, mixed = s.rng.permutation(32)[:4], next(s.batches).to(DEVICE)
        y = s.table[rows] + s.table[s.i : s.i + 4] + mixed[torch.randperm(4)]
        rows[:] = 0  # No call that has been put off may see this.
        y[:, [0, 5]] = 0.0
        y = y * torch.tensor([random.random()] * WIDTH, device=DEVICE) + x.new_tensor([1.0])
        weight = s.rng.beta(1, 1)
        return s.descend(s.loss(weight * y + (1 - weight) * x))

    checked(body, setup=setup)


@pytest.mark.gpu
def test_a_batch_on_the_host_is_one_in_the_step_too():
    def program(wrap):
        inner = plain_step(model := mlp(), optim.Adam(model.parameters()))

        @wrap
        def step(x):
            first, second = x.to(DEVICE), x.to(DEVICE)
            first.mul_(distributions.Beta(2.0, 2.0).sample())
            x.add_(1)
            buffer = torch.empty_like(first).copy_(x)
            return inner(first + second + buffer + x.type_as(first)), x.is_cuda

        batches = [torch.randn(4, WIDTH) for _ in range(16)]
        return list(map(step, batches)), batches, state_of(model)

    assert compared(program).stats.replays >= 8


def test_layerdrop_gets_graphs_for_its_layers():
    def setup(s):
        s.rng = random.Random(0)

    def body(s, x):
        for layer in s.model:
            x = x if s.rng.random() < 0.3 else layer(x)
        return s.descend(s.model[0](x).square().mean())

    checked(
        body,
        setup=setup,
        model=lambda: nn.Sequential(*(Layer() for _ in range(5))),
        steps=60,
        least=22,
    )


def test_state_that_is_carried_with_its_history():
    def setup(s):
        s.state = torch.zeros(4, WIDTH, device=DEVICE)

    def body(s, x):
        s.state = s.model(x + s.state.detach()).tanh()
        s.log.append((s.state, s.state.requires_grad))
        return s.descend(s.state.square().mean())

    checked(body, setup=setup)


@pytest.mark.parametrize("reads", [False, True])
def test_two_losses_with_earlier_histories_get_their_backwards_apart(reads):
    def setup(s):
        s.critic = mlp()
        s.own = optim.SGD(s.critic.parameters(), 0.05)

    def body(s, x):
        action, value = s.model(x).tanh(), s.critic(x).tanh()
        s.log.append(action.sum().item())
        first, second = value.square().mean(), action.square().mean()
        s.log.append(reads and second.item())
        first.backward()
        s.own.step(), s.own.zero_grad()
        return s.descend(second), state_of(s.critic)

    checked(body, setup=setup, steps=30)


def test_a_backward_through_several_calls():
    def setup(s):
        s.state = torch.zeros(4, WIDTH, device=DEVICE)

    def body(s, x):
        s.state = s.model(x + s.state).tanh()
        if s.i % 2:
            s.log.append(s.descend(s.state.square().mean()))
            s.state = s.state.detach()

    checked(body, setup=setup, steps=30)


def test_a_shape_that_depends_on_the_data_has_graphs_before_and_after_it():
    def body(s, x):
        y = s.model(x)
        scale = y[x > 0].square().mean()
        return s.descend(s.loss(y * scale))

    step = checked(body, UNITS, steps=40, least=12)
    assert re.search(r"test_steps.py:\d+, as its shape depends on the data", str(step))
    assert {row.kind for row in describe(step, file=io.StringIO())} == {
        "forward",
        "backward",
        "step",
    }


def test_an_optimizer_that_cannot_be_captured_has_graphs_before_and_after_it():
    def setup(s):
        s.optimizer = optim.Adafactor(s.model.parameters())

    def body(s, x):
        s.descend(s.loss(x))
        with torch.no_grad():
            return s.loss(x)

    with launches.counted() as counts:
        step = checked(body, PARTS, setup=setup)
    assert counts["forward"] >= 2 * step.stats.replays


def test_the_report_names_all_obstacles_at_once_with_their_lines():
    def body(s, x):
        loss = s.loss(x)
        print(end="")
        s.log.append(loss.item())
        return s.descend(loss + x.nonzero().shape[1])

    text = str(checked(body, UNITS, model=Net))
    live_part, eager_part = text.split("Live, because:")[1].split("Eager:")
    assert re.search(r"Skipped:\n  Net at .*stepping.py:\d+", text)
    for words in ("it prints", "it waits for the GPU", "`item`"):
        assert re.search(rf"{words} at .*test_steps.py:\d+", live_part), text
    assert re.search(r"changes `s.i` at .*stepping.py:\d+", live_part)
    assert (
        re.search(r"`nonzero` at .*test_steps.py:\d+", eager_part) and "site-packages" not in text
    )


def test_a_step_that_is_mostly_eager_is_not_counted_as_replayed():
    step = graph_step(lambda x: sum(x.nonzero().shape[0] for _ in range(6)) * x.sin())
    losses(step, 12)
    assert step.tier == UNITS and not step.stats.replays and "2 of 8 operators" in str(step)


@pytest.mark.no_replay
def test_a_step_that_never_takes_the_same_path_twice_is_left_alone():
    rng, calls = random.Random(0), []

    @graph_step
    def step(x):
        calls.append(torch.overrides.has_torch_function_unary(x))
        for _ in range(8):
            x = functional.pad(x, (0, rng.randrange(1000))).sin()
        return x.sum()

    with pytest.warns(FallbackWarning, match="Most calls run eagerly"):
        losses(step, 300)
    assert step._runner.live.account.runs <= 2 * admission.TRIAL


def test_a_result_may_be_any_object():
    @dataclasses.dataclass
    class Outcome:
        policy: distributions.Normal

    def program(wrap):
        inner = plain_step(model := mlp(), optim.Adam(model.parameters()))
        step = wrap(lambda x: Outcome(distributions.Normal(inner(x), 1.0)))
        return [each.policy.mean for each in losses(step)]

    compared(program)


def test_disabled_and_reset():
    step = graph_step(lambda x: (2 * x).sum().item())
    losses(step, 10)
    replays = step.stats.replays
    with step.disabled(), launches.counted() as counts:
        losses(step, 3)
    assert replays and step.memory_bytes and not counts
    step.reset()
    losses(step, 8)
    assert (step.stats.replays, step.memory_bytes) == (replays, 0)


def in_bf16(function):
    with torch.autocast(DEVICE, torch.bfloat16):
        return function()


def test_a_step_under_autocast_is_one_graph():
    def body(s, x):
        return s.descend(in_bf16(lambda: s.loss(x))).item()

    assert {row.kind for row in describe(checked(body), file=io.StringIO())} == {"step"}


@pytest.mark.parametrize("steps", [12, 30])
def test_one_autocast_after_another_shares_no_casts(steps):
    def body(s, x):
        with torch.no_grad():
            target = in_bf16(lambda: s.model(x))
            in_bf16(lambda: s.model[0].weight.mul_(-1))
        return s.descend(in_bf16(lambda: (s.model(x) - target).square().mean()))

    checked(body, steps=steps)
