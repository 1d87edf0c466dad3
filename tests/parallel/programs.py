"""A training loop for the scenarios. Each rank has its own data and its own shapes."""

import contextlib
import math

import torch
import torch.distributed as dist
from torch import nn, optim
from torch.distributed.fsdp import FSDPModule, fully_shard
from torch.distributed.tensor import DTensor
from torch.nn.parallel import DistributedDataParallel

from tests import training as models
from tests.steps import WHOLE, compared
from tests.support import DEVICE, WIDTH, randn
from tests.training import Layer

#: What a step's Python does besides training: nothing, or read its loss after or before its
#: backward, or after it on rank 0 only.
QUIET, AFTER, BEFORE, ON_RANK_0 = "quiet", "after", "before", "on rank 0"
MODELS = {
    "ddp": lambda: DistributedDataParallel(Net(), bucket_cap_mb=1e-3),
    "fsdp": lambda: sharded(Net(Layer())),
}


class Net(models.Net):
    """Ranks that share a GPU take milliseconds for each collective, so it has one layer less."""

    def __init__(self, middle=None):
        super().__init__(middle)
        del self.stack[1]


def mesh_of(*sizes):
    names = ("outer", "inner")[-len(sizes) :] if sizes else None
    sizes = sizes or (dist.get_world_size(),)
    return dist.device_mesh.init_device_mesh(DEVICE, sizes, mesh_dim_names=names)


def sharded(net, **options):
    options = options if "mesh" in options else {"mesh": mesh_of(), **options}
    for module in (*net.stack, net.last, net):
        fully_shard(module, **options)
    return net


def local(value):
    """Return this rank's part, with the placements of a DTensor."""
    if isinstance(value, DTensor):
        return value.to_local().detach() + 0, str(value.placements)
    return None if value is None else value.detach() + 0


def state_of(model):
    return [local(t) for p in model.parameters() for t in (p, p.grad)], [
        *map(local, model.buffers())
    ]


@contextlib.contextmanager
def syncing(model, syncs):
    if isinstance(model, FSDPModule):
        model.set_requires_gradient_sync(syncs)
    with contextlib.nullcontext() if syncs or isinstance(model, FSDPModule) else model.no_sync():
        yield


def training(
    build,
    *,
    reads=QUIET,
    microbatches=1,
    steps=12,
    replica=dist.get_rank,
    between=None,
    make_optimizer=lambda parameters: optim.AdamW(parameters, 1e-2, eps=1e-3),
    keeps_gradients=False,
    loss_of=lambda model, x: model(x).float().square().mean(),
):
    """Return a program for `compared`. `between` is called after each call of its step."""

    def program(wrap):
        model, history = build(), []
        optimizer = make_optimizer(model.parameters())
        scheduler = optim.lr_scheduler.LinearLR(optimizer, 0.2, 1, 100)
        logs = reads == AFTER or (reads == ON_RANK_0 and dist.get_rank() == 0)

        @wrap
        def step(x, is_last):
            with syncing(model, is_last) if microbatches > 1 else contextlib.nullcontext():
                loss = loss_of(model, x)
                if reads == BEFORE and not math.isfinite(loss.item()):
                    return None
                loss.backward()
            if logs:
                history.append(loss.item())
            if not is_last:
                return loss.detach(), None
            norm = nn.utils.clip_grad_norm_(model.parameters(), 0.5, foreach=foreach)
            optimizer.step()
            optimizer.zero_grad(set_to_none=not keeps_gradients)
            return loss.detach(), norm

        foreach = optimizer.defaults.get("foreach")
        torch.manual_seed(1 + replica())
        for index in range(steps * microbatches):
            rows = 4 + 2 * (replica() % 2) * (index // microbatches % 2)
            is_last = (index + 1) % microbatches == 0
            history += map(local, step(randn(rows, WIDTH), is_last))
            if is_last:
                scheduler.step()
            if between:
                history.append(between(index, step, model, optimizer))
        return history, state_of(model)

    return program


def check(build, tier=WHOLE, share=0.2, tolerance=2e-4, options=None, **details):
    """Compare a training with eager's. At least this share of the calls must replay."""
    handle = compared(training(build, **details), tier, tolerance=tolerance, **options or {})
    assert handle.stats.share_replayed >= share, handle
    return handle


def is_skipped(handle):
    """Say whether the whole step is one graph, with none of its Python left."""
    return bool([*handle._runner.graphs]) and not handle._runner.obstacles
