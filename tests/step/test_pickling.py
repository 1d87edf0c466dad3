"""A decorated step pickles as the function or the method would."""

import copy
import io
import pickle

import pytest
import torch
from torch import nn

from te_graph_runtime import graph_step
from tests.steps import losses
from tests.support import DEVICE, ROOT, WIDTH, close, python, randn


def pickled(value):
    return pickle.loads(pickle.dumps(value))


def saved_by_torch(value):
    """This uses an older protocol."""
    torch.save(value, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()), weights_only=False)


COPIERS = pytest.mark.parametrize("copied", [copy.deepcopy, pickled, saved_by_torch])


@graph_step
def doubled(x):
    return x * 2


@graph_step(audit=False)
@torch.no_grad()
def tripled(x):
    return x * 3


def halved(x):
    return x / 2


class Scorer(nn.Module):
    def __init__(self):
        super().__init__()
        self.linear = nn.Linear(WIDTH, WIDTH, device=DEVICE)
        self.made_here = graph_step(self.plain)

    def plain(self, x):
        return self.linear(x).detach()

    @graph_step
    def score(self, x):
        return self.plain(x)

    @staticmethod
    @graph_step
    def negated(x):
        return -x

    renamed = graph_step(plain)


class Child(Scorer):
    @graph_step
    def score(self, x):
        return self.plain(x) + 1


def replays(step):
    """Return how many of some more calls replay."""
    before = step.stats.replays
    losses(step, 10)
    return step.stats.replays - before


@COPIERS
@pytest.mark.parametrize("step", [doubled, tripled, Scorer.negated], ids=lambda step: step.__name__)
def test_a_decorated_function_is_found_by_its_name(step, copied):
    assert replays(step)
    assert copied(step) is step and copied(Scorer.score) is Scorer.score


@COPIERS
def test_a_step_under_another_name_starts_anew(copied):
    step = graph_step(halved, audit=False)
    assert replays(step)
    other = copied(step)
    assert not other.stats.replays and replays(other) == step.stats.replays


@COPIERS
@pytest.mark.parametrize("kind", [Scorer, Child])
@pytest.mark.parametrize("name", ["score", "made_here", "renamed"])
def test_a_method_goes_with_its_object(kind, name, copied):
    owner, x = kind(), randn()
    step = getattr(owner, name)
    assert replays(step)
    other_step, other = copied((step, owner))
    assert not other_step.stats.replays and replays(other_step)
    close(other_step(x), step(x))
    with torch.no_grad():
        other.linear.bias.add_(1)
    close(other_step(x), step(x) + 1)
    assert other_step is getattr(other, name) or name != "score"


@COPIERS
def test_an_overridden_method_stays_the_parents(copied):
    owner, x = Child(), randn()
    step = copied(super(Child, owner).score)
    assert replays(step)
    close(step(x), owner.plain(x))


@pytest.mark.slow
def test_another_process_reads_it(tmp_path):
    pytest.importorskip("cloudpickle")
    (tmp_path / "named").write_bytes(pickle.dumps(doubled))
    writer = """
import sys, cloudpickle, te_graph_runtime
@te_graph_runtime.graph_step(on_fallback="silent")
def in_main(x):
    return x + 1
open(sys.argv[1] + "/whole", "wb").write(cloudpickle.dumps(in_main))
"""
    reader = """
import pickle, sys
named, whole = (pickle.load(open(f"{sys.argv[1]}/{name}", "rb")) for name in ("named", "whole"))
print(named is sys.modules["tests.step.test_pickling"].doubled, type(whole).__name__, whole(1))
"""
    python("-c", writer, tmp_path)
    assert python("-c", reader, tmp_path, path=[ROOT]).stdout == "True GraphedStep 2\n"
