"""Modules that test a tensor, or that get other shapes, are skipped on the paths that are known."""

import random

import pytest
import torch

from te_graph_runtime._tape import recorder, skipping
from tests.support import DEVICE, WIDTH, randn
from tests.tape.stepping import checked, having
from tests.training import Layer


class Masked(Layer):
    """It draws before its tests, and each path reads an attribute of its own."""

    def __init__(self):
        super().__init__()
        self.full, self.half, self.rest = 1.0, 2.0, 3.0

    def forward(self, x, mask):
        early = self.dropout(x).sin()
        if mask.all():
            return super().forward(x) * self.full
        if mask[:2].all():
            return super().forward(x * mask) * self.half
        return super().forward(early * mask) * self.rest


def masked(choice, change=lambda s: None):
    masks = (torch.arange(4) < torch.tensor([[4], [2], [1]])).unsqueeze(-1).to(DEVICE).unbind()

    def body(s, x):
        change(s)
        return s.descend(s.model(x, masks[choice(s.i)]).square().mean())

    return body


@pytest.mark.parametrize("choice", [lambda i: 2, lambda i: i % 3, lambda i: 2 - (i in (30, 41))])
def test_a_module_that_tests_its_mask(choice):
    report = str(checked(masked(choice), steps=56, model=Masked))
    assert "Skipped:\n  Masked" in report and "the Python of 0 of" not in report


@pytest.mark.parametrize("name", ["full", "half", "rest"])
def test_each_path_has_its_own_guard(name):
    body = masked(lambda i: i % 3, lambda s: s.i == 50 and setattr(s.model, name, 0.5))
    checked(body, steps=64, least=40, model=Masked)


class Sized(Layer):
    def __init__(self):
        super().__init__()
        self.scales, self.long = {3: 0.5, 4: 1.0, 5: 2.0}, 1.5

    def forward(self, x, kind):
        scale = {"path": self.long if len(x) > 4 else 1.0} if kind == "path" else {}
        scale = self.scales[len(x)] if kind == "key" else scale.get("path", 1.0)
        return super().forward(x) * scale


@pytest.mark.parametrize("kind", ["same", "path", "key"])
def test_other_shapes_borrow_a_guard_only_if_they_read_the_same(kind, monkeypatch):
    traces, own = [], skipping.ForwardTrace
    monkeypatch.setattr(
        skipping, "ForwardTrace", lambda *a, **k: traces.append(a[-1]) or own(*a, **k)
    )

    def body(s, x):
        if s.i == 60:
            s.model.long = s.model.scales[5] = 0.25
        return s.descend(s.model(randn(4 + (s.i > 24), WIDTH), kind).square().mean())

    checked(body, steps=72, model=Sized)
    assert [known is not None for known in traces[:2]] == [False, True]
    assert (len(traces) == 2) == (kind == "same")


class Varied(Layer):
    """It changes a result in place, draws, and makes a call under other settings."""

    def forward(self, x):
        y = self.dropout(super().forward(x))
        y += x
        with torch.no_grad():
            scale = y.abs().amax(0)
        return y[1:].t().reshape(-1, len(x) - 1) / scale.detach()[:, None]


def test_the_trace_of_further_shapes_shows_their_calls_to_the_tape(monkeypatch):
    looks, own = [], recorder.Recorder._observe

    def observe(self, *args):
        looks.append(args[2].__name__)
        return own(self, *args)

    monkeypatch.setattr(recorder.Recorder, "_observe", observe)

    def body(s, x):
        looks.clear() if s.i == 40 else None
        return s.descend(s.model(randn(4 + (s.i > 40), WIDTH)).square().mean())

    checked(body, steps=52, model=Varied)
    assert looks == ["randn", "requires_grad_"]  # These come before the module.


def test_a_module_that_looks_for_an_attribute_of_its_argument():
    class Asking(Layer):
        def forward(self, x):
            return super().forward(x) * getattr(x, "weight", 1.0)

    def body(s, x):
        if s.i in (26, 27):
            x.weight = s.i
        return s.descend(s.model(x).square().mean() / 100)

    assert "Skipped:" in str(checked(body, steps=32, model=Asking))


CHANGES = {
    "memory": lambda o, state: setattr(state["momentum_buffer"], "data", randn(16, WIDTH)),
    "tensor": lambda o, state: state.update(momentum_buffer=randn(16, WIDTH)),
    "all": lambda o, state: o.state.clear(),
}


@pytest.mark.parametrize("name", CHANGES)
def test_an_optimizers_state_that_changes_after_the_read(name):
    def body(s, x):
        s.optimizer.zero_grad()
        s.log.append((loss := s.loss(x)).item())
        if s.i == 12:
            CHANGES[name](s.optimizer, s.optimizer.state[s.model[0].weight])
        loss.backward()
        s.optimizer.step()

    checked(body)


@pytest.mark.parametrize("clears_first", [False, True])
def test_a_gradient_that_is_kept_across_the_next_read(clears_first):
    def body(s, x):
        kept = s.model[0].weight.grad if s.i % 5 == 4 else None
        if clears_first:
            s.optimizer.zero_grad()
        value = (loss := s.loss(x)).item()
        s.optimizer.zero_grad() if not clears_first else None
        loss.backward()
        s.optimizer.step()
        return value, kept

    families = [each for each in checked(body)._runner.live.segments if each.graphed]
    graph = next(g for each in families for g in each.graphed.graphs if g.shown)
    assert len({part.pool for part in graph.parts}) == (1 if clears_first else 2)


def test_widths_that_are_drawn_in_many_places_make_forks():
    def body(s, x):
        y = s.model(x)
        for _ in range(9):
            y = y + y[:, : s.choices.choice((4, 6))].tanh().mean(1, keepdim=True) / 10
        return s.descend(y.square().mean())

    checked(body, steps=60, least=30, setup=having(choices=lambda: random.Random(0)))


@pytest.mark.parametrize("is_inside", [False, True])
def test_the_start_of_a_buffer_for_each_length(is_inside):
    class Placed(Layer):
        def __init__(self):
            super().__init__()
            self.register_buffer("places", randn(16, WIDTH))

        def forward(self, x, places=None):
            return super().forward(x + (self.places[: len(x)] if places is None else places))

    def body(s, x):
        x = randn(3 + s.i % 4, WIDTH)
        return s.descend(s.model(x, None if is_inside else s.starts[s.i % 4]).square().mean())

    def setup(s):
        s.starts = [s.model.places[:length] for length in range(3, 7)]

    report = str(checked(body, steps=104, least=64, setup=setup, model=Placed))
    assert "Skipped:" in report and "the Python of 0 of" not in report


@pytest.mark.gpu
@pytest.mark.parametrize("is_inside", [False, True])
def test_a_generator_of_the_models_own_with_further_shapes(is_inside):
    class Noisy(Layer):
        def __init__(self):
            super().__init__()
            self.source = torch.Generator(DEVICE).manual_seed(1)

        def noisy(self, y):
            return y + torch.randn(y.shape, generator=self.source, device=DEVICE)

        def forward(self, x):
            return self.noisy(super().forward(x)) if is_inside else super().forward(x)

    def body(s, x):
        y = s.model(randn(4 + (s.i > 22), WIDTH))
        return s.descend((y if is_inside else s.model.noisy(y)).square().mean())

    checked(body, steps=34, model=Noisy)
