"""Let callers skip the wait for the GPU that comes before warm-up.

Upstream: not sent
Test: tests/test_cuda_runtime.py::test_capture_without_waiting
"""

from te_sync.editing import Module


def apply(module: Module) -> None:
    public, inner = module.scope("make_graphed_callables"), module.scope("_make_graphed_callables")
    for function in (public, inner):
        function.add_parameter("wait: bool = True")
    public.find("_make_graphed_callables(...)").add_argument("wait=wait")
    inner.find("torch.cuda.synchronize()", count=2).replace("if wait:\n    $_")
