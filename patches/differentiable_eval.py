"""Let `graph_layers` capture a backward for layers in eval mode, when its run needs one.

Upstream: not sent
Test: tests/frontends/test_layers.py::test_layers_in_eval_mode_train_too
"""

from te_sync.editing import Module


def apply(module: Module) -> None:
    module.find("is_training = $all_train").replace(
        "is_training = $all_train or capture.frontend.needs_backward"
    )
