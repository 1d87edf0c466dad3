"""Turn the records of a finished capture into the callables that the user gets."""

from __future__ import annotations

import functools
from collections.abc import Callable, Collection, Mapping
from typing import TYPE_CHECKING, Any

from torch import nn

from . import _attach, _policy, _te, _wgrad
from ._callable import GraphedCallable
from ._quantization import Quantization
from ._record import Record, Wgrad
from ._replay import Replay
from .errors import CaptureError, Mismatch

if TYPE_CHECKING:
    from ._capture import Capture


def assemble(
    capture: Capture,
    *,
    visited: Mapping[int, Collection[nn.Module]],
    wgrads: _wgrad.DelayedGradients,
    register_fp8: Callable[[nn.Module, Collection[nn.Module]], None],
    quantized: Mapping[int, bool],
    recipe: Any,
) -> list[Any]:
    """`visited` holds the TE and delayed-wgrad modules that each entry ran, and `quantized` says
    by a module's id whether it was captured with quantization on."""
    options = capture.options
    replays: dict[int, list[Replay]] = {}
    for entry, recording in sorted(capture.recordings.items()):
        record, module = recording.record, capture.modules[capture.layers[entry]]
        record.horizon = record.forward.pool.clock
        traits = capture.traits[entry]
        if traits.draws_on_the_host and traits.entry == entry:
            baked = Mismatch("host_random", "it draws random numbers on the CPU")
            _policy.report(options.policy, record.name, baked, "Every replay repeats one draw")
        ran = visited.get(entry, ())
        if any(isinstance(child, _te.MODULE_TYPES) for child in ran):
            register = functools.partial(register_fp8, module, ran)
            enabled = quantized[id(module)]
            record.quantization = Quantization(enabled, options.calibrating, recipe, register)
            _refuse_hidden_delayed_scaling(record, ran)
        if graph := capture.wgrad_graphs.get(entry):
            delayed = [m for m in module.modules() if m in ran and _wgrad.is_delayed(m)]
            record.wgrad = Wgrad(graph, delayed, wgrads.of(entry))
        # Without `_order`, a module that is listed twice is one callable with two graphs.
        replays.setdefault(entry if capture.is_scheduled else id(module), []).append(Replay(record))

    results, made = [], {}
    for entry, layer in sorted(capture.layers.items()):
        module = capture.modules[layer]
        key = entry if capture.is_scheduled else id(module)
        if key not in made:
            no_eager = _why_not_eager(capture, replays[key][0].record)
            graphed = GraphedCallable(
                module, capture.names[layer], replays[key], options.policy, no_eager=no_eager
            )
            made[key] = graphed if capture.is_scheduled else _attach.install(graphed)
        results.append(made[key])
    return results


def _why_not_eager(capture: Capture, record: Record) -> str | None:
    if capture.is_scheduled:
        return "`_order`"
    if capture.has_hooks:
        return "capture_time_hooks"
    return "a delayed wgrad" if record.wgrad else None


def _refuse_hidden_delayed_scaling(record: Record, ran: Collection[nn.Module]) -> None:
    assert record.quantization is not None
    if not record.quantization.is_delayed and any(
        vars(module).get("fp8")
        and isinstance(vars(module)["fp8_meta"]["recipe"], _te.DelayedScaling)
        for module in ran
    ):
        raise CaptureError(
            f"{record.name} turns delayed scaling on inside its forward, so replays would never"
            " update the scales. Enter TE's autocast outside it, and capture with enabled=True."
        )
