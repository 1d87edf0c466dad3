"""The route into ``main_grad``, under a hook that keeps to the protocol of Megatron-Core's DDP.

test_megatron.py has the real one, which needs a GPU.
"""

import collections
import copy
import types

import pytest
import torch
from torch import nn

from te_graph_runtime import ReplayError, make_graphed_callables
from te_graph_runtime._compat import megatron
from te_graph_runtime._graphs import packing
from tests.support import Block, close, randn


class DataParallel:
    """One bucket, which notes each gradient as it is when it is announced."""

    force_all_reduce, is_last_microbatch = False, True
    ddp_config = types.SimpleNamespace(overlap_grad_reduce=True)

    def __init__(self, model):
        self.param_to_bucket_group = dict.fromkeys(model.parameters(), self)
        self.per_param_grad_ready_counts = collections.Counter()
        self.announced, self.hook_runs, self._nodes = {}, 0, []
        for parameter in model.parameters():
            parameter.main_grad = torch.zeros_like(parameter, dtype=torch.float64)
            parameter.grad_added_to_main_grad = False
            self._nodes.append(torch.autograd.graph.get_gradient_edge(parameter).node)
            self._nodes[-1].register_hook(self._hook(parameter))

    def _hook(self, parameter):
        def hook(*_):
            self.hook_runs += 1
            parameter.main_grad += parameter.grad
            parameter.grad = None
            self.register_grad_ready(parameter, False)

        return hook

    def register_grad_ready(self, parameter, force_all_reduce):
        if self.is_last_microbatch:
            self.per_param_grad_ready_counts[parameter] += 1
            self.announced[parameter] = parameter.main_grad.float()


@pytest.fixture(autouse=True)
def recognised(monkeypatch):
    monkeypatch.setattr(megatron, "_DDP", __name__)


def train(forward, prepare=bool, microbatches=2, **options):
    """Compare what a graphed model and its twin announce. Count the runs of the former's hooks."""
    model, results = nn.Sequential(Block(), Block()), []
    for each in (copy.deepcopy(model), model):
        ddp = DataParallel(each)
        if each is model:
            make_graphed_callables(tuple(model), [(randn(grad=True),)] * 2, **options)
        prepare(each)
        torch.manual_seed(1)
        for microbatch in range(microbatches):
            ddp.is_last_microbatch = microbatch == microbatches - 1
            forward(each).square().sum().backward()
        assert list(ddp.per_param_grad_ready_counts.values()) == [1] * 12
        results.append([ddp.announced[parameter] for parameter in each.parameters()])
    close(*results)
    return ddp.hook_runs


@pytest.mark.parametrize(
    "options", [{}, {"direct_param_grads": True}, {"clone_param_grads_on_return": False}]
)
@pytest.mark.parametrize("packed_below", [1 << 20, 100])
def test_each_gradient_is_announced_once_and_whole(options, packed_below, monkeypatch):
    monkeypatch.setattr(packing, "PACK_BELOW_BYTES", packed_below)
    assert train(lambda model: model(randn()), **options) == 0


def test_another_hook_sends_its_layer_through_autograd():
    def prepare(model):
        model[0].up.weight.register_hook(lambda grad: grad * 2)

    assert train(lambda model: model(randn()), prepare) == 2 * 6


def reused_afterwards(model):
    return model[0].norm(model(randn()))


def test_a_parameter_that_eager_code_uses_too():
    assert train(reused_afterwards) == 2 + 6


def test_it_raises_if_that_parameter_was_already_announced():
    with pytest.raises(ReplayError, match="shares a parameter with eager code"):
        train(reused_afterwards, microbatches=1)
