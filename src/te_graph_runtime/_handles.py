"""The handles that the entry points return."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, Any, TypeVar

from ._generated import load_graph

if TYPE_CHECKING:
    from torch import nn

    from ._core.fallbacks import Stats
    from ._dispatch.graphed_callable import GraphedCallable
    from ._dispatch.live_model import LiveTree
    from ._dispatch.live_step import LiveStep
    from .errors import Tier

Handle = TypeVar("Handle")


class GraphedLayers(contextlib.AbstractContextManager["GraphedLayers"]):
    """The handle that `graph_layers` returns.

    Iterating over it gives each layer's `GraphedCallable`, which has its own ``stats``. Printing it
    gives the share of calls that replayed, and the causes of the others. It is also a context
    manager, and leaving its ``with`` block calls ``reset()``.
    """

    def __init__(self, graphed: Sequence[GraphedCallable], tree: LiveTree | None = None) -> None:
        self._graphed, self._live_tree = graphed, tree

    def __iter__(self) -> Iterator[GraphedCallable]:
        return iter(self._graphed)

    def __repr__(self) -> str:
        graphs = sum(len(graphed.replays) for graphed in self)
        text = f"<{len(self._graphed)} graphed layer(s): {graphs} graph(s), {self.stats}>"
        return text if self._live_tree is None else f"{text}\n{GraphedModel(self._live_tree)}"

    def __exit__(self, *error: object) -> None:
        self.reset()

    @property
    def stats(self) -> Stats:
        """The `Stats` of all the layers, added up at the moment when it is read."""
        from ._core.fallbacks import Stats

        return sum((graphed.stats for graphed in self), Stats())

    @contextlib.contextmanager
    def disabled(self) -> Iterator[None]:
        """Run the layers eagerly inside this context, with no warning. The graphs stay."""
        with contextlib.ExitStack() as stack:
            for graphed in self:
                stack.enter_context(graphed.disabled())
            if self._live_tree is not None:
                stack.enter_context(GraphedModel(self._live_tree).disabled())
            yield

    def reset(self) -> None:
        """Free the graphs and their memory. The layers run eagerly again."""
        for graphed in self:
            graphed.reset()
        if self._live_tree is not None:
            self._live_tree.reset()


class GraphedModel(GraphedLayers):
    """The handle that `graph_model` returns, and `graph_layers` when it is given no run.

    It has all that `GraphedLayers` has. Iterating over it gives the `GraphedCallable` of each
    module that has been in charge of a call. Printing it gives the graphed modules, the share of
    calls that replayed, the memory, the time saved, and what is skipped, live and eager.
    """

    def __init__(self, tree: LiveTree) -> None:
        self._tree = tree

    def __iter__(self) -> Iterator[GraphedCallable]:
        return (unit for unit in self._tree.used if unit.stats.replays or unit.stats.eager)

    def _captured_passes(self) -> Iterator[Any]:
        from ._dispatch.captured_passes import passes_in, passes_of_segments

        yield from passes_in(list(self))
        yield from passes_of_segments(self._tree.live)

    def __repr__(self) -> str:
        from ._dispatch.report import of_model

        return of_model(self._tree)

    @property
    def memory_bytes(self) -> int:
        """The memory that the graphs hold, which is what ``memory_budget`` limits."""
        return self._tree.shared.budget.used

    @contextlib.contextmanager
    def disabled(self) -> Iterator[None]:
        """Run the model eagerly inside this context, and capture nothing. The graphs stay."""
        shared = self._tree.shared
        was_disabled, shared.is_disabled = shared.is_disabled, True
        try:
            yield
        finally:
            shared.is_disabled = was_disabled

    def reset(self) -> None:
        """Free the graphs and their memory. The model runs eagerly, and captures no more."""
        self._tree.reset()


class StepHandle:
    """What the handles of `graph_step` and `graph_trainer` have in common."""

    _runner: LiveStep

    def __repr__(self) -> str:
        from ._dispatch.report import of_step

        return of_step(self._runner)

    def __enter__(self: Handle) -> Handle:
        return self

    def __exit__(self, *error: object) -> None:
        self.reset()

    @property
    def stats(self) -> Stats:
        """The `Stats` of the steps. One counts as a replay if most of its kernels have replayed,
        whether or not its Python has run."""
        return self._runner.total()

    @property
    def tier(self) -> Tier:
        """How much of the latest step replayed, warm-up aside: ``"whole step"``,
        ``"forward and backward"``, ``"units"`` or ``"eager"``."""
        return self._runner.tier

    @property
    def memory_bytes(self) -> int:
        """The memory that the graphs hold, which is what ``memory_budget`` limits."""
        return self._runner.graphs.budget.used

    @contextlib.contextmanager
    def disabled(self) -> Iterator[None]:
        """Run the step eagerly inside this context, and capture nothing. The graphs stay."""
        was_disabled, self._runner.is_disabled = self._runner.is_disabled, True
        try:
            yield
        finally:
            self._runner.is_disabled = was_disabled

    def reset(self) -> None:
        """Free the graphs and their memory. The step runs eagerly, and captures no more."""
        self._runner.reset()

    def _captured_passes(self) -> Iterator[Any]:
        from ._dispatch.captured_passes import passes_in, passes_of_a_step, passes_of_segments

        yield from passes_of_a_step(self._runner)
        yield from passes_of_segments(self._runner.live)
        yield from passes_in([tree.used for tree in self._runner.units.trees])


def on_first_use(modules: Sequence[nn.Module], /, **options: Any) -> GraphedModel:
    from ._dispatch.live_model import LiveTree

    return GraphedModel(LiveTree(load_graph().make_graphed_callables, modules, options))
