"""The seam to CUDA: streams, generators, memory, timing, and stream capture with its failures."""

from __future__ import annotations

import contextlib
import functools
import math
import sys
import time
import warnings
import weakref
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch.torch_version import TorchVersion

from . import driver, torch_private

TYPE = "cuda"
available = torch.cuda.is_available
is_autocast_enabled: Callable[[], bool] = torch.is_autocast_enabled
raw_stream = torch_private.raw_stream
is_capturing = torch_private.stream_is_capturing if available() else bool

# torch's pinned-memory allocator keeps a pointer to a graph whose capture CUDA aborted.
_aborted: list[torch.cuda.CUDAGraph] = []
# Graphs that were freed or collected during a capture. They go when our next capture ends.
_undestroyed: list[torch.cuda.CUDAGraph] = []
_sparing: list[None] = []
_TORCH = TorchVersion(".".join(torch.__version__.split(".")[:2]))
#: Before, a capture makes the draws of every other thread raise.
CAPTURES_HOLD_THE_GENERATOR = _TORCH < "2.12"


def autocast_dtype() -> torch.dtype | None:
    return torch.get_autocast_dtype(TYPE) if is_autocast_enabled() else None


def present_device() -> torch.device:
    return torch.device(TYPE) if TYPE == "cpu" else torch.device(TYPE, torch.cuda.current_device())


def default_generator() -> torch.Generator:
    device = torch.cuda.current_device()  # This fills the list.
    return torch.cuda.default_generators[device]


#: The same, where its offset is needed.
generator = default_generator


def rng_state(tensors: Sequence[torch.Tensor]) -> torch.Generator | None:
    """Return the state that the default generator of these tensors' GPU points to now."""
    devices = [tensor.get_device() for tensor in tensors if tensor.is_cuda]
    return torch.cuda.default_generators[devices[0]].graphsafe_get_state() if devices else None


@contextlib.contextmanager
def drawing_from(state: torch.Generator) -> Iterator[None]:
    """Point the default generator at another state, as a tracker's fork does."""
    default = torch.cuda.default_generators[state.device.index]
    own = default.graphsafe_get_state()
    default.graphsafe_set_state(state)
    try:
        yield
    finally:
        default.graphsafe_set_state(own)


def allocator_backend() -> str:
    return torch.cuda.get_allocator_backend() if torch.cuda.is_available() else "native"


def can_rewire_graphs() -> bool:
    return torch.cuda.is_available() and driver.is_new_enough()


def node_counter() -> Callable[[], int]:
    """Return a function that counts the nodes of the graph that is being captured."""
    graph = driver.graph_being_captured(raw_stream(torch.cuda.current_device()))
    return functools.partial(driver.node_count, graph)


def is_host_scalar(tensor: torch.Tensor, group: dict[str, Any]) -> bool:
    """Say whether an optimizer keeps a setting or some state of this group on the host."""
    return tensor.is_cpu


def new_graph(keep_graph: bool, generators: int = 0) -> torch.cuda.CUDAGraph:
    """`generators` is the number of generator states that its capture will be given."""
    room = (generators + 8,) if _TORCH >= "2.16" else ()
    return _graph_type()(keep_graph, *room)  # type: ignore[no-any-return]


def destroy(graph: torch.cuda.CUDAGraph) -> None:
    if _sparing or is_capturing():
        _undestroyed.append(graph)
    else:
        _wait_for_draws(graph)
        graph.reset()


@contextlib.contextmanager
def sparing_graphs() -> Iterator[None]:
    """Destroy no graph of ours before the block ends. From torch 2.12 that frees the cuBLAS
    workspaces of its capture stream, and the next product would put new ones anywhere."""
    _sparing.append(None)
    try:
        yield
    finally:
        _sparing.pop()
        while _undestroyed and not (_sparing or is_capturing()):
            destroy(_undestroyed.pop())


def _wait_for_draws(graph: Any) -> None:
    """From torch 2.16, a graph frees its seeds regardless of launches that are not Python's."""
    if getattr(graph, "_get_rng_state_buffers", tuple)():
        torch.cuda.synchronize()


def reserve_pool(pool: Any) -> object:
    """Return an object that keeps the allocator from releasing a pool for as long as it lives.

    torch refuses this on the default stream.
    """
    device, reservation = torch.cuda.current_device(), _Reservation()
    torch_private.begin_allocating_to_pool(device, pool)
    torch_private.end_allocating_to_pool(device, pool)
    weakref.finalize(reservation, torch_private.release_pool, device, pool).atexit = False
    return reservation


class _Reservation:
    pass


@functools.cache
def _graph_type() -> type:
    class Graph(torch.cuda.CUDAGraph):
        """Outlives a capture in which it is collected, which its destructor would invalidate."""

        def __del__(self, finalizing: Callable[[], bool] = sys.is_finalizing) -> None:
            if not finalizing():
                if _sparing or is_capturing():
                    _undestroyed.append(self)
                    return
                _wait_for_draws(self)
            getattr(super(), "__del__", bool)()

    return Graph


def pool_size(pool: Any) -> int:
    """Return the bytes that a memory pool has reserved."""
    # Given a pool, torch's function frees the numbers in that pool's handle.
    segments = torch.cuda.memory_snapshot()
    return sum(each["total_size"] for each in segments if tuple(each["segment_pool_id"]) == pool)


def allocations() -> tuple[int, int, int]:
    """Return the bytes in use, and the bytes and the number of all allocations so far."""
    stats = torch.cuda.memory_stats_as_nested_dict()
    sizes = stats["allocated_bytes"]["all"]
    return sizes["current"], sizes["allocated"], stats["allocation"]["all"]["allocated"]


def frees() -> tuple[int, int]:
    """Return the number and the bytes of all blocks that were freed so far."""
    stats = torch.cuda.memory_stats_as_nested_dict()
    return stats["allocation"]["all"]["freed"], stats["allocated_bytes"]["all"]["freed"]


def allocated_bytes() -> int:
    return _bytes_now("allocated_bytes")


def _bytes_now(kind: str) -> int:
    """torch's own functions first flatten all statistics, which takes ten times as long."""
    stats = torch.cuda.memory_stats_as_nested_dict()
    return int(stats[kind]["all"]["current"]) if stats else 0


def free_bytes(enough: float = math.inf) -> int:
    """Return the memory that neither a tensor nor a pool uses, and that the process may have.
    It counts the allocator's cache, which takes time, only if there is not `enough` without."""
    free, total = torch.cuda.mem_get_info()
    allowed = int(torch.cuda.get_per_process_memory_fraction() * total)
    if (uncached := min(free, allowed - _bytes_now("reserved_bytes"))) >= enough:
        return uncached
    own = torch.cuda.current_device(), (0, 0)
    cached: int = sum(
        segment["total_size"] - segment["allocated_size"]
        for segment in torch.cuda.memory_snapshot()
        if (segment["device"], tuple(segment["segment_pool_id"])) == own
    )
    return uncached + cached


def release_cached_memory() -> None:
    """Give the driver what the allocator has cached, if that is worth a wait for the GPU."""
    if _bytes_now("reserved_bytes") - allocated_bytes() > 64 << 20:
        torch.cuda.empty_cache()


class Stopwatch(contextlib.AbstractContextManager["Stopwatch"]):
    """Times a block on an idle GPU: `seconds` in all, and `host_seconds` until it has returned."""

    seconds = host_seconds = 0.0

    def __enter__(self) -> Stopwatch:
        torch.cuda.current_stream().synchronize()
        self._start = time.perf_counter()
        return self

    def __exit__(self, *error: object) -> None:
        self.host_seconds = time.perf_counter() - self._start
        torch.cuda.current_stream().synchronize()
        self.seconds = time.perf_counter() - self._start


def timestamp(device: int) -> torch.cuda.Event:
    """Mark the time at which the current stream has done all that is on it now."""
    event = torch.cuda.Event(enable_timing=True)
    event.record(torch.cuda.current_stream(device))
    return event


def seconds_between(start: torch.cuda.Event, end: torch.cuda.Event) -> float:
    start.synchronize()
    end.synchronize()
    return float(start.elapsed_time(end)) / 1e3


@functools.cache
def shared_stream(device: int) -> torch.cuda.Stream:
    """Return one stream for all captures, as each new stream costs a set of cuBLAS workspaces.

    It is not from ``torch.cuda.Stream()``, which hands the same 32 streams to everyone in turn.
    """
    with torch.cuda.device(device):
        torch.cuda.current_stream().synchronize()  # This gives the thread the device's context.
        return torch.cuda.ExternalStream(driver.new_stream(), device)


@functools.cache
def _workspace_pool(device: int) -> Any:
    return torch.cuda.graph_pool_handle()


def reserve_blas_workspaces(stream: torch.cuda.Stream) -> None:
    """Give `stream` cuBLAS workspaces in memory that is never used for anything else.

    Graphs keep the workspaces' addresses, yet torch.compile's own CUDA graphs free them. From
    torch 2.12 so does the end of any graph of the stream, which here drops those that it has.
    """
    device = torch.cuda.current_device()
    torch.cuda.synchronize()  # To begin a capture, torch resets the seed that all graphs read.
    with torch.cuda.stream(stream):
        _capture_nothing(()).reset()
        matrix = torch.zeros(16, 16, device=TYPE, dtype=torch.float16)
        leaf = matrix.new_zeros((), requires_grad=True)

        def multiply(*_: Any) -> None:
            torch.addmm(matrix[0], matrix @ matrix, matrix)  # Both cuBLAS and cuBLASLt.

        torch_private.begin_allocating_to_pool(device, _workspace_pool(device))
        try:
            multiply()
            if torch.autograd.is_multithreading_enabled():  # Autograd's thread has its own.
                with torch_private.uncounted_hooks(), leaf.register_hook(multiply):
                    torch.autograd.backward(leaf, matrix[0, 0])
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
    _register(graph, generators)
    with torch.cuda.stream(stream):
        graph.capture_begin(pool=pool, capture_error_mode=error_mode)
        try:
            yield
        except BaseException:
            with contextlib.suppress(RuntimeError):
                _end(graph, pool, generators)
            raise
        _end(graph, pool, generators)


def _register(graph: torch.cuda.CUDAGraph, generators: Sequence[torch.Generator]) -> None:
    for state in generators if _TORCH < "2.14" else ():  # Later ones find them by themselves.
        graph.register_generator_state(state)


def _end(graph: torch.cuda.CUDAGraph, pool: Any, generators: Sequence[torch.Generator]) -> None:
    try:
        _end_quietly(graph)
    except RuntimeError:
        _recover(graph, pool, generators)
        raise


def _end_quietly(graph: torch.cuda.CUDAGraph) -> None:
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "The CUDA Graph is empty")
        graph.capture_end()


def _capture_nothing(generators: Sequence[torch.Generator]) -> torch.cuda.CUDAGraph:
    _register(blank := torch.cuda.CUDAGraph(), generators)
    blank.capture_begin(capture_error_mode="relaxed")
    _end_quietly(blank)
    return blank


def _recover(graph: torch.cuda.CUDAGraph, pool: Any, generators: Sequence[torch.Generator]) -> None:
    """Finish what ``capture_end`` skips when CUDA reports an error."""
    _aborted.append(graph)
    if _TORCH >= "2.14":
        graph.reset()  # This releases its pool.
        return
    with contextlib.suppress(RuntimeError):  # torch 2.13 has done this part itself.
        torch_private.end_allocating_to_pool(torch.cuda.current_device(), pool)
    torch_private.release_pool(torch.cuda.current_device(), pool)
    if CAPTURES_HOLD_THE_GENERATOR:  # Only a capture that ends well lets go of it.
        _capture_nothing(generators)


def was_aborted(graph: torch.cuda.CUDAGraph) -> bool:
    return graph in _aborted
