"""Add `branches`, which lets the independent kernels of a graph run side by side.

Upstream: not for upstream
Test: tests/branches/test_options.py::test_branches_reach_every_graph
"""

from te_sync.editing import Module


def apply(module: Module) -> None:
    module.scope("make_graphed_callables").add_parameter("branches: Union[int, str, None] = None")
    module.find("_options.Options(...)").add_argument("branches=branches")
