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


@pytest.mark.parametrize("observed", [(1,), (2,), (0, 1, 2, 3)])
@pytest.mark.parametrize("with_the_loss", [False, True])
def test_a_penalty_reaches_inner_outputs_in_second_order(observed, with_the_loss):
    def run(model):
        outputs, seen = model(x := randn(grad=True)), []
        for index in observed:
            outputs[index].register_hook(lambda grad: grad.clamp(-0.5, 0.5))
            outputs[index].retain_grad()
        outputs[2].register_hook(lambda grad: seen.append(grad.detach().clone()))
        (slope,) = torch.autograd.grad(loss := loss_of(outputs, (0, 3)), x, create_graph=True)
        (slope.square().sum() + loss if with_the_loss else slope.square().sum()).backward()
        return x.grad, seen, [outputs[index].grad for index in observed]

    both(pair(Lambda(forward)), run, replays=["forward"])


@pytest.mark.parametrize("index", [1, 2])
def test_higher_derivatives_by_an_inner_output(index):
    def run(model):
        outputs, found = model(randn(grad=True)), []
        value = loss_of(outputs, (0,))
        for _ in range(3):
            found += torch.autograd.grad(value, outputs[index], create_graph=True)
            value = found[-1].sin().sum()
        return found

    both(pair(Lambda(forward)), run, replays=["forward"])


@pytest.mark.parametrize("is_kept", [False, True])
def test_a_penalty_reaches_an_output_that_its_own_backward_reads(is_kept):
    def run(model):
        (y := model(x := randn(grad=True))).retain_grad()
        hook(y)
        total, y = y.sum(), y if is_kept else None
        torch.autograd.grad(total, x, create_graph=True)[0].square().sum().backward()
        return x.grad, y.grad if is_kept else None

    passes = ["forward", "backward"][: 1 + is_kept]
    both(pair(Lambda(lambda layer, x: layer(x).tanh())), run, replays=passes)


def test_a_third_derivative_while_inner_outputs_are_alive():
    def run(model):
        value = loss_of(outputs := model(x := randn(grad=True)), (0, 1))
        outputs[2].retain_grad()
        for _ in range(2):
            value = value + torch.autograd.grad(value, x, create_graph=True)[0].sin().sum()
        value.backward()
        return x.grad

    both(pair(Lambda(forward)), run, replays=["forward"])


@pytest.mark.parametrize("is_asked", [False, True])
def test_a_last_output_gets_both_orders_of_its_gradient_at_once(is_asked):
    def run(model):
        y, seen = model(x := randn(grad=True)), []
        y.register_hook(lambda grad: seen.append(grad.detach().clone()) or grad.clamp(-0.3, 0.3))
        (slope,) = torch.autograd.grad(loss := y.square().sum(), x, create_graph=True)
        total = slope.square().sum() + loss
        return torch.autograd.grad(total, y) if is_asked else total.backward(), x.grad, seen

    passes = ["forward", "backward"][: 2 - is_asked]
    both(pair(Lambda(lambda layer, x: layer(x).tanh())), run, replays=passes)


def test_a_gradient_that_does_not_depend_on_an_output_leads_nowhere_near_it():
    def run(model):
        last, inner = model(randn(grad=True).sin())
        (slope,) = torch.autograd.grad(last.sum(), inner, create_graph=True)
        last.square().sum().backward()
        slope.square().sum().backward()

    def linear_head(layer, x):
        return layer(inner := layer(x).tanh()), inner

    both(pair(Lambda(linear_head)), run)
