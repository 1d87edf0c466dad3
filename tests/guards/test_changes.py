"""A module's tables are read again only after a change, and then always."""

import sys
from collections import OrderedDict

import pytest
import torch
from torch import nn
from torch.nn.utils import prune

from te_graph_runtime._compat import dict_versions
from te_graph_runtime._tracing.guard import _Identities as Tables
from tests.support import DEVICE, Block, both, falls_back, linear, pair, step
from tests.training import Layer


@pytest.fixture(autouse=True, params=["told", "tags", "polling"])
def way(request, monkeypatch):
    if request.param != "told":
        monkeypatch.setattr(dict_versions, "WORKS", False)
        monkeypatch.setattr(dict_versions, "MANY", 1 if request.param == "tags" else sys.maxsize)


def write_to_the_registry(model):
    model.up._parameters["bias"] = nn.Parameter(torch.ones_like(model.up.bias))


def set_many_times(model):
    for _ in range(100):
        model.runs, model.dropout.p = 0, 0.1


@pytest.mark.parametrize(
    ("cause", "change"),
    [
        ("parameter", write_to_the_registry),
        ("parameter", lambda model: setattr(model.up, "bias", None)),
        ("submodule", lambda model: setattr(model, "norm", nn.Identity())),
        ("mode", lambda model: model.dropout.eval()),
        ("attribute", set_many_times),
        ("attribute", lambda model: vars(model.norm).update(eps=1.0)),
        ("attribute", lambda model: setattr(model.norm, "forward", torch.sin)),
        ("attribute", lambda model: setattr(model.norm, "__dict__", vars(model.norm) | {"eps": 1})),
    ],
)
def test_a_change_after_some_replays(cause, change):
    models, bystanders = pair(Block(dropout=0.5)), pair(on_fallback="error")
    for _ in range(2):
        both(models, step)
    for model in models:
        change(model)
    both(bystanders, step)  # The first to hear of a change is not the one it concerns.
    falls_back(models, cause, "Such calls run eagerly")
    assert models[0].stats.replays == 2


def test_a_parameter_that_only_changes_its_name():
    models = pair(linear(bias=False))
    both(models, step)
    for model in models:
        prune.l1_unstructured(model, "weight", 0.5)
    falls_back(models, "attribute", "`weight` was set")


def test_an_empty_table_that_is_filled_at_once():
    models = pair(nn.Sequential(linear(), nn.Sequential()))
    both(models, step)
    for model in models:
        model[1]._modules.update({"0": nn.Tanh()})
    falls_back(models, "submodule", "`1` gained or lost a submodule")


def test_a_table_that_is_reordered():
    module = nn.Sequential(linear(), nn.Tanh())
    module._modules = OrderedDict(module._modules)
    models = pair(module)
    for _ in range(3):
        both(models, step)
    for model in models:
        model._modules.move_to_end("0")
    falls_back(models, "submodule", "Such calls run eagerly")


def test_hooks_that_are_reordered():
    module = Block()
    first = module.up.register_forward_hook(lambda module, args, output: output * 2)
    module.up.register_forward_hook(lambda module, args, output: output + 1)
    models = pair(module)
    for _ in range(3):
        both(models, step)
    for model in models:
        model.up._forward_hooks.move_to_end(first.id)
    falls_back(models, "hook", "the hooks of .* changed")


def test_a_list_that_changes_in_place():
    class Scaled(Block):
        def forward(self, x):
            return super().forward(x) * self.gains[0]

    module = Scaled()
    module.gains = [1.0]
    models = pair(module)
    both(models, step)
    for model in models:
        model.gains[0] = 2.0
    falls_back(models, "attribute", r"`gains\[0\]` was")


def test_an_alias_in_a_buffers_place_is_watched_in_its_turn():
    models = pair(nn.BatchNorm1d(8, device=DEVICE))
    for model in models:
        model.running_mean = model.running_mean.detach()
    both(models, step)
    for model in models:
        model.running_mean.data = torch.ones_like(model.running_mean)
    falls_back(models, "buffer", "`running_mean` moved")


def test_an_alias_that_begins_to_need_a_gradient():
    class Shifted(Block):
        def forward(self, x):
            return super().forward(x) + self.shift

    module = Shifted()
    module.register_buffer("shift", torch.ones(8, device=DEVICE))
    models = pair(module)
    for model in models:
        model.shift = model.shift.detach()
    both(models, step)
    for model in models:
        model.shift.requires_grad_()
    falls_back(models, "buffer", "`shift` was captured frozen")


def test_training_reads_no_table_where_python_reports_changes(monkeypatch, request):
    reads, hold = [], Tables.hold
    monkeypatch.setattr(Tables, "hold", lambda tables: reads.append(tables) or hold(tables))
    graphed, _ = pair()
    optimizer = torch.optim.AdamW(graphed.parameters())
    for _ in range(2):
        step(graphed)
        optimizer.step()
    reads.clear()
    for _ in range(3):
        optimizer.zero_grad()
        step(graphed)
        optimizer.step()
    if sys.version_info[:2] == (3, 12) and "told" in request.node.name:
        assert dict_versions.WORKS
    is_told = dict_versions.DictWatch([{}]).works
    assert len(reads) == (3 if is_told else 6)  # Globals and closures are always read.


def test_a_table_that_keeps_changing_stays_guarded():
    models = pair(Layer(0.0))
    for count in range(12):
        for model in models:
            model.unread = count
        both(models, step)
    for model in models:
        model.scale = 2.0
    falls_back(models, "attribute", "scale")
