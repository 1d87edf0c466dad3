"""Calls with arguments that the tape must rewrite with care, or not at all."""

import collections
import gc
import threading

import numpy as np
import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

from te_graph_runtime import graph_step
from te_graph_runtime._dispatch import report
from te_graph_runtime._tape import callables
from tests.steps import UNITS, WHOLE, mlp
from tests.support import DEVICE, WIDTH, randn
from tests.tape.stepping import checked

Size = collections.namedtuple("Size", "rows columns")
ROWS, COLUMNS = np.array([0, 1]), np.array([1, 2])


def grown(y):
    torch.cat([y, y], out=(out := y.new_empty(0)))
    return out


def checkpointed_on(device, y):
    with torch.device(device):
        checkpoint(torch.sin, y.clone().requires_grad_(), use_reentrant=True)
        inside = torch.ones(2)
    return inside.device, torch.ones(2).device


CALLS = {
    "arrays in a list": lambda y: y[:, [ROWS, COLUMNS]],
    "no dtype": lambda y: y.new_tensor([1, 2], dtype=None),
    "NumPy's bool": lambda y: y.long() * np.True_,
    "a named tuple": lambda y: y.reshape(Size(np.int64(2), np.int64(2 * WIDTH))),
    "sparse": lambda y: y.to_sparse() @ y.T,
    "out": grown,
    "a default device": lambda y: checkpointed_on(DEVICE, y),
    "the meta device": lambda y: checkpointed_on("meta", y),
}
EAGER_CALLS = "NumPy's bool", "sparse", "out", "a default device", "the meta device"
#: On the CPU, torch reads their values with no operator that would show it.
READS = {
    "tensors in a list": lambda y: y[[y[0].argmax() % 4, y[1].argmax() % 4], 0],
    "a tensor of tensors": lambda y: y.new_tensor([y.sum(), y.mean()]),
    "a legacy constructor": lambda y: torch.FloatTensor([y.sum()]),
    "a split": lambda y: torch.tensor_split(y, y.argmax(1).sort()[0].cpu(), 1),
    "lengths": lambda y: nn.utils.rnn.pack_padded_sequence(y, y.argmax(1).cpu() + 1, True, False)[
        0
    ],
}


@pytest.mark.filterwarnings("ignore:Converting a tensor", "ignore:.*sparse")
@pytest.mark.parametrize("name", [*CALLS, *(pytest.param(n, marks=pytest.mark.gpu) for n in READS)])
def test_it_gives_eagers_result(name):
    def body(s, x):
        y = s.model(x)
        return (CALLS | READS)[name](y.detach()), s.descend(y.square().mean())

    modes = torch.overrides._get_current_function_mode_stack()
    is_eager = name in EAGER_CALLS or (name in READS and name != "a legacy constructor")
    checked(body, UNITS if is_eager else WHOLE, 16, least=3)
    assert torch.overrides._get_current_function_mode_stack() == modes


def test_a_sparse_gradient_is_looked_at():
    def body(s, x):
        s.descend(s.model(x.argmax(1)).square().mean())
        return s.model[0].weight.grad.coalesce().values().norm()

    def model():
        return nn.Sequential(nn.Embedding(WIDTH, WIDTH, sparse=True), mlp()).to(DEVICE)

    checked(body, UNITS, 40, least=1, model=model)


class Indirect:
    __call__ = property(lambda self: abs)


def test_checks_and_wrappers_of_libraries_end_no_graph():
    def body(s, x):
        loss = s.loss(x)
        torch._assert(len(x) == 4, "A batch has four rows.")
        torch._C._nn._parse_to(x)
        return s.descend(Indirect()(loss))

    assert "Graphs end at" not in str(checked(body))


def test_a_callback_of_the_collector_ends_no_graph():
    def callback(phase, details):
        torch._C._show_config()

    def body(s, x):
        loss = s.loss(x)
        gc.collect(0)
        return s.descend(loss)

    gc.callbacks.append(callback)
    try:
        assert "Graphs end at" not in str(checked(body))
    finally:
        gc.callbacks.remove(callback)


def test_a_single_short_batch_is_not_worth_a_line_of_the_report():
    @graph_step
    def step(x):
        x.sum().item()
        return x[: rows.pop()].cos()

    rows = [3, *[4] * 16]
    while rows:
        step(randn())
    assert step.stats.replays and "new each time" not in str(step)


def test_the_report_gives_only_the_first_calls_with_one_reason():
    @graph_step
    def step(x):
        reads = int, float, bool, complex, repr, torch.Tensor.item, torch.Tensor.tolist
        return [read(x.sum()) for read in reads], f"{x.mean():.1f}", x.nonzero()

    for _ in range(12):
        step(randn())
    assert str(step).count("reads a value from the GPU.") == report.MOST_ALIKE, step
    assert "2 more calls, for the same reason" in str(step)


def test_the_report_gives_every_eager_call():
    @graph_step
    def step(x):
        mask = x > 0
        x.nonzero()
        x.argwhere()
        x.unique()
        x.unique_consecutive()
        x.masked_select(mask)
        x[mask]
        torch.where(mask)
        mask.flatten().long().bincount()
        return x.cos().sin()

    for _ in range(12):
        step(randn())
    eager = str(step).partition("Eager:")[2]
    assert step.stats.replays + step._runner.live.account.tally.replayed
    assert eager.count(", as ") == 8, step


def test_a_bound_method_is_judged_once_for_its_class(monkeypatch):
    class Table(dict):
        def get(self, key):
            return super().get(key)

    def body(s, x):
        judged.clear()
        return s.descend(s.loss(x) * Table(scale=2).get("scale"))

    judged, own = [], callables._of_compiled
    monkeypatch.setattr(callables, "_of_compiled", lambda f, x: judged.append(f) or own(f, x))
    checked(body)
    assert not {"super", "get"} & {getattr(each, "__name__", None) for each in judged}
    lock, lent = threading.Lock(), torch.Generator(DEVICE)
    verdicts = [callables.verdict_on(each, None) for each in (lock.acquire, lent.get_state) * 2]
    assert set(verdicts) == {callables.Verdict.CUT}


@pytest.mark.no_replay
def test_a_warning_about_a_segment_names_its_lines():
    words = r"the calls .*\.py:\d+ can have no graph, as its graphs would not fit"
    checked(lambda s, x: s.descend(s.loss(x)), "eager", least=0, warns=words, memory_budget=16)
