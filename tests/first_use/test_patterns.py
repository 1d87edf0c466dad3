"""However a training loop calls the model, it gets eager's result."""

import copy
import inspect
import io
import pickle

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint
from torch.utils.flop_counter import FlopCounterMode

from te_graph_runtime import describe, graph_model
from tests.support import DEVICE, WIDTH, close, randn
from tests.training import (
    Layer,
    Net,
    graph_count,
    graphed_units,
    one_call,
    timing_hook,
    train,
    trained,
)

pytestmark = pytest.mark.long


def two_forwards(model, step):
    return (model(randn()) - model(randn(6, WIDTH)).mean(0)).square().mean()


def a_reference_in_between(model, step):
    y = model(x := randn())
    with torch.no_grad():
        reference = model(x)
    return (y - reference).square().mean() + y.mean()


def in_a_loop(model, step):
    x = randn()
    for _ in range(3 + step % 3):
        x = model(x).tanh()
    return x.square().mean()


def accumulating(model, step):
    for rows in (4, 6):
        model(randn(rows, WIDTH)).square().mean().backward()
    return one_call(model, step)


def backwards_in_the_order_of_the_forwards(model, step):
    first, second = one_call(model, step), one_call(model, step)
    first.backward()
    return second


def under_a_checkpoint(model, step):
    return checkpoint(lambda x: model(model(x)), randn(), use_reentrant=False).square().mean()


def under_a_reentrant_checkpoint(model, step):
    return checkpoint(model, randn(grad=True), use_reentrant=True).square().mean()


@pytest.mark.parametrize("direct", [False, True])
@pytest.mark.parametrize("has_a_hook", [False, True])
@pytest.mark.parametrize(
    "loss_of",
    [
        two_forwards,
        a_reference_in_between,
        in_a_loop,
        accumulating,
        backwards_in_the_order_of_the_forwards,
        under_a_checkpoint,
        under_a_reentrant_checkpoint,
    ],
)
def test_equal_to_eager_and_mostly_replayed(loss_of, has_a_hook, direct):
    model = Net(Layer())
    if has_a_hook:
        model.middle.register_forward_hook(timing_hook)
    handle = trained(model, loss_of, 24, direct_param_grads=direct, on_fallback="error")
    assert handle.stats.share_replayed > 0.55
    is_split = has_a_hook and "checkpoint" in loss_of.__name__
    assert graphed_units(handle) == (["stack", "middle", "last"] if is_split else [""])


@pytest.mark.parametrize("reentrant", [False, True])
def test_a_checkpoint_inside_the_model_is_captured_with_it(reentrant):
    class Checkpointed(Net):
        def forward(self, x):
            return checkpoint(self.last, self.stack(x), use_reentrant=reentrant)

    assert graphed_units(trained(Checkpointed())) == [""]


@pytest.mark.parametrize("is_returned", [False, True])
def test_a_leaf_that_the_forward_makes_gets_its_gradient_if_the_caller_can_read_it(is_returned):
    class Leafy(Net):
        def forward(self, x):
            leaf = (2 * x).requires_grad_()
            return super().forward(leaf), leaf if is_returned else None

    def loss_of(model, step):
        y, leaf = model(randn())
        y.square().mean().backward()
        return leaf.grad if is_returned else y.detach()

    handle = trained(Leafy(), loss_of, on_fallback="silent")
    assert graphed_units(handle) == [""]


def test_kept_outputs_never_change():
    model = Net()
    twin, handle = copy.deepcopy(model), graph_model(model)
    kept = {model: [], twin: []}

    def loss_of(each, step):
        kept[each].append(each(randn(3 + step % 2, WIDTH)))
        return kept[each][-1].square().mean()

    close(train(model, loss_of, 16), train(twin, loss_of, 16))
    close(*kept.values())
    assert handle.stats.replays >= 10


def test_a_distribution_as_the_output():
    class Policy(Net):
        def forward(self, x):
            y = super().forward(x)
            return torch.distributions.Normal(y, y.sigmoid(), validate_args=False), y.mean()

    def loss_of(model, step):
        policy, value = model(randn())
        return value - policy.log_prob(policy.sample()).mean() + policy.entropy().mean()

    assert graphed_units(trained(Policy(), loss_of, on_fallback="error")) == [""]


def test_an_object_that_outlives_calls_is_returned_itself():
    class Box:
        pass

    class Boxing(Net):
        def forward(self, x):
            return super().forward(x), self.box

    def loss_of(model, step):
        y, box = model(randn())
        assert box is model.box
        return y.square().mean()

    model = Boxing()
    model.box = Box()
    assert graphed_units(trained(model, loss_of)) == [""]


def test_a_gan():
    def loss_of(model, step):
        generator, critic = model.values()
        critic.requires_grad_(True)
        fake = generator(randn())
        (critic(fake.detach()).mean() - critic(randn()).mean()).backward()
        critic.requires_grad_(False)
        return -critic(fake).square().mean()

    handle = trained(nn.ModuleDict({"generator": Net(), "critic": Net()}), loss_of, 24)
    assert graphed_units(handle) == ["generator", "critic"] and handle.stats.share_replayed > 0.7


def penalty(model, step):
    x = randn(grad=True)
    (grad,) = torch.autograd.grad(model(x).sum(), x, create_graph=True)
    return grad.square().mean()


def test_a_gradient_penalty_gives_eagers_gradients():
    model = Net()
    twin, handle = copy.deepcopy(model), graph_model(model, on_fallback="silent")
    close(train(model, penalty), train(twin, penalty))
    assert handle.stats.replays and handle.stats.eager["recomputation"]


def test_two_backwards_through_one_forward():
    def loss_of(model, step):
        y = model(randn())
        y.mean().backward(retain_graph=True)
        return y.square().mean()

    assert trained(Net(), loss_of, retain_graph_in_backward=True).stats.replays > 6


def test_a_module_that_turns_the_autocast_cache_on_sees_new_weights():
    class Casting(Layer):
        def forward(self, x):
            with torch.autocast(DEVICE, torch.bfloat16, cache_enabled=True):
                return super().forward(x)

    def loss_of(model, step):
        with torch.autocast(DEVICE, torch.bfloat16):
            return one_call(model, step)

    assert trained(Casting(), loss_of, audit=False).stats.replays == 10


def test_what_watches_operators_or_saved_tensors_gets_eager_calls():
    model = Net()
    handle, saved = trained(model), []
    with FlopCounterMode(display=False) as counter:
        model(randn())
    with torch.autograd.graph.saved_tensors_hooks(lambda t: saved.append(t) or t, lambda t: t):
        model(randn())
    assert counter.get_total_flops() and saved and handle.stats.eager["transform"] == 2


def test_the_model_looks_saves_and_copies_as_before():
    model = Net()
    names, signature = list(model.state_dict()), inspect.signature(model.forward)
    handle = trained(model)
    assert list(model.state_dict()) == names and inspect.signature(model.forward) == signature
    assert not hasattr(model, "reset") and not hasattr(model, "backward_dw")
    state = copy.deepcopy(model.state_dict())
    copies = copy.deepcopy(model), pickle.loads(pickle.dumps(model))
    expected = [train(each)[0] for each in copies]
    train(model, first=50)
    model.load_state_dict(state)
    replays = handle.stats.replays
    close([train(model)[0]] * 2, expected)
    assert handle.stats.replays >= replays + 10
    assert not any("forward" in vars(module) for each in copies for module in each.modules())


def test_the_handle_reports_describes_and_resets():
    model = Net()
    before = [set(vars(module)) for module in model.modules()]
    with trained(model, audit=False) as handle:
        assert "10 of 12 calls replayed" in str(handle) and "Net: 1 kind(s)" in str(handle)
        rows = describe(handle, file=io.StringIO())
        assert [(row.module, row.replays) for row in rows] == [("Net", 10)] * 2
        assert handle.memory_bytes >= rows[0].pool_bytes > 0
    train(model)
    assert (graph_count(handle), handle.memory_bytes, handle.stats.replays) == (0, 0, 10)
    assert [set(vars(module)) for module in model.modules()] == before


def test_a_graphed_model_can_be_exported():
    handle = trained(model := Layer(dropout=0.0), steps=4)
    close(torch.export.export(model, (x := randn(),)).module()(x), model(x))
    assert handle.stats.replays == 3
