"""DDP under the tape: its forward is live, and its reduction is part of the backward's call.

DDP prepares its reducer at the end of its forward. Here that waits for the backward, so that a
graph of the backward can leave the reducer alone. If a cut comes first, it happens then.
"""

from __future__ import annotations

import contextlib
import functools
import itertools
import weakref
from collections.abc import Iterator, Mapping, MutableMapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from .._compat import ddp
from .._core import autograd_graph, trees
from .._core.patching import assigned
from . import autograd_calls
from .account import Account, Kind
from .entries import Effect, Ref
from .gate import Gate
from .histories import behind
from .pending import Held
from .recorder import Recorder

#: After this many backwards in a row that no graph could hold, its modules get graphs instead.
#: The reduction then overlaps at least with theirs.
MOST_MISSES = 24
EAGER_REDUCTION = "DDP's reduction, as no one graph holds its forward and its backward"


@dataclass
class _Forward:
    """A call of DDP whose backward is still to come."""

    module: Any
    reduces: bool
    #: Only if it must find the parameters that they do not lead to.
    outputs: Sequence[Tensor]
    #: Those of its outputs, for as long as they are pending.
    refs: tuple[Ref, ...] = ()

    def prepare(self) -> None:
        if self.reduces:
            _prepare(self.module, self.outputs)


class Reductions:
    """Those of one tape."""

    def __init__(self, recorder: Recorder, gate: Gate, account: Account) -> None:
        self._recorder, self._gate, self._account = recorder, gate, account
        self._forwards: list[_Forward] = []
        #: Those that it has not taken in this run.
        self._others: list[nn.Module] = []
        #: By each module whose backward follows in the same run: how many in a row were eager.
        self._misses: MutableMapping[nn.Module, int] = weakref.WeakKeyDictionary()

    def takes(self, module: nn.Module) -> bool:
        """Say whether a call of this DDP module may go to `forward`."""
        with self._gate.inside:
            if ddp.obstacle(module) or ddp.set_up_to_come(module):
                return False
        if not torch.is_grad_enabled() or self._misses.get(module, MOST_MISSES) < MOST_MISSES:
            return True
        self._others.append(module)
        return False

    def forward(self, module: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
        recorder, pending = self._recorder, self._recorder.pending
        recorder.cuts += 1  # No module around it may be skipped.
        with self._gate.inside:
            if module.will_sync_module_buffers():
                recorder.cut()
            with self._gate.aside:
                args, kwargs = ddp.before_forward(module, args, kwargs)
        with assigned(ddp.Ddp, **{ddp.RUNNING: module}):
            result = module.module(*args, **kwargs)
        if torch.is_grad_enabled() and ddp.clones_its_outputs(module):
            result = trees.replaced(result, _cloned)
        reduces = torch.is_grad_enabled() and module.require_backward_grad_sync
        vars(module)["require_forward_param_sync"] = reduces
        if torch.is_grad_enabled():
            with contextlib.nullcontext() if self._gate.callers else self._gate.inside:
                outputs = list(trees.all_tensors(result))
                kept = outputs if reduces and ddp.finds_unused(module) else ()
                self._forwards.append(call := _Forward(module, reduces, kept))
                if pending.entry.depth:
                    call.refs = tuple(filter(None, map(pending.refs.get, map(id, outputs))))
                    pending.around_the_launch.append(functools.partial(self._preparing, call))
                else:
                    call.prepare()
        return result

    def reached_by(self, roots: Sequence[Any]) -> list[nn.Module]:
        """Return the modules whose pending outputs a backward from these would go through."""
        pending = self._recorder.pending
        if not (self._forwards and all(map(pending.is_a_placeholder, roots))):
            return []
        refs, known = tuple(pending.refs[id(root)] for root in roots), pending.entry.histories
        if refs not in known:
            known[refs] = behind(pending.entry.path(), refs, with_calls=False)
        found = (f for f in self._forwards if any(ref.owner in known[refs] for ref in f.refs))
        return [m for m in dict.fromkeys(each.module for each in found) if not ddp.is_prepared(m)]

    def put_off(
        self, modules: Sequence[nn.Module], function: Any, args: Sequence[Any], kwargs: Any
    ) -> None:
        """Put a backward on the tape together with the reductions of these modules."""
        calls = [each for each in self._forwards if each.module in modules]
        self._forwards = [each for each in self._forwards if each.module not in modules]
        reducing = tuple(any(c.reduces for c in calls if c.module is m) for m in modules)
        for call in calls:
            call.reduces, call.outputs = False, ()
        held = Held(modules, (function, reducing, *map(id, modules)))
        self._recorder.call(backward, (held, *args), kwargs, Effect.BACKWARD)
        for module in modules:
            if not self._recorder.pending.entry.depth:
                self._note_a_miss(module)
            elif self._misses.get(module):
                self._misses[module] = 0
                self._account.retract(EAGER_REDUCTION)

    def before_a_backward(self, roots: Sequence[Any]) -> None:
        """Nothing may be pending. Without DDP's own node behind all outputs, a parameter counts as
        unused unless this very backward reaches it."""
        reached = set[nn.Module]()
        for call in self._forwards:
            self._note_a_miss(call.module)
            if nodes := {each.grad_fn for each in call.outputs}:
                if not nodes.isdisjoint(autograd_graph.nodes_behind(roots)):
                    reached.add(call.module)
        for module in reached:
            _prepare(module, roots)
        for module in self._others:
            self._misses.setdefault(module, 1)
        self._forwards = [f for f in self._forwards if f.outputs and f.module not in reached]
        self._others = []

    def end_run(self) -> None:
        for call in self._forwards:
            self._misses.pop(call.module, None)
        self._forwards, self._others = [], []

    def _note_a_miss(self, module: nn.Module) -> None:
        self._misses[module] = self._misses.get(module, 0) + 1
        self._account.note(Kind.EAGER, EAGER_REDUCTION)
        self._account.tally.has_eager_update = True

    @contextlib.contextmanager
    def _preparing(self, call: _Forward) -> Iterator[None]:
        call.refs = ()
        yield
        call.prepare()


def backward(held: Held, *args: Any, **kwargs: Any) -> None:
    token: Any = held.token
    function, reducing = token[:2]
    for module in itertools.compress(held.objects, reducing):
        _prepare(module, autograd_calls.roots_of(args))
    function(*args, **kwargs)


def _prepare(module: Any, roots: Sequence[Tensor]) -> None:
    module.reducer.prepare_for_backward([*roots] * ddp.finds_unused(module))


def _cloned(value: Any) -> Any:
    return value.clone() if isinstance(value, Tensor) and not value.is_leaf else NotImplemented
