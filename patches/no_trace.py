"""Keep warm-up and capture away from buffers, gradients, gradient hooks and TE's weight flag.

Upstream: not sent
Test: tests/capture/test_no_trace.py::test_buffers_keep_their_values_and_addresses
"""

from te_sync.editing import Module


def apply(module: Module) -> None:
    module.add_import("_isolation")
    module.find("graphed_callables = _make_graphed_callables(...)").replace(
        "with _isolation.Isolation() as capture.isolation:\n    $_"
    )
