"""Capture layers that FSDP2 has sharded, which have hooks and no fixed parameter addresses.

Upstream: not sent
Test: tests/adapters/test_distributed.py::test_fsdp_layers_captured_by_hand
"""

from te_sync.editing import Module


def apply(module: Module) -> None:
    module.find("saved_fp8_tensors = ...").insert_before("capture.stage_sharded_layers(modules)")
