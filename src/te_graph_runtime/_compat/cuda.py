"""The seam to CUDA: streams, stream capture and recovery from a failed one."""

from __future__ import annotations

import contextlib
import functools
import warnings
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import torch

from . import torch_private

TYPE = "cuda"
available = torch.cuda.is_available
is_autocast_enabled: Callable[[], bool] = torch.is_autocast_enabled
raw_stream = torch_private.raw_stream
is_capturing = torch_private.stream_is_capturing if available() else bool

# torch's pinned-memory allocator keeps a pointer to a graph whose capture CUDA aborted.
_aborted: list[torch.cuda.CUDAGraph] = []


def autocast_dtype() -> torch.dtype | None:
    return torch.get_autocast_dtype(TYPE) if is_autocast_enabled() else None


def generator() -> torch.Generator:
    return torch.cuda.default_generators[torch.cuda.current_device()]


@contextlib.contextmanager
def generators_kept(others: Iterable[torch.Generator]) -> Iterator[None]:
    with contextlib.ExitStack() as stack:
        for each in (torch.cuda.default_generators[torch.cuda.current_device()], *others):
            stack.callback(each.set_state, each.get_state())
        yield


def pool_sizes() -> Counter[Any]:
    """Return the bytes that each memory pool has reserved, by handle."""
    sizes: Counter[Any] = Counter()
    for segment in torch.cuda.memory_snapshot() if torch.cuda.is_available() else ():
        sizes[tuple(segment["segment_pool_id"])] += segment["total_size"]
    return sizes


@functools.cache
def shared_stream(device: int) -> torch.cuda.Stream:
    """Return one stream for all captures, as each new stream costs a set of cuBLAS workspaces."""
    return torch.cuda.Stream(device)


@functools.cache
def _workspace_pool(device: int) -> Any:
    return torch.cuda.graph_pool_handle()


def reserve_blas_workspaces(stream: torch.cuda.Stream) -> None:
    """Give `stream` cuBLAS workspaces in memory that is never used for anything else.

    Graphs keep the workspaces' addresses, yet torch.compile's own CUDA graphs free them.
    """
    device = torch.cuda.current_device()
    with torch.cuda.stream(stream):
        matrix = torch.zeros(16, 16, device=TYPE, dtype=torch.float16)
        torch_private.begin_allocating_to_pool(device, _workspace_pool(device))
        try:
            torch.addmm(matrix[0], matrix @ matrix, matrix)  # Both cuBLAS and cuBLASLt.
        finally:
            torch_private.end_allocating_to_pool(device, _workspace_pool(device))


@contextlib.contextmanager
def capturing(
    graph: torch.cuda.CUDAGraph,
    pool: Any,
    stream: torch.cuda.Stream,
    error_mode: str,
    generators: Sequence[torch.Generator],
) -> Iterator[None]:
    """Capture into `graph`. Unlike ``torch.cuda.graph``, this neither synchronises nor empties
    the cache, and after a failure it leaves CUDA and the generators usable."""
    for state in generators:
        graph.register_generator_state(state)
    with torch.cuda.stream(stream):
        graph.capture_begin(pool=pool, capture_error_mode=error_mode)
        try:
            yield
        except BaseException:
            with contextlib.suppress(RuntimeError):
                _end(graph, pool, generators)
            raise
        _end(graph, pool, generators)


def _end(graph: torch.cuda.CUDAGraph, pool: Any, generators: Sequence[torch.Generator]) -> None:
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "The CUDA Graph is empty")
        try:
            graph.capture_end()
        except RuntimeError:
            _recover(graph, pool, generators)
            raise


def _recover(graph: torch.cuda.CUDAGraph, pool: Any, generators: Sequence[torch.Generator]) -> None:
    """Finish what ``capture_end`` skips when CUDA reports an error."""
    _aborted.append(graph)
    with contextlib.suppress(RuntimeError):  # Some torch releases do this part themselves.
        torch_private.end_allocating_to_pool(torch.cuda.current_device(), pool)
        torch_private.release_pool(torch.cuda.current_device(), pool)
    # Only a capture that ends well takes the generators out of capture mode.
    blank = torch.cuda.CUDAGraph()
    for state in generators:
        blank.register_generator_state(state)
    blank.capture_begin(capture_error_mode="relaxed")
    blank.capture_end()


def was_aborted(graph: torch.cuda.CUDAGraph) -> bool:
    return graph in _aborted
