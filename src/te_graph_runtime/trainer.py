"""Graph the steps that a trainer makes."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from ._generated import load_graph
from ._handles import StepHandle


class GraphedTrainer(StepHandle):
    """What `graph_trainer` returns.

    Its ``stats`` count the steps of training and of evaluation. Printing it gives a step's report,
    which also says whether padding to fewer shapes would pay. It is a context manager too, and
    leaving its ``with`` block calls ``reset()``.
    """

    def __init__(self, trainer: Any, options: Mapping[str, Any]) -> None:
        from ._dispatch.live_trainer import runner_for

        self._runner = runner_for(trainer, load_graph().make_graphed_callables, options)


def graph_trainer(
    trainer: Any,
    *,
    branches: int | str | None = "auto",
    memory_budget: int | None = None,
    on_fallback: str | None = None,
    audit: bool | None = None,
    keep_graph: bool = False,
) -> GraphedTrainer:
    """Have a trainer replay its steps from CUDA graphs, with clipping and the optimizer.

    Call it before training, and change nothing else. The trainer's own Python and its callbacks run
    as they always do. See ``docs/graph_trainer.md``.

    Parameters
    ----------
    trainer
        A ``Trainer`` of transformers or Lightning, or of a subclass, such as those of TRL. Graphs
        that it had before are freed.
    branches, memory_budget, on_fallback, audit, keep_graph
        As for `graph_step`.

    Returns
    -------
    GraphedTrainer
        A handle with ``stats``, ``tier``, ``disabled()`` and ``reset()``. Print it for a report.
    """
    from ._compat.trainers import is_a_trainer
    from ._core.options import check

    if not is_a_trainer(trainer):
        raise TypeError(
            "`trainer` must be a Trainer of transformers or Lightning, but got a"
            f" {type(trainer).__name__}. For a loop of your own, give its step to graph_step. For"
            " another trainer, give its model to graph_model."
        )
    options = {
        "branches": branches,
        "memory_budget": memory_budget,
        "on_fallback": on_fallback,
        "audit": audit,
        "keep_graph": keep_graph,
    }
    check(options)
    return GraphedTrainer(trainer, options)
