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
    """The handle that `graph_layers` returns. Leaving a ``with`` block resets it.

    Iterating over it gives each layer's graphed callable, which has its own ``stats``.
    """

    def __init__(self, graphed: Sequence[GraphedCallable]) -> None:
        self._graphed = graphed

    def __iter__(self) -> Iterator[GraphedCallable]:
        return iter(self._graphed)

    def __exit__(self, *error: object) -> None:
        self.reset()

    @property
    def stats(self) -> Stats:
        """Replays, and fallbacks by cause, over all layers."""
        from ._core.fallbacks import Stats

        total = Stats()
        for graphed in self:
            total.replays += graphed.stats.replays
            total.fallbacks += graphed.stats.fallbacks
        return total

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

    Parameters
    ----------
    layers
        The modules to graph, such as ``model.model.layers``. None may contain another.
    run, *more_runs
        Functions that each run one forward, as in ``lambda: model(**batch)``, under the autocast
        that training uses. Each further run adds a shape. All shapes share one memory pool.
    **options
        Those of `make_graphed_callables`, other than the samples and ``_order``. A value per
        module goes by position in `layers`.

    Returns
    -------
    GraphedLayers
        A handle with ``stats`` and ``reset()``, which is also a context manager.
    """
    from ._frontends.layers import capture_layers

    capture = load_graph().make_graphed_callables
    return GraphedLayers(capture_layers(capture, layers, (run, *more_runs), options))
