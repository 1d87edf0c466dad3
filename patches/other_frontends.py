"""Let our other entry points drive a capture, and take its records instead of callables.

Upstream: not for upstream
Test: tests/frontends/test_layers.py::test_one_call_trains_like_eager_and_leaves_no_trace
"""

from te_sync.editing import Module


def apply(module: Module) -> None:
    public = module.scope("make_graphed_callables")
    public.add_parameter("_frontend=None")
    public.find("_preflight.eager_callables(...)").add_argument("frontend=_frontend")
    public.find("_capture.Capture(...)").add_argument("frontend=_frontend")
