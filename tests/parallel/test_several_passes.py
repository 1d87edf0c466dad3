"""Steps with several forwards, backwards or wrappers make eager's collectives, and no others.

Rank 1 stays eager in each, so that one collective more or less ends the run.
"""

import contextlib
import copy

import pytest
import torch
import torch.distributed as dist
from torch import nn, optim
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import parallel
from torch.nn.parallel import DistributedDataParallel as Ddp

from te_graph_runtime import graph_step
from tests.parallel.programs import mesh_of, state_of
from tests.ranks import on_ranks
from tests.steps import mlp, same
from tests.support import WIDTH, linear, randn, scripted

pytestmark = pytest.mark.long


def check(build, work, steps=20, is_live=True, between=None, seed=dist.get_rank, share=0.25):
    """`work` gets an input and the models, makes the backwards and returns a loss."""

    def program(wrap):
        torch.manual_seed(0)
        models, history = nn.ModuleList(build()), []
        optimizer = optim.SGD(models[0].parameters(), 0.05, foreach=False)

        @wrap
        def step(x):
            models.zero_grad()
            loss = work(x, *models)
            optimizer.step()
            return loss.item() if is_live else loss.detach()

        torch.manual_seed(1 + seed())
        for index in range(steps):
            history.append((step(randn(4, WIDTH)), state_of(models)))
            if between:
                between(index, *models)
        return history, step

    expected, _ = program(lambda function: function)
    actual, step = program((lambda function: function) if dist.get_rank() else graph_step)
    same(actual, expected)
    assert dist.get_rank() or step.stats.share_replayed >= share, step


def backward(loss, **options):
    loss.backward(**options)
    return loss


def plain(x, model):
    return backward(model(x).square().mean())


def two_heads(**options):
    return [Ddp(scripted(lambda m, x: (m.linear(x), m.other(x)), other=linear()), **options)]


def sharded_mlp():
    model, mesh = mlp(nn.Tanh()), mesh_of()
    return [fully_shard(each, mesh=mesh) for each in (model[0], model)][1:]


def a_generator_and_its_critic():
    def work(x, generator, critic):
        backward(critic((fake := generator(x)).detach()).mean())
        return backward(-critic(fake).mean())

    check(lambda: [Ddp(mlp()), mlp()], work)
    check(lambda: [Ddp(mlp(), find_unused_parameters=True), Ddp(mlp())], work)


def a_backward_from_each_head():
    def work(x, model):
        first, second = model(x)
        return backward(first.square().mean()) + backward(second.abs().mean())

    check(two_heads, work, 24)


def finding_unused_parameters():
    def overwriting(x, model):
        return backward(model(x).clamp_(0.4, 0.6).mean())

    def two_of_each(x, model):
        first, second = model(x).square().mean(), model(2 * x).mean()
        return backward(first) + backward(second)

    def to_chosen_inputs(x, model):
        inputs = list(model.parameters()) if hasattr(model, "chooses") else None
        return backward(model(x)[0].square().mean(), inputs=inputs)

    def choose(index, model):
        if index == 17:
            model.chooses = True

    for work in (overwriting, two_of_each):
        check(lambda: [Ddp(mlp().append(nn.Sigmoid()), find_unused_parameters=True)], work)
    check(lambda: two_heads(find_unused_parameters=True), to_chosen_inputs, 22, between=choose)


def a_forward_with_no_backward_between_steps():
    """It leaves DDP prepared, so the next backward reduces even under `no_sync`."""

    def work(x, model):
        with model.no_sync() if model.is_local else contextlib.nullcontext():
            return plain(x, model)

    def build():
        (model := Ddp(mlp())).is_local = False
        return [model]

    def between(index, model):
        model.is_local = index > 1
        if index == 20:
            model(randn(4, WIDTH))

    for is_live in (False, True):
        check(build, work, 24, is_live, between)


def wrappers_that_never_reduce():
    def work(x, model, other):
        with torch.no_grad():
            for average, parameter in zip(other.parameters(), model.parameters(), strict=True):
                average.lerp_(parameter, 0.1)
            target = other(x) if isinstance(other, Ddp) else 0
        return backward((model(x) - target).square().mean())

    check(lambda: [model := Ddp(mlp()), copy.deepcopy(model)], work, 12, is_live=False)
    check(lambda: sharded_mlp() + sharded_mlp(), work, 12, is_live=False)


def late_hooks():
    def on_a_whole_parameter(index, model):
        if index == 9:
            model[0].unshard()
            model[0].weight.register_hook(lambda grad: 3 * grad)
            model[0].reshard()

    def built_into_ddp(index, model):
        if index == 9:
            model._register_builtin_comm_hook(dist.BuiltinCommHookType.FP16_COMPRESS)

    check(sharded_mlp, plain, 12, False, on_a_whole_parameter)
    check(lambda: [Ddp(mlp())], plain, 12, False, built_into_ddp)


def two_forwards_under_fsdp():
    check(sharded_mlp, lambda x, model: backward((model(x) - model(2 * x)).square().mean()), 16)


def two_calls_in_different_modes():
    def build():
        plan = {"0": parallel.ColwiseParallel(), "2": parallel.RowwiseParallel()}
        inner = parallel.parallelize_module(mlp(), mesh_of(), plan)
        return [scripted(lambda m, x: m.linear(x) * (1 + m.training), linear=inner)]

    def work(x, model):
        with torch.set_grad_enabled(records):
            target = model.eval()(x).detach()
        return backward((model.train()(x) - target).square().mean())

    for records in (False, True):
        check(build, work, 16, seed=int, share=0 if records else 0.25)


def with_options_of_newer_torch():
    def keeping():
        (model,) = sharded_mlp()
        getattr(model, "set_keep_unsharded_storage", bool)(True)
        return [model]

    check(keeping, plain, 12, is_live=False)
    if "lazy_bucket_allocation" in vars(Ddp(mlp())):
        check(lambda: [Ddp(mlp(), lazy_bucket_allocation=True)], plain, 12, is_live=False)


SCENARIOS = {
    "ddp": [
        a_generator_and_its_critic,
        a_backward_from_each_head,
        finding_unused_parameters,
        a_forward_with_no_backward_between_steps,
    ],
    "sharding": [
        wrappers_that_never_reduce,
        late_hooks,
        two_forwards_under_fsdp,
        two_calls_in_different_modes,
        with_options_of_newer_torch,
    ],
}


@pytest.mark.parametrize("scenarios", SCENARIOS.values(), ids=SCENARIOS)
def test_a_replaying_rank_and_an_eager_one_agree(scenarios):
    on_ranks(*scenarios, eager_ranks=[1])
