"""Run scenarios on real ranks. With a GPU they share it over NCCL, and else use gloo."""

import torch

from te_graph_runtime.testing import run_on_ranks
from tests import cpu_graphs, launches


def on_ranks(*scenarios, world_size=2):
    """Return each rank's results. Every rank must have replayed a forward and a backward."""
    return run_on_ranks(_in_turn, *scenarios, world_size=world_size)


def _in_turn(*scenarios):
    torch.set_num_threads(1)
    if not torch.cuda.is_available():
        cpu_graphs.install()
    launches.install()
    with launches.counted() as launched:
        results = [scenario() for scenario in scenarios]
    assert launched["forward"] and launched["backward"]
    return results
