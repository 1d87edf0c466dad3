import collections
import copy
import functools
import gc
import weakref

import pytest
import torch
from torch import nn

from te_graph_runtime import graph_layers, make_graphed_callables
from tests.support import Block, Lambda, both, close, falls_back, linear, pair, randn, stack, step


def test_clone_outputs_keeps_earlier_results():
    def run(model):
        kept = []
        for _ in range(3):
            kept.append(model(randn(grad=True)))
            kept[-1].sum().backward()
            with torch.no_grad():
                kept.append(model(randn()))
        return kept

    both(pair(clone_outputs=True), run)


def test_an_output_that_nobody_keeps_is_not_copied():
    graphed, _ = pair(Block().eval(), (randn(),))
    static = graphed.forward.replays[0].record.outputs[0].data_ptr()
    with torch.no_grad():
        assert [graphed(randn()).data_ptr() for _ in range(3)] == [static] * 3


HOLDS = {
    "itself": lambda y: y,
    "detached": lambda y: y.detach(),
    "view": lambda y: y.detach()[1:, 2],
    "data": lambda y: y.data,
}


@pytest.mark.parametrize("hold", HOLDS.values(), ids=HOLDS)
@pytest.mark.parametrize("mode", [torch.enable_grad, torch.no_grad, torch.inference_mode])
def test_kept_outputs_never_change(hold, mode):
    def run(model):
        kept = []
        for number in range(12):
            with mode():
                y = model(randn())
                if y.requires_grad:
                    y.sum().backward()
                kept += [hold(y)] * (number % 5 < 3)
                del y
        return kept

    both(stack(2), run)


@pytest.mark.parametrize("direct", [False, True])
def test_a_storage_that_is_kept_alone_never_changes(direct):
    def kept_by(model):
        kept = []
        for _ in range(4):
            model.zero_grad()
            (output := model(randn())).square().sum().backward()
            grad = next(model.parameters()).grad
            for tensor in (output, grad)[: 2 - direct]:  # Direct gradients are only lent.
                kept.append((tensor.untyped_storage(), tensor.storage_offset(), tensor.shape))
            del output, grad, tensor
        return [randn().set_(*each) for each in kept]

    both(pair(direct_param_grads=direct), kept_by)


def test_a_detached_target_from_the_same_model():
    def run(model):
        target = model(randn()).detach()
        (loss := (model(randn()) - target).square().mean()).backward()
        return loss

    both(stack(2), run)


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_an_output_that_only_autograd_holds_never_changes(mode):
    def run(model):
        weight = randn(grad=True)
        with torch.no_grad():
            features = model(randn())
        loss = (weight * features).sum()
        del features
        with mode():
            model(randn())
        loss.backward()
        return weight.grad

    both(pair(Block().eval(), (randn(),)), run, replays=["forward"])


def test_an_output_survives_another_shape_of_its_pool():
    model = nn.Sequential(Block(), Block())
    twin = copy.deepcopy(model)
    graph_layers(model, *(lambda rows=rows: model(randn(rows, 8)) for rows in (6, 4, 2)))

    def run(model):
        kept = []
        for rows in (6, 2, 4, 6, 4, 2):
            kept.append(model(randn(rows, 8)))
            kept[-1].sum().backward()
        return kept

    both((model, twin), run)


@pytest.mark.parametrize("end", ["reset", "drop"])
def test_an_output_outlives_its_graph(end):
    (graphed, twin), x = pair(), randn()
    with torch.no_grad():
        kept = graphed(x)
    if end == "reset":
        graphed.reset()
    del graphed
    gc.collect()
    torch.cuda.empty_cache()
    storage = kept.untyped_storage()
    assert end == "reset" or "buffer" in vars(storage)  # Freed memory may keep its values.
    both(pair(), step)
    close(kept, twin(x))


def test_a_pipeline_keeps_aliasing_and_autograd_notices():
    (graphed,) = make_graphed_callables((Block(),), ((randn(),),), _order=[1, -1])
    first = graphed(randn())
    loss = linear()(first.detach()).sum()
    first.sum().backward()
    assert graphed(randn()).data_ptr() == first.data_ptr()
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


SHARING = {
    "a view": lambda y: (y, y[:, 0]),
    "the view first": lambda y: (y[1:], y)[::-1],
    "twice": lambda y: (y, y),
    "two views": lambda y: (y[:, :5], y[:, 3:]),
    "transposed": lambda y: (y.view(2, 16), y.t()),
    "detached": lambda y: (y, y.detach()),
}


@pytest.mark.parametrize("share", SHARING.values(), ids=SHARING)
@pytest.mark.parametrize("clone", [False, True])
def test_outputs_that_share_memory_go_on_sharing_it(share, clone):
    def run(model):
        first, second = model(randn(grad=True))
        first *= 4
        (first.mean() + second.square().mean()).backward()
        return first, second

    models = pair(Lambda(lambda layer, x: share(layer(x))), clone_outputs=clone)
    for _ in range(3):
        both(models, run)


def test_an_argument_that_is_returned_is_the_callers():
    def run(model):
        x = randn(grad=True) * 1
        y, same, row = model(x)
        assert same is x and row.data_ptr() == x[1].data_ptr()
        (y.sum() + same.square().sum() + row.sum()).backward()
        return y, row

    both(pair(Lambda(lambda layer, x: (layer(x), x, x[1]))), run)


def test_a_buffer_that_is_returned_stays_the_buffer():
    module = Lambda(lambda layer, x: (layer(x), layer.table))
    module.linear.register_buffer("table", randn())
    graphed, _ = pair(module)
    with torch.no_grad():
        tables = [graphed(randn())[1] for _ in range(3)]
    assert {table.data_ptr() for table in tables} == {graphed.linear.table.data_ptr()}


@pytest.mark.gpu
def test_outputs_on_the_host_are_live_and_the_callers():
    def forward(layer, x):
        y = layer(x)
        return y, y.detach().to("cpu", non_blocking=True), torch.tensor(len(x))

    def run(model):
        with torch.no_grad():
            results = [model(randn()) for _ in range(3)]
        torch.cuda.synchronize()
        results[0][2].add_(1)
        return results

    both(pair(Lambda(forward)), run)


@pytest.mark.parametrize("used", [(0,), (1,), (0, 1), (0, 2)])
def test_an_output_without_a_gradient_adds_none(used):
    def forward(layer, x):
        hidden = layer(x)
        return hidden.tanh(), hidden.square().sum(), (hidden * 0).square().mean().sqrt()

    def run(model, used):
        x = randn(grad=True)
        outputs = model(x)
        sum(outputs[index].sum() for index in used).backward()
        for tensor in (x, *model.parameters()):
            tensor.grad.nan_to_num_(7)
        return x.grad

    models = pair(Lambda(forward))
    for each in (used, (1,), used):
        both(models, functools.partial(run, used=each))


def test_a_frozen_module_can_feed_a_head_twice():
    def run(model):
        weight = randn(grad=True)
        (weight * model(randn()) + weight * model(randn()).sin()).sum().backward()
        return weight.grad

    both(
        pair(Block().requires_grad_(False), (randn(),), on_fallback="error"),
        run,
        replays=["forward"],
    )


def test_changing_an_output_in_place_is_as_legal_as_in_eager():
    def run(model):
        model(randn(grad=True)).relu_().sum().backward()

    both(pair(), run)
    graphed, twin = pair(Lambda(lambda layer, x: layer(x).tanh()))
    for model in (graphed, twin):
        with pytest.raises(RuntimeError, match="modified by an inplace operation"):
            run(model)


def test_an_eval_capture_replays_with_grad_enabled():
    model, twin = (each.eval() for each in stack(2))
    make_graphed_callables(tuple(model), ((randn(),), (randn(),)), on_fallback="error")
    both((model, twin), lambda each: each(randn()), replays=["forward"])


def test_outputs_in_a_named_tuple_die_without_the_garbage_collector():
    named = collections.namedtuple("named", "y")
    module, _ = pair(Lambda(lambda layer, x: named(layer(x.y))), (named(randn()),))
    gc.disable()
    try:
        references = [weakref.ref(x := randn()), weakref.ref(module(named(x)).y)]
        del x
        assert [reference() for reference in references] == [None, None]
    finally:
        gc.enable()


@pytest.mark.no_replay
def test_a_tensor_in_an_attribute_of_an_output_makes_calls_eager():
    def forward(layer, x):
        y = layer(x)
        y.extra = y.mean()
        return y

    models = pair(Lambda(forward))
    falls_back(models, "side_effect", "attribute `extra`", lambda model: model(randn()).extra)
