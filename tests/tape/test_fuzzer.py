"""Random steps, with branches, effects and exceptions in their middle, against eager.

``--fuzz N`` sets the number of seeds. A failure shows the source, and its seed repeats it.
"""

import math
import random
import types

import pytest
import torch
from torch import nn, optim

from te_graph_runtime import graph_step
from tests.steps import mlp, same, state_of
from tests.support import DEVICE, WIDTH, randn
from tests.training import Layer

pytestmark = pytest.mark.long

STEPS = 26
STATEMENTS = """
{a} = s.layer({b})
{a} = s.model({b}).tanh()
{a} = {b}.sin() + {c}.cos()
{a} = {b} * (1 + s.i / 50)
{a} = {b}.T.contiguous().T
{a} = {b}.reshape(-1).view(4, -1)
{a} = {b}.detach()
{a} = torch.nn.functional.dropout({b}, 0.2)
{a} = {b} + s.carried
{a} = {b} / (1 + {c}.abs().max().item())
{a} = {b} + {c}[{c} > 0].sum() / 20
{a} = {b} + s.rng.random()
{a} = {b}[s.rng.sample(range(4), 4)]
{a} = {b}.clone(); {a}[0] = {c}[1]
{a} = {b} + 1; {a}[:, :2].mul_(0.5)
s.carried = {b}.detach().tanh()
s.total.add_({b}.detach().mean())
s.log.append({b}.detach())
s.log.append({b}[0])
s.log.append({b}.mean().item())
s.log.append(({b}.requires_grad, {b}.shape))
s.layer.scale = 1 + s.i % 2
s.scheduler.step()
s.optimizer.zero_grad()
with torch.no_grad(): {a} = s.layer({b})
torch.nn.utils.clip_grad_norm_(s.model.parameters(), 0.5)
s.log.append([p.grad is None or p.grad.sum() for p in s.model.parameters()])
s.model({b}.detach()).square().mean().backward()
""".strip().splitlines()
CONDITIONS = """
s.i % 3 == 0
s.i == {late}
s.i > {late}
{b}.mean() > 0
s.rng.random() < 0.3
math.isfinite({b}.sum().item())
""".strip().splitlines()


def source_of(seed):
    rng = random.Random(seed)

    def filled(text):
        return text.format(late=rng.randrange(8, 22), **{n: rng.choice("xyz") for n in "abc"})

    def block(depth):
        lines = []
        for _ in range(rng.randint(1, 5 - 2 * depth)):
            kind = rng.random() if depth < 1 else 1
            if kind < 0.25:
                condition = filled(rng.choice(CONDITIONS))
                lines += [f"if {condition}:", *indented(block(depth + 1))]
                ends = [[], [], ["    return x"], ["    raise KeyError(s.i)"]]
                lines += rng.choice(ends if "s." in condition else ends[:3])
            elif kind < 0.35:
                fails = f"if {filled(rng.choice(CONDITIONS))}: y @ y"
                lines += ["try:", *indented([*block(1), fails, *block(1)])]
                lines += ["except RuntimeError:", *indented(block(1))]
            else:
                lines.append(filled(rng.choice(STATEMENTS)))
        return lines

    def indented(lines):
        return [f"    {line}" for line in lines]

    body = ["s.i = s.i + 1", "y = s.model(x); z = s.layer(y)", *block(0)]
    body += ["loss = (x + y + s.layer(z)).square().mean()", *block(0), "loss.backward()"]
    body += [*block(0), "s.optimizer.step(); s.optimizer.zero_grad()", "return loss, y"]
    return "\n".join(["def step(x):", *indented(body)])


def run(source, wrap):
    torch.manual_seed(0)
    s = types.SimpleNamespace(model=mlp(nn.BatchNorm1d(16)), layer=Layer(), i=0, log=[])
    s.optimizer = optim.SGD([*s.model.parameters(), *s.layer.parameters()], 0.01, 0.5)
    s.scheduler, s.rng = optim.lr_scheduler.ExponentialLR(s.optimizer, 0.98), random.Random(0)
    s.total, s.carried = torch.zeros((), device=DEVICE), torch.zeros(4, WIDTH, device=DEVICE)
    exec(source, names := {"s": s, "torch": torch, "math": math})
    step = wrap(names["step"])
    for _ in range(STEPS):
        try:
            s.log.append(step(x := randn()))
        except KeyError as error:
            s.log.append(error.args)
        s.log.append(x)
    return step, (s.log, s.total, state_of(s.model, s.layer), randn())


def pytest_generate_tests(metafunc):
    if "seed" in metafunc.fixturenames:
        metafunc.parametrize("seed", range(metafunc.config.getoption("fuzz") // 3))


@pytest.mark.filterwarnings("ignore:Detected call of", "ignore::te_graph_runtime.FallbackWarning")
def test_a_random_step(seed):
    print(source := source_of(seed))
    _, expected = run(source, lambda function: function)
    step, actual = run(source, graph_step)
    same(actual, expected, 1e-3)
    assert step._runner.live.account.runs and step.memory_bytes, step
