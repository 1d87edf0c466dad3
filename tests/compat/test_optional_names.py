"""A torch without the private names that only add speed or polish still trains."""

import pytest
import torch

from te_graph_runtime._compat import tensor_versions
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


@pytest.mark.parametrize("knows_the_layout", [True, False])
def test_versions_are_read_in_one_step_or_one_by_one(knows_the_layout, monkeypatch):
    assert tensor_versions._layout() is not None
    if not knows_the_layout:
        monkeypatch.setattr(tensor_versions, "_layout", lambda: None)
    tensors = [torch.nn.Parameter(torch.zeros(2)), torch.zeros(2), torch.zeros(4)[:2]]
    read = tensor_versions.reader(tensors)
    tensors[0].data = torch.ones(2)
    for count, tensor in enumerate(tensors, 1):
        for _ in range(count):
            tensor.detach().add_(1)
    assert read() == (1, 2, 3) == tuple(tensor._version for tensor in tensors)
