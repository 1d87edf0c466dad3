"""An output from which another is computed has eager's gradient, however that is looked at."""

import pytest
import torch

from te_graph_runtime import ReplayError, make_graphed_callables
from tests.support import Lambda, both, pair, randn


def forward(layer, x):
    first = layer(x).tanh()
    second = layer(first).sin() + first
    return layer(second) * first, second, first, layer(x)


def hook(tensor):
    tensor.register_hook(lambda grad: grad / 10)


def loss_of(outputs, used):
    return sum(outputs[index].square().sum() for index in used)


@pytest.mark.parametrize("used", [(0,), (0, 1, 2, 3), (0, 2)])
@pytest.mark.parametrize("observed", [(1,), (2,), (0, 1, 2, 3)])
def test_hooks_and_retained_gradients(observed, used):
    def run(model):
        outputs = model(x := randn(grad=True))
        for index in observed:
            hook(outputs[index])
            outputs[index].retain_grad()
        loss_of(outputs, used).backward()
        return x.grad, [outputs[index].grad for index in observed]

    both(pair(Lambda(forward)), run, replays=["forward"])


def test_a_hook_outlives_its_tensor_and_may_be_on_the_node():
    def run(model):
        last, second, first, _ = model(randn(grad=True))
        seen, position = [], second.output_nr
        hook(first)
        second.grad_fn.register_prehook(lambda grads: seen.append(grads[position].clone()))
        del first, second
        last.sum().backward()
        return seen

    both(pair(Lambda(forward)), run, replays=["forward"])


@pytest.mark.parametrize("create_graph", [False, True])
@pytest.mark.parametrize("asked", [(1,), (2,), (1, 2, 4)])
def test_autograd_grad(asked, create_graph):
    def run(model):
        x = randn(grad=True)
        tensors = *model(x), x
        wanted = [tensors[index] for index in asked]
        grads = torch.autograd.grad(loss_of(tensors, (0, 2)), wanted, create_graph=create_graph)
        if create_graph:
            loss_of(grads, range(len(grads))).backward()
        return grads

    both(pair(Lambda(forward)), run, replays=["forward", *["backward"] * create_graph])


@pytest.mark.parametrize(("observed", "used"), [((), (0, 1, 2, 3)), ((0, 3), (0, 3)), ((2,), (2,))])
def test_all_else_replays(observed, used):
    def run(model):
        outputs = model(randn(grad=True))
        for index in observed:
            hook(outputs[index])
            outputs[index].retain_grad()
        loss_of(outputs, used).backward()
        return [outputs[index].grad for index in observed]

    both(pair(Lambda(forward)), run)


def test_with_no_eager_route_it_is_refused():
    (graphed,) = make_graphed_callables((Lambda(forward),), ((randn(grad=True),),), _order=[1, -1])
    last, second, *_ = graphed(randn(grad=True))
    with pytest.raises(ReplayError, match=r"computes others is looked at.*`_order`"):
        torch.autograd.grad(last.sum(), second)
