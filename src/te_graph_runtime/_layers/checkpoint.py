"""Make a checkpoint's recomputation take the route that its forward took.

A replay and an eager run save different tensors, so mixing them gives a wrong gradient.
"""

from __future__ import annotations

import inspect
import weakref
from typing import Any

import torch

from .._compat import torch_private
from .context import AnyHandle, ReplayContext

#: The graph that a call replayed, or None if it ran eagerly, and its context if it had a node.
_Route = tuple[AnyHandle | None, "weakref.ref[ReplayContext] | None"]

# Keyed by torch's record of a non-reentrant checkpoint, and by the hook of one recomputation. Then
# by a callable's id, since others may come and go between the two runs.
_routes: weakref.WeakKeyDictionary[Any, dict[int, list[_Route]]] = weakref.WeakKeyDictionary()
_cursors: weakref.WeakKeyDictionary[Any, dict[int, int]] = weakref.WeakKeyDictionary()
# Keyed by the node of a reentrant checkpoint: the ids of the callables that ran eagerly in it.
_eager_in: weakref.WeakKeyDictionary[Any, set[int]] = weakref.WeakKeyDictionary()


class Region:
    """The run of a checkpointed function that a call is in."""

    is_recomputation = True

    def note(self, handle: AnyHandle | None, call: ReplayContext | None) -> None:
        """Take note of the route that the call takes."""


class FirstRun(Region):
    """The forward of a non-reentrant checkpoint, which keeps a list of routes."""

    is_recomputation = False

    def __init__(self, graphed: object, frame: Any) -> None:
        self._routes = _routes.setdefault(frame, {}).setdefault(id(graphed), [])

    def note(self, handle: AnyHandle | None, call: ReplayContext | None) -> None:
        self._routes.append((handle, weakref.ref(call) if call else None))


class Recomputation(Region):
    """The second run of a non-reentrant checkpoint. It only refills the first run's buffers."""

    def __init__(self, graphed: object, frame: Any, hook: Any) -> None:
        cursors = _cursors.setdefault(hook, {})
        position = cursors[id(graphed)] = cursors.get(id(graphed), -1) + 1
        routes = _routes.get(frame, {}).get(id(graphed), [])
        self.handle, self._first = routes[position] if position < len(routes) else (None, None)

    def note(self, handle: AnyHandle | None, call: ReplayContext | None) -> None:
        if call is not None:
            first = self._first() if self._first else None
            call.is_recomputation = True
            call.repeats = first if first and first.is_owed_a_pass else None


class Reentrant(Region):
    """A forward inside a backward: a reentrant checkpoint's, or one that is not torch's."""

    def __init__(self, is_under_hooks: bool) -> None:
        self.is_under_hooks = is_under_hooks

    def ran_eagerly(self, graphed: object) -> bool:
        node = torch_private.running_node()
        is_function = isinstance(node, torch.autograd.function.FunctionCtx)
        return is_function and id(graphed) in _eager_in.get(node, ())


def current(graphed: object) -> Region | None:
    """Return the checkpoint that a call with gradients enabled is in."""
    hooks = torch_private.saved_tensor_hooks(False)
    if hooks is not None and (found := torch_private.checkpoint_frame(hooks[0])) is not None:
        frame, is_recomputing = found
        if is_recomputing:
            return Recomputation(graphed, frame, hooks[0])
        return FirstRun(graphed, frame)
    if torch_private.backward_id() == -1:
        return None
    with torch_private.without_saved_tensor_hooks() as pack_hooks:
        outer = [(hook, torch_private.checkpoint_frame(hook)) for hook in pack_hooks]
    for hook, found in outer:
        if found is not None and found[1]:  # What the call saves bypasses it, so eager will do.
            return Recomputation(graphed, found[0], hook)
    return Reentrant(hooks is not None)


def will_replay(graphed: object) -> bool:
    """Say whether a checkpoint's recomputation may yet need this callable's graphs."""
    routes = (route for each in list(_routes.values()) for route in each.get(id(graphed), ()))
    return any(handle is not None for handle, _ in routes)


def is_first_run() -> bool:
    """Say whether a call is in the forward of a non-reentrant checkpoint."""
    hooks = torch_private.saved_tensor_hooks(False)
    found = torch_private.checkpoint_frame(hooks[0]) if hooks else None
    return found is not None and not found[1]


def is_under_other_hooks() -> bool:
    """Say whether saved tensors go to hooks, such as offloading's, but no checkpoint's."""
    hooks = torch_private.saved_tensor_hooks(False)
    return hooks is not None and torch_private.checkpoint_frame(hooks[0]) is None


def note_eager(graphed: object, region: Region | None) -> None:
    """Remember an eager run for the recomputation of whichever checkpoint it is in."""
    if region is not None:
        region.note(None, None)
    if not torch_private.in_function_forward():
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
