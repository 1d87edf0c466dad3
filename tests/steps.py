"""Run a training program twice: as it is, and with its steps under `graph_step`."""

import contextlib
import copy

import pytest
import torch
from torch import nn

from te_graph_runtime import FallbackWarning, graph_step
from tests import launches
from tests.support import DEVICE, WIDTH, grads, randn

WHOLE, PARTS, UNITS, EAGER = "whole step", "forward and backward", "units", "eager"


def mlp(*middle):
    layers = nn.Linear(WIDTH, 16), nn.Tanh(), *middle, nn.Linear(16, WIDTH)
    return nn.Sequential(*layers).to(DEVICE)


def plain_step(model, optimizer, scheduler=None):
    def step(x):
        optimizer.zero_grad()
        loss = (model(x) - x).square().mean()
        loss.backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        if scheduler:
            scheduler.step()
        return loss.detach()

    return step


def state_of(model, *others):
    return copy.deepcopy([model.state_dict(), grads(model), *(o.state_dict() for o in others)])


def losses(step, count=20):
    return [step(randn()) for _ in range(count)]


def same(actual, expected, tolerance=2e-4):
    """Compare nested results. Types, devices and all but floats must be equal."""
    assert type(actual) is type(expected)
    if isinstance(expected, dict):
        assert list(actual) == list(expected)
        same(list(actual.values()), list(expected.values()), tolerance)
    elif isinstance(expected, (list, tuple)):
        for index, pair in enumerate(zip(actual, expected, strict=True)):
            try:
                same(*pair, tolerance)
            except AssertionError as error:
                raise AssertionError(f"[{index}] {error}") from None
    elif isinstance(expected, (torch.Tensor, float)) or hasattr(expected, "ndim"):
        torch.testing.assert_close(
            actual, expected, rtol=tolerance, atol=tolerance / 10, equal_nan=True
        )
    else:
        assert actual == expected


def compared(program, tier=WHOLE, warns=None, tolerance=2e-4, **options):
    """Check that `program(wrap)` returns the same when `wrap` graphs its steps, that it warns only
    as said, and that the last step ends in this tier. Return that step."""
    handles = []

    def wrap(function):
        handles.append(graph_step(function, **options))
        return handles[-1]

    torch.manual_seed(0)
    expected = program(lambda function: function)
    torch.manual_seed(0)
    context = pytest.warns(FallbackWarning, match=warns) if warns else contextlib.nullcontext()
    with context, launches.counted() as launched:
        actual = program(wrap)
    same(actual, expected, tolerance)
    assert handles[-1].tier == tier, handles[-1]
    if tier != EAGER:
        assert launched["forward"] >= handles[-1].stats.replays > 0
    return handles[-1]
