"""Run scenarios on real ranks. With a GPU they share it over NCCL, and else use gloo."""

import contextlib

import torch

from te_graph_runtime.testing import run_on_ranks
from tests import cpu_graphs, launches
from tests.support import WIDTH, randn


def on_ranks(*scenarios, world_size=2, eager_ranks=()):
    """Return each rank's results. All but the `eager_ranks` must have replayed."""
    return run_on_ranks(_in_turn, eager_ranks, *scenarios, world_size=world_size)


def train_on_rank(model, no_sync, rows, lr):
    """Return the losses of a step of two microbatches for each size. Each rank has its own data."""
    optimizer, losses = torch.optim.SGD(model.parameters(), lr=lr), []
    torch.manual_seed(1 + torch.distributed.get_rank())
    for size in rows:
        for context in (no_sync(model), contextlib.nullcontext()):
            with context:
                loss = model(randn(size, WIDTH)).float().square().mean()
                loss.backward()
            losses.append(loss.detach())
        optimizer.step()
        optimizer.zero_grad()
    return losses


def _in_turn(eager_ranks, *scenarios):
    torch.set_num_threads(1)
    if not torch.cuda.is_available():
        cpu_graphs.install()
    launches.install()
    with launches.counted() as launched:
        results = [scenario() for scenario in scenarios]
    assert launched["forward"] or torch.distributed.get_rank() in eager_ranks
    return results
