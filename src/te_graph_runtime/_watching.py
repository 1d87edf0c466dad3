"""Run a model once, without a trace, to see how it calls its layers."""

from __future__ import annotations

import functools
import warnings
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from . import _device, _fsdp, _quantization, _samples, _te, _trees
from ._huggingface import Adapter
from ._isolation import Isolation


@dataclass
class Sighting:
    """One call of one layer."""

    layer: int
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    #: The mode of the layer and of each module in it.
    modes: tuple[bool, ...]
    needs_backward: bool
    autocast: torch.dtype | None
    #: The options of ``make_graphed_callables`` for the precision at which the call ran.
    quantization: dict[str, Any]
    #: Under FSDP these are not the ones that the layer has between steps.
    parameters: list[_fsdp.Slot]

    @property
    def key(self) -> Hashable:
        context = self.modes, self.needs_backward, self.autocast, repr(self.quantization)
        return self.layer, context, _samples.key(self.args, self.kwargs)

    @property
    def size(self) -> int:
        return sum(tensor.nbytes for tensor in _trees.flatten((self.args, self.kwargs))[0])


class Watcher:
    def __init__(self, layers: Sequence[nn.Module], adapters: Sequence[Adapter]) -> None:
        self._layers, self._adapters = layers, adapters

    def watch(self, run: Callable[[], Any]) -> list[Sighting]:
        """Return the calls that `run` makes of the layers, in order."""
        self._sightings: list[Sighting] = []
        self._met: set[nn.Module] = set()
        with Isolation() as self._undo:
            undo = self._undo
            if _device.available():
                undo.enter_context(_device.generators_kept(_te.get_all_rng_states().values()))
            undo.enter_context(warnings.catch_warnings())
            warnings.filterwarnings("ignore", ".*global hooks on modules")
            # No backward follows, so no activation needs to be kept.
            undo.enter_context(torch.autograd.graph.saved_tensors_hooks(_discard, _no_backward))
            for index, layer in enumerate(self._layers):
                self._meet(layer)
                enter = torch.compiler.disable(functools.partial(self._enter, index))
                leave = torch.compiler.disable(self._look_around)
                undo.enter_context(layer.register_forward_pre_hook(enter, with_kwargs=True))
                undo.enter_context(layer.register_forward_hook(leave))
            self._look_around()
            undo.callback(lambda: self._lookout.remove())
            run()
        return self._sightings

    def _look_around(self, *_: Any) -> None:
        """Meet the rest of the model as it runs. Inside a layer, that would upset torch.compile."""
        meet = torch.compiler.disable(self._meet)
        self._lookout = nn.modules.module.register_module_forward_pre_hook(meet)

    def _meet(self, module: nn.Module, *_: Any) -> None:
        if module in self._met:
            return
        new = [child for child in module.modules() if child not in self._met]
        self._met.update(new)
        self._undo.shield_buffers(module)
        for child in new:
            self._undo.enter_context(_quantization.scales_kept(child))
            if _fsdp.is_sharded(child):
                self._undo.callback(child.reshard)  # type: ignore[arg-type]

    def _enter(self, index: int, layer: nn.Module, args: Any, kwargs: dict[str, Any]) -> None:
        self._lookout.remove()
        call = self._adapters[index].without_cache(args, kwargs)[:2]
        copies = (
            t.detach().clone().requires_grad_(t.requires_grad) for t in _trees.flatten(call)[0]
        )
        args, kwargs = _trees.template("", call).build(copies)
        modes = tuple(module.training for module in layer.modules())
        tensors = *_trees.flatten(call)[0], *layer.parameters()
        flows = torch.is_grad_enabled() and any(tensor.requires_grad for tensor in tensors)
        context = modes, flows, _device.autocast_dtype(), _quantization.current_options()
        self._sightings.append(Sighting(index, args, kwargs, *context, _fsdp.slots(layer)))


def _discard(tensor: Tensor) -> None:
    return None


def _no_backward(_: None) -> Tensor:
    raise RuntimeError("graph_layers watches only a forward: take the backward out of `run`.")
