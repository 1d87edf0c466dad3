"""Enter the FP8 autocast around each captured call instead of patching the modules' classes.

A patched class stays wrapped when its subclass is captured after it, and turns FP8 off in a
nested module of the same class.

Upstream: not sent
Taken over by: _seams/capture.py
Test: tests/capture/test_no_trace.py::test_classes_are_left_alone
"""

from te_sync.editing import Module


def apply(module: Module) -> None:
    public, call = module.scope("make_graphed_callables"), module.scope("call_func")
    call.find("old_call_funcs[block_cls](...)").replace("self(*args, **kwargs)")
    call.extract(before=module.scope("wrap_autocast"))
    module.scope("wrap_autocast").replace("capture.call = call_func")
    public.find("old_call_funcs = {}").remove()
    public.find("wrap_autocast(module)").remove()
    public.find("for $each in old_call_funcs.items(): ...").remove()
