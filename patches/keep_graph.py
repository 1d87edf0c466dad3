"""Add `keep_graph`, which keeps each graph's nodes for `describe` and for export to cuda.core.

Upstream: not sent
Test: tests/inspection/test_describe.py::test_keep_graph_reaches_every_graph
"""

from te_sync.editing import Module


def apply(module: Module) -> None:
    module.scope("make_graphed_callables").add_parameter("keep_graph: bool = False")
    module.find("_options.Options(...)").add_argument("keep_graph=keep_graph")
