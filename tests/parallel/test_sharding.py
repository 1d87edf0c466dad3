"""FSDP2 and DTensors replay with the step, and equal eager's."""

import functools
from unittest import mock

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch import nn, optim
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch.distributed.fsdp import MixedPrecisionPolicy
from torch.distributed.tensor import DTensor, Replicate, Shard, distribute_module, parallel

from te_graph_runtime import graph_step
from te_graph_runtime._graphs import lent_storages
from te_graph_runtime._tracing.guard import Guard
from tests.parallel.programs import (
    AFTER,
    BEFORE,
    ON_RANK_0,
    Net,
    check,
    is_skipped,
    local,
    mesh_of,
    sharded,
    state_of,
)
from tests.ranks import on_ranks
from tests.steps import UNITS, compared, losses, mlp, plain_step, same
from tests.support import DEVICE, WIDTH, scripted
from tests.training import Layer

pytestmark = pytest.mark.long
MIXED = MixedPrecisionPolicy(torch.bfloat16, torch.float32)


def fsdp(**options):
    return lambda: sharded(Net(Layer()), **options)


def with_its_options():
    for options in ({}, {"reshard_after_forward": False}, {"mp_policy": MIXED}):
        assert is_skipped(check(fsdp(**options))), options


def with_each_kind_of_optimizer():
    kinds = [{"foreach": True}, {"foreach": False}, *[{"fused": True}] * (DEVICE == "cuda")]
    for kind in kinds:
        make = functools.partial(optim.AdamW, lr=1e-2, eps=1e-3, **kind)
        assert is_skipped(check(fsdp(), make_optimizer=make)), kind


def with_accumulation():
    def count(*_):
        counts.append(moving.call_count)

    for options in ({}, {"mp_policy": MIXED}):
        with mock.patch.object(lent_storages, "move_out", wraps=lent_storages.move_out) as moving:
            counts, details = [], {"microbatches": 3, "steps": 9, "between": count}
            assert is_skipped(check(fsdp(**options), **details)), options
        assert counts[-1] == counts[-4], "A steady step must not copy gradients out."
    assert is_skipped(check(fsdp(), keeps_gradients=True))


def with_evaluation_between_steps():
    @torch.no_grad()
    def evaluate(index, step, model, optimizer):
        if index % 8 == 7:
            loss = model.eval()(torch.ones(2, WIDTH, device=DEVICE)).sum()
            model.train()
            return loss
        return None

    assert is_skipped(check(fsdp(), between=evaluate, steps=21))


def with_a_checkpoint_and_resuming(folder):
    def save_and_go_back(index, step, model, optimizer):
        if index in (6, 10):
            state = dict(zip(("model", "optim"), get_state_dict(model, optimizer), strict=True))
            dist.barrier()
            (dcp.save if index == 6 else dcp.load)(state, checkpoint_id=folder)
            set_state_dict(
                model, optimizer, model_state_dict=state["model"], optim_state_dict=state["optim"]
            )

    assert is_skipped(check(fsdp(), between=save_and_go_back, steps=22))


def with_gradients_that_the_program_keeps():
    def program(wrap):
        model, kept = fsdp()(), []

        @wrap
        def step(x):
            model.zero_grad()
            model(x).square().mean().backward()

        for index in range(16):
            losses(step, 1)
            grad = model.last.up.weight.grad
            kept.append((grad, grad._local_tensor, grad.to_local()[1:])[index % 3])
        return list(map(local, kept))

    assert compared(program).stats.replays >= 8


def with_live_python():
    def count(index, *_):
        counts.append(indexing.call_count)

    for reads in (AFTER, ON_RANK_0):
        with mock.patch.object(
            Guard, "_index", autospec=True, side_effect=Guard._index
        ) as indexing:
            counts = []
            check(fsdp(), reads=reads, steps=20, between=count)
        assert counts[-1] - counts[-4] < 3, "Guards must not start anew in each call."
    check(fsdp(mp_policy=MIXED), reads=AFTER, microbatches=2, steps=16)
    check(fsdp(), UNITS, reads=BEFORE, steps=16, share=0)


def with_a_whole_weight_outside_the_forward():
    def loss_of(model, x):
        return (model(x) @ model.middle.up.weight.T).square().mean()

    check(fsdp(), reads=AFTER, loss_of=loss_of, steps=20)


def with_a_change_between_forward_and_backward():
    def scaling(self, x):
        return self.linear(x) * self.factor

    def loss_of(model, x):
        result, model.calls = model(x), getattr(model, "calls", 0) + 1
        if model.calls == 14:
            model.middle.factor = torch.full((), 3.0, device=DEVICE)
        return result.square().mean()

    def build():
        return sharded(Net(scripted(scaling, factor=torch.ones((), device=DEVICE))))

    check(build, UNITS, reads=AFTER, loss_of=loss_of, steps=24, share=0.1)


def in_tensor_parallel(net, mesh, with_sequences=False):
    for layer in (*net.stack, net.last):
        plan = {"up": parallel.ColwiseParallel(), "down": parallel.RowwiseParallel()}
        if with_sequences:
            plan = {
                "norm": parallel.SequenceParallel(sequence_dim=0),
                "up": parallel.ColwiseParallel(input_layouts=Shard(0)),
                "down": parallel.RowwiseParallel(output_layouts=Shard(0)),
            }
        else:
            distribute_module(layer.norm, mesh, None, replicated, lambda m, y, _: y.to_local())
        parallel.parallelize_module(layer, mesh, plan)
    return net


def replicated(module, inputs, mesh):
    return DTensor.from_local(inputs[0], mesh, [Replicate()])


def with_tensor_parallelism():
    for with_sequences, reads in ((False, None), (True, None), (True, AFTER)):
        build = functools.partial(in_tensor_parallel, mesh=mesh_of(), with_sequences=with_sequences)
        details = {"reads": reads, "replica": int, "steps": 20 if reads else 10}
        handle = check(lambda b=build: b(Net(nn.Tanh())), **details)
        assert is_skipped(handle) == (reads is None)


def with_clipping_in_two_calls_and_a_result_that_is_on_its_way():
    def program(wrap):
        plan = {"0": parallel.ColwiseParallel(), "2": parallel.RowwiseParallel()}
        model, history = parallel.parallelize_module(mlp(), mesh_of(), plan), []
        optimizer = optim.SGD(model.parameters(), 0.1)

        @wrap
        def step(x):
            optimizer.zero_grad()
            model(x).square().mean().backward()
            norm = nn.utils.get_total_norm([each.grad for each in model.parameters()]).full_tensor()
            nn.utils.clip_grads_with_norm_(model.parameters(), 0.05, norm)
            optimizer.step()
            history.append(norm.item())

        losses(step, 24)
        return history, state_of(model)

    tally = compared(program, UNITS)._runner.live.account.tally
    assert tally.eager <= 2 and not tally.waiting


def with_dropout_on_a_dtensor():
    """DTensors move the generator by hand on a GPU."""

    def program(wrap):
        plan = {
            "0": parallel.ColwiseParallel(use_local_output=False),
            "3": parallel.RowwiseParallel(),
        }
        model = parallel.parallelize_module(mlp(nn.Dropout()), mesh_of(), plan)
        return losses(wrap(plain_step(model, optim.SGD(model.parameters(), 0.1))), 16)

    torch.manual_seed(0)
    expected = program(lambda function: function)
    torch.manual_seed(0)
    same(program(functools.partial(graph_step, on_fallback="silent")), expected)


def hybrid():
    assert is_skipped(check(fsdp(mesh=mesh_of(2, 2))))
    assert is_skipped(check(fsdp(mesh=mesh_of(2, 2), mp_policy=MIXED), microbatches=2, steps=10))


def resharding_to_fewer_ranks():
    assert is_skipped(check(fsdp(reshard_after_forward=2)))


def fsdp_over_tensor_parallelism():
    mesh = mesh_of(2, 2)

    def build():
        net = in_tensor_parallel(Net(nn.Tanh()), mesh["inner"], with_sequences=True)
        return sharded(net, mesh=mesh["outer"])

    assert is_skipped(check(build, replica=mesh["outer"].get_local_rank))


SCENARIOS = {
    "options": [with_its_options, with_each_kind_of_optimizer],
    "accumulation": [with_accumulation, with_gradients_that_the_program_keeps],
    "live": [with_live_python],
    "odd": [with_a_whole_weight_outside_the_forward, with_a_change_between_forward_and_backward],
    "tensor parallelism": [
        with_dropout_on_a_dtensor,
        with_tensor_parallelism,
        with_clipping_in_two_calls_and_a_result_that_is_on_its_way,
    ],
}


@pytest.mark.parametrize("scenarios", SCENARIOS.values(), ids=SCENARIOS)
def test_two_ranks_equal_eager(scenarios):
    on_ranks(*scenarios)


def test_evaluation_and_checkpoints_need_no_reset(tmp_path):
    resuming = functools.partial(with_a_checkpoint_and_resuming, tmp_path)
    on_ranks(with_evaluation_between_steps, resuming)


def test_four_ranks_equal_eager():
    on_ranks(hybrid, resharding_to_fewer_ranks, fsdp_over_tensor_parallelism, world_size=4)
