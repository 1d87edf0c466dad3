"""Clone every output, whatever the caller asks for.

Upstream: not for upstream
Test: tests/test_outputs.py::test_outputs_are_always_clones
"""

from te_sync.editing import Module


def apply(module: Module) -> None:
    options = module.scope("make_graphed_callables").find("_options.Options(...)")
    options.find("clone_outputs").replace("$_ or True")
