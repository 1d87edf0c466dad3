"""Keep the parameters of v2.16 in their places on any upstream, and point warnings at the user.

Upstream: not for upstream
Taken over by: errors.py
Test: tests/project/test_library.py::test_deprecation_warnings_point_at_the_caller
"""

from te_sync.editing import Module

PROMISED = """
    modules, sample_args, num_warmup_iters=3, allow_unused_input=False, sample_kwargs=None,
    fp8_enabled=None, fp8_calibrating=None, fp8_recipe=None, fp8_group=None,
    fp8_weight_caching=None, enabled=None, calibrating=None, recipe=None,
    amax_reduction_group=None, cache_quantized_params=None, _order=None,
    _num_layers_per_chunk=None, pool=None, retain_graph_in_backward=False,
    _reuse_graph_input_output_buffers=False, pre_warmup_hook=None, post_warmup_hook=None
"""


def apply(module: Module) -> None:
    module.add_import("errors")
    public = module.scope("make_graphed_callables")
    public.keep_positional(PROMISED)
    warnings = public.find("warnings.warn(..., stacklevel=2)", count=5)
    warnings.find("2", count=5).replace("errors.user_stacklevel()")
