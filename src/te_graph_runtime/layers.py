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

        total = Stats()
        for graphed in self:
            total.replays += graphed.stats.replays
            total.fallbacks += graphed.stats.fallbacks
            total.eager += graphed.stats.eager
        return total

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


def graph_layers(
    layers: Iterable[nn.Module],
    run: Callable[[], Any],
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
    from ._frontends.layers import capture_layers

    capture = load_graph().make_graphed_callables
    return GraphedLayers(capture_layers(capture, layers, (run, *more_runs), options))
