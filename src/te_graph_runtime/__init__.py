"""CUDA graphs for PyTorch training that give eager's result or say why they cannot.

Importing this package imports neither torch nor Transformer Engine.
"""

from __future__ import annotations

from ._api import (
    UPSTREAM_TE_COMMIT,
    UPSTREAM_TE_GRAPH_PATH,
    UPSTREAM_TE_VERSION,
    make_graphed_callables,
)
from ._generated import require_graph
from .description import GraphInfo, describe
from .errors import (
    CaptureError,
    FallbackError,
    FallbackWarning,
    GraphError,
    MissingTransformerEngine,
    ReplayError,
)
from .layers import GraphedLayers, GraphedModel, graph_layers
from .model import graph_model
from .pipeline import PipelineOrder, pipeline_order
from .step import GraphedStep, graph_step
from .swap import replace_in_te
from .trainer import GraphedTrainer, graph_trainer

__all__ = [
    "UPSTREAM_TE_COMMIT",
    "UPSTREAM_TE_GRAPH_PATH",
    "UPSTREAM_TE_VERSION",
    "CaptureError",
    "FallbackError",
    "FallbackWarning",
    "GraphError",
    "GraphInfo",
    "GraphedLayers",
    "GraphedModel",
    "GraphedStep",
    "GraphedTrainer",
    "MissingTransformerEngine",
    "PipelineOrder",
    "ReplayError",
    "describe",
    "graph_layers",
    "graph_model",
    "graph_step",
    "graph_trainer",
    "make_graphed_callables",
    "pipeline_order",
    "replace_in_te",
]

require_graph()
