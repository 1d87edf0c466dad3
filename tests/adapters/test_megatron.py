"""The real Megatron-Core."""

import contextlib
import functools
import importlib.util
import itertools
import json
import os
import types

import pytest

from te_graph_runtime import pipeline_order, replace_in_te
from te_graph_runtime.testing import run_on_ranks
from tests.support import ROOT, python

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(not importlib.util.find_spec("megatron"), reason="needs Megatron-Core"),
]


@pytest.mark.te
def test_a_gpt_trains_with_the_same_losses_as_under_tes_function():
    script = ROOT / "benchmarks/megatron_gpt.py"
    output = python(script, "--no-timing", NVTE_ALLOW_NONDETERMINISTIC_ALGO="0").stdout
    results = json.loads(output.splitlines()[-1])
    assert list(results) == ["bf16", "fp8"]
    for result in results.values():
        losses = result["losses"]
        assert losses["ours"] == losses["te"]
        assert losses["ours"][-1] < losses["ours"][11]
        assert result["replays"] == [12] * 12


def train_under_both_functions(options):
    os.environ.update(NVTE_ALLOW_NONDETERMINISTIC_ALGO="0", TORCHDYNAMO_DISABLE="1")
    from megatron_job import Job, Trainer

    job, results = Job(**options), []
    job.initialize()
    for swap in (contextlib.nullcontext, functools.partial(replace_in_te, on_fallback="error")):
        trainer = Trainer(job)
        losses = trainer.train(swap(), eager_steps=1, graphed_steps=2)
        trainer.optimizer.offload_to_cpu()
        trainer.optimizer.restore_from_cpu()
        losses += [loss.item() for loss in trainer.step()]
        parameters = (p for model in trainer.models for p in model.parameters())
        results.append((losses, [p.double().sum().item() for p in parameters]))
        if graphs := [graph for graph in trainer.graphs if hasattr(graph, "stats")]:
            replays = sum(graph.stats.replays for graph in graphs)
            writers = {type(g.replays[0].handle.backward.routes.writer).__name__ for g in graphs}
        trainer.helper.delete_cuda_graphs()
    return results, replays, writers


PARALLELISMS = {
    "data": {"layers": 2, "fp8": True, "one_mask": True},
    "tensor and sequence": {"layers": 2, "tensor_ranks": 2, "fused_wgrad": True},
    "interleaved pipeline": {"layers": 4, "pipeline_ranks": 2},
}


@pytest.mark.te
@pytest.mark.parametrize("options", PARALLELISMS.values(), ids=PARALLELISMS)
def test_two_ranks_train_as_under_tes_function(options):
    ranks = run_on_ranks(train_under_both_functions, {"microbatches": 2, **options})
    for (theirs, ours), replays, writers in ranks:
        assert ours == theirs
        assert (replays, writers) == (2 * 2 * 3, {"MainGradients"})
    assert len(ranks[-1][0][1][0]) == 2 * 4


@pytest.mark.filterwarnings("ignore")
def test_pipeline_order_is_megatrons_schedule():
    from megatron.core.pipeline_parallel import schedules
    from megatron.core.transformer.cuda_graphs import convert_te_cuda_graph_schedule_table_to_order

    for stages, chunks, count, extra in itertools.product(
        (2, 3, 4), (1, 2, 3), range(1, 13), (0, 1)
    ):
        for rank in range(stages):
            group = types.SimpleNamespace(size=lambda n=stages: n, rank=lambda r=rank: r)
            ranks = types.SimpleNamespace(
                pp_group=group, virtual_pipeline_model_parallel_size=chunks if chunks > 1 else None
            )
            size = stages + extra
            lead = schedules.get_pp_rank_microbatches(count, chunks, size, p2p_communicator=ranks)[
                2
            ]
            table = schedules.get_schedule_table(count, chunks, size)
            expected = convert_te_cuda_graph_schedule_table_to_order(lead, chunks, table)
            assert pipeline_order(count, chunks, stages, rank, group_size=size) == expected
