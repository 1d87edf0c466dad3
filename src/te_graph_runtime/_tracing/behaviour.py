"""What a forward's Python does, whatever the shapes of its arguments."""

from __future__ import annotations

import copy
import functools
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from .._compat import megatron, modes, private_code, switches, te, torch_private
from .._core import memory, patching, trees
from ..errors import Cause, Mismatch
from . import known_code, ledger, reads
from .accesses import Accesses
from .guard import Guard
from .ledger import WHOLE, Change, Place, Store
from .python_trace import PythonTrace
from .reads import Read, Reads, Source

OTHER_PATH = Mismatch(Cause.SHAPE, "it takes another path with these shapes")
_NOT_SETTINGS = {*torch_private.MODULE_BOOKKEEPING, *private_code.DDP_BOOKKEEPING, "forward"}


class Behaviour:
    """What one traced call has read and written, and so what every call does while those reads
    hold. All graphs of a forward that take this path share it, and its guard."""

    def __init__(self, trace: PythonTrace, loads_state: bool = False) -> None:
        """If a replay `loads_state`, the call may read the tensors that the last one has stored."""
        accesses, calls = trace.accesses, trace.calls
        changes = list(trace.ledger.changes())
        self.reads, self.state = _without_state(trace.reads, changes if loads_state else [])
        #: Where it writes. Of the values, only the numbers that it adds are kept.
        self.changes = [_without_values(change) for change in changes]
        self.path, self.skipped, self.compiled = trace.path, trace.skipped, trace.compiled
        self.called, self.library = trace.called, accesses.library_objects
        self.has_set_up, self.uses_grads = trace.has_set_up or trace.has_missed, accesses.uses_grads
        #: What it wants to know of its arguments, beyond their shapes and dtypes.
        self.asks_grad_mode, self.asks_layout = accesses.asks_grad_mode, accesses.asks_layout
        self.asks_identity, self.has_checkpoints = trace.asks_identity, trace.has_checkpoints
        self.tensor_attributes = frozenset(accesses.tensor_attributes)
        self.asks_switches = calls.asks_switches
        #: Whether it may launch a kernel that a capture does not see.
        self.may_escape = bool(
            calls.extensions
            or calls.has_taken_an_address
            or calls.uses_streams
            or calls.has_tallied
        )
        #: The reads that the call itself has outdated.
        self.outdated = [read for read, _ in reads.differences(self.reads, {}, reads.is_same)]
        #: Why no replay can stand in for it: all the reasons, and the first.
        self.obstacles = [
            *trace.obstacles.values(),
            *self._of_writes(changes, accesses, loads_state),
        ]
        self.obstacle = next(iter(self.obstacles), None)

    @property
    def objects(self) -> Iterator[Any]:
        return (source.value for source in self.reads.sources.values())

    @property
    def is_free_of_shapes(self) -> bool:
        """Whether other shapes need no eager call, in which torch would compile or time kernels."""
        return not (self.compiled or torch.backends.cudnn.benchmark)

    @functools.cached_property
    def modules(self) -> dict[nn.Module, str]:
        """The modules that it has used, with their names."""
        sources = (s for s in self.reads.sources.values() if isinstance(s.value, nn.Module))
        found = {source.value: source.name for source in sources}
        for source in self.library.values():
            if isinstance(source.value, nn.Module):
                inner = source.value.named_modules(prefix=source.name)
                found = {module: name for name, module in inner} | found
        return found

    def takes_the_path_of(self, other: Behaviour) -> bool:
        """Say whether a trace that began with the other's reads has found nothing new."""
        for key, (_, offsets) in self.path.items():
            known = other.path[key][1] if key in other.path else None
            if known is None or not (offsets <= known if key in self.skipped else offsets == known):
                return False
        ours, theirs = ([change[:2] for change in each.changes] for each in (self, other))
        is_known = len(self.reads.all) == len(other.reads.all)
        return self.obstacle is None and is_known and ours == theirs

    def extend(self, later: Behaviour) -> None:
        """Take on what a trace has found that began with these reads, as that of a backward."""
        targets = {read.target for read in later.reads} | {*self.reads.sources.values()}
        sources = later.reads.sources.values()
        self.reads = Reads(later.reads, (s for s in sources if s in targets or s.is_fixed))
        self.reads.functions, self.reads.followed = later.reads.functions, later.reads.followed
        for name in ("called", "library", "tensor_attributes", "asks_switches", "may_escape"):
            setattr(self, name, getattr(self, name) | getattr(later, name))
        vars(self).pop("modules", None)

    def rebound(
        self, may_differ: Callable[[Any, Any], bool]
    ) -> tuple[Behaviour, dict[int, Any]] | None:
        """Return it with what its reads give now, and by their ids what has replaced each object.
        `may_differ` is asked about each old and new value."""
        if (twins := self.reads.rebound(may_differ)) is None:
            return None
        twin = copy.copy(self)
        vars(twin).pop("modules", None)
        twin.reads = self.reads.over(twins)
        twin.called = {k: twins.get(each, each) for k, each in self.called.items()}
        twin.library = {k: twins.get(each, each) for k, each in self.library.items()}
        twin.changes = [
            c._replace(place=Place(twins.get(c.place.table, c.place.table), c.place.key))
            for c in self.changes
        ]
        return twin, {id(old.value): new.value for old, new in twins.items()}

    def state_read(self) -> list[Read]:
        """Return its reads of places at which some other forward keeps state."""
        return [
            r for r in self.reads if r.fetch is reads.item and ledger.is_state(r.owner.value, r.key)
        ]

    def guard(
        self,
        settings: switches.Switches,
        *,
        root: nn.Module | None = None,
        ignored: Collection[Read] = (),
        used: Collection[torch.UntypedStorage] | None = None,
        moving: Collection[int] = (),
        is_managed: bool = False,
    ) -> Guard:
        """Return a guard of the reads, and of what known code may have read unseen. The `root` is
        the module whose own hooks and mode are not its business. `used` is the lasting memory that
        operators were seen to get, if any were watched."""
        own = self.reads.sources.get(id(vars(root))) if root is not None else None
        mode = [r for r in self.reads if r.owner is own and r.key in ("training", "forward")]
        known, kept = self.reads.without([*ignored, *mode]).copy(), list[Any]()
        for source in self.library.values():
            _read_library_object(known, source, root, used, is_managed, kept)
        counters = {change.place for change in self.changes if change.how is Store.ADD}
        if counters and self.library:  # Its own code, which was traced, has only added to them.
            places = (r for r in known if r.is_of_a_place)
            known = known.without([r for r in places if Place(r.owner, r.key) in counters])
        called = [(f"`{s.name}`", s.value) for s in self.called.values() if s.value is not root]
        tensors = [] if root is not None else [t for t in self.objects if isinstance(t, Tensor)]
        hooks = functools.partial(_hook_tables, [] if is_managed else called, tensors)
        guard = Guard(known, switches.ALL if self.asks_switches else settings, hooks, moving)
        guard.kept += kept
        return guard

    def kept(self, value: Any) -> Any:
        """Mark the lasting objects in a value, so that a replay uses those and not copies."""

        return kept_among(self.reads, value)

    def _of_writes(
        self, changes: Iterable[Change], accesses: Accesses, loads_state: bool
    ) -> Iterator[Mismatch]:
        def at(place: Place, otherwise: tuple[str, int] | None = None) -> str:
            site = accesses.sites.get(place, otherwise)
            return " at {}:{}".format(*site) if site else ""

        for read in self.outdated:
            site = at(Place(read.owner, read.key if read.is_of_a_place else WHOLE), read.site)
            yield Mismatch(Cause.SIDE_EFFECT, f"it changes `{read.name}`{site}, and reads that too")
        for place in accesses.restless:
            yield Mismatch(
                Cause.SIDE_EFFECT, f"it changes `{place.name}`{at(place)}, and reads that too"
            )
        containers: set[int] = set()
        for place, how, value, _ in changes:
            name = f"`{place.name}`{at(place)}"
            if how is Store.DATA and not loads_state:
                yield Mismatch(Cause.SIDE_EFFECT, f"it sets the memory of {name}")
            if words := lost_by_a_copy(kept := self.kept(value)):
                yield Mismatch(Cause.SIDE_EFFECT, f"it leaves {words} in {name}")
            if how is Store.ASSIGN and isinstance(kept, (dict, list, set)):
                if id(value) in containers:
                    words = f"it leaves one new container in `{place.name}` and elsewhere"
                    yield Mismatch(Cause.SIDE_EFFECT, words)
                containers.add(id(value))
            for each in trees.opaque_objects(kept):
                if type(each) is not trees.Kept:
                    words = f"it leaves a new {type(each).__name__} in {name}"
                    yield Mismatch(Cause.SIDE_EFFECT, words)


def kept_among(known: Reads, value: Any) -> Any:
    def marked(part: Any) -> Any:
        if (source := known.sources.get(id(part))) is not None and source.value is part:
            source.is_fixed = True
        elif part is not patching.MISSING:
            return NotImplemented
        return trees.Kept(part)

    return trees.replaced(value, marked)


def lost_by_a_copy(value: Any) -> str | None:
    """Name what the new tensors in a value have beyond their numbers, which no replay rebuilds."""
    for tensor in (each for each in trees.all_tensors(value) if type(each) is Tensor):
        if tensor.retains_grad:
            return "a tensor that retains its gradient"
        for name in (name for name in vars(tensor) if not name.startswith("_")):
            return f"a tensor with the attribute `{name}`"
    return None


def are_alike(was: Any, now: Any) -> bool:
    """Say whether these are tensors that differ only in where they lie."""
    if not (isinstance(was, Tensor) and type(now) is type(was)):
        return False
    return (trees.describe(was), was.requires_grad) == (trees.describe(now), now.requires_grad)


def _without_state(known: Reads, changes: Collection[Change]) -> tuple[Reads, dict[Place, bool]]:
    """Return the reads other than those of the places that get new tensors, and for each of those
    places whether it was read."""
    state: dict[Place, bool] = {}
    while found := [
        change.place
        for change in changes
        if change.place not in state
        and any(id(tensor) not in known.sources for tensor in trees.all_tensors(change.value))
    ]:
        read = {place: known.of_place(place.table, place.key) for place in found}
        state |= {place: bool(each) for place, each in read.items()}
        known = known.without([each for some in read.values() for each in some])
    return known, state


def _without_values(change: Change) -> Change:
    if change.how is Store.APPEND:
        return change._replace(value=[None] * len(change.value), previous=None)
    return change._replace(value=change.value if change.how is Store.ADD else None, previous=None)


def _read_library_object(
    known: Reads,
    source: Source,
    root: nn.Module | None,
    used: Collection[torch.UntypedStorage] | None,
    is_managed: bool,
    kept: list[Any],
) -> None:
    """Read the settings and the tensors of an object whose code was not traced."""
    owner = source.value
    if not hasattr(owner, "__dict__"):
        return
    table, is_module = known.attributes_of(source), isinstance(owner, nn.Module)
    is_te = isinstance(owner, te.MODULE_TYPES)
    keeps_books = is_te or is_managed  # Then its flags and counters change as it runs.

    def counts(name: str, value: Any) -> bool:
        if name in _NOT_SETTINGS or ledger.is_state(table.value, name):
            return False
        if isinstance(value, Tensor):
            return not is_te and (
                used is None or any(s in used for s in memory.storages_of([value]))
            )
        if name == "training":
            return owner is not root
        if keeps_books:
            return type(value) is float or name in getattr(type(owner), "__constants__", ())
        return reads.is_value(value) and not name.startswith("_")

    for name in [name for name, value in table.value.items() if counts(name, value)]:
        known.read(table, reads.item, name)
    if not is_module:
        return
    if isinstance(owner, torch.jit.ScriptModule):
        for name, tensor in (*owner.named_parameters(), *owner.named_buffers()):
            known.root(tensor, source.name_of(name))
        for name, child in owner.named_modules():
            known.probe(known.root(child, source.name_of(name)), _is_training, "training")
        return
    for name in torch_private.REGISTRIES:
        registry = known.read(table, reads.item, name)
        for key in [key for key in registry.value if not ledger.is_state(registry.value, key)]:
            target = known.read(registry, reads.item, key)
            if isinstance(target.value, nn.Parameter):
                _read_attached(known, target, used)
            elif isinstance(target.value, nn.Module) and (keeps_books or _is_known(target.value)):
                _read_library_object(known, target, root, used, is_managed, kept)
    if is_te:
        _read_quantization(known, source, kept)


def _is_training(module: nn.Module, _: str) -> bool:
    return module.training


def _is_known(module: nn.Module) -> bool:
    return known_code.is_known(type(module).__module__)


def _read_attached(known: Reads, parameter: Source, used: Collection[Any] | None) -> None:
    """Read the tensors that hang on a parameter. Fused kernels write to ``main_grad``."""
    for name, value in vars(parameter.value).items():
        if isinstance(value, Tensor):
            is_used = used is not None and any(s in used for s in memory.storages_of([value]))
            if name == megatron.MAIN_GRAD or (is_used and memory.is_plain(parameter.value)):
                known.read(known.attributes_of(parameter), reads.item, name)


def _read_quantization(known: Reads, module: Source, kept: list[Any]) -> None:
    """Read its scales and cached weights, and add to `kept` the memory that must stay."""
    cache = te.weight_cache(module.value)
    for table, key in (*te.scaling_tables(module.value), *((cache, key) for key in cache)):
        source = known.root(table, module.name, Cause.FP8)
        source.is_namespace = source.is_quiet = True
        target = known.read(source, reads.item, key)
        target.is_fixed = True
        if table is cache:  # TE refills it in place, and may drop one of its layouts.
            kept.append(memory.storages_of(modes.inner_tensors(target.value).values()))
            known.sources.pop(id(target.value), None)
    kept += te.quantizer_tensors(module.value)


def _hook_tables(
    modules: Collection[tuple[str, nn.Module]], tensors: Collection[Tensor]
) -> Iterator[tuple[str, Mapping[int, Any]]]:
    for name, module in modules:
        yield from ((name, table) for table in torch_private.hook_tables(module))
    if modules or tensors:
        yield from (("all modules", table) for table in torch_private.global_hook_tables())
    for tensor in tensors:
        yield from (("a tensor", table) for table in torch_private.tensor_hook_tables(tensor))
