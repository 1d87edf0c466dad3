"""Gradients handed to autograd belong to the caller."""

import copy

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn

from te_graph_runtime import make_graphed_callables
from te_graph_runtime._graphs import copying, packing
from tests.support import (
    DEVICE,
    Block,
    Lambda,
    both,
    close,
    grads,
    linear,
    pair,
    randn,
    stack,
    step,
)


def test_accumulation_equals_eager():
    models = pair()
    for _ in range(3):
        both(models, lambda model: step(model, randn()))


@pytest.mark.parametrize("set_to_none", [True, False])
def test_training_a_stack_follows_eager(set_to_none):
    models = stack(dropout=0.25, on_fallback="error")
    optimizers = [torch.optim.SGD(model.parameters(), lr=0.01) for model in models]
    for _ in range(3):
        both(models, step)
        both(models, step)
        for optimizer in optimizers:
            optimizer.step()
            optimizer.zero_grad(set_to_none)
    assert [block.stats.replays for block in models[0]] == [6, 6, 6]


def test_what_hooks_keep_survives_later_replays():
    def run(model):
        kept = []
        handle = model[0].up.weight.register_hook(kept.append)
        for _ in range(3):
            x = randn(grad=True) * 2
            hidden = model[0](x)
            for tensor in (x, hidden):
                tensor.register_hook(kept.append)
            model[1](hidden).square().sum().backward()
        handle.remove()
        return kept

    both(stack(2), run)


def test_an_input_gradient_accumulates_into_a_parameter():
    def run(model):
        position = nn.Parameter(randn())
        for _ in range(3):
            model(randn() + position).square().sum().backward()
        return position.grad

    both(pair(), run)


def test_autograd_grad_of_a_tensor_between_two_graphs():
    def run(model):
        results = []
        for _ in range(2):
            x = randn(grad=True)
            hidden = model[0](x)
            results += torch.autograd.grad(model[1](hidden).square().sum(), [hidden, x])
        return results

    both(stack(2), run)


@pytest.mark.parametrize("feeds", [(0, 0, 0), (0, 0, 1), (0, 1, 0), (0, 1, 1), (0, 0, 2)])
@pytest.mark.parametrize("retains", [False, True])
def test_outputs_with_several_graphed_consumers(feeds, retains):
    def run(model):
        x = randn(grad=True)
        outputs = [model[0](x)]
        for block, feed in zip(model[1:], feeds, strict=True):
            outputs.append(block(outputs[feed]))
        if retains:
            outputs[0].retain_grad()
        sum(y.square().sum() for i, y in enumerate(outputs) if i not in feeds).backward()
        return x.grad, outputs[0].grad if retains else None

    models = stack(4, on_fallback="error")
    both(models, run)
    both(models, run)


@pytest.mark.parametrize("reuses", [False, True])
@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_a_forward_between_two_chained_backwards(reuses, mode):
    def run(layers):
        def interrupt(_):
            with mode():
                layers[1](torch.ones_like(x))

        x = randn(grad=True)
        hidden = layers[0](x)
        hidden.grad_fn.register_prehook(interrupt)
        layers[1](hidden).square().sum().backward()
        return x.grad

    model = nn.Sequential(Block(), Block())
    twin = copy.deepcopy(model)
    options = {"_order": [1, -1], "_reuse_graph_input_output_buffers": True} if reuses else {}
    samples = tuple((randn(grad=True),) for _ in model)
    graphed = make_graphed_callables(tuple(model), samples, on_fallback="error", **options)
    for _ in range(2):
        both((model, twin), lambda m: run(graphed if m is model else twin))


def test_an_input_gradient_that_is_a_saved_tensor_survives_for_a_second_backward():
    class Precomputed(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            ctx.gradient = x.cos()
            return x.sin().sum()

        backward = staticmethod(lambda ctx, _: ctx.gradient.view_as(ctx.gradient))

    def run(model):
        loss = model[1](model[0](randn(grad=True)) * 2)
        loss.backward(retain_graph=True)
        loss.backward()

    model = nn.Sequential(Block(), Lambda(lambda _, x: Precomputed.apply(x)))
    twin, samples = copy.deepcopy(model), ((randn(grad=True),), (randn(grad=True),))
    make_graphed_callables(tuple(model), samples, retain_graph_in_backward=True)
    both((model, twin), run)


def test_a_backward_that_writes_to_its_incoming_gradient():
    class Doubling(torch.autograd.Function):
        forward = staticmethod(lambda ctx, x: x * 2)
        backward = staticmethod(lambda ctx, grad: grad.mul_(2))

    model = nn.Sequential(*(Lambda(lambda f, x: Doubling.apply(f(x) + x)) for _ in range(3)))
    twin = copy.deepcopy(model)
    make_graphed_callables(tuple(model), ((randn(grad=True),),) * 3, on_fallback="error")
    for _ in range(2):
        both((model, twin), step)


@pytest.mark.parametrize(
    "how", ["clone_param_grads_on_return", "_clone_param_grads_on_return", "mark"]
)
def test_opting_out_hands_over_the_static_buffer(how):
    module, options = linear(), {how: False}
    if how == "mark":
        module.weight.skip_backward_post_hook, options = True, {}
    graphed, twin = pair(module, **options)
    kept = []
    graphed.weight.register_hook(kept.append)
    for _ in range(2):
        graphed.zero_grad(), twin.zero_grad()
        both((graphed, twin), step)
    assert kept[0].data_ptr() == kept[1].data_ptr()


@pytest.mark.parametrize("threshold", [0, 100, 1 << 20])
def test_strides_dtypes_and_sizes_survive_packing(monkeypatch, threshold):
    monkeypatch.setattr(packing, "PACK_BELOW_BYTES", threshold)

    class Mixed(nn.Module):
        def __init__(self):
            super().__init__()
            self.convolution = nn.Conv2d(3, 5, 3).to(memory_format=torch.channels_last)
            self.scalar = nn.Parameter(torch.tensor(2.0))
            self.double_scale = nn.Parameter(torch.randn(5, 1, 1, dtype=torch.float64))
            self.unused = nn.Parameter(torch.ones(3))

        def forward(self, x):
            return self.convolution(x) * self.scalar * self.double_scale

    models = pair(Mixed().to(DEVICE), (randn(2, 3, 6, 6),))
    for _ in range(2):
        both(models, lambda model: step(model, randn(2, 3, 6, 6)))
    weight = models[0].convolution.weight
    assert weight.grad.stride() == weight.stride()
    assert all(g.data_ptr() % 16 == 0 for g in grads(models[0]).values() if g is not None)
    assert models[0].unused.grad is None


SHAPES = st.lists(st.sampled_from([0, 1, 3, 4, 8]), max_size=3)
GRADIENTS = st.tuples(SHAPES, st.sampled_from([torch.float32, torch.bfloat16]), st.booleans())


@settings(max_examples=150, derandomize=True, database=None, deadline=None)
@given(
    st.lists(GRADIENTS, max_size=8), st.sampled_from([0, 64, 1 << 20]), st.sampled_from([0, 200])
)
def test_a_copy_of_any_gradients_is_equal_aligned_and_apart(kinds, pack_below, join_below):
    originals = [torch.randn(shape, dtype=dtype, device=DEVICE) for shape, dtype, _ in kinds]
    originals = [
        g.mT if kind[2] and g.dim() > 1 else g for g, kind in zip(originals, kinds, strict=True)
    ]
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(packing, "PACK_BELOW_BYTES", pack_below)
        patch.setattr(copying, "JOIN_BELOW_BYTES", join_below)
        packed = packing.PackedGradients(originals)
        copies, spoiled = packed.copy(), packed.copy()
    for grad in spoiled:
        grad.zero_()
    for index, (copied, original) in enumerate(zip(copies, originals, strict=True)):
        assert torch.equal(copied, original) and copied.dtype == original.dtype, index
        assert copied.stride() == original.stride()
        assert copied.data_ptr() % 16 == 0
        copied.zero_()  # Nor may this reach a later one.


@pytest.mark.parametrize("direct", [False, True])
def test_parameters_behind_an_unused_output_get_no_gradient(direct):
    class Heads(nn.Module):
        def __init__(self):
            super().__init__()
            self.left, self.right = linear(), linear()

        def forward(self, x):
            return self.left(x), self.right(x), x.argmax(-1)

    models = pair(Heads(), direct_param_grads=direct)
    both(models, lambda model: model(randn(grad=True))[0].sum().backward())
    assert models[0].right.weight.grad is None
    both(models, lambda model: sum(model(randn(grad=True))[:2]).sum().backward())


def test_a_parameter_that_the_module_does_not_list_still_trains():
    def build():
        torch.manual_seed(1)
        outside = nn.Parameter(randn(8))
        return Lambda(lambda layer, x: layer(x) * outside), outside

    (module, outside), (twin, twin_outside) = build(), build()
    make_graphed_callables(module, (randn(grad=True),))
    assert outside.grad is None
    both((module, twin), step)
    close(outside.grad, twin_outside.grad)


def test_a_second_backward_replays_with_a_retained_graph():
    def twice(model):
        loss = model(randn(grad=True)).square().sum()
        loss.backward(retain_graph=True)
        loss.backward()

    both(models := stack(retain_graph_in_backward=True), twice)
    assert not any(block.stats.eager for block in models[0])


def test_a_frozen_module_passes_gradients_through_or_has_none():
    frozen = copy.deepcopy(linear()).requires_grad_(False)
    both(pair(frozen), step)
    graphed, twin = pair(linear().requires_grad_(False), (randn(),))
    both((graphed, twin), lambda model: model(randn()))
    assert graphed.stats.replays == 1
