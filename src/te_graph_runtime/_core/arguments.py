"""Accept the arguments of ``make_graphed_callables`` as people write them, or say what is wrong."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import nn

from . import schedule


class Function(nn.Module):
    """A plain function as a module. The modules that it calls become its children."""

    def __init__(self, function: Callable[..., Any], training: bool) -> None:
        super().__init__()
        vars(self)["forward"] = function
        self.training = training
        if isinstance(owner := getattr(function, "__self__", None), nn.Module):
            self.adopt(owner)

    def adopt(self, module: nn.Module) -> None:
        if module not in set(self.modules()):
            self.add_module(f"{type(module).__name__}_{len([*self.children()])}", module)

    @contextlib.contextmanager
    def adopting(self, prepare: Callable[[nn.Module], None]) -> Iterator[None]:
        """Adopt and `prepare` each module just before the function runs it."""

        def hook(module: nn.Module, _: Any) -> None:
            self.adopt(module)
            prepare(module)

        with nn.modules.module.register_module_forward_pre_hook(hook):
            yield


def names_of(modules: Sequence[nn.Module]) -> list[str]:
    """Return what messages call each module: its class, and its position if there are several."""
    named = [m.forward if isinstance(m, Function) else type(m) for m in modules]
    names = [getattr(each, "__name__", type(each).__name__) for each in named]
    return names if len(names) == 1 else [f"{name}[{i}]" for i, name in enumerate(names)]


def span_of(names: Sequence[str]) -> str:
    return names[0] if len(names) == 1 else f"{names[0]} to {names[-1]}"


def as_tuple(value: Any) -> tuple[Any, ...]:
    return value if isinstance(value, tuple) else (value,)


def normalise(
    modules: Any, sample_args: Any, sample_kwargs: Any, enabled: Any, order: Any, chunks: Any
) -> tuple[Any, Any, Any, Any]:
    """Return modules, samples and `enabled` with tuples for lists and modules for functions."""
    is_many = isinstance(modules, (tuple, list, nn.ModuleList))
    callables = tuple(modules) if is_many else (modules,)
    enabled = tuple(map(bool, enabled)) if isinstance(enabled, (tuple, list)) else bool(enabled)
    if not callables:
        raise ValueError("`modules` is empty: there is nothing to capture.")
    for candidate in callables:
        if not callable(candidate):
            raise TypeError(f"Cannot capture a {type(candidate).__name__}: it is not callable.")
    modes = [item.training for item in callables if isinstance(item, nn.Module)]
    if len(modes) < len(callables) and any(as_tuple(enabled)):
        raise TypeError("Quantization needs modules: wrap each plain function in an nn.Module.")
    training = all(modes) if modes else torch.is_grad_enabled()
    callables = tuple(c if isinstance(c, nn.Module) else Function(c, training) for c in callables)

    all_args = _sequence(sample_args, "sample_args") if is_many else (sample_args,)
    all_args = tuple(
        _sequence(args, f"sample_args[{i}]" if is_many else "sample_args")
        for i, args in enumerate(all_args)
    )
    if sample_kwargs is None:
        all_kwargs: tuple[Any, ...] = (None,) * len(all_args)
    else:
        all_kwargs = _sequence(sample_kwargs, "sample_kwargs") if is_many else (sample_kwargs,)
    if len(all_kwargs) != len(all_args) or not all(
        kwargs is None or isinstance(kwargs, Mapping) for kwargs in all_kwargs
    ):
        raise ValueError(f"sample_kwargs must be one dict for each of the {len(all_args)} samples.")
    all_kwargs = tuple(dict(kwargs or {}) for kwargs in all_kwargs)
    schedule.steps(len(callables), len(all_args), order, chunks)
    if is_many:
        return callables, all_args, all_kwargs, enabled
    return callables[0], all_args[0], all_kwargs[0], enabled


def _sequence(value: Any, name: str) -> tuple[Any, ...]:
    if not isinstance(value, (tuple, list)):
        raise TypeError(
            f"`{name}` must be a tuple or a list, but got a {type(value).__name__}. A single"
            " item needs a comma: (x,)."
        )
    return tuple(value)
