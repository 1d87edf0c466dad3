"""Let the caller own input gradients and delayed weight gradients too.

`backward_dw()` publishes every `.grad` that it assigned at capture: upstream leaves it None after
`zero_grad()`, and the weight stops training. The opt-out also has its first spelling.

Upstream: extends TE #2937; not sent
Taken over by: _graphs/ownership.py, _graphs/delayed_wgrad.py
Test: tests/replay/test_wgrad.py::test_weights_keep_training_after_zero_grad
"""

from te_sync.editing import Module


def apply(module: Module) -> None:
    module.add_import("_ownership")
    public, inner = module.scope("make_graphed_callables"), module.scope("_make_graphed_callables")
    public.add_parameter("_clone_param_grads_on_return: bool = True")
    public.find("set_capture_start()").insert_before(
        "clone_param_grads_on_return = clone_param_grads_on_return and _clone_param_grads_on_return"
    )
    module.scope("Graphed.backward").find("return $grads").replace(
        "return _ownership.handed_over($grads, [True] * (3 + len_user_args))"
    )

    inner.find("need_bwd_dw_graph = {}").insert_after("wgrads = _wgrad.DelayedGradients()")
    for entry in ("per_callable_bwd_idx", "bwd_idx"):
        captured = inner.find(f"for module in visited_te_modules[{entry}]: ...")
        captured.find("module.backward_dw()").replace(f"wgrads.capture({entry}, module)")
    inner.find("module.backward_dw()").replace("wgrads.warm_up(module)")
    module.scope("backward_dw").find("$graph.replay()").insert_after(
        "_wgrad.publish(wgrads.of(graph_idx))"
    )
