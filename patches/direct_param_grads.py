"""Add `direct_param_grads`, which accumulates without an autograd edge for each parameter.

Upstream: not sent
Test: tests/replay/test_direct.py::test_parameters_are_not_inputs_of_the_node
"""

from te_sync.editing import Module


def apply(module: Module) -> None:
    module.scope("make_graphed_callables").add_parameter("direct_param_grads: bool = False")
    module.find("_options.Options(...)").add_argument("direct_param_grads=direct_param_grads")
