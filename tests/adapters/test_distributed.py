"""Real ranks, which must also tear down."""

import time

import pytest
import torch.distributed as dist

from te_graph_runtime.testing import run_on_ranks
from tests.adapters import collectives, data_parallel
from tests.ranks import on_ranks

pytestmark = pytest.mark.long


def exits_without_destroying_the_group():
    collectives.never_reset()
    dist.is_initialized = bool  # The launcher then leaves the group alone too.


SCENARIOS = {
    "ddp": [data_parallel.ddp],
    "fsdp": [data_parallel.fsdp, data_parallel.fsdp_by_hand, collectives.fsdp1_is_refused_by_name],
    "collectives": [
        collectives.one_rank_logs_and_falls_back,
        collectives.one_rank_may_not_fall_back_alone,
        collectives.no_route_depends_on_the_collector,
        collectives.never_reset,
    ],
    "tensor parallelism": [collectives.tensor_parallelism, exits_without_destroying_the_group],
}


@pytest.mark.parametrize("scenarios", SCENARIOS.values(), ids=SCENARIOS)
def test_two_ranks_equal_eager(scenarios):
    assert on_ranks(*scenarios) == [[None] * len(scenarios)] * 2


def test_fsdp_layers_captured_by_hand():
    assert on_ranks(data_parallel.fsdp_by_hand, world_size=1) == [[None]]


def test_fsdp_over_tensor_parallelism_equals_eager():
    scenario = collectives.fsdp_over_tensor_parallelism
    assert on_ranks(scenario, world_size=4) == [[None]] * 4


@pytest.mark.te
def test_fp8_scales_are_reduced_over_the_ranks():
    first, second = on_ranks(collectives.amax_reduction)
    assert first == second


def one_rank_fails():
    assert dist.get_rank() == 0, "rank one is unwell"
    time.sleep(600)


def test_the_launcher_reports_a_failure_and_a_hang():
    with pytest.raises(Exception, match="rank one is unwell"):
        run_on_ranks(one_rank_fails)
    with pytest.raises(TimeoutError, match=r"Ranks \[0\] had not exited"):
        run_on_ranks(time.sleep, 600, world_size=1, timeout=1)
