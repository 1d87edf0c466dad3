"""Keep the Trainer of transformers from waiting for the GPU to see whether a loss is finite.

After each `training_step` its loop tests the loss on the host, and adds to its running total either
the loss or the mean so far. The GPU then idles until the host has got to the next launch. Here that
choice is made on the GPU, and the loop gets the addend as a tensor that passes the test at once.
"""

from __future__ import annotations

import ast
import functools
import hashlib
import inspect
import math
import textwrap
from collections.abc import Iterator
from types import CodeType, FrameType
from typing import Any

import torch
from torch import Tensor

_HOME, _LOSS = "transformers.trainer", "tr_loss_step"
#: That of the statements with the loss, as transformers 5.5 to 5.27 has them.
_FINGERPRINT = "e708ecf38066534f"
_TESTS = torch.isnan, torch.isinf


class _Addend(Tensor):
    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        with torch._C.DisableTorchFunctionSubclass():
            return False if func in _TESTS else func(*args, **(kwargs or {}))


def filtered(loss: Any, trainer: Any, caller: FrameType) -> Any:
    """Return what `training_step` is to give a caller. That is the loss for all but the loop."""
    if caller.f_globals.get("__name__") != _HOME or not _is_the_known_loop(caller.f_code):
        return loss
    if not trainer.args.logging_nan_inf_filter or caller.f_globals["is_torch_xla_available"]():
        return loss
    total: Any = getattr(trainer, "_tr_loss", None)
    if not (_is_a_scalar(loss) and _is_a_scalar(total)) or loss.device != total.device:
        return loss
    mean = total / (1 + trainer.state.global_step - trainer._globalstep_last_logged)
    return torch.where(loss.abs() < math.inf, loss, mean).as_subclass(_Addend)


def _is_a_scalar(value: Any) -> bool:
    is_plain = type(value) is Tensor and value.is_floating_point()
    return is_plain and not (value.dim() or value.requires_grad)


@functools.lru_cache(8)
def _is_the_known_loop(code: CodeType) -> bool:
    try:
        loop = ast.parse(textwrap.dedent(inspect.getsource(code)))
    except (OSError, SyntaxError):
        return False
    steps = [each for each in ast.walk(loop) if getattr(each, "attr", None) == "training_step"]
    blocks = (each.body for each in ast.walk(loop) if isinstance(each, ast.For))
    inner = [block for block in blocks if any(map(_uses_of_the_loss, block))][-1:]
    users = [
        (at, each) for block in inner for at, each in enumerate(block) if _uses_of_the_loss(each)
    ]
    if len(steps) != 1 or sum(_uses_of_the_loss(e) for _, e in users) != _uses_of_the_loss(loop):
        return False
    words = [(at - users[0][0], *_words_of(each)) for at, each in users]
    return hashlib.sha256(repr(words).encode()).hexdigest()[:16] == _FINGERPRINT


def _uses_of_the_loss(node: ast.AST) -> int:
    return sum(isinstance(each, ast.Name) and each.id == _LOSS for each in ast.walk(node))


def _words_of(node: ast.AST) -> Iterator[object]:
    """Yield what every Python makes of a statement. The text of an error is left out."""
    yield type(node).__name__, getattr(node, "id", None), getattr(node, "attr", None)
    yield node.value if isinstance(node, ast.Constant) else None
    for child in () if isinstance(node, ast.Raise) else ast.iter_child_nodes(node):
        yield from _words_of(child)
    yield ")"
