"""The tape itself: a tree of torch calls, in which each path from a root is a segment."""

from __future__ import annotations

import enum
import functools
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from typing import Any, ClassVar, NamedTuple

import torch
from torch import Tensor

from .._compat import cuda, torch_functions
from .signatures import Form, Result, Signature


class Context(NamedTuple):
    """The settings that may change from one call of a segment to the next."""

    records_grad: bool
    autocast: torch.dtype | None
    caches_casts: bool

    @classmethod
    def now(cls) -> Context:
        dtype = cuda.autocast_dtype()
        return _context(
            torch.is_grad_enabled(), dtype, not dtype or torch.is_autocast_cache_enabled()
        )

    def apply(self) -> None:
        torch.set_grad_enabled(self.records_grad)
        torch.set_autocast_enabled(cuda.TYPE, self.autocast is not None)
        if self.autocast is not None:
            torch.set_autocast_dtype(cuda.TYPE, self.autocast)
            torch.set_autocast_cache_enabled(self.caches_casts)


_context = functools.cache(Context)
PLAIN = _context(True, None, True)


class Ref:
    """A tensor of a segment: an *external* one that was there before it, or a call's result."""

    __slots__ = ("entry", "form", "index", "is_tracked", "may_be_promoted", "placeholder", "source")
    _externals: ClassVar[list[Ref]] = []
    form: Form
    placeholder: Tensor

    def __init__(self, index: int, entry: Entry | None = None) -> None:
        #: Its number among the externals, or among the results.
        self.index, self.entry = index, entry
        #: The tensor of which it is a view, and whether autograd knows that.
        self.source: Ref | None = None
        self.is_tracked = self.may_be_promoted = False

    @classmethod
    def external(cls, index: int) -> Ref:
        while len(cls._externals) <= index:
            cls._externals.append(cls(len(cls._externals)))
        return cls._externals[index]

    def renew(self) -> None:
        """Give it a placeholder that nothing else refers to."""
        self.placeholder = torch_functions.placeholder(*self.form[:4])

    def views(self) -> Iterator[Ref]:
        """Yield it and what it is a view of, down to the tensor that owns the memory."""
        ref: Ref | None = self
        while ref is not None:
            yield ref
            ref = ref.source

    @property
    def owner(self) -> Ref:
        return self if self.source is None else self.source.owner


class Effect(enum.IntEnum):
    """What a call does with the ``.grad`` of leaves."""

    NONE = 0
    #: It reads them or changes their values, as clipping does.
    USES_GRADS = 1
    #: It is an optimizer's step.
    UPDATE = 2
    #: It is a backward, which may give them other tensors.
    BACKWARD = 3


class Call(NamedTuple):
    """A torch call with a `Ref` in the place of each tensor."""

    function: Callable[..., Any]
    args: Sequence[Any]
    kwargs: Mapping[str, Any]
    context: Context
    refs: Sequence[Ref]
    effect: Effect = Effect.NONE
    #: The lasting objects that it uses, other than through its refs.
    held: Sequence[Any] = ()


class Entry:
    """One call on the tape, or a root. It knows all that its own path does."""

    #: Counts the branches that were ever taken off any tape.
    removals: ClassVar[int] = 0
    call: Call
    signature: Signature
    key: Hashable
    #: For a read: its `Stage`, and what its launcher expects to follow.
    stage: Any = None
    forecast: Any = None
    #: For a read: whether gradients have been cleared between it and the end of a segment.
    precedes_a_clearing = False

    def __init__(self, parent: Entry | None = None) -> None:
        self.parent = parent
        self.children: dict[Hashable, Entry] = {}
        #: By their keys, the calls that must be made at once if they come next, and why.
        self.obstacles: dict[Hashable, Signature] = {}
        #: Whether every segment ends here.
        self.is_a_cut = False
        #: What callers keep for this place on the tape.
        self.programs: dict[Hashable, Any] = {}
        self.skips: dict[Hashable, Any] = {}
        self.histories: dict[Hashable, set[Ref]] = {}
        #: The path's numbers of calls, of externals and of results.
        self.depth = self.externals = self.results = 0
        #: The strongest effect on the path, and whether a gradient can flow out of it.
        self.effect, self.joins_a_history = Effect.NONE, False
        #: Whether the path has the call of a whole module.
        self.is_opaque = False
        #: The numbers of the externals that the path writes to.
        self.written: frozenset[int] = frozenset()
        #: The refs that the call returns, those among them that it makes, and the only one.
        self.returned: Sequence[Ref | None] = ()
        self.made: Sequence[Ref] = ()
        self.only: Ref | None = None
        #: The refs that need a gradient from now on, and whether each is a leaf.
        self.promoted: dict[Ref, bool] = {}
        #: The roots of the backwards that have freed their graphs.
        self.spent: frozenset[Ref] = frozenset()
        #: Where the program makes the call, in words and as for a fork.
        self.line = ""
        self.mark: Hashable = None
        #: Those of the call's tensors, and the forks of all paths that began with the same shapes.
        self.shapes: Hashable = None
        self.forks: list[Hashable] = parent.forks if parent and parent.depth else []
        #: The count of hooks at which the path's parameters were last seen to have none but those
        #: of some DDP modules, and the ids of those.
        self.hooks_registered: Hashable = None

    def add(
        self,
        key: Hashable,
        call: Call,
        signature: Signature,
        externals: Sequence[Tensor],
        promoted: dict[Ref, bool],
    ) -> Entry:
        child = self.children[key] = Entry(self)
        child.key, child.call, child.signature, child.promoted = key, call, signature, promoted
        child.depth, child.externals, child.results = self.depth + 1, len(externals), self.results
        child.effect, child.spent = max(self.effect, call.effect), self.spent
        child.is_opaque = self.is_opaque or signature.is_opaque
        if call.effect is Effect.BACKWARD and not call.kwargs.get("retain_graph"):
            child.spent |= {*call.refs}
        owners = (call.refs[at].owner for at in signature.written)
        written = {ref.index for ref in owners if ref.entry is None}
        child.written = self.written | written if written else self.written
        outer = (externals[ref.index] for ref in call.refs if ref.entry is None)
        joins = signature.is_differentiable and not all(each.is_leaf for each in outer)
        child.joins_a_history = self.joins_a_history or joins
        for ref in promoted:
            ref.may_be_promoted = True
        child.returned = [each and child._ref_for(each) for each in signature.results]
        child.made = [each for each in child.returned if each and each.entry is child]
        child.only = child.made[0] if child.made and signature.container is None else None
        return child

    def path(self) -> list[Entry]:
        entries, entry = [], self
        while entry.parent is not None:
            entries.append(entry)
            entry = entry.parent
        return entries[::-1]

    def form_of(self, ref: Ref, externals: Sequence[Tensor]) -> Form:
        """Return a tensor's form after this call."""
        if ref.entry is None:
            return Form.of(externals[ref.index])
        entry: Entry | None = self
        while ref.may_be_promoted and entry is not None and entry is not ref.entry:
            if ref in entry.promoted:
                return ref.form._replace(requires_grad=True, is_leaf=entry.promoted[ref])
            entry = entry.parent
        if ref.is_tracked and ref.source is not None and not ref.form.requires_grad:
            if self.form_of(ref.source, externals).requires_grad:
                return ref.form._replace(requires_grad=True, is_leaf=False)
        return ref.form

    def cut(self) -> None:
        """End every segment here from now on."""
        self.is_a_cut = True
        self.children.clear()
        Entry.removals += 1

    def make_eager(self, why: str) -> None:
        """Have this call made at once from now on."""
        assert self.parent is not None
        self.parent.children.pop(self.key, None)
        kernels = 0 if self.runs_autograd else self.signature.kernels
        self.parent.obstacles[self.key] = Signature(why, kernels)
        Entry.removals += 1

    @property
    def is_a_read(self) -> bool:
        return self.stage is not None

    @property
    def runs_autograd(self) -> bool:
        return self.call.effect is Effect.BACKWARD or self.call.function is torch.autograd.grad

    @property
    def does_nothing(self) -> bool:
        """Whether it only returns an argument, as ``contiguous`` mostly does."""
        is_marked = self.promoted or self.call.effect or self.is_a_read or not self.call.args
        return not (self.made or self.signature.kernels or is_marked)

    def _ref_for(self, result: Result) -> Ref:
        source = None if result.source is None else self.call.refs[result.source]
        if source is not None and result.is_source:
            return source
        ref, self.results = Ref(self.results, self), self.results + 1
        ref.form, ref.source, ref.is_tracked = result.form, source, result.is_tracked
        ref.renew()
        return ref


def promotions(call: Call, signature: Signature) -> dict[Ref, bool] | None:
    """Return the refs that a call makes need a gradient, as for `Entry.promoted`. None means that
    it changes a history which lies outside its segment, or which a view alone would have."""
    found = dict.fromkeys((call.refs[at] for at in signature.made_leaves), True)
    for ref in (view for at in signature.rebased for view in call.refs[at].views()):
        if ref.source is not None and not ref.is_tracked:
            return None
        found[ref] = False
    return None if any(ref.entry is None for ref in found) else found


def substituted(value: Any, replace: Callable[[Any], Any], kind: Any) -> Any:
    """Return a call's arguments with something else for each of them that is of a `kind`."""
    if isinstance(value, kind):
        return replace(value)
    if type(value) is tuple or type(value) is list:
        return type(value)([substituted(each, replace, kind) for each in value])
    if type(value) is dict:
        return {name: substituted(each, replace, kind) for name, each in value.items()}
    return value
