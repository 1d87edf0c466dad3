"""Capture what `graph_layers` saw: one capture for each shape, with the shapes sharing memory."""

from __future__ import annotations

import contextlib
import itertools
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import torch
from torch import nn

from . import _arguments, _attach, _device, _fsdp, _options
from ._callable import GraphedCallable
from ._huggingface import Adapter, CacheFilling
from ._pool import Pool
from ._watching import Sighting, Watcher

_WORKED_OUT = ("modules", "sample_args", "sample_kwargs", "_order", "_num_layers_per_chunk")
_PER_MODULE = ("enabled", "fp8_enabled", "capture_time_hooks")
_DEPRECATED = {
    "enabled": "fp8_enabled",
    "calibrating": "fp8_calibrating",
    "recipe": "fp8_recipe",
    "amax_reduction_group": "fp8_group",
}


def capture_layers(
    capture: Callable[..., Any],
    given: Iterable[nn.Module],
    runs: Sequence[Callable[[], Any]],
    options: dict[str, Any],
) -> list[GraphedCallable]:
    layers = _checked(given, runs, options)
    policy = _options.policy(options.get("on_fallback"))
    for layer in layers:
        _attach.remove(layer)
    adapters = [Adapter(layer) for layer in layers]
    with contextlib.ExitStack() as stack:
        for layer, adapter in zip(layers, adapters, strict=True):
            stack.enter_context(_attach.temporarily(layer, adapter.attributes()))
        buckets = _buckets(layers, Watcher(layers, adapters), runs)
        for layer, adapter in zip(layers, adapters, strict=True):
            stack.enter_context(_attach.hooks_lifted(layer))
            if (forward := adapter.forward()) is not None:
                stack.enter_context(_attach.temporarily(layer, {"forward": forward}))
        seen = {layers[s.layer]: s.parameters for bucket in buckets for s in bucket}
        stack.enter_context(_fsdp.staged(seen))

        parts: dict[nn.Module, list[GraphedCallable]] = {layer: [] for layer in layers}
        pool = options.pop("pool", None)
        for variants in _segments(buckets):
            with _sharing(pool, len(variants)) as handle:
                for bucket in variants:
                    modules = _capture_bucket(capture, layers, bucket, options | {"pool": handle})
                    for layer in dict.fromkeys(modules):
                        parts[layer].append(_attach.detach(layer))
            pool = None
        merged = [
            _merged(layer, _arguments.name_of(layer, i, len(layers)), parts[layer], adapter, policy)
            for i, (layer, adapter) in enumerate(zip(layers, adapters, strict=True))
        ]
    for graphed, adapter in zip(merged, adapters, strict=True):
        _attach.install(graphed, adapter.attributes())
    return merged


def _checked(given: Any, runs: Sequence[Any], options: dict[str, Any]) -> list[nn.Module]:
    layers = list(given) if isinstance(given, Iterable) else [given]
    if not layers or not all(isinstance(layer, nn.Module) for layer in layers):
        raise TypeError("`layers` must be one or more nn.Modules, such as model.model.layers.")
    if not all(map(callable, runs)):
        raise TypeError("Each run must be a function, as in `lambda: model(**batch)`.")
    for name in filter(options.__contains__, _WORKED_OUT):
        raise TypeError(f"graph_layers takes no `{name}`: it gets that from watching the runs.")
    for name in _PER_MODULE:
        if isinstance(options.get(name), (list, tuple)) and len(options[name]) != len(layers):
            raise ValueError(f"`{name}` must have one entry for each of the {len(layers)} layers.")
    inner = {child for layer in layers for child in layer.modules() if child is not layer}
    if len(set(layers)) < len(layers) or not inner.isdisjoint(layers):
        raise ValueError("List each layer once, and none that is part of another.")
    return layers


def _buckets(
    layers: Sequence[nn.Module], watcher: Watcher, runs: Sequence[Callable[[], Any]]
) -> list[list[Sighting]]:
    """Return the calls of each run."""
    buckets = [bucket for bucket in map(watcher.watch, runs) if bucket]
    called = {sighting.layer for bucket in buckets for sighting in bucket}
    for index in sorted(set(range(len(layers))) - called):
        name = _arguments.name_of(layers[index], index, len(layers))
        raise ValueError(f"No run called {name}. Leave it out of `layers`, or add a run that does.")
    return buckets


def _segments(buckets: list[list[Sighting]]) -> list[list[list[Sighting]]]:
    """Split the layers into stretches, each with its distinct variants, the largest first.

    A call picks its graph by its own arguments. Where the early layers cannot tell two runs apart,
    as an encoder cannot tell two target lengths, their graphs must stay valid beside either.
    """
    spans = [slice(None)]
    if len({tuple(s.layer for s in bucket) for bucket in buckets}) == 1:
        keys = ([sighting.key for sighting in column] for column in zip(*buckets, strict=True))
        groups = itertools.groupby(list(map(column.index, column)) for column in keys)
        ends = itertools.accumulate(len(list(group)) for _, group in groups)
        spans = list(itertools.starmap(slice, itertools.pairwise([0, *ends])))
    return [
        sorted(
            {tuple(s.key for s in bucket[span]): bucket[span] for bucket in buckets}.values(),
            key=lambda variant: -sum(sighting.size for sighting in variant),
        )
        for span in spans
    ]


@contextlib.contextmanager
def _sharing(handle: Any, variants: int) -> Iterator[Any]:
    """Yield the pool for a stretch. Its smaller variants then fit into the memory of the first."""
    if variants == 1 or not _device.available():
        yield handle
        return
    pool = Pool.of(handle or torch.cuda.graph_pool_handle())
    with pool.lending_everything():
        yield pool.handle


def _capture_bucket(
    capture: Callable[..., Any],
    layers: Sequence[nn.Module],
    bucket: Sequence[Sighting],
    options: dict[str, Any],
) -> tuple[nn.Module, ...]:
    dtype, *others = {sighting.autocast for sighting in bucket}
    if others:
        raise ValueError("These layers run under different autocast settings: graph them apart.")
    observed: dict[str, Any] = {}
    for sighting in bucket:
        observed |= sighting.quantization
    if observed:
        observed["enabled"] = tuple(s.quantization.get("enabled", False) for s in bucket)
    chosen = {
        name: value for name, value in observed.items() if _DEPRECATED.get(name) not in options
    }
    chosen["allow_unused_input"] = True
    for name, value in options.items():
        is_per_module = name in _PER_MODULE and isinstance(value, (list, tuple))
        chosen[name] = (
            tuple(value[sighting.layer] for sighting in bucket) if is_per_module else value
        )

    modules = tuple(layers[sighting.layer] for sighting in bucket)
    with contextlib.ExitStack() as stack:
        if _device.available() and (dtype or _device.autocast_dtype()):
            enabled = dtype is not None
            stack.enter_context(torch.autocast(_device.TYPE, dtype, enabled, cache_enabled=False))
        for module, sighting in zip(modules, bucket, strict=True):
            for child, mode in zip(module.modules(), sighting.modes, strict=True):
                stack.callback(setattr, child, "training", child.training)
                child.training = mode  # The run may have switched modes itself.
        token = _options.needs_backward.set(any(s.needs_backward or s.modes[0] for s in bucket))
        stack.callback(_options.needs_backward.reset, token)
        kwargs = [sighting.kwargs for sighting in bucket]
        capture(modules, [sighting.args for sighting in bucket], sample_kwargs=kwargs, **chosen)
    return modules


def _merged(
    layer: nn.Module, name: str, parts: Sequence[GraphedCallable], adapter: Adapter, policy: str
) -> GraphedCallable:
    replays = [replay for part in parts for replay in part.replays]
    kind = CacheFilling if adapter.has_met_a_cache else GraphedCallable
    first = parts[0]
    graphed = kind(layer, name, replays, policy, no_eager=first.no_eager, obstacle=first.obstacle)
    if isinstance(graphed, CacheFilling):
        graphed.adapter = adapter
    return graphed
