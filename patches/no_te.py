"""Take every TE name from one adapter, so that plain modules need only PyTorch.

With TE installed, its modules must see TE's own capture flag, and the flag for FP8 weight
caching is set in the way that the installed release has.

Upstream: not for upstream
Taken over by: _compat/te.py, _core/memory.py
Test: tests/compat/test_without_te.py::test_plain_modules_replay
"""

from te_sync.editing import Module


def apply(module: Module) -> None:
    module.redirect_imports("_te")
    module.add_import("_te")
    module.find("_IS_GRAPH_CAPTURING = True").insert_after("_te.set_capture_start()")
    end = module.scope("set_capture_end")
    end.find("_IS_GRAPH_CAPTURING = False").insert_after("_te.set_capture_end()")

    module.find("if cache_quantized_params: ...", containing="FP8GlobalStateManager").replace(
        "if cache_quantized_params:\n    _te.set_weight_flag(False)"
    )
    module.scope("make_graphed_callables").find("set_capture_start()").insert_before(
        """
        _te.require_for(
            enabled=enabled,
            calibrating=calibrating,
            recipe=recipe,
            amax_reduction_group=amax_reduction_group,
            cache_quantized_params=cache_quantized_params,
        )
        """
    )
