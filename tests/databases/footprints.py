"""Launch one call alone, and compare all of the allocator's memory before and after."""

import contextlib

import torch

from te_graph_runtime._branches.operator_log import OperatorLog
from te_graph_runtime._branches.topology import Topology
from te_graph_runtime._compat import allocator, cuda, driver
from tests.support import DEVICE

MOST_BYTES = 1 << 30


class Memory:
    """Two copies of every segment of the allocator."""

    def __init__(self):
        self._copies = torch.empty(2, MOST_BYTES, dtype=torch.uint8, device=DEVICE)

    def count_changes(self, launch, writes):
        """Count the bytes that `launch` changes outside these spans."""
        segments = ((s["address"], s["total_size"]) for s in torch.cuda.memory_snapshot())
        spans = [(a, a + size) for a, size in segments if a != self._copies.data_ptr()]
        workspaces = {-start for start, _ in writes}  # These count as whole allocations.
        spans = [span for span in spans if driver.allocation_at(span[0]) not in workspaces]
        live, sizes = [allocator.tensor_at(*span) for span in spans], [b - a for a, b in spans]
        before, after = self._copies[:, : sum(sizes)]
        torch._foreach_copy_(before.split(sizes), live)
        launch()
        torch._foreach_copy_(after.split(sizes), live)
        for (first, last), part in zip(spans, after.bitwise_xor_(before).split(sizes), strict=True):
            for start, end in (each for each in writes if first <= each[0] < last):
                part[start - first : end - first] = 0
        return int(after.count_nonzero()) if after.view(torch.int64).any() else 0


class Footprints:
    def __init__(self):
        self._memory, self._stream = Memory(), cuda.shared_stream(0)
        cuda.reserve_blas_workspaces(self._stream)

    def check(self, call):
        """`call` gets the log. Say whether it was one that branches would reorder."""
        graph, allocations = cuda.new_graph(True), allocator.AllocationLog()
        capture = cuda.capturing(graph, torch.cuda.graph_pool_handle(), self._stream, "relaxed", ())
        try:
            with allocations.recording(graph), capture, OperatorLog(allocations.mark, 0) as log:
                call(log)
        except RuntimeError:  # It needs a value on the host, so no graph ever holds it.
            return False
        if not (log.operators and all(each.is_understood and each.nodes for each in log.operators)):
            return False
        topology = Topology(graph.raw_cuda_graph(), log.operators, allocations)
        writes = [span for each in log.operators for span in topology.access(each).writes]
        # A replay would also write the generator's seed.
        executable = driver.Executable(graph.raw_cuda_graph(), topology.edges)
        with contextlib.closing(executable):
            count = self._memory.count_changes(lambda: executable.launch(0), writes)
        assert not count, f"{count} bytes"
        return True

    def tidy(self):
        if torch.cuda.memory_reserved() > 2.25 * MOST_BYTES:
            torch.cuda.empty_cache()
