"""The Python hooks on one of autograd's nodes.

torch shows a node's table of hooks only to whoever registers one, and from then on the node calls
into Python on every backward. That would slow a parameter's accumulator by half. So for those we
first look at the node's memory, where a list that never had a hook is a null pointer.
"""

from __future__ import annotations

import ctypes
import functools
from collections.abc import Mapping
from typing import Any

import torch

from . import modes, torch_private

_KINDS = ("register_prehook", "register_hook")
#: The lists of hooks lie within this many words from the start of a node.
_WORDS = 44


def accumulator_of(leaf: torch.Tensor) -> Any:
    with torch.inference_mode(False):
        return torch.autograd.graph.get_gradient_edge(leaf).node


def table(node: Any, kind: str = "register_hook") -> Mapping[int, Any]:
    """Return the live table of one kind of hook."""
    with torch_private.uncounted_hooks(), getattr(node, kind)(bool) as handle:
        return handle.hooks_dict_ref()  # type: ignore[no-any-return]


def on(node: Any) -> list[Any]:
    """Return the hooks that run before or after a node."""
    return [hook for kind in _KINDS for hook in table(node, kind).values()]


def on_accumulator(node: Any) -> list[Any]:
    """Do the same for an accumulator, and leave one that never had a hook as fast as it is."""
    return [hook for kind in _KINDS if may_have(node, kind) for hook in table(node, kind).values()]


def may_have(accumulator: Any, kind: str = "register_hook") -> bool:
    """Say False only if it never had a hook of this kind, from Python or, as DDP's, from C++."""
    position = _position_of_list(kind)
    return position is None or bool(_words(accumulator)[position])


def _words(node: Any) -> Any:
    address = ctypes.c_size_t.from_address(id(node) + object.__basicsize__).value
    return (ctypes.c_size_t * _WORDS).from_address(address)


@functools.cache
def _position_of_list(kind: str) -> int | None:
    """Register a hook on a new node, and see which three pointers stop being null."""
    with modes.untraced(), torch.inference_mode(False):
        node = accumulator_of(torch.zeros((), device="cpu", requires_grad=True))
    before = list(_words(node))
    table(node, kind)
    changed = [at for at, word in enumerate(_words(node)) if word != before[at]]
    is_a_list = len(changed) == 3 and changed[2] - changed[0] == 2
    return changed[0] if is_a_list and not any(before[at] for at in changed) else None
