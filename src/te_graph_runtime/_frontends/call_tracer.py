"""Run a model once, without a trace, to see how it calls its layers."""

from __future__ import annotations

import functools
import warnings
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from .._adapters import fsdp
from .._adapters.huggingface import LayerAdapter
from .._capture import static_inputs
from .._capture.state_restorer import StateRestorer
from .._compat import cuda, te
from .._core import trees
from .._guards import quantization


@dataclass
class ObservedCall:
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
    parameters: list[fsdp.ParameterRef]

    @property
    def key(self) -> Hashable:
        context = self.modes, self.needs_backward, self.autocast, repr(self.quantization)
        return self.layer, context, static_inputs.key(self.args, self.kwargs)

    @property
    def size(self) -> int:
        return sum(tensor.nbytes for tensor in trees.flatten((self.args, self.kwargs))[0])


class CallTracer:
    """Notes each call that a run makes of some layers, and then undoes the run."""

    def __init__(self, layers: Sequence[nn.Module], adapters: Sequence[LayerAdapter]) -> None:
        self._layers, self._adapters = layers, adapters

    def trace(self, run: Callable[[], Any]) -> list[ObservedCall]:
        """Return the calls that `run` makes of the layers, in order."""
        self._observed_calls: list[ObservedCall] = []
        self._met: set[nn.Module] = set()
        with StateRestorer() as self._undo:
            undo = self._undo
            if cuda.available():
                undo.enter_context(cuda.generators_kept(te.get_all_rng_states().values()))
            undo.enter_context(warnings.catch_warnings())
            warnings.filterwarnings("ignore", ".*global hooks on modules")
            # No backward follows, so no activation needs to be kept.
            undo.enter_context(torch.autograd.graph.saved_tensors_hooks(_discard, _no_backward))
            for index, layer in enumerate(self._layers):
                self._meet(layer)
                enter = torch.compiler.disable(functools.partial(self._enter, index))
                leave = torch.compiler.disable(self._hook_all_modules)
                undo.enter_context(layer.register_forward_pre_hook(enter, with_kwargs=True))
                undo.enter_context(layer.register_forward_hook(leave))
            self._hook_all_modules()
            undo.callback(lambda: self._global_hook.remove())
            run()
        return self._observed_calls

    def _hook_all_modules(self, *_: Any) -> None:
        """Meet the rest of the model as it runs. Inside a layer, that would upset torch.compile."""
        meet = torch.compiler.disable(self._meet)
        self._global_hook = nn.modules.module.register_module_forward_pre_hook(meet)

    def _meet(self, module: nn.Module, *_: Any) -> None:
        if module in self._met:
            return
        new = [child for child in module.modules() if child not in self._met]
        self._met.update(new)
        self._undo.shield_buffers(module)
        for child in new:
            self._undo.enter_context(quantization.scales_kept(child))
            if fsdp.is_sharded(child):
                self._undo.callback(child.reshard)  # type: ignore[arg-type]

    def _enter(self, index: int, layer: nn.Module, args: Any, kwargs: dict[str, Any]) -> None:
        self._global_hook.remove()
        call = self._adapters[index].without_cache(args, kwargs)[:2]
        copies = (
            t.detach().clone().requires_grad_(t.requires_grad) for t in trees.flatten(call)[0]
        )
        args, kwargs = trees.template("", call).build(copies)
        modes = tuple(module.training for module in layer.modules())
        tensors = *trees.flatten(call)[0], *layer.parameters()
        flows = torch.is_grad_enabled() and any(tensor.requires_grad for tensor in tensors)
        context = modes, flows, cuda.autocast_dtype(), quantization.current_options()
        self._observed_calls.append(
            ObservedCall(index, args, kwargs, *context, fsdp.parameter_refs(layer))
        )


def _discard(tensor: Tensor) -> None:
    return None


def _no_backward(_: None) -> Tensor:
    raise RuntimeError("graph_layers watches only a forward: take the backward out of `run`.")
