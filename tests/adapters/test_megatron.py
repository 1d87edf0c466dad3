"""The real Megatron-Core."""

import importlib.util
import itertools
import json
import types

import pytest

from te_graph_runtime import pipeline_order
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
        assert losses["ours"] == losses["direct"] == losses["te"]
        assert losses["ours"][-1] < losses["ours"][3]
        assert result["replays"] == [20] * 12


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
