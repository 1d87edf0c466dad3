"""Count the captures and launches of CUDA graphs, real or stand-in.

An eager call gives eager's result too, so only these counts show that a test reached a graph. They
do not come from the runtime, and hold no graph or tensor.
"""

import collections
import contextlib
import sys

import torch

_counts = collections.Counter()


class Stopwatch(contextlib.AbstractContextManager):
    """By this clock, all eager code is bound by launches. A real one would find that replays are
    slow on the stand-in, and that a GPU which many tests share is busy."""

    def __enter__(self):
        self._start = _counts.total()
        return self

    def __exit__(self, *error):
        self.seconds = self.host_seconds = 1e-3 if _counts.total() == self._start else 1e-4


class BusyGpu(contextlib.AbstractContextManager):
    """By this one, the GPU bounds everything."""

    seconds, host_seconds = 1.0, 1e-3

    def __exit__(self, *error):
        pass


def no_time(start, end):
    """By this, no step is worth a capture with branches."""
    return 0.0


def trying_branches(patch):
    """Have each graph soon captured again with branches, and then once more without. Return a list
    that tells for each capture whether it was to get them."""
    from te_graph_runtime._branches import brancher
    from te_graph_runtime._compat import cuda
    from te_graph_runtime._dispatch import branch_choices

    captures, own, has_a_gpu = [], brancher.Brancher.__init__, torch.cuda.is_available()

    def begin(made, graph, branching, is_compiled):
        captures.append(branching.is_on)
        own(made, graph, branching if has_a_gpu else branching.none(), is_compiled)

    patch.setattr(brancher.Brancher, "__init__", begin)
    patch.setattr(brancher, "AUTO_LAUNCH", 1)
    patch.setattr(cuda, "can_rewire_graphs", lambda: True)
    patch.setattr(cuda, "timestamp", lambda _: 0)
    patch.setattr(cuda, "seconds_between", lambda *_: 1.0)
    patch.setattr(branch_choices, "_usual", max)
    for name in ("SOON", "RIPE", "LAPS"):
        patch.setattr(branch_choices, name, 1)
    return captures


def install():
    from te_graph_runtime._compat import cuda
    from te_graph_runtime._tracing import known_code

    known_code.ROLES[__name__] = known_code.Role.KNOWN
    Stopwatch.real, cuda.Stopwatch = cuda.Stopwatch, Stopwatch
    no_time.real, cuda.seconds_between = cuda.seconds_between, no_time
    # The base class, because the runtime launches without CUDAGraph's Python wrapper.
    graph, base = torch.cuda.CUDAGraph, torch.cuda.CUDAGraph.__base__
    capture_end, replay = graph.capture_end, base.replay

    def counted_capture_end(self):
        capture_end(self)
        _counts["capture"] += sys._getframe(2).f_code is not cuda._capture_nothing.__code__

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


def unseen(function):
    """Return a function whose Python no trace sees, as a test's own probe or a hole in a guard."""
    from te_graph_runtime._compat import trace_events

    def call(*args, **kwargs):
        with trace_events.sent_to(None):
            return function(*args, **kwargs)

    return call
