"""Any backward that eager allows gives eager's result on every entry point, with no option."""

import contextlib
import copy
import functools
import itertools
import weakref

import pytest
import torch
from torch import nn
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.utils import parametrizations, prune
from torch.utils.checkpoint import checkpoint

from te_graph_runtime import (
    FallbackWarning,
    ReplayError,
    graph_layers,
    graph_model,
    make_graphed_callables,
)
from te_graph_runtime._layers import kept_weights
from tests import launches
from tests.support import (
    DEVICE,
    WIDTH,
    Block,
    Lambda,
    both,
    close,
    grads,
    linear,
    pair,
    randn,
    step,
)

pytestmark = pytest.mark.slow

ENTRIES = ["graph_model", "graph_layers", "make_graphed_callables", "direct"]
entries = pytest.mark.parametrize("entry", ENTRIES)


def graphed(entry, layers, **options):
    """Graph each of the layers, and return a function that adds up their stats."""
    options = {"on_fallback": "silent", **options}
    if entry == "graph_model":
        handles = [graph_model(layer, **options) for layer in layers]
    elif entry == "make_graphed_callables":
        samples = [(randn(grad=True),) for _ in layers]
        handles = make_graphed_callables(list(layers), samples, allow_unused_input=True, **options)
    else:
        options["direct_param_grads"] = entry == "direct"
        run = lambda: [layer(randn(grad=True)) for layer in layers]  # noqa: E731
        handles = [graph_layers(layers, run, **options)]
    return lambda: functools.reduce(lambda a, b: a + b, (each.stats for each in handles))


def compared(entry, make, run, steps=8, **options):
    """Train new layers with `run(*layers)`, eagerly and graphed. Return the stats and launches."""
    results = []
    for is_graphed in (False, True):
        torch.manual_seed(0)
        layers = nn.ModuleList(make()).to(DEVICE)
        stats = graphed(entry, layers, **options) if is_graphed else None
        optimizer, history = torch.optim.SGD(layers.parameters(), 0.01), []
        torch.manual_seed(1)
        with launches.counted() as launched:
            for _ in range(steps):
                optimizer.zero_grad()
                history.append((run(*layers), copy.deepcopy(grads(layers))))
                optimizer.step()
        results.append((history, layers.state_dict(), randn()))
    close(results[1], results[0])
    assert launched["forward"] >= stats().replays > 0
    return stats(), launched


def mlp(*middle):
    return nn.Sequential(linear(), *middle, nn.Tanh(), linear())


class Averaging(nn.Module):
    """Its result depends on state that it updates in place, and on state that it replaces."""

    def __init__(self):
        super().__init__()
        self.register_buffer("level", torch.ones(WIDTH))
        self.register_buffer("mean", torch.zeros(WIDTH))

    def forward(self, x):
        self.level.lerp_(x.detach().abs().mean(0), 0.5)
        self.mean = self.mean.lerp(x.detach().mean(0), 0.5)
        return (x - self.mean) * self.level.clone()


MIDDLES = {
    "dropout": lambda: nn.Dropout(0.5),
    "batch norm": lambda: nn.BatchNorm1d(WIDTH, eps=0.1),  # Four rows may hardly vary.
    "spectral norm": lambda: parametrizations.spectral_norm(linear()),
    "state": Averaging,
}


def penalty(*layers):
    x = randn(grad=True)
    y = nn.Sequential(*layers)(x)
    (slope,) = torch.autograd.grad(y.sum(), x, create_graph=True)
    (slope.square().sum() + y.square().mean()).backward()
    return slope.detach(), x.grad


def twice(*layers):
    y = nn.Sequential(*layers)(x := randn(grad=True))
    y.square().sum().backward(retain_graph=True)
    y.sin().sum().backward()
    return x.grad


def first_layer_first(*layers):
    inputs = [randn(grad=True) for _ in layers]
    for loss in [layer(x).square().sum() for layer, x in zip(layers, inputs, strict=True)]:
        loss.backward()
    return [x.grad for x in inputs]


@entries
@pytest.mark.parametrize("middle", MIDDLES)
@pytest.mark.parametrize("run", [penalty, twice, first_layer_first])
def test_state_and_random_numbers_move_once(entry, middle, run):
    compared(entry, lambda: [mlp(MIDDLES[middle]()) for _ in range(2)], run)


@entries
def test_hooks_fire_once_and_shared_weights_count_once(entry):
    def run(layer):
        seen, x = [], randn(grad=True)
        inner = layer[0].weight.sin() @ x.T  # The input's own history uses a parameter.
        with layer[0].weight.register_hook(lambda grad: seen.append(grad.detach().clone())):
            (slope,) = torch.autograd.grad(layer(inner.T.contiguous()).sum(), x, create_graph=True)
            slope.square().sum().backward()
        return seen

    compared(entry, lambda: [mlp()], run)


@entries
@pytest.mark.filterwarnings("ignore:Using backward.. with create_graph")
def test_second_order_for_the_parameters(entry):
    def run(layer):
        loss = layer(randn(grad=True)).square().mean()
        loss.backward(create_graph=True)
        first = [parameter.grad for parameter in layer.parameters()]
        layer.zero_grad()
        sum(grad.square().sum() for grad in first).backward()

    compared(entry, lambda: [mlp()], run)


class Towers(nn.Module):
    def __init__(self):
        super().__init__()
        self.actor, self.critic = mlp(), mlp(nn.Dropout(0.5))

    def forward(self, x):
        policy = self.actor(x)
        return policy, self.critic(x + policy.detach())


@entries
def test_separate_towers_go_backward_apart_with_an_update_in_between(entry):
    def run(towers):
        policy, value = towers(randn())
        policy.square().sum().backward()
        with torch.no_grad():
            towers.actor[-1].weight.mul_(0.9)
        value.square().sum().backward()

    compared(entry, lambda: [Towers()], run)


@entries
def test_no_hook_is_called_for_the_tower_that_gets_no_gradient(entry):
    def run(towers):
        seen = []
        with towers.critic[0].weight.register_hook(seen.append):
            policy, value = towers(randn())
            value.register_hook(seen.append)
            policy.sum().backward()
        return len(seen)

    compared(entry, lambda: [Towers()], run)


def test_graph_model_learns_to_replay_both_backwards():
    stats, launched = compared("graph_model", lambda: [mlp()], twice, 30, on_fallback="error")
    assert stats.eager["recomputation"] == 1 and launched["backward"] >= 2 * (stats.replays - 1)


@pytest.mark.parametrize("entry", ENTRIES[:3])
def test_calls_that_only_ever_recompute_go_eager_and_say_so(entry):
    def run(layer):
        x = randn(grad=True)
        torch.autograd.grad(layer(x).sum(), x, create_graph=True)[0].square().sum().backward()

    with pytest.warns(FallbackWarning, match=r"create_graph=True.*graph_step"):
        stats, _ = compared(entry, lambda: [mlp()], run, 40, on_fallback="warn")
    assert stats.eager["recomputation"] == 2 and stats.eager["backward"] >= 30


def test_a_rare_penalty_leaves_the_other_calls_replaying():
    calls = iter(range(100))

    def run(layer):
        return penalty(layer) if next(calls) % 4 == 0 else step(layer)

    stats, _ = compared("graph_layers", lambda: [mlp()], run, 16)
    assert (stats.replays, stats.eager) == (16, {"recomputation": 4})


@pytest.mark.parametrize("is_frozen", [False, True])
def test_a_backward_through_an_eval_capture(is_frozen):
    def run(model):
        x = randn(grad=True)
        model(hidden := x * 2).square().sum().backward(retain_graph=False)
        return x.grad, hidden.detach()

    module = mlp(nn.BatchNorm1d(WIDTH)).to(DEVICE).eval().requires_grad_(not is_frozen)
    both(pair(module), run, replays=["forward"])


def test_a_backward_after_reset_or_in_another_mode():
    def run(model):
        loss = model(x := randn(grad=True)).square().sum()
        getattr(model, "reset", bool)()
        model.eval()
        loss.backward()
        return x.grad

    models = pair(Block(0.5))
    with launches.counted() as launched:
        results = [(torch.manual_seed(0), run(model), grads(model))[1:] for model in models]
    close(*results)
    assert launched == {"forward": 1}


class Routed(nn.Module):
    def __init__(self, store):
        super().__init__()
        self.gate, self.expert, self.store, self.losses = linear(), linear(), store, []

    def forward(self, x):
        gate = self.gate(x).softmax(1)
        if self.store == "attribute":
            self.balance = gate.mean(0).square().sum()
        else:
            self.losses.append(gate.mean(0).square().sum())
        return self.expert(x) * gate


@entries
@pytest.mark.parametrize("store", ["attribute", "list"])
def test_an_auxiliary_loss_on_a_module_replays(entry, store):
    def run(model):
        loss = model(randn(grad=True)).square().sum()
        (loss + (model[1].balance if store == "attribute" else model[1].losses.pop())).backward()

    stats, launched = compared(entry, lambda: [nn.Sequential(linear(), Routed(store))], run, 12)
    assert launched["backward"] >= stats.replays >= 6 and not stats.eager["recomputation"]


OWN_HOOKS = {
    "spectral_norm": nn.utils.spectral_norm,
    "weight_norm": nn.utils.weight_norm,
    "prune": lambda layer: prune.l1_unstructured(layer, "weight", 0.5),
}


@entries
@pytest.mark.parametrize("hook", OWN_HOOKS)
@pytest.mark.filterwarnings("ignore:.*weight_norm.*is deprecated")
def test_a_weight_that_the_layers_own_hook_computes(entry, hook):
    stats, launched = compared(entry, lambda: [OWN_HOOKS[hook](linear())], step, 12)
    assert launched["backward"] >= stats.replays >= 6 and not stats.eager["recomputation"]


@entries
@pytest.mark.parametrize("middle", ["batch norm", "spectral norm", "state"])
@pytest.mark.parametrize("use_reentrant", [False, True])
def test_a_checkpoint_updates_state_as_often_as_in_eager(entry, middle, use_reentrant):
    def run(layer, other):
        hidden = checkpoint(layer, randn(grad=True), use_reentrant=use_reentrant)
        other(hidden).square().sum().backward()

    compared(entry, lambda: [mlp(MIDDLES[middle]()), mlp()], run)


@pytest.mark.parametrize("where", ["before", "after"])
def test_a_gradient_between_two_graphs_can_be_kept(where):
    def run(first, second):
        last = second(hidden := first(randn(grad=True)))
        if where == "before":
            hidden.grad_fn.register_prehook(lambda given: kept.append(given[0]))
        else:
            hidden.register_hook(kept.append)
        last.square().sum().backward()
        return kept[-1]

    kept = []
    compared("make_graphed_callables", lambda: [mlp(), mlp()], run)


@pytest.mark.parametrize("changed", ["down.weight", "norm.weight", "input", "mask"])
def test_what_eager_refuses_after_a_change_in_place_is_refused(changed):
    class Masked(Block):
        def forward(self, x):
            return super().forward(x, self.mask)

    module = Masked()
    module.register_buffer("mask", randn())
    for model in pair(module):
        x = randn(grad=True) * 1
        loss = model(x).sum()
        with torch.no_grad():
            {**model.state_dict(), "input": x}[changed].mul_(2)
        with pytest.raises(RuntimeError, match="modified by an inplace"):
            loss.backward()


def test_a_change_that_eager_allows_is_allowed():
    def run(model):
        loss = model(randn(grad=True)).square().sum()
        with torch.no_grad():
            model.up.bias.add_(1)
        loss.backward()

    both(pair(), run)


def test_a_recomputation_with_no_room_for_the_old_weights_is_refused(monkeypatch):
    monkeypatch.setattr(kept_weights, "MOST_BYTES", 0)
    model, _ = pair()
    loss = model(x := randn(grad=True)).sum()
    with torch.no_grad():
        model.up.bias.add_(1)
    with pytest.raises(ReplayError, match="would now give another result"):
        torch.autograd.grad(loss, x, create_graph=True)


def test_a_second_backward_that_eager_refuses_is_refused():
    for model in pair():
        (loss := model(randn(grad=True)).sum()).backward()
        with pytest.raises(RuntimeError, match="a second time"):
            loss.backward()


@pytest.mark.parametrize("run", [penalty, twice])
def test_with_no_eager_route_they_are_refused(run):
    (layer,) = make_graphed_callables((mlp(),), ((randn(grad=True),),), _order=[1, -1])
    with pytest.raises(ReplayError, match="cannot stand in for `_order`"):
        x = randn(grad=True)
        loss = layer(x).sum()
        torch.autograd.grad(loss, x, retain_graph=True, create_graph=run is penalty)
        loss.backward()


class Attention(nn.Module):
    def __init__(self):
        super().__init__()
        self.linear = linear()

    def forward(self, x):
        heads = self.linear(x)[None, None]
        return nn.functional.scaled_dot_product_attention(heads, heads, heads)[0, 0]


class Queued(nn.Module):
    """Reads a buffer and a number that its caller changes."""

    def __init__(self):
        super().__init__()
        self.inner, self.scale = mlp(), 1.0
        self.register_buffer("queue", torch.ones(WIDTH))

    def forward(self, x):
        return self.inner(x + self.queue).tanh() * self.scale


def slope_penalty(x, y):
    (slope,) = torch.autograd.grad(y.sum(), x, create_graph=True)
    slope.square().sum().backward()
    return slope.detach()


@entries
def test_a_penalty_uses_the_attention_kernel_that_its_forward_was_given(entry):
    def run(layer):
        with sdpa_kernel(SDPBackend.MATH):
            y = layer(x := randn(grad=True))
        return slope_penalty(x, y)

    def sometimes(layer):
        return run(layer) if next(calls) % 8 > 3 else layer(randn(grad=True)).sum().backward()

    calls = itertools.count()
    compared(entry, lambda: [Attention()], sometimes)


@entries
@pytest.mark.parametrize("change", ["data", "buffer", "attribute", "hook", "frozen", "thawed"])
def test_a_change_between_a_forward_and_its_penalty(entry, change):
    def run(layer):
        layer.requires_grad_(change != "thawed" or next(calls) % 5 < 3)
        y = layer(x := randn(grad=True))
        with contextlib.ExitStack() as stack:
            layer.requires_grad_(change != "frozen")
            if change == "data":
                layer.inner[0].weight.data.mul_(0.9)
            elif change == "buffer":
                layer.queue.copy_(y[0].detach())
            elif change == "attribute":
                layer.scale = 2.0
                stack.callback(setattr, layer, "scale", 1.0)
            elif change == "hook":
                stack.enter_context(layer.inner.register_forward_hook(lambda *_: _[2] * 2))
            (slope,) = torch.autograd.grad(y.sum(), x, create_graph=True)
        layer.requires_grad_()
        slope.square().sum().backward()

    calls = itertools.count()
    compared(entry, lambda: [Queued()], run, steps=5)


@entries
def test_a_fused_update_between_two_backwards(entry):
    def run(layer):
        y = layer(randn(grad=True))
        y.sum().backward(retain_graph=True)
        if next(calls) % 8 == 7:
            torch.optim.SGD(layer.parameters(), 0.1, fused=True).step()
            y.square().sum().backward()

    calls = itertools.count()
    compared(entry, lambda: [mlp()], run)


@pytest.mark.parametrize("entry", ["graph_model", "make_graphed_callables"])
@pytest.mark.parametrize("way", ["flag", "vmap"])
def test_a_batched_backward(entry, way):
    def run(layer):
        y, rows = layer(x := randn(grad=True)), randn(3, 4, WIDTH)
        if way == "flag":
            return torch.autograd.grad(y, x, rows, is_grads_batched=True)
        return torch.vmap(lambda row: torch.autograd.grad(y, x, row, retain_graph=True))(rows)

    compared(entry, lambda: [mlp(nn.Dropout(0.2))], run, steps=4)


@entries
def test_a_penalty_through_a_layer_that_returns_its_input_too(entry):
    class Residual(Queued):
        def forward(self, x):
            return self.inner(x), x, x[:2]

    def run(layer):
        y, same, rows = layer(x := randn(grad=True))
        return slope_penalty(x, (y * same + rows.sum()) / 8)

    compared(entry, lambda: [Residual()], run, steps=4)


@entries
def test_a_kept_loss_holds_no_input_for_an_output_that_was_dropped(entry):
    class Heads(nn.Module):
        def __init__(self):
            super().__init__()
            self.used, self.unused = mlp(), mlp()

        def forward(self, x):
            return self.used(x), self.unused(x)

    def run(layer):
        given = weakref.ref((x := randn(grad=True) * 1).untyped_storage())
        (loss := layer(x)[0].sum()).backward()
        del x
        return loss.detach(), next(calls) % 8 < 5 or given() is None  # A capture leaves garbage.

    calls = itertools.count()
    compared(entry, lambda: [Heads()], run)


def test_a_recomputed_backward_gets_the_gradient_with_eagers_strides():
    def forward(linear, x):
        (y := linear(x)).register_hook(lambda grad: strides.append(grad.stride()))
        return y

    strides, x = [], randn(grad=True)
    layer = make_graphed_callables(Lambda(forward), (x,), on_fallback="silent")
    torch.autograd.grad(layer(x).sum(), x, create_graph=True)
    assert layer.stats.replays == 1 and strides[-1] == (0, 0)
