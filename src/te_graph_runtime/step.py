"""Graph a whole training step."""

from __future__ import annotations

import functools
import sys
from collections.abc import Callable, Mapping
from typing import Any, Generic, ParamSpec, SupportsIndex, TypeVar, overload

from ._generated import load_graph
from ._handles import StepHandle

Arguments = ParamSpec("Arguments")
Result = TypeVar("Result")
_OF_AN_OBJECT = "_graphed_steps"


class GraphedStep(StepHandle, Generic[Arguments, Result]):
    """What `graph_step` returns. Call it in the place of the function.

    Printing it gives the tier, the share of calls that replayed, the memory, and what is skipped,
    live and eager. As a method, it is a handle of its own for each object. It is also a context
    manager, and leaving its ``with`` block calls ``reset()``.

    A decorated function or method pickles by name, as it did undecorated. A copy or a pickle of any
    other step, or of an object that has one, starts with no graphs.
    """

    def __init__(self, function: Callable[Arguments, Result], options: Mapping[str, Any]) -> None:
        from ._dispatch.live_step import LiveStep

        functools.update_wrapper(self, function, updated=())
        self._function, self._options = function, options
        self._runner = LiveStep(function, load_graph().make_graphed_callables, options)
        self._reference = _reference_to(function, options)
        #: For the handle of an object's method: the handle in the class, and the object.
        self._bound_from: tuple[Any, Any] | None = None

    def __call__(self, /, *args: Arguments.args, **kwargs: Arguments.kwargs) -> Result:
        return self._runner(args, kwargs)  # type: ignore[no-any-return]

    def __get__(self, owner: Any, kind: type | None = None) -> GraphedStep[..., Result]:
        if owner is None or not hasattr(self._function, "__get__"):
            return self
        if not hasattr(owner, "__dict__"):
            raise TypeError(f"{type(owner).__name__} has __slots__: use graph_step(obj.method).")
        own = vars(owner).get(_OF_AN_OBJECT)
        if own is None or own.owner != id(owner):  # A shallow copy has its original's.
            own = vars(owner)[_OF_AN_OBJECT] = _Handles(id(owner))
        if self not in own:
            own[self] = GraphedStep(self._function.__get__(owner, kind), self._options)
            own[self]._bound_from = self, owner
        return own[self]  # type: ignore[no-any-return]

    def __reduce_ex__(self, protocol: SupportsIndex) -> tuple[Any, ...] | str:
        if self._bound_from is not None:
            return _bound, self._bound_from
        if _step_named_by(self._reference) is self:
            if int(protocol) < 4:  # These cannot name an attribute without saving its owner.
                return str(self._function.__qualname__)
            return _referred_to, (self._reference,)
        return GraphedStep, (self._function, self._options)


class _Handles(dict[Any, Any]):
    """The handles of one object's methods. A copy or a pickle of the object has none."""

    def __init__(self, owner: int | None = None) -> None:
        self.owner = owner

    def __reduce__(self) -> tuple[Any, ...]:
        return _Handles, ()


def _reference_to(function: Any, options: Mapping[str, Any]) -> Callable[[], Any]:
    """Return a function that is pickled in the place of a step that has taken `function`'s name.

    pickle saves it by name, as an attribute of the step. Where the name would mean nothing to the
    reader, as in ``__main__``, cloudpickle saves it by value, and it then makes the step anew.
    """

    def reference() -> Any:
        return GraphedStep(function, options)

    reference.__module__ = getattr(function, "__module__", "")
    reference.__qualname__ = f"{getattr(function, '__qualname__', '')}._reference"
    return reference


def _step_named_by(reference: Callable[[], Any]) -> Any:
    found: Any = sys.modules.get(reference.__module__)
    for name in reference.__qualname__.split(".")[:-1]:
        found = getattr(found, name, None)
    return found if isinstance(found, GraphedStep) and found._reference is reference else None


def _referred_to(reference: Callable[[], Any]) -> Any:
    return _step_named_by(reference) or reference()


def _bound(step: GraphedStep[..., Any], owner: Any) -> Any:
    return step.__get__(owner, type(owner))


@overload
def graph_step(
    function: Callable[Arguments, Result], /, **options: Any
) -> GraphedStep[Arguments, Result]: ...


@overload
def graph_step(
    **options: Any,
) -> Callable[[Callable[Arguments, Result]], GraphedStep[Arguments, Result]]: ...


def graph_step(  # type: ignore[misc]
    function: Callable[..., Any] | None = None,
    *,
    branches: int | str | None = "auto",
    memory_budget: int | None = None,
    on_fallback: str | None = None,
    audit: bool | None = None,
    keep_graph: bool = False,
) -> Any:
    """Replay a whole training step from a CUDA graph, with its optimizers and schedulers.

    Write the step as usual, and pass it its batch as arguments. The first calls of each kind are
    real eager steps, and a kind that recurs is captured. Python that logs, counts or branches on a
    value runs on every call, and its kernels replay all the same. See ``docs/graph_step.md``.

    Parameters
    ----------
    function
        The step: a function or a method. Without it, the result is a decorator with these options.
    branches
        As for `make_graphed_callables`, but ``"auto"`` by default.
    memory_budget
        The most bytes that the graphs may hold. None means half of the memory that is free at the
        first capture, shared with the graphs of other handles.
    on_fallback
        ``"warn"``, ``"error"`` or ``"silent"``: what to do when the step can have no graphs, as
        for want of memory. None means ``TE_GRAPH_RUNTIME_FALLBACK``, or else ``"warn"``.
    audit
        Whether to check replays against eager calls from time to time. None means
        ``TE_GRAPH_RUNTIME_AUDIT``, or else True.
    keep_graph
        Whether to keep the graphs' nodes, for `describe`.

    Returns
    -------
    GraphedStep
        The step to call, with ``stats``, ``tier``, ``disabled()`` and ``reset()``. Print it for a
        report.
    """
    from ._core.options import check

    options = {
        "branches": branches,
        "memory_budget": memory_budget,
        "on_fallback": on_fallback,
        "audit": audit,
        "keep_graph": keep_graph,
    }
    check(options)
    if function is None:
        return functools.partial(graph_step, **options)
    if not callable(function):
        raise TypeError(f"The step must be a function, but got a {type(function).__name__}.")
    return GraphedStep(function, options)
