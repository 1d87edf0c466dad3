"""A module's Python is skipped only if the tape has all that it does."""

import pytest
import torch

from tests.support import DEVICE
from tests.tape.stepping import checked
from tests.training import Layer

AWAY = "meta" if DEVICE == "cpu" else "cpu"


class Ending(Layer):
    """Its forward ends with a test's own function."""

    def __init__(self, function):
        super().__init__(0.0)
        self.function, self.sizes, self.count = function, [1], torch.zeros((), device=AWAY)

    def forward(self, x, extra=None):
        return self.function(self, super().forward(x), extra)


def skipped(function, call):
    def body(s, x):
        y, noted = call(s.model, x)
        return s.descend(y.square().mean()), noted

    return checked(body, steps=28, least=16, model=lambda: Ending(function))


def test_one_that_only_computes():
    assert "Skipped:" in str(skipped(lambda m, y, extra: y, lambda m, x: (m(x), None)))


def test_one_that_appends_to_its_argument():
    skipped(lambda m, y, extra: extra.append(y) or y, lambda m, x: (m(x, made := []), len(made)))


def test_one_that_pops_from_its_argument():
    skipped(lambda m, y, extra: y + extra.pop(), lambda m, x: (m(x, left := [x * 2]), len(left)))


def test_one_that_writes_to_its_dict():
    def call(model, x):
        model(x, batch := {"y": x})
        return batch["y"], None

    skipped(lambda m, y, extra: extra.update(y=y), call)


@pytest.mark.parametrize("is_its_own", [False, True])
def test_one_that_returns_a_list_from_before(is_its_own):
    def call(model, x):
        y, back = model(x, given := [x * 2])
        return y, back is (model.sizes if is_its_own else given)

    skipped(lambda m, y, extra: (y, m.sizes if is_its_own else extra), call)


def test_one_that_marks_its_result():
    skipped(lambda m, y, extra: setattr(y, "mark", 1) or y, lambda m, x: (y := m(x), y.mark))


def test_one_that_counts_off_the_device():
    skipped(lambda m, y, extra: (m.count.add_(1), y)[1], lambda m, x: (m(x), m.count._version))
