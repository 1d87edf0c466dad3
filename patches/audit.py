"""Add `audit`, which compares replays with eager calls to find what no guard can see.

Upstream: not for upstream
Test: tests/auditing/test_audit.py::test_a_changed_global_retires_the_graph
"""

from te_sync.editing import Module


def apply(module: Module) -> None:
    module.scope("make_graphed_callables").add_parameter("audit: Optional[bool] = None")
    module.find("_options.Options(...)").add_argument("audit=audit")
