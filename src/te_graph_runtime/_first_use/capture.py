"""Capture one call of one module from the middle of a real step, and leave no trace on that."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Collection, Hashable, Mapping, Sequence
from typing import Any

import torch
from torch import nn

from .._adapters import fsdp
from .._compat import cuda, distributed, modes, te, torch_private
from .._core import fp8_state, trees
from .._dispatch import attach
from .._dispatch.graphed_callable import GraphedCallable
from .._frontends.callables import Frontend
from .._graphs.records import CapturedLayer
from .._graphs.shared_buffers import SharedBuffers
from ..errors import CaptureError
from .memory_budget import UnitPool


class CallCapturer:
    """Captures through the generated function, with the options of one handle."""

    def __init__(
        self, driver: Callable[..., Any], options: Mapping[str, Any], count_pools: Callable[[], int]
    ) -> None:
        self._driver, self._options, self._count_pools = driver, options, count_pools
        self._staging_buffers = SharedBuffers()

    def capture(
        self,
        unit: GraphedCallable,
        call: tuple[Sequence[Any], dict[str, Any]],
        pool: UnitPool,
        precedents: Collection[Hashable],
        watching: Callable[[], contextlib.AbstractContextManager[Any]],
        retains_graph: bool,
    ) -> CapturedLayer:
        """Capture a call under the settings that are in force now."""
        module, forward, frontend = unit.module, unit.captured, _Receiver()
        frontend.watching, options = watching, dict(self._options)
        if retains_graph and not options.get("retain_graph_in_backward"):
            frontend.has_learnt_to_retain = options["retain_graph_in_backward"] = True
        frontend.shared_buffers, frontend.pools = pool.buffers, self._count_pools()
        frontend.is_forward_only = not needs_backward()
        if torch_private.in_function_forward():  # Its graph must suit both grad modes.
            args, kwargs = _as_recomputed(call)
        else:
            (args, kwargs), frontend.precedents = call, precedents
        with contextlib.ExitStack() as stack:
            stack.enter_context(torch_private.without_saved_tensor_hooks())
            stack.enter_context(attach.hooks_lifted(module))
            stack.enter_context(attach.temporarily(module, {"forward": forward}))
            stack.enter_context(te.as_if_capturing())
            if dtype := cuda.autocast_dtype():
                stack.enter_context(torch.autocast(cuda.TYPE, dtype, cache_enabled=False))
            staged = fsdp.staged_in_forward(module, self._staging_buffers)
            frontend.staging = stack.enter_context(staged)
            warm_up = stack.enter_context(contextlib.ExitStack())

            def before_warm_up() -> None:
                if distributed.is_initialized() and not any(
                    map(modes.is_compiled, module.modules())
                ):
                    warm_up.enter_context(_NoCollectives())  # type: ignore[no-untyped-call]

            self._driver(
                (module,),
                (tuple(args),),
                sample_kwargs=(kwargs,),
                num_warmup_iters=1,
                allow_unused_input=True,
                pool=pool.handle,
                pre_warmup_hook=before_warm_up,
                post_warmup_hook=warm_up.close,
                on_fallback="silent",
                _frontend=frontend,
                **fp8_state.current_options(),
                **options,
            )
        return frontend.record


def needs_backward() -> bool:
    """A reentrant checkpoint hides the grad mode that its recomputation will have."""
    return torch.is_grad_enabled() or torch_private.in_function_forward()


def _as_recomputed(call: tuple[Sequence[Any], dict[str, Any]]) -> Any:
    tensors = trees.flatten(call)[0]
    if tensors and tensors[0].is_floating_point():
        tensors[0] = tensors[0].detach().requires_grad_()
    return trees.template("", call).build(iter(tensors))


class _Receiver(Frontend):
    needs_backward = True
    record: CapturedLayer

    def deliver(self, records: Sequence[CapturedLayer]) -> list[Any]:
        (self.record,) = records
        return list(records)

    def deliver_eager(self, module: nn.Module, name: str, policy: Any, obstacle: Any) -> Any:
        raise CaptureError(f"No graph can take this call: {obstacle}.")


class _NoCollectives(modes.DispatchMode):
    """Each rank captures at its own time, so no other would join a warm-up's collective."""

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if modes.schema_of(func).is_collective:
            raise CaptureError("It communicates with other ranks.")
        return func(*args, **(kwargs or {}))
