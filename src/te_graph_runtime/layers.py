"""Graph the layers of a whole model by watching it run."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from typing import TYPE_CHECKING, Any

from ._generated import load_graph
from ._handles import GraphedLayers, GraphedModel, on_first_use

if TYPE_CHECKING:
    from torch import nn

__all__ = ["GraphedLayers", "GraphedModel", "graph_layers"]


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
    from ._dispatch.runs import capture_layers, listed

    if run is None and not more_runs:
        return on_first_use(listed(layers), **options)
    capture = load_graph().make_graphed_callables
    return GraphedLayers(*capture_layers(capture, layers, (run, *more_runs), options))  # type: ignore[arg-type]
