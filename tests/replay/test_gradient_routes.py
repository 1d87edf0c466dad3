"""The default route writes ``.grad`` itself, and nobody can tell."""

import copy

import pytest
import torch
from torch import nn

from te_graph_runtime import make_graphed_callables
from te_graph_runtime._compat import node_hooks
from tests.support import Block, both, close, pair, randn, step


def accumulator_of(parameter):
    return torch.autograd.graph.get_gradient_edge(parameter).node


def settled(models=None):
    """Return models after the step that finds out where autograd runs the accumulators."""
    models = models or pair()
    both(models, step)
    for model in models:
        model.zero_grad()
    return models


@pytest.mark.parametrize("kind", ["register_prehook", "register_hook"])
def test_a_hook_on_an_accumulator_is_shown_the_gradient(kind):
    def run(model):
        seen = []
        node = accumulator_of(model.up.weight)
        with getattr(node, kind)(lambda *grads: seen.append(grads[-1][0].clone())):
            step(model), step(model)
        return seen

    both(settled(), run)


def test_an_accumulator_that_never_had_a_hook_is_not_given_an_empty_table():
    graphed, _ = settled()
    assert not node_hooks.may_have(accumulator_of(graphed.up.weight))


HOLDS = {
    "the tensor": lambda grad: grad,
    "a view": lambda grad: grad[0],
    "its data": lambda grad: grad.data,
    "another parameter": lambda grad: (p := nn.Parameter(grad.clone()), setattr(p, "grad", grad))[
        0
    ],
}


@pytest.mark.parametrize("hold", HOLDS.values(), ids=HOLDS)
def test_a_gradient_that_is_kept_never_changes(hold):
    def run(model):
        kept = []
        for number in range(5):
            step(model)
            kept += [hold(model.up.weight.grad)] * (number % 2)
            model.zero_grad()
        return [each.grad if isinstance(each, nn.Parameter) else each for each in kept]

    both(settled(), run)


def test_gradients_that_nobody_keeps_reuse_their_memory():
    graphed, _ = settled()
    identities = set()
    for _ in range(3):
        step(graphed)
        identities.add((id(graphed.up.weight.grad), graphed.up.weight.grad.data_ptr()))
        graphed.zero_grad()
    assert len(identities) == 1


def replace_data(grad):
    old, grad.data = grad.data, grad.clone()
    return old


CHANGES = {
    "transposed": lambda grad: grad.t_().clone(),
    "made trainable": lambda grad: grad.requires_grad_().detach().clone(),
    "marked": lambda grad: setattr(grad, "is_clipped", True) or grad.clone(),
    "given other data": replace_data,
}


@pytest.mark.parametrize("microbatches", [1, 2])
@pytest.mark.parametrize("change", CHANGES.values(), ids=CHANGES)
def test_a_change_to_one_gradient_does_not_reach_the_next_step(change, microbatches):
    def run(model):
        weight, seen = model.up.weight, []
        for _ in range(3):
            for _ in range(microbatches):
                step(model)
            assert not (weight.grad.requires_grad or vars(weight.grad))
            seen += weight.grad.clone(), change(weight.grad)
            model.zero_grad()
        return seen

    both(settled(), run)


@pytest.mark.parametrize("direct", [False, True])
def test_a_parameter_frozen_between_the_passes_gets_no_gradient(direct):
    def run(model):
        y = model(randn())
        model.down.requires_grad_(False)
        y.sum().backward()
        assert model.down.weight.grad is None

    both(settled(pair(direct_param_grads=direct)), run)


def hooked(model):
    with model.up.weight.register_hook(lambda grad: grad * 2):
        step(model)


def hooked_after_accumulation(model):
    with model.up.bias.register_post_accumulate_grad_hook(
        lambda p: p.grad.clamp_(0) is None or None
    ):
        step(model)


def hooked_between_the_passes(model):
    y = model(randn())
    with model.up.weight.register_hook(lambda grad: grad * 2):
        y.sum().backward()


def shared_with_eager_code(model):
    model.up(model(model.up(randn())[:, :8])).sum().backward()


def frozen(model):
    model.down.requires_grad_(False)
    step(model)


USES = [
    hooked,
    hooked_after_accumulation,
    hooked_between_the_passes,
    shared_with_eager_code,
    frozen,
    lambda model: torch.autograd.grad(model(randn()).sum(), list(model.parameters())),
    lambda model: model(randn()).sum().backward(inputs=[model.up.bias]),
    lambda model: (step(model), model.zero_grad(set_to_none=False), step(model)),
]


@pytest.mark.parametrize("use", USES)
def test_every_use_of_a_gradient_is_as_in_eager(use):
    models = settled()
    for _ in range(2):
        both(models, use)


@pytest.mark.gpu
def test_accumulators_on_another_stream_get_the_gradient_itself():
    module, given = Block(), []
    twin = copy.deepcopy(module)
    with torch.cuda.stream(torch.cuda.Stream()):
        nodes = list(map(accumulator_of, module.parameters()))
    nodes[0].register_hook(lambda _, grads: given.append(grads[0] is not None))
    make_graphed_callables(module, (randn(grad=True),))
    for _ in range(3):
        both((module, twin), step)
    assert given == [True] * 3


def test_a_replica_runs_eagerly_on_its_own_weights():
    (graphed, twin), x = pair(on_fallback="silent"), randn()
    both((graphed, twin), step)
    replica = graphed._replicate_for_data_parallel()
    replica.up = twin.up = nn.Linear(8, 16, device=x.device)
    close(replica(x), twin(x))
    assert graphed.stats.eager == {"replica": 1} and "stats" not in vars(replica)


def test_a_pipeline_takes_one_mask_for_the_batch():
    module = Block()
    twin, mask = copy.deepcopy(module), randn(1, 8) > 0
    sample = randn(grad=True), randn() > 0
    (graphed,) = make_graphed_callables((module,), [sample], _order=[1, -1], on_fallback="error")
    x = randn()
    close(step(graphed, x, mask=mask), step(twin, x, mask=mask))
