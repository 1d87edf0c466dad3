"""Graph the layers of a whole model by watching it run."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import TYPE_CHECKING, Any

from ._generated import load_graph

if TYPE_CHECKING:
    from torch import nn

    from ._core.fallbacks import Stats
    from ._dispatch.graphed_callable import GraphedCallable
    from ._first_use.tree import UnitTree


class GraphedLayers(contextlib.AbstractContextManager["GraphedLayers"]):
    """The handle that `graph_layers` returns.

    Iterating over it gives each layer's `GraphedCallable`, which has its own ``stats``. Printing it
    gives the share of calls that replayed, and the causes of the others. It is also a context
    manager, and leaving its ``with`` block calls ``reset()``.
    """

    def __init__(self, graphed: Sequence[GraphedCallable]) -> None:
        self._graphed = graphed

    def __iter__(self) -> Iterator[GraphedCallable]:
        return iter(self._graphed)

    def __repr__(self) -> str:
        graphs = sum(len(graphed.replays) for graphed in self)
        return f"<{len(self._graphed)} graphed layer(s): {graphs} graph(s), {self.stats}>"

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
            yield

    def reset(self) -> None:
        """Free the graphs and their memory. The layers run eagerly again."""
        for graphed in self:
            graphed.reset()


class GraphedModel(GraphedLayers):
    """The handle that `graph_model` returns, and `graph_layers` when it is given no run.

    It has all that `GraphedLayers` has. Iterating over it gives the `GraphedCallable` of each
    module that has been in charge of a call. Printing it gives the graphed modules, the share of
    calls that replayed, the memory, the time saved, and the reason and the remedy for each part
    that stays eager.
    """

    def __init__(self, tree: UnitTree) -> None:
        self._tree = tree

    def __iter__(self) -> Iterator[GraphedCallable]:
        return (unit for unit in self._tree.used if unit.stats.replays or unit.stats.eager)

    def __repr__(self) -> str:
        from ._first_use.report import report

        return report(self._tree)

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


def on_first_use(modules: Sequence[nn.Module], /, **options: Any) -> GraphedModel:
    from ._first_use.tree import UnitTree

    return GraphedModel(UnitTree(load_graph().make_graphed_callables, modules, options))


def graph_layers(
    layers: Iterable[nn.Module],
    run: Callable[[], Any] | None = None,
    *more_runs: Callable[[], Any],
    **options: Any,
) -> GraphedLayers:
    """Capture each layer with the arguments that it gets in a real forward.

    This calls each run once, and notes the arguments, the mode, the autocast and the FP8 settings
    of every call that it makes of a layer. It then captures the layers in the order of those calls.
    From then on the layers replay, and the rest of the model runs eagerly as before.

    A run may call a layer many times, as a model with shared weights does. Each of those calls gets
    graphs of its own. A run that puts the model in eval mode graphs validation. Layers in eval mode
    get a backward too, unless the run is under ``torch.no_grad()``.

    The graphs of all runs share one memory pool. The exception is calls that some run leaves out,
    or that have the same arguments in two runs, as an encoder's do when only the target length
    differs. Those get a pool of their own. A ``pool`` option applies to the first call's pool.

    With no run, each layer captures as its calls come, like a model under `graph_model`. The
    options are then those of that function, and the handle is a `GraphedModel`.

    A layer's own hooks run outside its graphs, around every replay. Graphs that a layer had before
    are freed, so give all the runs in one call.

    Parameters
    ----------
    layers
        The modules to graph, such as ``model.model.layers``. List each once. None may contain
        another, and each must be called by at least one run.
    run, *more_runs
        Functions that each do one forward and no backward, as in ``lambda: model(**batch)``, under
        the autocast that training uses. Each further run adds graphs for another shape or mode.
    **options
        The options of `make_graphed_callables`, other than the samples, ``_order`` and
        ``_num_layers_per_chunk``. Here ``allow_unused_input`` is True by default. An option that
        has one value for each module follows the order of `layers`.

    Returns
    -------
    GraphedLayers
        A handle with ``stats``, ``disabled()`` and ``reset()``.
    """
    from ._frontends.layers import capture_layers, listed

    if run is None and not more_runs:
        return on_first_use(listed(layers), **options)
    capture = load_graph().make_graphed_callables
    return GraphedLayers(capture_layers(capture, layers, (run, *more_runs), options))  # type: ignore[arg-type]
