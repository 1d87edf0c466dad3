"""DDP and FSDP2 in real processes, which must also tear down."""

from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.support import ROOT, python

pytestmark = pytest.mark.slow
SETUPS = [("gloo", 2), pytest.param("nccl", 1, marks=pytest.mark.gpu)]


def outputs_of(scenario, backend, world_size, directory):
    def rank_output(rank):
        arguments = scenario, backend, rank, world_size, directory / "store"
        return python("-m", "tests.adapters.distributed_worker", *arguments, path=[ROOT]).stdout

    with ThreadPoolExecutor(world_size) as pool:
        return [output.split()[-1] for output in pool.map(rank_output, range(world_size))]


@pytest.mark.parametrize(("backend", "world_size"), SETUPS)
@pytest.mark.parametrize("scenario", ["ddp", "fsdp"])
def test_training_equals_eager(scenario, backend, world_size, tmp_path):
    assert outputs_of(scenario, backend, world_size, tmp_path) == ["finished"] * world_size


def test_fsdp_layers_captured_by_hand(tmp_path):
    assert outputs_of("fsdp_by_hand", "gloo", 1, tmp_path) == ["finished"]
