"""A step's own collectives, their place in its graph, and the end of a process group."""

import datetime
import functools
import os
import signal
import subprocess
import sys

import pytest
import torch
import torch.distributed as dist
from torch import optim
from torch.distributed import _functional_collectives as functional
from torch.nn.parallel import DistributedDataParallel

from te_graph_runtime import graph_step
from te_graph_runtime._compat import distributed, driver
from te_graph_runtime._dispatch import ranks
from te_graph_runtime.testing import _OVER_SOCKETS
from tests.parallel.programs import Net, check, is_skipped, sharded
from tests.ranks import on_ranks
from tests.steps import UNITS, WHOLE, compared, losses, mlp, plain_step
from tests.support import DEVICE, ROOT
from tests.training import Layer

pytestmark = pytest.mark.long


def after_the_step(communicate, tier=WHOLE):
    def program(wrap):
        inner = plain_step(model := mlp(), optim.SGD(model.parameters(), 0.02))
        torch.manual_seed(1 + dist.get_rank())
        return losses(wrap(lambda x: communicate(inner(x))))

    return compared(program, tier)


def summed(loss):
    dist.all_reduce(loss)
    return loss


def gathered_meanwhile(loss):
    parts = [torch.empty_like(loss) for _ in range(dist.get_world_size())]
    work = dist.all_gather(parts, loss, async_op=True)
    square = loss * loss
    work.wait()
    return torch.stack(parts) + square


def not_waited_for(loss):
    return functional.all_reduce(loss, "max", dist.group.WORLD) + 0


def that_replay():
    for communicate in (summed, gathered_meanwhile, not_waited_for):
        assert is_skipped(after_the_step(communicate)), communicate


def that_stay_eager():
    @torch.library.custom_op("tests::summed", mutates_args=())
    def hidden(value: torch.Tensor) -> torch.Tensor:
        return summed(value.clone())

    def counted(loss):
        return loss * store.add("calls", 1)

    assert "inside a custom operator" in str(after_the_step(hidden, UNITS))
    assert "and waits for them" in str(after_the_step(lambda loss: (dist.barrier(), loss)))
    if DEVICE == "cuda":
        on_the_host = dist.new_group(backend="gloo")
        handle = after_the_step(
            lambda loss: (dist.all_reduce(loss, group=on_the_host), loss), UNITS
        )
        assert "ProcessGroupGloo" in str(handle)
    step, store = graph_step(counted), dist.HashStore()
    assert [int(step(torch.ones((), device=DEVICE))) for _ in range(12)] == [*range(1, 13)]


def in_a_group_that_ends():
    """The step outlives one group, and then replays in the next."""
    groups = []

    @graph_step
    def step(x):
        dist.all_reduce(total := x + 1, group=groups[-1])
        return total

    for round_ in (1, 2):
        groups.append(dist.new_group())
        for _ in range(8):
            assert step(torch.ones(4, device=DEVICE)).tolist() == [4] * 4
        assert step.stats.replays >= 3 * round_, step
        dist.destroy_process_group(groups[-1])


def test_two_ranks_equal_eager():
    on_ranks(that_replay, that_stay_eager, in_a_group_that_ends)


def ancestors_in(graph):
    found = {node: set() for node in driver.nodes(graph)}
    waits = {node: [] for node in found}
    for start, end, _ in driver.edges(graph):
        waits[end].append(start)

    def of(node):
        if not found[node]:
            found[node] = {node}.union(*map(of, waits[node]))
        return found[node]

    return {node: of(node) for node in found}


def deep_net():
    (net := Net(Layer())).stack.extend([Layer(), Layer()])
    return net


def overlapping():
    """Most collectives may run beside a matrix product. With branches, so may two products."""
    sys.setrecursionlimit(20_000)
    for wrap in (functools.partial(DistributedDataParallel, bucket_cap_mb=1e-3), sharded):
        for branches in (1, 4):
            options = {"branches": branches, "keep_graph": True}
            handle = check(lambda w=wrap: w(deep_net()), options=options, steps=9, replica=int)
            (part,) = next(iter(handle._runner.graphs)).parts
            before = ancestors_in(part.cuda_graph.raw_cuda_graph())
            kernels = (n for n in before if driver.node_type(n) == driver.NodeType.KERNEL)
            names = {node: driver.kernel_name(node).lower() for node in kernels}
            collectives = [node for node, name in names.items() if "nccl" in name]
            products = [node for node, name in names.items() if "gemm" in name or "nvjet" in name]

            def is_beside_a_product(node, before=before, products=products):
                return any(node not in before[p] and p not in before[node] for p in products)

            beside = [*map(is_beside_a_product, collectives)]
            assert 2 * sum(beside) >= len(beside) > 3, (wrap, branches, beside, {*names.values()})
            assert any(map(is_beside_a_product, products)) == (branches > 1), handle


@pytest.mark.gpu
def test_communication_overlaps_computation_and_branches_surround_it():
    on_ranks(overlapping)


def run_until_the_other_rank_stops(rank, store, how):
    """Rank 1 dies or freezes between two replays, and rank 0 then waits for its loss."""
    dist.init_process_group(
        "nccl", store, datetime.timedelta(seconds=15), world_size=2, rank=(rank := int(rank))
    )
    model = DistributedDataParallel(mlp())
    step = graph_step(plain_step(model, optim.SGD(model.parameters(), 0.02)), audit=False)
    for _ in range(40):
        losses(step, 1)[0].item()
    print("replays:", step.stats.replays, flush=True)
    losses(step, 1)[0].item()  # A rank may stop before it has sent the last data of a step.
    if rank:
        os.kill(os.getpid(), getattr(signal, how))
    while True:
        losses(step, 1)[0].item()


@pytest.mark.gpu
@pytest.mark.parametrize(("how", "handling"), [("SIGKILL", "1"), ("SIGSTOP", "3")])
def test_a_rank_that_stops_ends_the_job(how, handling, tmp_path):
    code = f"import sys, {__name__} as tests; tests.run_until_the_other_rank_stops(*sys.argv[1:])"
    settings = {
        **_OVER_SOCKETS,
        "TORCH_NCCL_ASYNC_ERROR_HANDLING": handling,
        "TORCH_NCCL_WAIT_TIMEOUT_DUMP_MILSEC": "100",
    }
    processes = [
        subprocess.Popen(
            [sys.executable, "-c", code, str(rank), (tmp_path / "store").as_uri(), how],
            cwd=ROOT,
            env={**os.environ, **settings, "NCCL_HOSTID": f"rank{rank}"},
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
        )
        for rank in range(2)
    ]
    try:
        output = processes[0].communicate(timeout=150)[0]
    finally:
        for process in processes:
            process.kill()
            process.wait()
    assert "replays: 3" in output and "watchdog" in output.lower(), output
    assert processes[0].returncode


@pytest.mark.no_replay
def test_mixing_needs_registration_to_be_off(monkeypatch):
    for name in [name for name in os.environ if name.startswith("NCCL_")]:
        monkeypatch.delenv(name)
    monkeypatch.setattr(distributed, "is_nccls", bool)
    monkeypatch.setenv("NCCL_GRAPH_REGISTER", "1")
    graph_step(print)
    assert "NCCL_GRAPH_REGISTER=0" in str(ranks.obstacle_to_mixing(["a group"]))
    monkeypatch.delenv("NCCL_GRAPH_REGISTER")
    with monkeypatch.context() as patch:  # By now, NCCL may have read it.
        patch.setattr(distributed, "is_initialized", lambda: True)
        patch.setattr(torch.cuda.graphs.graph, "default_capture_stream", "a stream")
        graph_step(print)
        assert ranks.obstacle_to_mixing(["a group"]) is not None
    graph_step(print)
    assert ranks.obstacle_to_mixing(["a group"]) is None
    monkeypatch.setenv("NCCL_GRAPH_MIXING_SUPPORT", "0")
    assert "MIXING_SUPPORT=1" in str(ranks.obstacle_to_mixing(["a group"]))
