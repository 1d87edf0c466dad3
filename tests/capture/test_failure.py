"""Failed captures, reset() and dropped modules."""

import copy
import gc
import weakref

import pytest
import torch
from torch import nn

from te_graph_runtime import make_graphed_callables
from te_graph_runtime._compat import cuda
from tests.support import DEVICE, Block, both, close, pair, randn, same_grads, step


class Flaky(Block):
    """Fails in a chosen pass, in warm-up or under capture."""

    def __init__(self):
        super().__init__(dropout=0.5)
        self.batch_norm = nn.BatchNorm1d(8, device=DEVICE)
        self._fault = None

    def forward(self, x):
        y = self.batch_norm(super().forward(x))
        if self._fault and self._fault[0] == cuda.is_capturing():
            _, in_backward, fail = self._fault
            y.register_hook(fail) if in_backward else fail(y)
        return y


def synchronise(tensor):
    tensor.sum().item()


def raising(error):
    def fail(_):
        raise error

    return fail


@pytest.mark.parametrize(
    ("fault", "error"),
    [
        ((True, False, synchronise), RuntimeError),
        ((True, True, synchronise), RuntimeError),
        ((True, False, raising(torch.OutOfMemoryError("out of memory"))), torch.OutOfMemoryError),
        ((True, False, raising(KeyboardInterrupt())), KeyboardInterrupt),
        ((False, False, raising(KeyboardInterrupt())), KeyboardInterrupt),
        ((False, True, raising(ValueError("mine"))), ValueError),
    ],
)
def test_state_is_as_before_and_the_next_capture_works(fault, error):
    from te_graph_runtime import graph

    module, sample, pool = Flaky(), randn(grad=True), torch.cuda.graph_pool_handle()
    twin = copy.deepcopy(module)
    both((module, twin), step, replays=[])
    stream = torch.cuda.current_stream()
    torch.manual_seed(5)
    expected = randn()
    torch.manual_seed(5)

    module._fault = fault
    with pytest.raises(error):
        make_graphed_callables(module, (sample,), pool=pool)
    module._fault = None

    assert gc.isenabled() and not graph.is_graph_capturing()
    assert torch.cuda.current_stream() == stream and "forward" not in vars(module)
    close(randn(), expected)
    same_grads(module, twin)
    both((module, twin), step, replays=[])
    make_graphed_callables(module, (sample,), pool=pool, on_fallback="error")
    both((module, twin), step)


@pytest.mark.no_replay
@pytest.mark.parametrize("kind", ["forward", "backward"])
def test_the_error_names_the_module_the_pass_and_the_line(kind):
    module = Flaky()
    module._fault = True, kind == "backward", synchronise
    line = synchronise.__code__.co_firstlineno + 1
    message = (
        rf"(?s)The {kind} capture of Flaky\[1\] failed at .*test_failure.py:{line}\..*item\(\)"
    )
    with pytest.raises(RuntimeError, match=message):
        make_graphed_callables((Block(), module), ((randn(),), (randn(grad=True),)))


def test_after_reset_the_module_is_eager_and_can_be_captured_again():
    graphed, twin = pair(on_fallback="error")
    graphed.reset(), graphed.reset()
    assert "forward" not in vars(graphed)
    both((graphed, twin), lambda model: step(model, randn(2, 8)), replays=[])
    for rows in (2, 3):  # The second capture replaces the first without a reset.
        make_graphed_callables(graphed, (randn(rows, 8),), on_fallback="error")
        both((graphed, twin), lambda model, rows=rows: step(model, randn(rows, 8)))
        assert graphed.stats.replays == 1


@pytest.mark.parametrize("how", ["reset", "drop"])
def test_graphs_are_freed(how):
    graphed, _ = pair(direct_param_grads=True)
    step(graphed)
    record = graphed.forward.replays[0].record
    graphs = [weakref.ref(record.forward.cuda_graph), weakref.ref(record.backward.graph.cuda_graph)]
    del record
    if how == "reset":
        gc.disable()
        graphed.reset()
    else:
        del graphed
        gc.collect()
    alive = [graph() for graph in graphs]
    gc.enable()
    assert alive == [None, None]
