"""Tensors that a forward keeps on its modules from call to call.

A graph never reads or writes these in place. What the forward reads is loaded into static inputs
of its own, like an argument. What it stores is an output, and each replay assigns a copy. So the
module holds ordinary tensors, whichever graph or eager call made them, and whoever else has them.

A gradient flows through both: back to a weight that a hook has computed, and in from a stored
auxiliary loss, which is an output of the autograd node like any that the forward returns.
"""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Collection, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from .._core import autograd_graph, memory, trees
from .._core.patching import MISSING
from .._tracing.ledger import Change, Place, Store
from ..errors import Cause, Mismatch, ReplayError
from .outputs import Pick, renewer

SETUP = Mismatch(Cause.SETUP, "its state is not set up yet")


class LoadedState:
    """The state that one graph reads, and the static inputs that it reads it from."""

    def __init__(
        self,
        paths: Sequence[Place],
        required: Sequence[Place],
        flowing: Collection[Place],
    ) -> None:
        """At the `required` places the forward only looks whether something is there. The state at
        the `flowing` ones may need a gradient."""
        self._paths, self._required = paths, required
        values = [path.get() for path in paths]
        self._templates = [trees.template(p.name, v) for p, v in zip(paths, values, strict=True)]
        self.inputs = [
            tensor.detach().clone().requires_grad_(tensor.requires_grad and path in flowing)
            for path, value in zip(paths, values, strict=True)
            for tensor in trees.flatten(value)[0]
        ]

    def __bool__(self) -> bool:
        return bool(self._paths or self._required)

    @contextlib.contextmanager
    def installed(self, tensors: Sequence[Tensor]) -> Iterator[None]:
        """Put these tensors, which are like the static inputs, in the state's place."""
        # The forward may give them other ``.data``.
        inputs = (tensor if tensor.requires_grad else tensor.detach() for tensor in tensors)
        with contextlib.ExitStack() as stack:
            for path, template in zip(self._paths, self._templates, strict=True):
                if any(isinstance(leaf, trees.TensorSpec) for leaf in template.leaves()):
                    stack.callback(path.store, Store.ASSIGN, path.get())
                    path.store(Store.ASSIGN, template.build(inputs))
            yield

    def gather(self) -> list[Tensor] | Mismatch:
        """Return the tensors to load for a call, or how the state differs from the captured."""
        tensors: list[Tensor] = []
        problems: list[Mismatch] = []
        for path, template in zip(self._paths, self._templates, strict=True):
            template.match(value := path.get(), tensors, problems)
            if problems:
                detail = problems[0].detail
                return SETUP if _is_blank(value) else Mismatch(Cause.ATTRIBUTE, detail)
        pairs = zip(tensors, self.inputs, strict=True) if torch.is_grad_enabled() else ()
        if any(tensor.requires_grad and not static.requires_grad for tensor, static in pairs):
            return Mismatch(Cause.ATTRIBUTE, "the state on its module now needs a gradient")
        return SETUP if any(_is_blank(path.get()) for path in self._required) else tensors


class StoredState:
    """What one graph's pass leaves in lasting objects, and where."""

    def __init__(
        self,
        changes: Sequence[Change],
        roots: Sequence[Tensor],
        keep: Callable[[Tensor], Tensor],
        is_external: Callable[[Tensor], bool],
        flowing: Sequence[Change] = (),
    ) -> None:
        """A tensor that shares memory with one of the `roots` will do so with that output. The
        `flowing` changes come with the result, as `with_histories` has joined them."""
        self.histories = [change.place for change in flowing]
        self._flowing = [(change.place, change.how) for change in flowing]
        changes = [change for change in changes if change.place not in self.histories]
        self._places = [(change.place, change.how) for change in changes]
        self._template = trees.template("", [change.value for change in changes], host=True)
        named = [(t, c.place.name) for c in changes for t in trees.all_tensors(c.value)]
        self._order = [id(tensor) for tensor, _ in named]
        outputs = {
            (memory.address(r), r.dtype): i for i, r in enumerate(roots) if memory.address(r)
        }
        self._sources: dict[int, tuple[Pick, bool, str]] = {}
        self.shares_outputs = False
        for tensor, name in named:
            if is_external(tensor):
                pick = renewer(tensor, True)
            elif (index := outputs.get((memory.address(tensor), tensor.dtype))) is not None:
                pick, self.shares_outputs = _view_of(index, tensor), True
            else:
                pick = renewer(keep(tensor), False)
            self._sources[id(tensor)] = pick, tensor.requires_grad, name

    def __bool__(self) -> bool:
        return bool(self._places or self._flowing)

    def assign(self, grad: bool, roots: Sequence[Tensor] = (), result: Any = None) -> Any:
        """Store what the last replay computed, and return the forward's own part of the `result`.
        `grad` is whether autograd was recording it."""
        fresh = {}
        for key, (pick, requires_grad, name) in self._sources.items():
            fresh[key] = pick(roots, ())
            if grad and requires_grad:
                fresh[key] = _dead_end(name, fresh[key].requires_grad_())
        values = self._template.build(map(fresh.__getitem__, self._order))
        for (path, how), value in zip(self._places, values, strict=True):
            path.store(how, value)
        if not self._flowing:
            return result
        for (path, how), value in zip(self._flowing, result[1], strict=True):
            path.store(how, value)
        return result[0]


def has_a_history(value: Any) -> bool:
    return not all(map(autograd_graph.is_leaf, trees.all_tensors(value)))


def with_histories(result: Any, stored: Sequence[Any]) -> Any:
    """Join a forward's result and the values with a history that it has stored."""
    return (result, list(stored)) if stored else result


def _view_of(index: int, tensor: Tensor) -> Pick:
    place = tensor.shape, tensor.stride(), tensor.storage_offset()
    return lambda roots, _: roots[index].detach().as_strided(*place).detach()


class _DeadEnd(torch.autograd.Function):
    """Marks a stored tensor whose history a capture with no eager route leaves out."""

    @staticmethod
    def forward(ctx: Any, name: str, tensor: Tensor) -> Tensor:
        ctx.attribute = name
        return tensor.detach()

    @staticmethod
    def backward(ctx: Any, *_: Tensor) -> Any:
        raise ReplayError(
            f"No gradient can flow through `{ctx.attribute}`, which a graphed forward stores on its"
            " module. Return it from the forward."
        )


_dead_end: Any = _DeadEnd.apply


def _is_blank(value: Any) -> bool:
    """Say whether a value is what state starts as: nothing, None, a number or an empty list."""
    return value is MISSING or not any(tensor.numel() for tensor in trees.all_tensors(value))
