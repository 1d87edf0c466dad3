"""A torch without the private names that only add speed or polish still trains."""

import pytest

from tests.support import ROOT, python

PROGRAM = """
import torch, torch._dynamo
del torch._C._demangle, torch._C._AutoDispatchBelowADInplaceOrView
del torch._C._dynamo.guards.dict_version
vars(torch._C).pop("_tensors_data_ptrs_at_indices_equal", None)

from tests import cpu_graphs, support
if support.DEVICE == "cpu":
    cpu_graphs.install()
graphed, twin = support.pair()
x = support.randn(grad=True)
support.close(support.step(graphed, x), support.step(twin, x))
support.same_grads(graphed, twin)
print(graphed.stats.replays)
"""


@pytest.mark.slow
def test_capture_and_replay_need_none_of_them():
    assert python("-c", PROGRAM, path=[ROOT]).stdout.split()[-1] == "1"
