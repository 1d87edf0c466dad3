"""Make a checkpoint's recomputation take the route that its forward took.

A replay and an eager run save different tensors, so mixing them gives a wrong gradient.
"""

from __future__ import annotations

import inspect
import weakref
from typing import TYPE_CHECKING, Any

import torch

from . import _torch
from ._autograd import Call

if TYPE_CHECKING:
    from ._replay import Replay

_Route = tuple["Replay | None", "weakref.ref[Call] | None"]

# Keyed by torch's record of a non-reentrant checkpoint, and by the hook of one recomputation.
_routes: weakref.WeakKeyDictionary[Any, list[_Route]] = weakref.WeakKeyDictionary()
_cursors: weakref.WeakKeyDictionary[Any, int] = weakref.WeakKeyDictionary()
# Keyed by the node of a reentrant checkpoint: the ids of the callables that ran eagerly in it.
_eager_in: weakref.WeakKeyDictionary[Any, set[int]] = weakref.WeakKeyDictionary()


class Forward:
    """The first run of a non-reentrant checkpoint, which keeps a list of routes."""

    def __init__(self, frame: Any) -> None:
        self._routes = _routes.setdefault(frame, [])

    def note(self, replay: Replay | None, call: Call | None) -> None:
        self._routes.append((replay, weakref.ref(call) if call else None))


class Repeat:
    """The second run of a non-reentrant checkpoint. It only refills the first run's buffers."""

    def __init__(self, frame: Any, hook: Any) -> None:
        position = _cursors.get(hook, 0)
        _cursors[hook] = position + 1
        routes = _routes.get(frame, [])
        self.replay, self._first = routes[position] if position < len(routes) else (None, None)

    def note(self, replay: Replay | None, call: Call | None) -> None:
        if call is not None:
            first = self._first and self._first()
            call.is_recomputation, call.repeats = (
                True,
                first if first and first.is_owed_a_pass else None,
            )


class Reentrant:
    """A forward inside a backward: a reentrant checkpoint's, or one that is not torch's."""

    def __init__(self, is_under_hooks: bool) -> None:
        self.is_under_hooks = is_under_hooks

    def ran_eagerly(self, graphed: object) -> bool:
        node = _torch.running_node()
        return isinstance(node, torch.autograd.function.FunctionCtx) and id(
            graphed
        ) in _eager_in.get(node, ())


def current() -> Forward | Repeat | Reentrant | None:
    """Return the checkpoint that a call with gradients enabled is in."""
    hooks = _torch.saved_tensor_hooks(False)
    if hooks is not None and (found := _torch.checkpoint_frame(hooks[0])) is not None:
        frame, is_recomputing = found
        return Repeat(frame, hooks[0]) if is_recomputing else Forward(frame)
    return None if _torch.backward_id() == -1 else Reentrant(hooks is not None)


def note_eager(graphed: object, region: Any) -> None:
    """Remember an eager run for the recomputation of whichever checkpoint it is in."""
    if isinstance(region, Forward):
        region.note(None, None)
    if not _torch.in_function_forward():
        return
    # Nothing but the stack says which autograd function is running.
    frame = inspect.currentframe()
    while frame is not None:
        code = frame.f_code
        if code.co_name == "forward" and code.co_argcount:
            node = frame.f_locals.get(code.co_varnames[0])
            if isinstance(node, torch.autograd.function.FunctionCtx):
                _eager_in.setdefault(node, set()).add(id(graphed))
        frame = frame.f_back
