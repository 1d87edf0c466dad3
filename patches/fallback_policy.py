"""Add `on_fallback`, and return eager callables where there is no CUDA device to capture on.

Upstream: not sent
Test: tests/dispatch/test_policy.py::test_without_a_device_the_callables_are_eager
"""

from te_sync.editing import Module


def apply(module: Module) -> None:
    module.add_import("_preflight")
    public = module.scope("make_graphed_callables")
    public.add_parameter("on_fallback: Optional[str] = None")
    public.find("_options.Options(...)").add_argument("on_fallback=on_fallback")
    public.find("capture = ...").insert_before(
        """
        eager = _preflight.eager_callables(
            modules, (sample_args, sample_kwargs), options.policy, _order, capture_time_hooks
        )
        if eager is not None:
            return eager
        """
    )
