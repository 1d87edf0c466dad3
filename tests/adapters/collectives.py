"""Layers that hold collectives, against eager. Each scenario runs on every rank."""

import copy
import datetime
import gc

import pytest
import torch
import torch.distributed as dist
from torch import nn

from te_graph_runtime import CaptureError, FallbackError, FallbackWarning, graph_layers
from te_graph_runtime._dispatch import ranks
from tests.support import DEVICE, Block, both, close, randn, scripted, step

KEYS = ("scaling_fwd", "scaling_bwd")
kept = []


def centred(self, x):
    y = self.linear(x)
    dist.all_reduce(mean := y.detach().mean(0))
    if self.logs:
        self.statistic = mean.norm()
    return (y - mean).tanh()


def graphed(*rows, **options):
    torch.manual_seed(0)
    model = nn.Sequential(
        scripted(centred, logs=dist.get_rank() == 0), scripted(centred, logs=False)
    )
    twin = copy.deepcopy(model)
    torch.manual_seed(1 + dist.get_rank())
    runs = [lambda n=n: model(randn(n, 8, grad=True)) for n in rows or [4]]
    return (model, twin), graph_layers(model, *runs, **options)


def one_rank_logs_and_falls_back():
    models, _ = graphed(audit=True)
    for replays in ([], None):  # The first call is an audit.
        both(models, step, replays=replays)
    if dist.get_rank() == 0:
        with pytest.warns(FallbackWarning, match="on rank 0, `x` was captured as"):
            both(models, lambda m: step(m, randn(3, 8)), replays=[], fallbacks={"shape": 2})
    else:
        both(models, step)
    for _ in range(3):
        close(*(step(model, torch.ones(4, 8, device=DEVICE))[0] for model in models))


def one_rank_may_not_fall_back_alone():
    models, _ = graphed(on_fallback="silent")
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(ranks, "_may_register", lambda group: True)
        for _ in range(2):
            both(models, lambda m: step(m, randn(3, 8)), replays=[], fallbacks={"shape": 2})
        if dist.get_rank() == 1:
            patch.setattr(ranks, "PATIENCE", datetime.timedelta(seconds=1))
            with pytest.raises(FallbackError, match=r"on rank 1, `x` .* NCCL_GRAPH_REGISTER=0"):
                models[0](randn(3, 8))
    both(models, step)


def no_route_depends_on_the_collector():
    (model, _), graphs = graphed(on_fallback="silent")
    model(randn())  # Reference counting frees this one, on every rank.
    cycle = [model(randn())]
    cycle.append(cycle)
    gc.disable()
    del cycle
    if dist.get_rank() == 0:
        gc.collect()
    step(model)
    gc.enable()
    assert (graphs.stats.replays, graphs.stats.fallbacks) == (4, {"order": 2})
    torch.optim.SGD(model.parameters(), lr=0.1).step()
    step(model)
    assert graphs.stats.replays == 6


def fsdp1_is_refused_by_name():
    from torch.distributed.fsdp import FullyShardedDataParallel

    model = nn.Sequential(Block())
    wrapped = FullyShardedDataParallel(model, device_id=randn().device)
    with pytest.raises(CaptureError, match=r"FSDP1.*fully_shard"):
        graph_layers(model, lambda: wrapped(randn()))


def never_reset():
    """Leave graphs, an output and gradients alive for the end of the process group."""
    models, graphs = graphed(4, 6, direct_param_grads=True)
    both(models, step)
    kept.extend((models, graphs, models[0](randn()).detach()))


def tensor_parallel(model, mesh):
    from torch.distributed.tensor import parallel

    for block in model:
        plan = {"up": parallel.ColwiseParallel(), "down": parallel.RowwiseParallel()}
        parallel.parallelize_module(block, mesh, plan)


class Unfinished(Block):
    """Returns the result of a collective that nothing has waited for."""

    def forward(self, x):
        return self.down(self.up(x).tanh())


def train_sharded(shard, replica):
    def build():
        torch.manual_seed(0)
        shard(model := nn.Sequential(Block(), Unfinished(), Block()))
        return model

    def train(model):
        torch.manual_seed(1 + replica)
        optimizer, results = torch.optim.SGD(model.parameters(), lr=0.01, foreach=False), []
        for _ in range(2):
            results += [step(model), step(model)]
            optimizer.step()
            optimizer.zero_grad()
        return results, [getattr(p, "to_local", p.detach)() for p in model.parameters()]

    model, twin = build(), build()
    graphs = graph_layers(model, lambda: model(randn(grad=True)), on_fallback="silent")
    close(train(model), train(twin))
    assert graphs.stats.replays == 12, graphs
    assert all(each.replays[0].record.process_groups for each in graphs)
    return model, twin, graphs, train


def tensor_parallelism():
    mesh = dist.device_mesh.init_device_mesh(DEVICE, (dist.get_world_size(),))
    model, twin, graphs, train = train_sharded(lambda model: tensor_parallel(model, mesh), 0)
    close(train(model.double().float()), train(twin))
    assert graphs.stats.fallbacks == {"parameter": 12}


def fsdp_over_tensor_parallelism():
    from torch.distributed.fsdp import fully_shard

    mesh = dist.device_mesh.init_device_mesh(DEVICE, (2, 2), mesh_dim_names=("data", "tensor"))

    def shard(model):
        tensor_parallel(model, mesh["tensor"])
        for module in (*model, model):
            fully_shard(module, mesh=mesh["data"])

    train_sharded(shard, mesh["data"].get_local_rank())


def amax_reduction():
    import transformer_engine.pytorch as te
    from transformer_engine.common.recipe import DelayedScaling, Float8CurrentScaling
    from transformer_engine.pytorch.quantization import FP8GlobalStateManager

    def train(recipe, is_graphed):
        def forward():
            x = randn(32, 64, grad=True, dtype=torch.bfloat16) * (1 + dist.get_rank())
            with te.autocast(recipe=recipe, amax_reduction_group=dist.group.WORLD):
                return model(x)

        FP8GlobalStateManager.reset()
        torch.manual_seed(0)
        model = nn.Sequential(*(te.Linear(64, 64, params_dtype=torch.bfloat16) for _ in range(2)))
        graphs = is_graphed and graph_layers(model, forward, on_fallback="error")
        torch.manual_seed(1 + dist.get_rank())
        results = []
        for _ in range(3):
            (y := forward()).square().sum().backward()
            results += [y.detach(), model[0].weight.grad.clone()]
        assert not graphs or graphs.stats.replays == 6
        return results, [getattr(model[0].fp8_meta[key], "scale", None) for key in KEYS]

    for recipe in (Float8CurrentScaling(), DelayedScaling()):
        expected = train(recipe, False)
        torch.testing.assert_close(actual := train(recipe, True), expected, rtol=0, atol=0)
    return [scale.tolist() for scale in actual[1]]
