"""DDP's reduction replays with the step, and equals eager's."""

import functools

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.algorithms.ddp_comm_hooks import default_hooks
from torch.nn.parallel import DistributedDataParallel
from torch.utils.checkpoint import checkpoint

from tests.parallel.programs import AFTER, BEFORE, ON_RANK_0, Net, check, is_skipped
from tests.ranks import on_ranks
from tests.steps import PARTS, compared, losses, mlp, plain_step, state_of
from tests.support import DEVICE, WIDTH, linear, scripted
from tests.training import Layer

pytestmark = pytest.mark.long


def ddp(make=Net, hook=None, state=None, **options):
    def build():
        model = DistributedDataParallel(make(), bucket_cap_mb=2e-3, **options)
        if hook:
            model.register_comm_hook(state and state(), hook)
        return model

    return build


def with_its_options():
    on_the_gpu = {"device_ids": [0], "output_device": 0} if DEVICE == "cuda" else {}
    for options in (on_the_gpu, {"static_graph": True}, {"find_unused_parameters": True}):
        assert is_skipped(check(ddp(**options))), options


def with_accumulation():
    for views, keeps in ((False, False), (True, False), (True, True)):
        build = ddp(gradient_as_bucket_view=views, find_unused_parameters=not views)
        assert is_skipped(check(build, microbatches=3, steps=10, keeps_gradients=keeps))


def built_on_a_side_stream():
    def build():
        net = Net()
        torch.cuda.synchronize()
        with torch.cuda.stream(torch.cuda.Stream()):
            model = DistributedDataParallel(net)
        torch.cuda.synchronize()
        return model

    assert is_skipped(check(build))


def with_hooks_on_parameters():
    def make():
        for parameter in (net := Net()).parameters():
            parameter.register_hook(lambda grad: grad.clamp(-0.01, 0.01))
            parameter.register_post_accumulate_grad_hook(lambda p: (p.grad.mul_(2), None)[1])
        return net

    assert is_skipped(check(ddp(make)))


def in_channels_last():
    def make():
        layers = nn.Unflatten(1, (2, 2, 2)), nn.Conv2d(2, 3, 2, padding=1), nn.Flatten()
        return nn.Sequential(*layers).to(DEVICE, memory_format=torch.channels_last)

    assert is_skipped(check(ddp(make), tolerance=2e-3))


def with_communication_hooks():
    wrapped = default_hooks.fp16_compress_wrapper(default_hooks.allreduce_hook)
    for hook in (default_hooks.allreduce_hook, default_hooks.fp16_compress_hook, wrapped):
        assert is_skipped(check(ddp(hook=hook), tolerance=2e-3)), hook


def with_a_hook_that_counts():
    def every_third_is_doubled(state, bucket):
        bucket.buffer().mul_(1 + (state["calls"] % 3 == 0))
        state["calls"] += bucket.is_last()
        return default_hooks.allreduce_hook(None, bucket)

    check(ddp(hook=every_third_is_doubled, state=lambda: {"calls": 0}), PARTS, steps=48, share=0.2)


def choosing(self, x):
    return self.linear(x) + (self.extra(x) if self.uses_extra else 0)


def with_unused_parameters():
    """No rank uses one layer, which gets no gradient, and only rank 0 uses another."""

    def make():
        layers = {"extra": linear(), "spare": linear(), "uses_extra": dist.get_rank() == 0}
        return Net(scripted(choosing, **layers))

    check(ddp(make, find_unused_parameters=True), steps=32)
    check(ddp(make, find_unused_parameters=True, gradient_as_bucket_view=True), steps=32)
    assert is_skipped(check(ddp(make, static_graph=True)))


def with_a_parameter_that_only_the_first_microbatch_uses():
    def toggle(index, step, model, optimizer):
        model.module.middle.uses_extra = index % 2 == 1

    make = functools.partial(scripted, choosing, uses_extra=True)
    build = ddp(lambda: Net(make(extra=linear())), find_unused_parameters=True)
    check(build, microbatches=2, between=toggle, steps=32)


def with_checkpoints():
    def forward(self, x):
        return checkpoint(self.inner, x, use_reentrant=self.is_reentrant)

    for is_reentrant in (False, True):
        make = functools.partial(scripted, forward, linear=None, is_reentrant=is_reentrant)
        build = ddp(lambda m=make: Net(m(inner=Layer(0))), static_graph=is_reentrant)
        assert is_skipped(check(build))


def with_live_python():
    for reads in (AFTER, BEFORE, ON_RANK_0):
        check(ddp(broadcast_buffers=reads != BEFORE), reads=reads, steps=28)
    check(ddp(find_unused_parameters=True), reads=AFTER, microbatches=2, steps=24)


def with_an_output_that_gets_no_gradient():
    def forward(self, x):
        return self.linear(x), self.spare(x)

    def loss_of(model, x):
        return model(x)[0].square().mean()

    build = ddp(lambda: scripted(forward, spare=linear()), find_unused_parameters=True)
    check(build, reads=AFTER, loss_of=loss_of, steps=40)


def with_uneven_inputs():
    def program(wrap):
        model = DistributedDataParallel(net := mlp(nn.Tanh()))
        step = wrap(plain_step(model, torch.optim.SGD(model.parameters(), 0.02)))
        history = losses(step, 12)
        with model.join():
            history += losses(step, 3 + 2 * dist.get_rank())
        return history, state_of(net)[0]

    assert compared(program).stats.eager["unsettled"] >= 3


def with_sync_batch_norm():
    def loss_of(model, x):
        return model(x[: 0 if dist.get_rank() == 0 and empty else None]).square().sum() / 16

    for empty, reads in ((False, None), (True, None), (False, AFTER)):
        build = ddp(lambda: Net(nn.SyncBatchNorm(WIDTH)))
        handle = check(
            build, loss_of=loss_of, reads=reads, steps=28 if reads else 14, tolerance=2e-3
        )
        assert is_skipped(handle) == (reads is None), empty


SCENARIOS = {
    "options": [with_its_options, built_on_a_side_stream, in_channels_last, with_uneven_inputs],
    "accumulation": [with_accumulation, with_hooks_on_parameters, with_checkpoints],
    "hooks": [with_communication_hooks, with_a_hook_that_counts],
    "unused": [with_unused_parameters, with_a_parameter_that_only_the_first_microbatch_uses],
    "live": [with_live_python, with_an_output_that_gets_no_gradient],
}


@pytest.mark.parametrize("scenarios", SCENARIOS.values(), ids=SCENARIOS)
def test_two_ranks_equal_eager(scenarios):
    on_ranks(*scenarios)


@pytest.mark.gpu
def test_sync_batch_norm_equals_eager_even_with_an_empty_batch():
    on_ranks(with_sync_batch_norm)
