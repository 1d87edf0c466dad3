"""Count the captures and launches of CUDA graphs, real or stand-in.

An eager call gives eager's result too, so only these counts show that a test reached a graph. They
know nothing of the runtime, and hold no graph or tensor.
"""

import collections
import contextlib

import torch

_counts = collections.Counter()


def install():
    # The base class, because the runtime launches without CUDAGraph's Python wrapper.
    graph, base = torch.cuda.CUDAGraph, torch.cuda.CUDAGraph.__base__
    capture_end, replay = graph.capture_end, base.replay

    def counted_capture_end(self):
        capture_end(self)
        _counts["capture"] += 1

    def counted_replay(self):
        replay(self)
        _counts["backward" if _is_in_a_backward() else "forward"] += 1

    graph.capture_end, base.replay = counted_capture_end, counted_replay


def _is_in_a_backward():
    # A checkpoint's recomputation is in the forward of an autograd function, without forward AD.
    return torch._C._current_graph_task_id() != -1 and torch._C._is_fwd_grad_enabled()


@contextlib.contextmanager
def counted():
    """Yield a Counter that, after the block, has its "capture", "forward" and "backward" counts.

    A delayed wgrad is launched outside any backward, and so counts as a forward.
    """
    before, counts = _counts.copy(), collections.Counter()
    yield counts
    counts.update(_counts - before)
