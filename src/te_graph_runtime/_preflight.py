"""Decide, before any GPU work, whether there is anything to capture on."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import nn

from . import _arguments, _attach, _device, _hooks, _policy, _te, _trees, _wgrad
from ._callable import GraphedCallable
from .errors import Mismatch


def device_of(modules: Sequence[nn.Module], samples: Any) -> torch.device | Mismatch:
    """Return the device to capture on, or why there is none."""
    if not _device.available():
        return Mismatch("no_cuda", "there is no CUDA device")
    parameters = {p.device for module in modules for p in module.parameters()}
    buffers = {buffer.device for module in modules for buffer in module.buffers()}
    devices = parameters | buffers | {tensor.device for tensor in _trees.all_tensors(samples)}
    usable = {device for device in devices if device.type == _device.TYPE}
    if stray := (parameters if usable else devices) - usable:
        return Mismatch("no_cuda", f"it is on {stray.pop()}, not on a CUDA device")
    if len(usable) > 1:
        raise ValueError(f"One call captures on one device, but found {sorted(map(str, usable))}.")
    return usable.pop() if usable else torch.device(_device.TYPE)


def eager_callables(modules: Any, samples: Any, policy: str, order: Any, hooks: Any) -> Any:
    """Return eager stand-ins for the graphed callables if no capture is possible, else None."""
    layers = _arguments.as_tuple(modules)
    names = [_arguments.name_of(layer, i, len(layers)) for i, layer in enumerate(layers)]
    subject = names[0] if len(names) == 1 else f"{names[0]} to {names[-1]}"
    if _te.LOAD_ERROR:
        detail = f"Transformer Engine is installed but cannot load ({_te.LOAD_ERROR})"
        _policy.report(policy, subject, Mismatch("te_import", detail), "Going on without it")
    obstacle = device_of(layers, samples)
    if not isinstance(obstacle, Mismatch):
        return None
    children = (child for layer in layers for child in layer.modules())
    needs = {
        "`_order`": order is not None,
        "capture_time_hooks": _hooks.any_given(_hooks.canonical(len(layers), hooks)),
        "a delayed wgrad": any(map(_wgrad.is_needed, children)),
    }
    for need in filter(needs.get, needs):
        raise _policy.error(subject, obstacle, f"Eager execution cannot stand in for {need}")
    _policy.report(policy, subject, obstacle, "It runs eagerly")
    results = tuple(
        _attach.install(GraphedCallable(layer, name, [], policy, obstacle=obstacle))
        for layer, name in zip(layers, names, strict=True)
    )
    return results if isinstance(modules, tuple) else results[0]
