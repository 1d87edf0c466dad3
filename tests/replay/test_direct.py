"""``direct_param_grads=True``."""

import copy

import pytest
import torch
from torch import nn

from te_graph_runtime import ReplayError, make_graphed_callables
from te_graph_runtime._graphs import packing
from tests.support import (
    DEVICE,
    Block,
    Lambda,
    both,
    close,
    grads,
    pair,
    randn,
    same_grads,
    stack,
    step,
)


def direct_stack():
    return stack(direct_param_grads=True, on_fallback="error")


def test_parameters_are_not_inputs_of_the_node():
    models = pair(direct_param_grads=True)
    assert len(models[0](randn(grad=True)).grad_fn.next_functions) == 1
    both(models, step)
    both(models, lambda model: step(model, randn()))


def replace_one(model):
    model[1].up.weight.grad = torch.ones_like(model[1].up.weight)


def replace_data(model):
    for parameter in model.parameters():
        parameter.grad.data = parameter.grad.data / 2


def alias(model):
    for parameter in model.parameters():
        parameter.grad = parameter.grad.detach()


BETWEEN_STEPS = {
    "alias": alias,
    "nothing": lambda model: None,
    "to none": lambda model: model.zero_grad(),
    "to zero": lambda model: model.zero_grad(set_to_none=False),
    "one to none": lambda model: setattr(model[0].up.bias, "grad", None),
    "replace": replace_one,
    "replace data": replace_data,
    "clip": lambda model: nn.utils.clip_grad_norm_(model.parameters(), 0.1),
    "inference": lambda model: (
        torch.inference_mode()(model)(randn()).clone(),
        model.zero_grad(False),
    ),
}


@pytest.mark.parametrize("first", BETWEEN_STEPS)
@pytest.mark.parametrize("second", ["nothing", "to none", "replace data"])
def test_whatever_happens_to_the_gradients_between_steps(first, second):
    models = direct_stack()
    for change in (first, second, "to none", first, "nothing"):
        both(models, step)
        both(models, BETWEEN_STEPS[change], replays=["forward"] if change == "inference" else [])


def test_zero_grad_between_forward_and_backward():
    def run(model):
        loss = model(randn()).square().sum()
        model.zero_grad()
        loss.backward()

    models = direct_stack()
    for _ in range(3):
        both(models, run)


def test_tied_weights_also_used_eagerly():
    model = nn.Sequential(Block(), Block())
    model[1].up.weight = model[0].up.weight
    twin = copy.deepcopy(model)
    make_graphed_callables(tuple(model), ((randn(grad=True),),) * 2, direct_param_grads=True)
    for _ in range(3):
        both((model, twin), lambda m: step(lambda x: m(x * m[0].up.weight[0])))


def test_a_gradient_in_the_same_memory_as_the_inputs(monkeypatch):
    class Shifted(nn.Module):
        def __init__(self):
            super().__init__()
            self.shift = nn.Parameter(randn())

        def forward(self, x):  # Autograd keeps two views of one buffer as the two gradients.
            return (x.view(-1) + self.shift.view(-1)).sin().view(x.shape)

    monkeypatch.setattr(packing, "PACK_BELOW_BYTES", 0)
    model = nn.Sequential(Shifted(), Shifted())
    twin = copy.deepcopy(model)
    make_graphed_callables(tuple(model), ((randn(grad=True),),) * 2, direct_param_grads=True)
    both((model, twin), lambda m: step(lambda x: m[1](m[0](x) * 2)))


def test_mixed_dtypes():
    module = Lambda(lambda layer, x: layer(x) * layer.scale)
    module.linear.scale = nn.Parameter(randn(8, dtype=torch.float64))
    models = pair(module, direct_param_grads=True)
    for _ in range(3):
        both(models, step)


def test_grad_scaler_and_a_fused_optimizer():
    models = direct_stack()
    tools = {
        model: (
            torch.optim.AdamW(model.parameters(), eps=1e-3, fused=True),
            torch.amp.GradScaler(DEVICE),
        )
        for model in models
    }

    def run(model):
        optimizer, scaler = tools[model]
        optimizer.zero_grad()
        scaler.scale(model(randn()).square().mean()).backward()
        scaler.step(optimizer)
        scaler.update()
        return model.state_dict()

    for _ in range(3):
        both(models, run)


def test_main_grad_takes_the_gradient():
    graphed, twin = pair(direct_param_grads=True)
    graphed.up.weight.main_grad = torch.ones_like(graphed.up.weight, dtype=torch.float64)
    for x in (randn(), randn()):
        step(graphed, x), step(twin, x)
    assert graphed.up.weight.grad is None
    close(graphed.up.weight.main_grad.float(), twin.up.weight.grad + 1)
    close(graphed.up.bias.grad, twin.up.bias.grad)


def test_gradient_hooks_take_the_autograd_route():
    models, fired = direct_stack(), []
    for model in models:
        model[0].up.weight.register_hook(lambda grad: grad * 2)
        model[1].up.weight.register_post_accumulate_grad_hook(fired.append)
    both(models, step)
    both(models, step)
    assert len(fired) == 4


def test_a_hook_that_comes_too_late_raises():
    graphed, _ = pair(direct_param_grads=True)
    loss = graphed(randn()).sum()
    graphed.up.weight.register_hook(lambda grad: grad * 2)
    with pytest.raises(ReplayError, match="between the forward and the backward"):
        loss.backward()


def test_autograd_grad_never_writes_a_grad():
    def run(model):
        x = randn(grad=True)
        return torch.autograd.grad(model(x).square().sum(), x)

    models = direct_stack()
    both(models, run)
    assert set(grads(models[0]).values()) == {None}
    both(models, step)
    both(models, run)
    with pytest.raises(RuntimeError, match="not have been used"):
        torch.autograd.grad(models[0](randn()).sum(), models[0][0].up.weight)


def test_gradients_outlive_reset():
    models = direct_stack()
    both(models, step)
    models[0][2].reset()
    both(models, step)


@pytest.mark.skipif(not hasattr(torch.Tensor, "grad_dtype"), reason="needs torch 2.10")
@pytest.mark.parametrize("direct", [False, True])
def test_gradients_in_another_dtype(direct):
    models = [Block().bfloat16()]
    models.append(copy.deepcopy(models[0]))
    for parameter in (p for model in models for p in model.parameters()):
        parameter.grad_dtype = torch.float32
    x = randn(dtype=torch.bfloat16)
    make_graphed_callables(models[0], (x,), direct_param_grads=direct)
    for _ in range(2):
        both(models, lambda model: step(model, x))


@pytest.mark.gpu
@pytest.mark.parametrize("direct", [False, True])
def test_sparse_gradients(direct):
    def tokens():
        return torch.randint(16, (4,), device="cuda")

    graphed, twin = pair(
        nn.Embedding(16, 8, sparse=True).cuda(), (tokens(),), direct_param_grads=direct
    )
    for batch in (tokens(), tokens()):
        for model in (graphed, twin):
            model(batch).square().sum().backward()
        close(graphed.weight.grad.to_dense(), twin.weight.grad.to_dense())


def test_microbatches_keep_no_gradient_memory_of_their_own():
    module, order = Block(), [1, 1, -1, -1]
    twin = copy.deepcopy(module)
    graphs = make_graphed_callables(
        (module,), [(randn(),)] * 2, _order=order, direct_param_grads=True
    )
    assert not any(each.replays[0].record.backward.is_lasting for each in graphs)
    inputs = randn(2, 4, 8)
    for callables in (graphs, (twin, twin)):
        for y in [each(x) for each, x in zip(callables, inputs, strict=True)]:
            y.square().sum().backward()
    same_grads(module, twin)
