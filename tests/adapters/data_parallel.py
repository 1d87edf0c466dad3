"""DDP and FSDP2 against eager. Each scenario runs on every rank."""

import contextlib
import copy

import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch.utils.checkpoint import checkpoint

import te_graph_runtime
from tests.ranks import train_on_rank
from tests.support import DEVICE, Block, close, linear, randn


def build():
    torch.manual_seed(0)
    model = nn.Sequential(linear(), Block(0.25), Block(0.25), Block(0.25))
    return model, copy.deepcopy(model)


def train(model, no_sync):
    return train_on_rank(model, no_sync, rows=[4] * 3, lr=0.1)


def ddp():
    for wrap_first, views, direct in ((0, 0, 0), (0, 1, 0), (1, 1, 0), (0, 1, 1), (1, 0, 1)):
        model, twin = build()

        def wrap(module, views=views):
            return DistributedDataParallel(module, gradient_as_bucket_view=bool(views))

        outer = wrap(model) if wrap_first else model
        handle = te_graph_runtime.graph_layers(
            model[1:],
            lambda outer=outer: outer(randn()),
            on_fallback="error",
            direct_param_grads=bool(direct),
        )
        outer = outer if wrap_first else wrap(model)
        close(*(train(each, DistributedDataParallel.no_sync) for each in (outer, wrap(twin))))
        close(model.state_dict(), twin.state_dict())
        assert handle.stats.replays == 18
    ddp_around_a_reentrant_checkpoint()


def ddp_around_a_reentrant_checkpoint():
    class Checkpointed(nn.Sequential):
        def forward(self, x):
            return checkpoint(self[0], x.requires_grad_(), use_reentrant=True)

    models = [Checkpointed(each[1]) for each in build()]
    te_graph_runtime.make_graphed_callables(
        models[0][0], (randn(grad=True),), direct_param_grads=True
    )
    close(*(train(DistributedDataParallel(m), DistributedDataParallel.no_sync) for m in models))
    assert models[0][0].stats.replays == 12  # Six forwards, and their recomputations.


@contextlib.contextmanager
def fsdp_no_sync(model):
    model.set_requires_gradient_sync(False)
    yield
    model.set_requires_gradient_sync(True)


def sharded(capture, per_layer=True, dtype=None):
    from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard

    mesh = dist.device_mesh.init_device_mesh(DEVICE, (dist.get_world_size(),))
    model, twin = build()
    for each in (model, twin):
        for module in (*list(each)[1:], each) if per_layer else (each,):
            fully_shard(module, mesh=mesh, mp_policy=MixedPrecisionPolicy(dtype))
    layers, before = list(model)[1:], list(model.parameters())
    capture(model, layers)
    assert all(old is new for old, new in zip(before, model.parameters(), strict=True))

    unsharded, sizes = [], []
    layers[0].register_forward_pre_hook(lambda layer, _: unsharded.append(layer.up.weight))
    layers[2].register_forward_pre_hook(
        lambda *_: sizes.append(unsharded[-1].untyped_storage().nbytes())
    )
    close(train(model, fsdp_no_sync), train(twin, fsdp_no_sync))
    close(*([p.to_local() for p in each.parameters()] for each in (model, twin)))
    assert [layer.stats.replays for layer in layers] == [6] * 3
    assert not per_layer or sizes == [0] * 6, "the first layer stayed unsharded"


def fsdp():
    def capture(model, layers, **options):
        te_graph_runtime.graph_layers(
            layers, lambda: model(randn()), on_fallback="error", **options
        )

    sharded(capture)
    sharded(capture, dtype=torch.bfloat16)
    sharded(capture, per_layer=False)
    sharded(lambda *args: capture(*args, direct_param_grads=True))


def fsdp_by_hand():
    samples = [(randn(grad=True),)] * 3
    make = te_graph_runtime.make_graphed_callables
    sharded(lambda _, layers: make(layers, samples, on_fallback="error"))
