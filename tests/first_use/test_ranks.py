"""Each rank meets its own shapes, so it captures at its own time."""

import contextlib
import copy

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel

from te_graph_runtime import graph_model
from tests.ranks import on_ranks, train_on_rank
from tests.support import DEVICE, close
from tests.training import Layer, Net, graphed_units

pytestmark = pytest.mark.long


def build(middle=None):
    torch.manual_seed(0)
    model = Net(middle or Layer())
    return model, copy.deepcopy(model)


def train(model, no_sync=lambda _: contextlib.nullcontext()):
    """Rank 0 has one shape, and rank 1 has three."""
    rows = [4 + dist.get_rank() * (step % 3) for step in range(12)]
    return train_on_rank(model, no_sync, rows, lr=0.02)


def ddp():
    whole, split = [""], ["stack.0", "stack.1", "middle", "last"]
    cases = [(0, 25, 0, whole), (1, 25, 1, whole), (0, 1.5e-4, 1, split), (1, 1.5e-4, 0, split)]
    for wrap_first, bucket_size, direct, units in cases:
        model, twin = build()
        options = {"on_fallback": "error", "direct_param_grads": bool(direct)}
        handle = None if wrap_first else graph_model(model, **options)
        wrapped = [DistributedDataParallel(m, bucket_cap_mb=bucket_size) for m in (model, twin)]
        handle = handle or graph_model(wrapped[0], **options)
        close(*(train(each, DistributedDataParallel.no_sync) for each in wrapped))
        close(model.state_dict(), twin.state_dict())
        found = [name.removeprefix("module").lstrip(".") for name in graphed_units(handle)]
        assert found == units and handle.stats.share_replayed > 0.5, str(handle)


def fsdp():
    from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard

    mesh = dist.device_mesh.init_device_mesh(DEVICE, (dist.get_world_size(),))
    layers = ["stack.0", "stack.1", "middle", "last"]
    for shard_first, sharded, dtype in [
        (0, layers, None),
        (1, layers, torch.bfloat16),
        (1, [], None),
    ]:
        model, twin = build()
        handle = None if shard_first else graph_model(model, on_fallback="error")
        for each in (model, twin):
            for name in (*sharded, ""):
                policy = MixedPrecisionPolicy(dtype)
                fully_shard(each.get_submodule(name), mesh=mesh, mp_policy=policy)
        handle = handle or graph_model(model, on_fallback="error")
        close(train(model), train(twin))
        close(*([p.to_local() for p in each.parameters()] for each in (model, twin)))
        assert graphed_units(handle) == (sharded or [""]), str(handle)
        assert handle.stats.share_replayed > 0.5, str(handle)


class Averaging(nn.Module):
    def __init__(self):
        super().__init__()
        self.inner = Layer()

    def forward(self, x):
        dist.all_reduce(mean := x.detach().mean())
        return self.inner(x) - mean


def a_collective_in_the_forward():
    model, twin = build(Averaging())
    handle = graph_model(model, on_fallback="error")
    close(train(model), train(twin))
    assert graphed_units(handle) == ["stack", "middle.inner", "last"], str(handle)


def reducing(grad):
    dist.all_reduce(mean := grad.mean())
    return grad - mean


class ReducingInTheBackward(Averaging):
    def forward(self, x):
        (x := x * 1).register_hook(reducing)
        return self.inner(x)


def a_collective_in_the_backward():
    model, twin = build(ReducingInTheBackward())
    handle = graph_model(model, on_fallback="silent")
    close(train(model), train(twin))
    assert graphed_units(handle) == ["stack", "middle.inner", "last"], str(handle)


@pytest.mark.parametrize(
    "scenarios", [[ddp], [fsdp], [a_collective_in_the_forward, a_collective_in_the_backward]]
)
def test_two_ranks_equal_eager(scenarios):
    on_ranks(*scenarios)
