"""Capture on copies of the samples, so that no replay or warm-up touches the caller's tensors.

Upstream: not sent
Test: tests/capture/test_no_trace.py::test_samples_are_neither_overwritten_nor_differentiated
"""

from te_sync.editing import Module


def apply(module: Module) -> None:
    module.find("per_callable_kwargs_keys = ...").insert_before(
        """
        sample_args, sample_kwargs = _samples.private(
            steps, sample_args, sample_kwargs, capture.frontend.shared_buffers
        )
        """
    )
