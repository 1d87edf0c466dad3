"""Add `clone_outputs`, for callers who keep outputs across calls.

Upstream: not sent
Test: tests/replay/test_outputs.py::test_clone_outputs_keeps_earlier_results
"""

from te_sync.editing import Module


def apply(module: Module) -> None:
    module.scope("make_graphed_callables").add_parameter("clone_outputs: bool = False")
    module.find("_options.Options(...)").add_argument("clone_outputs=clone_outputs")
