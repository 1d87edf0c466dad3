import gc
import weakref

import pytest
import torch
from torch import nn

from te_graph_runtime import FallbackError, make_graphed_callables
from te_graph_runtime._compat import cuda
from tests.support import Block, both, linear, pair, randn, step

KINDS = ("forward_pre_hooks", "forward_hooks", "backward_pre_hooks", "backward_hooks")


def logging_hooks(log, name):
    def hook(kind):
        return lambda module: log.append((name, kind, cuda.is_capturing()))

    return {kind: {0: hook(kind)} for kind in KINDS}


def passes(*order):
    return [(abs(n), kind, False) for n in order for kind in (KINDS[:2] if n > 0 else KINDS[2:])]


def test_hooks_run_around_every_pass_in_the_real_order():
    log = []
    graphed = make_graphed_callables(
        (Block(), Block(), Block()),
        tuple((randn(grad=True),) for _ in range(3)),
        num_warmup_iters=2,
        capture_time_hooks=[logging_hooks(log, 1), None, logging_hooks(log, 3)],
        pre_warmup_hook=lambda: log.append("pre"),
        post_warmup_hook=lambda: log.append("post"),
    )
    step(nn.Sequential(*graphed))
    once = passes(1, 3, -3, -1)
    assert log == ["pre", *once, *once, "post", *once]


@pytest.mark.no_replay
def test_hooks_follow_a_pipeline_order_for_every_microbatch():
    log, order = [], [1, 2, 1, -2, 2, -1, -2, -1] * 4
    make_graphed_callables(
        (Block(), Block()),
        tuple((randn(grad=True),) for _ in range(16)),
        num_warmup_iters=2,
        _order=order,
        capture_time_hooks=[logging_hooks(log, 1), logging_hooks(log, 2)],
    )
    assert log == passes(*order) * 3


@pytest.mark.no_replay
def test_hooks_get_the_arguments_of_module_hooks():
    seen = {}

    def shapes(value):
        return torch.utils._pytree.tree_map_only(torch.Tensor, lambda t: tuple(t.shape), value)

    def hook(name):
        return lambda module, *details: seen.update({name: shapes(details)})

    hooks = {kind: {1: hook(kind)} for kind in KINDS}
    for kind in KINDS[:2]:
        hooks[kind][2] = hook(f"{kind} with kwargs")
        hooks[f"{kind}_with_kwargs"] = {2: True}
    hooks["backward_hooks"][3] = lambda module, bound="default": seen.update(only_module=bound)
    pair(sample_kwargs={"mask": randn(4, 1)}, capture_time_hooks=[hooks])
    x, kwargs = (4, 8), {"mask": (4, 1)}
    assert seen == {
        "forward_pre_hooks": ((x,),),
        "forward_pre_hooks with kwargs": ((x,), kwargs),
        "forward_hooks": ((x,), x),
        "forward_hooks with kwargs": ((x,), kwargs, x),
        "backward_pre_hooks": ((x,),),
        "backward_hooks": ((x,), (x,)),
        "only_module": "default",
    }


@pytest.mark.parametrize(
    ("hooks", "error", "message"),
    [
        ([{"forward_hooks": {0: lambda module: 1}}], RuntimeError, "must not return"),
        ([{"forward_hook": {}}], ValueError, "unknown keys.*forward_hook"),
        ([None, None], ValueError, "one entry for each"),
        ([{"forward_hooks": [print]}], TypeError, "id: hook"),
    ],
)
def test_bad_hooks_are_refused(hooks, error, message):
    with pytest.raises(error, match=message):
        pair(capture_time_hooks=hooks)


def test_a_registered_backward_pre_hook_is_refused():
    module = linear()
    module.register_full_backward_pre_hook(lambda *_: None)
    with pytest.raises(RuntimeError, match="must not have hooks"):
        pair(module)


@pytest.mark.no_replay
def test_warm_up_frees_each_output_once_consumed():
    outputs, alive = [], []

    def keep(module, args, output):
        outputs.append(weakref.ref(output))

    def count(module):
        gc.collect()
        alive.append(sum(reference() is not None for reference in outputs))

    make_graphed_callables(
        (Block(),),
        tuple((randn(grad=True),) for _ in range(3)),
        num_warmup_iters=1,
        _order=[1, -1] * 3,
        capture_time_hooks=[{"forward_hooks": {0: keep}, "forward_pre_hooks": {0: count}}],
    )
    assert alive[:3] == [0, 0, 0]


def test_parameters_are_read_again_after_the_hooks():
    module, twin = linear(), linear()
    shard, full = module.weight, nn.Parameter(twin.weight.detach().clone())
    twin.bias.data.copy_(module.bias)

    def use(parameter):
        return {0: lambda module: setattr(module, "weight", parameter)}

    hooks = dict(zip(KINDS, map(use, (full, shard, full, shard)), strict=True))
    make_graphed_callables(module, (randn(grad=True),), capture_time_hooks=[hooks])
    assert module.weight is shard and full.grad is None
    with pytest.raises(FallbackError, match=r"`weight` was replaced.*capture_time_hooks"):
        step(module)
    module.weight = full
    both((module, twin), step)


def test_the_gradient_that_a_hook_was_shown_follows_the_replays():
    shown = {}
    hooks = {"backward_pre_hooks": {0: lambda module, grads: shown.update({module: grads[0]})}}
    samples = tuple((randn(grad=True),) for _ in range(2))
    first, second = make_graphed_callables(
        (Block(), Block()), samples, capture_time_hooks=[hooks] * 2
    )
    hidden = first(randn(grad=True))
    hidden.retain_grad()
    second(hidden).square().sum().backward()
    assert torch.equal(shown[first], hidden.grad)
