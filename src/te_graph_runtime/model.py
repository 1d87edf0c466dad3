"""Graph a model as its real calls come."""

from __future__ import annotations

from typing import TYPE_CHECKING

from ._handles import GraphedModel, on_first_use

if TYPE_CHECKING:
    from torch import nn


def graph_model(
    model: nn.Module,
    *,
    memory_budget: int | None = None,
    on_fallback: str | None = None,
    audit: bool | None = None,
    direct_param_grads: bool = False,
    retain_graph_in_backward: bool = False,
    keep_graph: bool = False,
    branches: int | str | None = "auto",
) -> GraphedModel:
    """Have a model capture CUDA graphs for the calls that training makes of it.

    Call it anywhere before training, and change nothing else. The first calls of each kind run
    eagerly, and a kind that recurs is captured. The whole model becomes one graph where it can.
    Otherwise its Python runs on every call, and its kernels replay. See ``docs/graph_model.md``.

    Parameters
    ----------
    model
        The model, on any device and in any mode. Graphs that it had before are freed.
    branches, memory_budget, on_fallback, audit, keep_graph
        As for `graph_step`.
    direct_param_grads
        As for `make_graphed_callables`.
    retain_graph_in_backward
        Whether a second backward through one forward replays from the start. Otherwise a kind of
        call that gets one is captured again.

    Returns
    -------
    GraphedModel
        A handle with ``stats``, ``disabled()`` and ``reset()``. Print it for a report.
    """
    from torch import nn

    if not isinstance(model, nn.Module):
        raise TypeError(f"`model` must be an nn.Module, but got a {type(model).__name__}.")
    return on_first_use(
        [model],
        memory_budget=memory_budget,
        on_fallback=on_fallback,
        audit=audit,
        direct_param_grads=direct_param_grads,
        retain_graph_in_backward=retain_graph_in_backward,
        keep_graph=keep_graph,
        branches=branches,
    )
