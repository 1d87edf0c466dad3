"""Notice when autocast still has its casts of weights that an optimizer has changed since.

torch keeps those casts until the outermost block ends, and every forward until then gets them. A
graph casts the present weights, so such calls must be eager.
"""

from __future__ import annotations

import functools
import threading
import weakref
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim.optimizer import register_optimizer_step_pre_hook

from .._compat import cuda, modes, torch_private
from ..errors import Cause, Mismatch

OLD_CASTS = Mismatch(
    Cause.OLD_CASTS, "autocast still has its casts of the weights from before an optimizer's step"
)
#: A replay leaves no casts in the cache. Making up for that takes a kernel for each weight, so only
#: an optimizer's first steps inside a block do. A block around a whole loop has shown by then.
CAREFUL_STEPS = 2
_steps_in_blocks: weakref.WeakKeyDictionary[Any, int] = weakref.WeakKeyDictionary()


class _Block(threading.local):
    """The outermost autocast block. It is the same for as long as the cache holds its marker."""

    def __init__(self) -> None:
        self._marker: Tensor | None = None
        self.modules: weakref.WeakSet[nn.Module] = weakref.WeakSet()
        self.has_an_update = False

    def is_marked(self) -> bool:
        return self._marker is not None and torch_private.use_count(self._marker) > 1

    def mark(self) -> None:
        if not self.is_marked():
            self.modules.clear()
            self.has_an_update = False
            with modes.untraced(), torch.inference_mode(False):
                self._marker = torch.empty(0, dtype=torch.float32, device=cuda.TYPE)
                _cast(self._marker.requires_grad_())


_block = _Block()


class CastGuard:
    """That of one module or step. After one call with old casts, all in such blocks are eager."""

    def __init__(self, module: nn.Module | None = None) -> None:
        self._module, self._has_met_old_casts = module, False

    def mismatch(self) -> Mismatch | None:
        """Call this under autocast, before each call."""
        if not (torch.is_autocast_cache_enabled() and cuda.available()):
            return None
        self._has_met_old_casts |= are_old()
        if self._module is not None:
            _block.mark()
            _block.modules.add(self._module)
        return OLD_CASTS if self._has_met_old_casts else None


def are_old() -> bool:
    """From the first call under autocast on, the steps of all optimizers are followed."""
    if not cuda.is_autocast_enabled():
        return False
    _follow_optimizers()
    return _block.has_an_update and _block.is_marked()


def note_update(optimizer: Any) -> None:
    """Call this for a step that runs no hooks."""
    if _caches_casts() and not cuda.is_capturing() and any(map(is_cached, _weights_of(optimizer))):
        _block.mark()
        _block.has_an_update = True


def is_cached(tensor: Tensor) -> bool:
    """Say whether autocast keeps its casts of a tensor."""
    is_a_weight = tensor.requires_grad and tensor.is_leaf and tensor.dtype is torch.float32
    return is_a_weight and tensor.device.type == cuda.TYPE


def _before_a_step(optimizer: Any, *_: Any) -> None:
    if torch.compiler.is_compiling() or not _caches_casts() or cuda.is_capturing():
        return
    _steps_in_blocks[optimizer] = steps = _steps_in_blocks.get(optimizer, 0) + 1
    if steps <= CAREFUL_STEPS and _block.is_marked():
        used = {each for module in _block.modules for each in module.parameters()}
        with modes.untraced():
            for weight in used.intersection(_weights_of(optimizer)):
                if is_cached(weight) and weight.grad is not None and weight.dim():
                    _cast(weight)
    note_update(optimizer)


@functools.cache
def _follow_optimizers() -> None:
    register_optimizer_step_pre_hook(_before_a_step)


def _caches_casts() -> bool:
    return cuda.is_autocast_enabled() and torch.is_autocast_cache_enabled()


def _weights_of(optimizer: Any) -> Iterator[Tensor]:
    return (each for group in getattr(optimizer, "param_groups", ()) for each in group["params"])


def _cast(weight: Tensor) -> None:
    """A product with no elements launches nothing but the cast. No checkpoint may count it."""
    with torch.enable_grad(), torch_private.without_saved_tensor_hooks():
        torch.matmul(weight, weight.new_empty(weight.shape[-1], 0))
