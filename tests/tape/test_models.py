"""Live Python inside a module, under `graph_model` and `graph_layers`."""

import copy
import gc
import io
import pickle
import types
import weakref

import pytest
import torch
from torch import distributions, nn

from te_graph_runtime import describe, graph_layers, graph_model, graph_step
from tests import launches, transformer_models
from tests.steps import compared, mlp, same, state_of
from tests.support import DEVICE, WIDTH, close, randn
from tests.training import Layer, Net, is_live, one_call, train, trained

pytestmark = pytest.mark.slow


class Agent(nn.Module):
    """It has no forward."""

    def __init__(self):
        super().__init__()
        self.actor, self.critic = mlp(), mlp()

    def act(self, seen, action=None):
        policy = distributions.Categorical(logits=self.actor(seen))
        action = policy.sample() if action is None else action
        return action, policy.log_prob(action), policy.entropy(), self.value(seen)

    def value(self, seen):
        return self.critic(seen).mean(1)


def playing(agent, step):
    with torch.no_grad():
        action, old, _, value = agent.act(seen := randn())
    _, odds, entropy, new = agent.act(seen, action)
    return ((odds - old).exp() * value + new.square() - entropy / 10).mean()


class Reading(Layer):
    def forward(self, x):
        self.largest = max(getattr(self, "largest", 0), x.abs().max().item())
        return super().forward(x)


def test_a_model_that_is_called_through_its_methods():
    handle = trained(Agent(), playing, 20, on_fallback="error")
    assert is_live(handle) and handle.stats.replays >= 26


def test_those_methods_are_plain_in_a_copy_and_after_a_reset():
    handle = graph_model(agent := Agent())
    train(agent, playing, 8)
    for other in (copy.deepcopy(agent), pickle.loads(pickle.dumps(agent))):
        assert other.act.__self__ is other
    with handle.disabled(), launches.counted() as counts:
        train(agent, playing, 2)
    handle.reset()
    assert not counts and not handle.memory_bytes and vars(agent).keys() == vars(Agent()).keys()


def test_a_method_that_the_forward_calls_is_guarded(monkeypatch):
    class Helped(Net):
        def forward(self, x):
            return self.shifted(super().forward(x))

        def shifted(self, y):
            return y + 1

    twin, handle = copy.deepcopy(model := Helped()), graph_model(model)
    close(train(model), train(twin))
    monkeypatch.setattr(Helped, "shifted", lambda self, y: y + 2)
    close(train(model), train(twin))
    assert handle.stats.replays >= 16


@pytest.mark.parametrize("has_a_run", [False, True])
def test_layers_with_an_obstacle(has_a_run):
    twin = copy.deepcopy(model := nn.Sequential(Layer(), Reading(), Layer()))
    handle = graph_layers(model, *[lambda: model(randn())] * has_a_run)
    model[1].largest = 0
    close(train(model, steps=16), train(twin, steps=16))
    assert model[1].largest == pytest.approx(twin[1].largest)
    assert all(each.stats.replays >= 9 for each in handle)


def test_the_modules_around_an_obstacle_are_skipped_and_not_graphed_apart():
    handle = trained(Net(Reading()), steps=24)
    rows = describe(handle, file=io.StringIO())
    assert is_live(handle) and [row.kind for row in rows if row.replays > 9].count("forward") == 2
    assert "Skipped:\n  Net.stack" in str(handle)


def test_a_mask_that_is_cached_for_each_length():
    class Masked(Net):
        mask = None

        def forward(self, x):
            if self.mask is None or len(self.mask) != len(x):
                self.mask = torch.ones(len(x), len(x)).tril().to(x.device)
            return super().forward(self.mask @ x)

    def loss_of(model, step):
        return model(randn(3 + step % 2, WIDTH)).square().mean()

    assert trained(Masked(), loss_of, 30).stats.replays >= 9


def test_a_live_model_inside_a_live_step():
    def program(wrap):
        model, log = Net(Reading()), []
        step = wrap(lambda: log.append(one_call(model, 0).item()))
        if hasattr(step, "stats"):
            graph_model(model)
        return [step() for _ in range(16)], log

    compared(program)


@pytest.mark.parametrize("wrap", [graph_model, graph_layers])
def test_one_collection_frees_a_live_model_with_its_graphs(wrap):
    train(Net(), steps=1)  # What torch imports for an optimizer keeps the frames of that call.
    gc.collect()
    gc.disable()  # An early one would hide garbage that holds the model through a history.
    try:
        handle = wrap(model := Net(Reading()))
        train(model)
        reference = weakref.ref(model.last.up.weight)
        assert handle.stats.replays
        frames = (each for each in gc.get_objects() if type(each) is types.FrameType)
        assert train.__code__ not in {frame.f_code for frame in frames}
        del handle, model
        gc.collect()
    finally:
        gc.enable()
    assert reference() is None


def test_a_live_step_lets_go_of_the_models_that_it_was_given():
    step = graph_step(lambda model: model(randn()).sum().item())
    references = []
    for _ in range(3):
        references.append(weakref.ref((model := Net()).last.up.weight))
        for _ in range(8):
            step(model)
    del model
    gc.collect(), gc.collect()
    assert step.stats.replays and not any(each() is not None for each in references)


@pytest.mark.parametrize("mask", [None, "full", "padded"])
@pytest.mark.parametrize("entry", ["model", "step"])
def test_bert_takes_eagers_path_and_so_has_eagers_dropout(entry, mask):
    pytest.importorskip("transformers")

    def losses_of(is_graphed):
        torch.manual_seed(0)
        model = transformer_models.bert()[0].to(DEVICE).train()
        tokens = torch.randint(1, 50, (2, 8), device=DEVICE)
        given = (
            None
            if mask is None
            else (torch.arange(8, device=DEVICE) < 6 + 2 * (mask == "full")).expand(2, 8)
        )

        def step():
            (loss := model(input_ids=tokens, attention_mask=given, labels=tokens).loss).backward()
            return loss.detach()

        if is_graphed:
            step = graph_step(step) if entry == "step" else (graph_model(model), step)[1]
        return [step() for _ in range(12)], state_of(model)

    with launches.counted() as counts:
        same(losses_of(True), losses_of(False))
    assert counts["forward"] >= 5
