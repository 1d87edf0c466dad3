"""The arguments of a captured call, and whether another call has the same ones."""

from __future__ import annotations

import functools
import inspect
import itertools
from collections.abc import Callable, Collection, Hashable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

from torch import Tensor, nn

from ..errors import Cause, Mismatch
from . import trees
from .introspection import parameters_of

STREAM, EVENT, FIRST_MICROBATCH = "cuda_graph_stream", "cuda_graph_event", "is_first_microbatch"
REPLAY_KEYWORDS = frozenset({STREAM, EVENT, FIRST_MICROBATCH})

_REQUIRED = inspect.Parameter.empty


class Parameters:
    """What a forward accepts, so that an argument is the same by position and by name."""

    def __init__(self, function: Callable[..., Any]) -> None:
        try:
            declared = parameters_of(function)
        except ValueError:  # A builtin.
            declared = []
        self.positional = [p.name for p in declared if p.kind < p.VAR_POSITIONAL]
        self.defaults = {p.name: p.default for p in declared}
        self.takes_any_keyword = any(p.kind == p.VAR_KEYWORD for p in declared)

    def bind(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> dict[str, Any]:
        named = dict(zip(self.positional, args, strict=False))
        for index in range(len(named), len(args)):
            named[f"args[{index}]"] = args[index]
        named.update(kwargs)
        if len(named) != len(args) + len(kwargs):
            twice = [name for name in self.positional[: len(args)] if name in kwargs]
            raise TypeError(f"got multiple values for argument {twice[0]!r}")
        return named

    @property
    def takes_first_microbatch(self) -> bool:
        return FIRST_MICROBATCH in self.defaults or self.takes_any_keyword

    def for_eager(self, kwargs: dict[str, Any]) -> dict[str, Any]:
        """Drop the keywords that only a replay understands."""
        return {
            name: value
            for name, value in kwargs.items()
            if name not in REPLAY_KEYWORDS
            or name in self.defaults
            or (name == FIRST_MICROBATCH and self.takes_first_microbatch)
        }


class Signature:
    """The arguments of one captured call, by name."""

    def __init__(
        self,
        parameters: Parameters,
        args: Sequence[Any],
        kwargs: Mapping[str, Any],
        caches_weights: bool = False,
        free_keywords: Collection[str] = REPLAY_KEYWORDS,
    ) -> None:
        """A call may pass the `free_keywords` even if this one has not."""
        self._parameters, self._free_keywords = parameters, free_keywords
        self._positional, self._keywords = len(args), list(kwargs)
        self._templates = {
            name: trees.template(name, value)
            for name, value in parameters.bind(args, kwargs).items()
            # Weight caching turns this one into a flag on the device.
            if not (caches_weights and name == FIRST_MICROBATCH)
        }
        leaves = [leaf for template in self._templates.values() for leaf in template.leaves()]
        self.specs = [leaf for leaf in leaves if isinstance(leaf, trees.TensorSpec)]
        self.objects = [c for c in leaves if isinstance(c, trees.Constant) and c.is_opaque]
        self.shape_key = shape_key(args, kwargs)
        only_tensors = all(isinstance(item, trees.TensorSpec) for item in self._templates.values())
        #: Whether the arguments are the `specs` themselves, all by position.
        self.is_plain = only_tensors and not kwargs

    def tensors(
        self, args: Sequence[Any], kwargs: Mapping[str, Any], problems: list[Mismatch]
    ) -> Sequence[Tensor]:
        """Return a call's tensors in the order of `specs`, and add to `problems` what differs."""
        named, defaults = self._parameters.bind(args, kwargs), self._parameters.defaults
        tensors: list[Tensor] = []
        for name, template in self._templates.items():
            value = named.pop(name, defaults.get(name, _REQUIRED))
            if value is _REQUIRED:
                detail = f"`{name}` was captured as {template.text}, but did not come"
                problems.append(Mismatch(Cause.STRUCTURE, detail, name))
            else:
                template.match(value, tensors, problems)
        for name, value in named.items():
            default = defaults.get(name, _REQUIRED)
            if value is None and default is _REQUIRED and name in kwargs:
                continue
            if value is default or name in self._free_keywords or _is_default(default, value):
                continue
            cause = Cause.UNCAPTURED_TENSOR if isinstance(value, Tensor) else Cause.KEYWORD
            problems.append(Mismatch(cause, functools.partial(_uncaptured, name, value), name))
        return tensors

    def with_tensors(
        self, args: Sequence[Any], kwargs: Mapping[str, Any], tensors: Sequence[Tensor]
    ) -> tuple[list[Any], dict[str, Any]]:
        """Return a matching call with these tensors, in the order of `specs`, for its own."""
        named, given = self._parameters.bind(args, kwargs), iter(tensors)
        named |= {
            name: template.build(given)
            for name, template in self._templates.items()
            if name in named
        }
        return list(named.values())[: len(args)], {name: named[name] for name in kwargs}

    def call_with(self, tensors: Sequence[Tensor]) -> tuple[list[Any], dict[str, Any]]:
        """Return the captured call, with these tensors for its own."""
        return self.with_tensors([None] * self._positional, dict.fromkeys(self._keywords), tensors)

    def has(self, name: str) -> bool:
        return name in self._templates


class Layout(NamedTuple):
    """What a forward can tell of its tensor arguments, and a copy into static inputs would hide.
    Each part is None or empty unless the forward has asked about it."""

    #: For each tensor, the position of the first that is the same object.
    aliases: Sequence[int] | None
    #: For each tensor, its class and the order of its dimensions in memory.
    forms: Sequence[Hashable] | None
    #: Attributes that it has looked for on a tensor and not found.
    attributes: frozenset[str]

    def mismatch(self, tensors: Sequence[Tensor]) -> Mismatch | None:
        if self.aliases is not None and aliases_among(map(id, tensors)) != self.aliases:
            words = "it asks which of its arguments are the same tensor, and that has changed"
        elif self.forms is not None and list(map(form_of, tensors)) != self.forms:
            words = "an argument has another class or another order in memory than its sample"
        elif self.attributes and (name := attribute_among(self.attributes, tensors)):
            words = f"an argument has the attribute `{name}`, which a graph does not copy"
        else:
            return None
        return Mismatch(Cause.STRUCTURE, words)


def attribute_among(asked: Collection[str], tensors: Iterable[Tensor]) -> str | None:
    """Return an attribute that one of the tensors has, and that a trace has asked about."""
    names = itertools.chain.from_iterable(map(vars, tensors))
    return next((name for name in names if name in asked or "__dict__" in asked), None)


def aliases_among(identities: Iterable[int]) -> list[int]:
    first: dict[int, int] = {}
    return [first.setdefault(each, position) for position, each in enumerate(identities)]


def form_of(tensor: Tensor) -> Hashable:
    kind = Tensor if type(tensor) is nn.Parameter else type(tensor)
    if tensor.is_contiguous():
        return kind
    strides = tensor.stride()
    long = [index for index, size in enumerate(tensor.shape) if size > 1 and strides[index]]
    return kind if (order := sorted(long, key=lambda at: -strides[at])) == long else (kind, *order)


def shape_key(args: Sequence[Any], kwargs: Mapping[str, Any]) -> Hashable:
    """Return a value that calls with the same shapes share, however they pass their arguments."""
    shapes = []
    for value in (*args, *kwargs.values()):
        if isinstance(value, Tensor):
            shapes.append(None if value.is_nested else value.shape)
        elif value is not None and type(value) is not bool:
            shapes += [None if t.is_nested else t.shape for t in trees.all_tensors(value)]
    return frozenset(shapes)


def _uncaptured(name: str, value: Any) -> str:
    return f"`{name}` was not among the samples, but {trees.describe(value)} came"


def _is_default(default: Any, value: Any) -> bool:
    problems: list[Mismatch] = []
    tensors: list[Tensor] = []
    trees.template("", default).match(value, tensors, problems)
    return not problems and not tensors
