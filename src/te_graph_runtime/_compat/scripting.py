"""Choose what TorchScript compiles for a module."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import nn

_CREATE = "create_script_module"


@functools.cache
def script_through(view: Callable[[nn.Module], nn.Module]) -> None:
    """From now on, have ``torch.jit.script(module)`` compile ``view(module)``.

    TorchScript takes only a real method for a forward. Its public hook, ``__prepare_scriptable__``,
    cannot supply one: torch stores what a child's hook returns in the parent, for good.
    """
    home = getattr(torch.jit, "_recursive", None)
    if (create := getattr(home, _CREATE, None)) is None:
        return

    @functools.wraps(create)
    def create_for_view(nn_module: nn.Module, *args: Any, **kwargs: Any) -> Any:
        return create(view(nn_module), *args, **kwargs)

    setattr(home, _CREATE, create_for_view)
