"""Accept constants among the arguments and outputs, lists for tuples, and plain functions.

A malformed `_order` is refused before any GPU work.

Upstream: not sent
Test: tests/capture/test_arguments.py::test_constants_nested_in_arguments_and_outputs_replay
"""

from te_sync.editing import Module


def apply(module: Module) -> None:
    module.add_import("_arguments", "_samples")
    module.find("options = ...").insert_before(
        """
        modules, sample_args, sample_kwargs, enabled = _arguments.normalise(
            modules, sample_args, sample_kwargs, enabled, _order, _num_layers_per_chunk
        )
        """
    )
    module.find("from torch.utils._pytree import tree_flatten as _tree_flatten").replace(
        "from ._seams import flatten as _tree_flatten"
    )
    module.find("sample_args_keys = ...").through("sample_keys = ...").replace(
        """
        sample_keys = _samples.key(
            sample_args[per_callable_fwd_idx], sample_kwargs[per_callable_fwd_idx]
        )
        """
    )
