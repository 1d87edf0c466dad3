"""Put everything back when a capture fails, so that training and the next capture can go on.

Upstream: not sent
Taken over by: _seams/capture.py
Test: tests/capture/test_failure.py::test_state_is_as_before_and_the_next_capture_works
"""

from te_sync.editing import Module


def apply(module: Module) -> None:
    public = module.scope("make_graphed_callables")
    module.find("module.register_forward_hook(hook_fn)").replace(
        "capture.cleanup.enter_context($_)"
    )

    capturing = public.find("with _isolation.Isolation() as $name: ...")
    restoring = public.find("if ...: ...", containing="torch.cuda.set_rng_state(...)")
    restoring.through("restore_fp8_tensors(...)").extract(
        "def restore_state():\n    $_", before=capturing
    )
    capturing.replace("capture.cleanup.callback(restore_state)\n$_")

    public.find("set_capture_end()").remove()
    public.find("set_capture_start()").through("return graphed_callables").replace(
        """
        with capture.scope(modules, (sample_args, sample_kwargs)):
            capture.cleanup.callback(set_capture_end)
            $_
        """
    )
