"""A model is graphed whole, runs live, or is left to its parts."""

import copy
import inspect
import random

import pytest
import torch
from torch import nn

from te_graph_runtime import graph_model
from te_graph_runtime._dispatch import unit
from tests import launches
from tests.support import close, linear, randn
from tests.training import Layer, Net, graphed_units, is_live, one_call, timing_hook, train, trained

LOG = []


class Middle(nn.Module):
    def __init__(self):
        super().__init__()
        self.inner, self.steps, self.sizes = Layer(), 0, []


class HostRead(Middle):
    def forward(self, x):
        return self.inner(x) / x.abs().max().item()  # blamed


class DataDependentShape(Middle):
    def forward(self, x):
        return self.inner(x) + x[x > 0].mean()  # blamed


class HostDraw(Middle):
    def forward(self, x):
        y = self.inner(x)
        return y * random.random()  # blamed


class Counter(Middle):
    def forward(self, x):
        self.steps += 1  # blamed
        return self.inner(x) * (1 if self.steps < 9 else 2)


class GrowingList(Middle):
    def forward(self, x):
        self.sizes.append(len(x))  # blamed
        return self.inner(x) * (1 if len(self.sizes) < 9 else 2)


class GlobalLog(Middle):
    def forward(self, x):
        LOG.append(x.detach())  # blamed
        return self.inner(x) + (len(LOG) < 0)


def blamed_line(kind):
    lines, first = inspect.getsourcelines(kind)
    return f"{__file__}:{first + next(i for i, line in enumerate(lines) if '# blamed' in line)}"


def seeded_on_the_host(model, step):
    random.seed(step)
    return one_call(model, step)


@pytest.mark.parametrize(
    "kind", [HostRead, DataDependentShape, HostDraw, Counter, GrowingList, GlobalLog]
)
def test_a_forward_with_an_obstacle_is_live_and_its_line_is_named(kind):
    LOG.clear()
    handle = trained(Net(kind()), seeded_on_the_host, 26, on_fallback="error")
    assert graphed_units(handle) == [""] and blamed_line(kind) in str(handle)
    assert is_live(handle) or kind is DataDependentShape
    assert len(LOG) in (0, 2 * 26) and handle.stats.replays >= 9


def test_a_read_in_each_layer_gives_graphs_between_the_reads():
    model = nn.Sequential(*(HostRead() for _ in range(4)))
    assert is_live(trained(model, steps=20))


def test_what_blocks_one_mode_leaves_the_other_whole():
    class InEval(Middle):
        def forward(self, x):
            return self.inner(x) * (1 if self.training else x.max().item())

    handle = trained(
        Net(InEval()),
        lambda m, step: one_call(m.train(step % 2 == 0), step),
        24,
    )
    modes = {unit.name: {r.record.training for r in unit.replays} for unit in handle}
    assert modes == {"Net": {True}} and is_live(handle)


def test_a_forward_that_stores_its_inputs_shape_is_graphed_whole():
    class Remembering(Middle):
        def forward(self, x):
            self.shape = x.shape
            return self.inner(x).view(self.shape)

    handle = trained(Net(Remembering()), lambda m, step: m(randn(3 + step % 2, 8)).sum(), 16)
    assert graphed_units(handle) == [""]


@pytest.mark.parametrize("registered_at", [0, 5])
def test_what_a_hook_stores_is_repeated_until_it_is_removed(registered_at):
    model = Net()
    twin, handle = copy.deepcopy(model), graph_model(model, on_fallback="error", audit=False)
    results = []
    for each in (model, twin):
        seen = []
        train(each, steps=registered_at)
        with each.stack[1].register_forward_hook(lambda *call, seen=seen: seen.append(call[2])):
            results.append((train(each)[0], seen))
    close(*results)
    assert graphed_units(handle) == [""] and handle.stats.replays >= 9
    close(train(model), train(twin))
    with launches.counted() as counts:
        model(randn())
    assert counts == {"forward": 1}


def test_an_object_among_the_arguments_makes_it_live():
    class Batch:
        def __init__(self):
            self.x, self.uses = randn(), 0

    class Taking(Net):
        def forward(self, batch):
            batch.uses += 1
            return super().forward(batch.x) * batch.uses

    handle = trained(Taking(), lambda model, _: model(Batch()).sum())
    assert is_live(handle) and "is a Batch" in str(handle)


def test_parts_that_are_called_directly_are_graphed():
    def loss_of(model, step):
        if step == 0:
            return one_call(model, step)
        return model.last(model.stack(randn())).sum()

    assert graphed_units(trained(Net(), loss_of)) == ["stack", "last"]


def test_a_model_without_a_forward():
    model = nn.ModuleDict({"first": Net(), "second": Layer()})
    handle = trained(model, lambda model, _: model["second"](model["first"].last(randn())).sum())
    assert graphed_units(handle) == ["first.last", "second"]


def test_the_users_own_error_reaches_them_and_training_goes_on():
    model = Net()
    handle = graph_model(model)
    for _ in range(4):
        with pytest.raises(RuntimeError, match="normalized_shape"):
            model(randn(4, 3))
    train(model)
    assert graphed_units(handle) == [""]


@pytest.mark.slow
def test_a_compiled_model_is_one_unit():
    model = Net().eval()
    twin, compiled = copy.deepcopy(model), torch.compile(model, backend="aot_eager")
    handle = graph_model(compiled)
    close([loss for loss, _ in train(compiled)[0]], [loss for loss, _ in train(twin)[0]])
    assert graphed_units(handle) == [""] and handle.stats.replays == 10


@pytest.mark.slow
def test_compiling_afterwards_compiles_the_whole_model_and_the_report_says_what_to_do():
    model = Net().eval()
    twin, handle = copy.deepcopy(model), graph_model(model)
    compiled = torch.compile(model, backend="eager", fullgraph=True)
    close(train(compiled, steps=3)[0][-1][0], train(twin, steps=3)[0][-1][0])
    assert "pass what torch.compile has returned" in str(handle)


def _new_memory(layer):
    layer.bias.data = layer.bias.data + 1


def _new_parameter(layer):
    layer.bias = nn.Parameter(layer.bias.detach() + 1, layer.bias.requires_grad)


@pytest.mark.parametrize("is_trainable", [False, True])
@pytest.mark.parametrize("update", [_new_memory, _new_parameter])
def test_a_refused_capture_takes_back_its_updates_of_a_parameter(update, is_trainable):
    class Momentum(Middle):
        def forward(self, x):
            update(self.key)
            return self.inner(x) + self.key.bias.detach()

    middle = Momentum()
    middle.key = linear().requires_grad_(is_trainable)
    handle = trained(Net(middle), steps=16)
    assert "new memory" in str(handle)


def test_a_loss_that_a_module_keeps_gets_its_gradient():
    class Balanced(Middle):
        def forward(self, x):
            self.balance = x.square().mean()
            return self.inner(x)

    handle = trained(Net(Balanced()), lambda m, step: one_call(m, step) + m.middle.balance)
    assert graphed_units(handle) == [""] and handle.stats.replays > 6


def test_a_value_that_fails_two_audits_makes_its_module_live():
    hidden = [1]
    read = launches.unseen(lambda: hidden[0])

    class Reading(Middle):
        def forward(self, x):
            return self.inner(x) * read()

    def loss_of(model, step):
        hidden[0] = 1 + step % 2
        return one_call(model, step)

    twin, handle = copy.deepcopy(model := Reading()), graph_model(model, on_fallback="silent")
    train(model, loss_of, 70)
    twin.load_state_dict(model.state_dict())
    close(train(model, loss_of), train(twin, loss_of))
    assert is_live(handle)


def test_the_report_forgets_a_hook_that_is_gone(monkeypatch):
    monkeypatch.setattr(unit, "BLOCKER_LIFE", 4)
    handle = graph_model(model := Net())
    with model.middle.register_forward_hook(timing_hook):
        train(model, steps=4)
        assert "has a hook" in str(handle)
    train(model)
    assert "has a hook" not in str(handle)


def test_a_hook_that_reads_the_clock_runs_on_every_call():
    model, calls = nn.Sequential(linear(), linear()), []
    model[0].register_forward_hook(lambda *_: calls.append(timing_hook()))
    assert is_live(trained(model)) and len(calls) == 2 * 12


def test_a_hook_that_stores_is_run_when_another_module_waits():
    class Waiting(nn.Module):
        def forward(self, x):
            return x / x.abs().max().item()

    handle, seen = graph_model(model := Net(Waiting()), on_fallback="silent"), []
    model.stack[0].up.register_forward_hook(lambda *call: seen.append(call[2].detach()))
    train(model)
    assert graphed_units(handle) == [""] and len(seen) == 12
