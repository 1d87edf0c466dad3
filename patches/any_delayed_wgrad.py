"""Give delayed weight gradients to any module with `need_backward_dw()` and `backward_dw()`.

Warm-up hooks only the modules that it must know about, so others run exactly as they will in
the capture, and a compiled layer is not compiled again.

Upstream: not sent
Taken over by: _graphs/delayed_wgrad.py, _compat/te.py
Test: tests/replay/test_wgrad.py::test_backward_dw_runs_for_a_plain_module
"""

from te_sync.editing import Module


def apply(module: Module) -> None:
    module.add_import("_wgrad")
    module.scope("hook_fn").find("modules = set()").replace(
        "modules = {module} if _wgrad.is_delayed(module) else set()"
    )
    module.scope("hook_fn").watch()  # It sees only the classes in `MODULE_TYPES`.
    hooking = module.find("for module in func.modules(): ...")
    hooking.find("func.modules()").replace("filter(_wgrad.is_of_interest, $_)")
