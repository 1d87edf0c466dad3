"""A stand-in for CUDA graphs on the CPU, so that the runtime's tests guard something without a GPU.

It records operators and replays them into the same storage, which gives it the property behind
most bugs: static buffers. It has no allocator. In its place, a replay poisons all memory that a
real pool might have used twice: whatever later graphs of its pool allocated, and at each
allocation, whatever the pool's captures had freed by then.
"""

import contextlib
import functools
import itertools
import sys
import weakref

import torch
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes
from torch.utils._pytree import tree_leaves, tree_map

_get_rng_state, _set_rng_state = torch.get_rng_state, torch.set_rng_state
_resize = torch.UntypedStorage.resize_
_capturing = []
_pools = {}
_reservations = weakref.WeakValueDictionary()
_numbers = itertools.count(1)


class _Reservation:
    """Keeps the memory of a pool's graphs, as the allocator does."""

    def __init__(self):
        self.memory, self.in_use = [], []

    def newly_freed(self):
        """Return the storages that have lost their last tensor since the last call."""
        freed = [s for s in self.in_use if torch._C._storage_Use_Count(s._cdata) == 1]
        self.in_use = [s for s in self.in_use if s not in freed]
        return freed


def _alias(value):
    # Like a graph, know only the address: follow no `p.data = ...`, and count as no user.
    if not isinstance(value, torch.Tensor):
        return value
    owner = value.untyped_storage()
    storage = torch._C._construct_storage_from_data_pointer(
        owner.data_ptr(), value.device, owner.nbytes()
    )
    storage.owner, empty = owner, torch.empty(0, dtype=value.dtype)
    alias = empty.set_(storage, value.storage_offset(), value.shape, value.stride())
    torch._C._set_conj(alias, value.is_conj())
    return alias


def _storages(values):
    tensors = (leaf for leaf in tree_leaves(values) if isinstance(leaf, torch.Tensor))
    return {t.untyped_storage().data_ptr(): t.untyped_storage() for t in tensors}


def _finished(func, *args, **kwargs):
    """Run an operator to its end. A collective over gloo would go on in another thread."""
    result = func(*args, **kwargs)
    for leaf in tree_leaves(result) if "c10d" in func.namespace else ():
        if isinstance(leaf, torch.ScriptObject):
            torch.distributed.Work.unbox(leaf).wait()
        elif func.namespace == "_c10d_functional":
            torch.ops._c10d_functional.wait_tensor(leaf)
    return result


def _pretended(func, args, kwargs):
    """Return what a collective would, with no word to the other ranks: a capture launches none."""
    name, named = (
        func.name(),
        dict(zip((a.name for a in func._schema.arguments), args, strict=False)),
    )
    if not name.startswith("c10d::"):
        if "wait_tensor" in name or name.endswith("_"):
            return args[0]
        meta = tree_map(lambda t: t.to("meta") if isinstance(t, torch.Tensor) else t, args)
        return tree_map(lambda t: torch.zeros_like(t, device="cpu"), func(*meta, **kwargs))
    (future := torch.futures.Future()).set_result(tree_leaves(next(iter(named.values()))))
    work = torch._C._distributed_c10d._create_work_from_future(future).boxed()
    return (args[0], work) if len(func._schema.returns) > 1 else work


def _resized(storage, size):
    """FSDP frees and allocates a parameter by resizing its storage. The pool keeps that memory."""
    from te_graph_runtime._compat import storages

    with _disable_current_modes():
        if _capturing and not size:
            storages.swap_memory(storage, keeper := torch.UntypedStorage(storage.nbytes()))
            _capturing[-1].allocated[keeper.data_ptr()] = keeper
            _capturing[-1].operations.append(functools.partial(keeper.fill_, 0xFF))
        _resize(storage, size)
        if _capturing and size:
            _capturing[-1].allocated[storage.data_ptr()] = storage
    return storage


def _waits(func, args):
    """Say whether an operator needs a value on the host, to return it or to size its result."""
    if func is torch.ops.aten.index.Tensor:
        return any(index is not None and index.dtype is torch.bool for index in args[1])
    is_sized_by_data = func.overloadpacket.__name__ in ("nonzero", "masked_select", "_unique2")
    return is_sized_by_data or func is torch.ops.aten._local_scalar_dense.default


class _Recorder(TorchDispatchMode):
    def __init__(self, reservation):
        super().__init__()
        self.operations, self.allocated, self.originals, self.calls = [], {}, {}, {}
        self._reservation = reservation

    @classmethod
    def ignore_compile_internals(cls):
        return True

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        if torch._C._get_dispatch_mode(torch._C._TorchDispatchModeKey.FAKE):
            return func(*args, **kwargs)
        if any(kind.__torch_dispatch__ is not torch.Tensor.__torch_dispatch__ for kind in types):
            return NotImplemented  # A DTensor, say: its own operators come here next.
        if _waits(func, args):
            raise RuntimeError("operation not permitted when stream is capturing")
        if func is torch.ops.aten.to.dtype and args[0].dtype != args[1]:  # Then it is no view.
            func, args, kwargs = torch.ops.aten._to_copy.default, args[:1], {"dtype": args[1]}
        if func.is_view or torch.Tag.inplace_view in func.tags or "_wrap_tensor" in func.name():
            return func(*args, **kwargs)
        inputs = _storages((args, kwargs))
        for address, storage in inputs.items():  # Any of them: BatchNorm's schema hides its writes.
            if address not in self.allocated and address not in self.originals:
                self.originals[address] = storage, storage.clone()
        call = list(tree_map(_alias, (args, kwargs)))
        self.calls[len(self.operations)] = call
        is_collective = "c10d" in func.namespace
        result = _pretended(func, args, kwargs) if is_collective else func(*args, **kwargs)
        if allocated := {a: s for a, s in _storages(result).items() if a and a not in inputs}:
            for storage in self._reservation.newly_freed():
                self.operations.append(functools.partial(storage.fill_, 0xFF))
            self._reservation.in_use += allocated.values()
            self.allocated |= allocated
        targets = [_alias(leaf) for leaf in tree_leaves(result)]

        def repeat():
            for target, value in zip(
                targets, tree_leaves(_finished(func, *call[0], **call[1])), strict=True
            ):
                if isinstance(target, torch.Tensor) and target.data_ptr() != value.data_ptr():
                    target.copy_(value)

        self.operations.append(repeat)
        return result


class _Replayable:
    def replay(self):
        with torch.no_grad(), torch.autocast("cpu", enabled=False), _disable_current_modes():
            for reference in self._pool[self._pool.index(weakref.ref(self)) + 1 :]:
                for storage in later.allocated.values() if (later := reference()) else ():
                    storage.fill_(0xFF)
            for operation in self.operations:
                operation()


class Graph(_Replayable):
    def __init__(self, keep_graph=False, num_rng_states=8):
        self.keep_graph, self.allocated = keep_graph, {}

    def register_generator_state(self, state):
        pass

    def instantiate(self):
        pass

    def capture_begin(self, pool=None, capture_error_mode="global"):
        self._pool = _pools.setdefault(pool, []) if pool else []
        self._reservation = _reservations.get(pool) or _Reservation()
        self._pool.append(weakref.ref(self))
        self._rng, self._recorder = _get_rng_state(), _Recorder(self._reservation)
        _capturing.append(self._recorder.__enter__())

    def capture_end(self):
        recorder = _capturing.pop()
        recorder.__exit__(None, None, None)
        for storage, original in recorder.originals.values():  # A real capture executes nothing.
            storage.copy_(original)
        _set_rng_state(self._rng)
        self.operations, self.allocated = recorder.operations, recorder.allocated
        self.calls = recorder.calls
        self._reservation.memory.append(self.allocated)
        del self._recorder, self._reservation

    def reset(self):
        self.operations, self.allocated, self.calls = None, {}, {}


class KernelScalars:
    """Finds the placeholders among the arguments of the recorded operators."""

    def __init__(self, graph, positions, placeholders):
        self._calls = [(c, tuple(c)) for at, c in graph.calls.items() if at in positions]
        found = {_number(leaf) for _, first in self._calls for leaf in tree_leaves(first)}
        self.missing, self._values = set(placeholders) - found, {}

    def write(self, values):
        def filled(leaf):
            value = self._values.get(_number(leaf))
            if value is None or not isinstance(leaf, torch.Tensor):
                return leaf if value is None else value
            return torch.full_like(leaf, value)

        self._values |= values
        for call, first in self._calls:
            call[:] = tree_map(filled, first)


def _number(leaf):
    is_scalar = isinstance(leaf, torch.Tensor) and leaf.numel() == 1 and leaf.dtype is torch.float64
    return leaf.item() if is_scalar else leaf if type(leaf) is float else None


def _is_host_scalar(tensor, group):
    return not (tensor.dim() or group.get("capturable") or group.get("fused"))


class Stream:
    def __init__(self, device=None):
        self.cuda_stream = next(_numbers)

    def wait_stream(self, stream):
        pass

    wait_event = wait_stream

    def synchronize(self):
        pass


def _pool_size(pool):
    """Return the most that two graphs of a pool in a row allocated."""
    graphs = getattr(_reservations.get(pool), "memory", ())
    each = [0, *(sum(s.nbytes() for s in graph.values()) for graph in graphs)]
    return max(map(sum, itertools.pairwise(each)), default=0)


class _Generator:
    """The CPU generator has no offset. Rewinding it is recorded like an operator instead."""

    def get_offset(self):
        return 0


_streams = [Stream()]
_streams[0].cuda_stream = 0


@contextlib.contextmanager
def _on_stream(stream):
    _streams.append(stream)
    try:
        yield
    finally:
        _streams.pop()


@contextlib.contextmanager
def _graph(graph, pool=None, **_):
    with _on_stream(Stream()):
        graph.capture_begin(pool)
        try:
            yield
        finally:
            graph.capture_end()


def _recorded_get_rng_state():
    state = _get_rng_state()
    if _capturing:
        _capturing[-1].operations.append(lambda: state.copy_(_get_rng_state()))
    return state


def _recorded_set_rng_state(state):
    _set_rng_state(state)
    if _capturing:
        _capturing[-1].operations.append(lambda: _set_rng_state(state))


def install():
    from te_graph_runtime._compat import cuda, distributed, kernel_scalars
    from te_graph_runtime._tracing import known_code

    known_code.ROLES[__name__] = known_code.Role.KNOWN
    for name, module in sys.modules.items():
        if name.startswith("torch.optim.") and hasattr(module, "_get_capturable_supported_devices"):
            module._get_capturable_supported_devices = lambda **_: ["cpu"]

    def pool_handle():
        return 0, next(_numbers)

    torch.get_rng_state, torch.set_rng_state = _recorded_get_rng_state, _recorded_set_rng_state
    torch._C._graph_pool_handle, torch.UntypedStorage.resize_ = pool_handle, _resized
    distributed.CAPTURABLE_BACKENDS.add("ProcessGroupGloo")
    for backend in (torch.cuda, torch.xpu):  # Each would format the whole stack for every seed.
        backend.manual_seed_all = lambda seed: None
    vars(torch.cuda).update(
        CUDAGraph=Graph,
        Stream=Stream,
        current_device=lambda: 0,
        current_stream=lambda device=None: _streams[-1],
        default_generators=[torch.default_generator],
        device=contextlib.nullcontext,
        empty_cache=lambda: None,
        graph=_graph,
        graph_pool_handle=pool_handle,
        stream=_on_stream,
        synchronize=lambda device=None: None,
    )
    vars(kernel_scalars).update(KernelScalars=KernelScalars, are_supported=lambda: True)
    vars(cuda).update(
        TYPE="cpu",
        allocated_bytes=int,
        available=lambda: True,
        node_counter=lambda: _capturing[-1].operations.__len__,
        is_host_scalar=_is_host_scalar,
        free_bytes=lambda enough=0: 1 << 34,
        generator=_Generator,
        is_autocast_enabled=lambda: torch.is_autocast_enabled("cpu"),
        is_capturing=lambda: bool(_capturing),
        pool_size=_pool_size,
        allocations=lambda: (0, 0, 0),
        raw_stream=lambda device: _streams[-1].cuda_stream,
        reserve_blas_workspaces=lambda stream: None,
        shared_stream=functools.cache(Stream),
        reserve_pool=lambda pool: _reservations.setdefault(pool, _Reservation()),
    )
