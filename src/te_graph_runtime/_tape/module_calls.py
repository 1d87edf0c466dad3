"""Put a module that communicates on the tape as one call.

The calls that FSDP, DTensors and SyncBatchNorm make cannot be put off one by one, as they use
streams and other ranks. But the forward around them can, if a guard stands in for its Python. That
Python then runs when the segment is launched eagerly or captured, and under a replay not at all.

It may not run twice, so such a segment has no previews, and must hold the backward too.
"""

from __future__ import annotations

import contextlib
import functools
import weakref
from collections.abc import Callable, Hashable, Iterator, Mapping, MutableMapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from .._compat import ddp, dtensors, fsdp2, modes, private_code, te
from .._core import fp8_state, memory, threads, trees
from .._core.patching import MISSING, GraphedForward, assign, assigned, seen_through
from .._steps.wrappers import obstacle_of, unrest_of, unsharded_places, wrappers_among
from .._tracing.waits import WaitWatch
from ..errors import Cause, Mismatch
from . import signatures
from .account import Account, Kind
from .entries import Context
from .forward_traces import ForwardTrace, Understood
from .gate import Gate
from .pending import Held, Unusual
from .recorder import Recorder
from .signatures import Signature
from .skipping import outline_of

#: A module is left to its parts once its guards have failed this much more often than held.
MOST_FAILURES = 8
REMEMBERED_KINDS = 256
Places = Sequence[tuple[dict[str, Any], str, Tensor]]


class _Known:
    """The calls of one module whose arguments have the same forms."""

    def __init__(
        self, understood: Understood, call: Any, result: Any, signature: Signature
    ) -> None:
        self.understood, self.signature = understood, signature
        self.arguments, self.result = trees.template("", call), trees.template("", result)
        #: Where a forward leaves FSDP's whole parameters until the backward.
        self.unsharded: Places = ()


class _Candidate:
    """What is known of one module."""

    def __init__(self, name: str) -> None:
        self.name, self.failures = name, 0
        #: It is the same in each run, or guards would have to look at everything again.
        self.stand_in: _Diverted | None = None
        #: None after the first call of a kind.
        self.kinds: dict[Hashable, _Known | None] = {}


class _Diverted(GraphedForward):
    """Takes a module's call before its hooks, in which FSDP gathers the parameters."""

    attribute = private_code.COMPILED_CALL

    def __init__(self, module: nn.Module, handle: Callable[..., Any]) -> None:
        self._module, self._handle = weakref.ref(module), handle

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        module: Any = self._module()
        with _undiverted(module):
            return self._handle(module, args, kwargs)


def _undiverted(module: nn.Module) -> contextlib.AbstractContextManager[None]:
    if isinstance(stand_in := vars(module).get(_Diverted.attribute), _Diverted):
        return assigned(module, **{stand_in.attribute: stand_in.replaced})
    return contextlib.nullcontext()


modes.never_compiled(_Diverted.__call__, is_recursive=False)


class ModuleCalls:
    """Those of one tape."""

    def __init__(self, recorder: Recorder, gate: Gate, account: Account) -> None:
        self._recorder, self._gate, self._account = recorder, gate, account
        self._candidates: MutableMapping[nn.Module, _Candidate] = weakref.WeakKeyDictionary()
        #: The modules whose calls are never put off, each with what keeps them from that.
        self.refused: MutableMapping[nn.Module, Sequence[Mismatch]] = weakref.WeakKeyDictionary()
        #: What has gone wrong, until someone takes it.
        self.findings: list[Mismatch] = []
        self._diverted: list[tuple[nn.Module, _Diverted]] = []
        #: The pending calls, each with the parameters that its module had before it.
        self._waiting: list[tuple[nn.Module, _Known, Places]] = []

    def meet(self, module: nn.Module, name: str) -> None:
        """Find the outermost modules in a tree that communicate, other than by DDP's reduction."""
        if modes.is_compiled(module) or not any(map(_communicates, module.modules())):
            return
        is_a_wrapper = fsdp2.is_sharded(module)
        has_wrappers = any(isinstance(m, ddp.Ddp) or fsdp2.is_sharded(m) for m in module.modules())
        if is_a_wrapper or not (has_wrappers or type(module).forward is nn.Module.forward):
            self._candidates.setdefault(module, _Candidate(name))
        else:
            for part, child in module.named_children():
                self.meet(child, f"{name}.{part}")

    def forget(self) -> None:
        for each in self._candidates.values():
            each.kinds.clear()

    def divert(self) -> None:
        """`restore` must follow."""
        for module, each in self._candidates.items() if self._candidates else ():
            if module not in self.refused:
                each.stand_in = stand_in = each.stand_in or _Diverted(module, self._call)
                stand_in.replaced = vars(module).get(stand_in.attribute, MISSING)
                self._diverted.append((module, stand_in))
                assign(module, {stand_in.attribute: stand_in})

    def restore(self) -> None:
        while self._diverted:
            module, stand_in = self._diverted.pop()
            assign(module, {stand_in.attribute: stand_in.replaced})
            stand_in.replaced = MISSING

    def _call(self, module: nn.Module, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
        call, result = functools.partial(module, *args, **kwargs), NotImplemented
        if self._gate.is_open() and module not in self.refused:
            self._recorder.cuts += 1  # No module around it may be skipped.
            with self._gate.inside as lifted:
                if not all(_still_holds(*each) for each in self._waiting):
                    self._recorder.cut()  # One launch can put back only one state.
                found = self._find(module, call) if len(lifted) == 1 else None
                if isinstance(found, _Known):
                    result = self._put_off(module, found, trees.flatten((args, kwargs))[0])
                elif found is not None:
                    self._recorder.cut()
            if callable(found):
                self._account.tally.waiting += (weight := weight_of(module))
                self._account.tally.promising += weight
                with self._gate.apart(), threads.bypassed():
                    return found()
        return call() if result is NotImplemented else result

    def _find(self, module: nn.Module, call: functools.partial[Any]) -> Any:
        """Return what is known of a call, a function that makes it to learn from it, or None."""
        recorder, candidate, given = self._recorder, self._candidates[module], list[Tensor]()
        context: Context | None = recorder.context or recorder.look()
        if context is None or fp8_state.current_options():
            return None
        if fsdp2.is_sharded(module) and not context.records_grad:
            return None  # Without a backward, FSDP does not come to rest.
        try:
            outline = outline_of((call.args, call.keywords), given)
            if not all(
                id(t) in recorder.pending.refs or recorder.pending.form_token(t) for t in given
            ):
                return None
        except Unusual:
            return None
        key = (
            module.training,
            recorder.root,
            context,
            outline,
            *map(recorder.pending.form_of, given),
        )
        if (known := candidate.kinds.get(key)) is not None and known.understood.holds(given):
            candidate.failures = max(candidate.failures - 1, 0)
            return known
        if recorder.pending.entry.is_opaque or unrest_of(wrappers_among([module])):
            return None
        candidate.failures += 2 * (known is not None)
        if candidate.failures > MOST_FAILURES:
            self.refused[module] = ()
        if len(candidate.kinds) > REMEMBERED_KINDS:
            candidate.kinds.clear()
        is_new, candidate.kinds[key] = key not in candidate.kinds, None
        return call if is_new else functools.partial(self._learn, module, key, call, given)

    def _learn(
        self, module: nn.Module, key: Hashable, call: functools.partial[Any], given: list[Tensor]
    ) -> Any:
        waits, places, before = list[None](), unsharded_places(module), signatures.before(given)
        with seen_through(places), WaitWatch(lambda: waits.append(None)) as watch:
            trace = ForwardTrace(module, call, given, None, is_whole=True)
        self._account.tally.is_traced, name = True, self._candidates[module].name
        if trace.obstacles is not None or (understood := trace.understood) is None:
            if trace.obstacles is not None:
                self.refused[module] = trace.obstacles
            return trace.result
        returned = list(map(dtensors.arrived, trees.flatten(trace.result)[0]))
        signature = signatures.of_a_module(given, before, returned, weight_of(module))
        faults = {
            "waits for the GPU": waits,
            "has custom operators": watch.has_custom_operators or not watch.can_look(),
            "uses TE": any(isinstance(each, te.MODULE_TYPES) for each in module.modules()),
            "returns more than new, plain tensors": signature.obstacle
            or not _is_new(trace.result, returned, understood),
        }
        obstacles = [*map(obstacle_of, wrappers_among([module]))]
        obstacles += (Mismatch(Cause.UNCAPTURABLE, f"`{name}` {w}") for w in faults if faults[w])
        if any(obstacles):
            self.refused[module] = list(filter(None, obstacles))
        else:
            known = _Known(understood, (call.args, call.keywords), trace.result, signature)
            known.unsharded = [(t, k, leaf) for t, k, leaf in places if t[k] is leaf]
            self._candidates[module].kinds[key] = known
        return trace.result

    def _put_off(self, module: nn.Module, known: _Known, given: Sequence[Tensor]) -> Any:
        held = Held([module], known.arguments)
        returned = self._recorder.put_off(call_of_a_module, (held, *given), known.signature)
        if returned is None:
            return NotImplemented
        sharded = [(table, key, table[key]) for table, key, _ in known.unsharded]
        _place(known.unsharded)
        self._waiting.append((module, known, sharded))
        launching = functools.partial(self._as_at_the_call, module, known, sharded)
        self._recorder.pending.around_the_launch.append(launching)
        self._account.note(Kind.SKIPPED, self._candidates[module].name)
        if not torch.is_grad_enabled():  # It has no backward to wait for.
            self._recorder.cut()
        return known.result.build(iter(returned))

    @contextlib.contextmanager
    def _as_at_the_call(self, module: nn.Module, known: _Known, sharded: Places) -> Iterator[None]:
        """The program may since have changed what the forward reads."""
        self._waiting.clear()
        _place(sharded)
        with _undiverted(module):
            mismatch = (guard := known.understood.guard).mismatch()
        if mismatch is None:
            yield
            return
        words = f"`{self._candidates[module].name}` reads what changes before its backward"
        self.refused[module] = [Mismatch(mismatch.cause, f"{words}: {mismatch}")]
        with guard.as_captured(with_objects=True):
            self.findings += self.refused[module] if guard.changed() else ()
            yield


def call_of_a_module(held: Held, *tensors: Tensor) -> list[Tensor]:
    """What is `held` is the module, and the template of its arguments."""
    template: Any = held.token
    (module,), (args, kwargs) = held.objects, template.build(iter(tensors))
    with threads.bypassed():
        return list(map(dtensors.arrived, trees.flatten(module(*args, **kwargs))[0]))


def _still_holds(module: nn.Module, known: _Known, sharded: Places) -> bool:
    _place(sharded)
    with _undiverted(module):
        mismatch = known.understood.guard.mismatch()
    _place(known.unsharded)
    return mismatch is None


def _communicates(module: nn.Module) -> bool:
    is_spread = any(map(dtensors.is_dtensor, module.parameters(False)))
    return is_spread or fsdp2.is_sharded(module) or isinstance(module, nn.SyncBatchNorm)


def weight_of(module: nn.Module) -> int:
    """Return about the number of its kernels."""
    return 2 * len([*module.modules()]) + 2


def _is_new(result: Any, returned: Sequence[Tensor], understood: Understood) -> bool:
    is_whole = len(returned) == len([*trees.all_tensors(result)]) and not any(
        True for _ in trees.opaque_objects(result)
    )
    return is_whole and memory.storages_of(returned).isdisjoint(understood.guard.storages)


def _place(parameters: Places) -> None:
    for table, key, parameter in parameters:
        table[key] = parameter
