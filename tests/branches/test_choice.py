"""Under "auto", the real step decides between a plain capture and one with branches.

The clock is scripted. Without a GPU so is the trial, and the graphs stay chains.
"""

import io
import itertools

import pytest
import torch
from torch import nn, optim

from te_graph_runtime import FallbackWarning, describe, graph_model, graph_step
from te_graph_runtime._branches import brancher
from te_graph_runtime._compat import cuda
from te_graph_runtime._dispatch import branch_choices as choice
from tests import launches
from tests.branches.test_options import Towers
from tests.steps import compared, losses, plain_step, same, state_of
from tests.support import DEVICE, WIDTH, randn

STEPS = 72


class Clock:
    """A call takes the GPU `call` seconds, and a lap `plain` or `branched`."""

    def __init__(self, monkeypatch):
        self.call, self.plain, self.branched, self.fails = 3.0, 4.0, 2.0, False
        #: For each graph that was captured, whether it was to get branches.
        self.captures = []
        ticks, own = itertools.count(), brancher.Brancher.__init__

        def begin(made, graph, branching, is_compiled):
            self.captures.append(branching.is_on)
            if self.fails and branching.is_on:
                raise torch.OutOfMemoryError("There is no room for branches.")
            own(made, graph, branching if DEVICE == "cuda" else branching.none(), is_compiled)
            if branching.is_on and DEVICE != "cuda":
                made.outcome, made.was_asked = brancher.Outcome(4, gain=9.0), True

        def seconds_between(start, end):
            lap = self.branched if start[1] else self.plain
            return self.call if end[0] == start[0] + 1 else lap

        monkeypatch.setattr(brancher.Brancher, "__init__", begin)
        monkeypatch.setattr(brancher, "AUTO_LAUNCH", 1)
        monkeypatch.setattr(cuda, "Stopwatch", launches.Stopwatch)
        monkeypatch.setattr(
            brancher.Brancher, "_choose", self._with_a_gain(brancher.Brancher._choose)
        )
        monkeypatch.setattr(cuda, "can_rewire_graphs", lambda: True)
        monkeypatch.setattr(cuda, "timestamp", lambda _: (next(ticks), any(self.captures)))
        monkeypatch.setattr(cuda, "seconds_between", seconds_between)
        monkeypatch.setattr(choice, "RIPE", 12)
        monkeypatch.setattr(choice, "LAPS", 8)

    @staticmethod
    def _with_a_gain(choose):
        def eagerly(made, trial):
            made._is_auto = False
            return choose(made, trial)

        return eagerly


@pytest.fixture
def clock(monkeypatch):
    return Clock(monkeypatch)


def program(wrap):
    optimizer = optim.Adam((model := Towers()).parameters(), fused=True)
    return losses(wrap(plain_step(model, optimizer)), STEPS), state_of(model, optimizer)


def described(handle):
    rows = describe(handle, file=(printed := io.StringIO()))
    return [(row.branches > 1, row.gain) for row in rows], printed.getvalue()


def test_branches_stay_if_the_step_gains(clock):
    rows, words = described(step := compared(program, tolerance=0))
    assert clock.captures == [False, True] and rows == [(True, 2.0)]
    assert "make its step 2.00x as fast" in words and "its step 2.00x" in repr(step)
    assert step.stats.eager["warmup"] == 2


def test_a_step_that_gains_nothing_gets_its_plain_capture_back(clock):
    clock.branched = 4.1
    rows, words = described(compared(program, tolerance=0))
    assert clock.captures == [False, True, False] and rows == [(False, 1.0)]
    assert "branches do not make it faster" in words


def test_a_step_that_is_mostly_other_work_is_captured_once(clock):
    clock.plain = 100.0
    rows, words = described(compared(program, tolerance=0))
    assert clock.captures == [False] and rows == [(False, None)] and "other work" in words


def test_a_loop_that_gets_quicker_is_looked_at_again(clock):
    def quickening(wrap):
        optimizer = optim.Adam((model := Towers()).parameters(), fused=True)
        step, history = wrap(plain_step(model, optimizer)), []
        for clock.plain, count in ((100.0, 24), (4.0, 60)):
            history += losses(step, count)
        return history

    assert described(compared(quickening, tolerance=0))[0] == [(True, 2.0)]


def test_a_failed_capture_with_branches_costs_no_graph(clock):
    clock.fails = True
    step = compared(program, tolerance=0)
    assert clock.captures == [False, True, False] and step.stats.replays > STEPS - 12


@pytest.mark.parametrize("period", [2, 3, 4])
def test_the_time_of_a_step_does_not_depend_on_its_phase_or_on_a_delay(period):
    laps = [1.0] * (period - 1) + [2.0]
    for phase in range(period):
        seconds = (laps * 24)[phase : phase + 24]
        seconds[5] += 100
        assert choice._usual(seconds) == pytest.approx((11 + 12 / period) / 11, rel=0.1)
        assert choice._usual(seconds) == choice._usual((laps * 24)[:24])


@pytest.mark.parametrize(("budget", "tries"), [(120, 0), (400, 1)])
@pytest.mark.parametrize("entry", [graph_step, graph_model])
def test_a_tight_budget_costs_no_graph(entry, budget, tries, clock, monkeypatch):
    sizes = {}

    def pool_size(pool):
        sizes[pool] = max(sizes.get(pool, 0), (500 if clock.captures[-1] else 100) << 20)
        return sizes[pool]

    monkeypatch.setattr(cuda, "pool_size", pool_size)
    optimizer = optim.SGD((model := Towers()).parameters(), 0.01)
    step = plain_step(model, optimizer)
    handle = entry(step if entry is graph_step else model, memory_budget=budget << 20)
    for at in range(240):
        (handle if entry is graph_step else step)(randn(2 + at % 3, WIDTH))
    assert sum(clock.captures) == tries * (1 + (entry is graph_model))
    rows, words = described(handle)
    assert handle.stats.replays > 190 and len(rows) >= 3 and "too tight" in words


def test_a_new_capture_does_not_hide_a_change_from_the_audit(clock):
    scale, model = [1.0], Towers()
    read = launches.unseen(lambda: scale[0])
    step = graph_step(lambda x: (model(x) * read()).detach())
    losses(step, 14)
    scale[0] = 2.0
    with pytest.warns(FallbackWarning, match="has 1.0 for `mul`.*may have been wrong"):
        losses(step, 30)
    assert clock.captures[:2] == [False, True]


def test_a_further_shape_waits_longer(clock, monkeypatch):
    monkeypatch.setattr(choice, "RIPE", 40)
    counts = []

    def varied(wrap):
        optimizer = optim.Adam((model := Towers()).parameters(), fused=True)
        step, history = wrap(plain_step(model, optimizer)), []
        for rows, count in ((4, 4), (6, 40), (6, 30)):
            history += [step(randn(rows, WIDTH)) for _ in range(count)]
            counts.append(clock.captures[:])
        return history, state_of(model, optimizer)

    compared(varied)
    assert counts[-2:] == [[False, False], [False, False, True]]


@pytest.mark.parametrize("branched", [2.0, 4.1])
@pytest.mark.parametrize("kind", ["accumulating", "live"])
def test_gradients_survive_each_new_capture(kind, branched, clock):
    clock.branched = branched

    def run(wrap):
        optimizer, seen = optim.Adam((model := Towers()).parameters(), fused=True), []

        @wrap
        def step(x, updates):
            loss = model(x).square().mean()
            if kind == "live":
                seen.append(loss.item())
            loss.backward()
            if updates:
                optimizer.step()
                optimizer.zero_grad()
            return loss.detach()

        history = [step(randn(), kind == "live" or at % 3 == 2) for at in range(2 * STEPS)]
        return history, seen, state_of(model, optimizer)

    step = compared(run)
    assert True in clock.captures and step.stats.replays > 1.5 * STEPS


@pytest.mark.parametrize("outcome", ["gains", "loses", "fails"])
def test_graph_model_chooses_by_default(outcome, clock):
    clock.branched, clock.fails = 4.1 if outcome == "loses" else 2.0, outcome == "fails"

    def run(wrap):
        torch.manual_seed(0)
        optimizer = optim.SGD((model := nn.Sequential(Towers(), Towers())).parameters(), 0.01)
        handle = wrap(model)
        return (losses(plain_step(model, optimizer), STEPS), state_of(model)), handle

    actual, handle = run(graph_model)
    same(actual, run(bool)[0])
    expected = {"gains": (True, 2.0), "loses": (False, 1.0), "fails": (False, None)}[outcome]
    assert described(handle)[0] == [expected] * 2 and handle.stats.replays > STEPS - 16
