"""Where the trainers of transformers and Lightning make their steps. Neither is imported here."""

from __future__ import annotations

import enum
import math
import sys
from typing import Any, NamedTuple

from torch import nn

_LIGHTNING = "lightning.pytorch", "pytorch_lightning"
#: Their ``train`` only sets flags that follow the mode, so a second such call changes nothing.
_PLAIN = "torch.nn.modules.module", "transformers.modeling_utils", "torch._dynamo.eval_frame"


class Part(enum.Enum):
    """What one of a trainer's methods is to a run."""

    #: It trains, and returns when that is over.
    RUN = enum.auto()
    #: It takes a batch through the model, in training and otherwise.
    TRAINING = enum.auto()
    EVALUATION = enum.auto()
    #: It takes the norm of the gradients, or steps the optimizer.
    CLIPPING = enum.auto()
    UPDATE = enum.auto()
    #: It goes through the model's parameters on the host.
    COUNT = enum.auto()


class Method(NamedTuple):
    owner: Any
    name: str
    part: Part


class Unknown(Exception):
    """A trainer lacks something that this module expects of it."""


def is_a_trainer(value: Any) -> bool:
    return _is_of(value, "transformers.trainer") or is_lightnings(value)


def is_lightnings(trainer: Any) -> bool:
    return any(_is_of(trainer, name) for name in _LIGHTNING)


def methods_of(trainer: Any) -> list[Method]:
    """Return those through which its steps go. It does without any that are private and missing,
    and raises `Unknown` for the others."""
    if is_lightnings(trainer):
        loop = _attribute(_attribute(trainer, "fit_loop"), "epoch_loop")
        loops = (_attribute(loop, f"{kind}_optimization") for kind in ("automatic", "manual"))
        steps = "validation_step", "test_step", "predict_step"
        found = [
            *(Method(each, "run", Part.TRAINING) for each in loops),
            *(Method(_attribute(trainer, "strategy"), name, Part.EVALUATION) for name in steps),
        ]
    else:
        clipping = (
            name for name in ("_clip_grad_norm", "_get_grad_norm") if hasattr(trainer, name)
        )
        found = [
            Method(trainer, "training_step", Part.TRAINING),
            Method(trainer, "prediction_step", Part.EVALUATION),
            Method(trainer, "floating_point_ops", Part.COUNT),
            *(Method(trainer, name, Part.CLIPPING) for name in clipping),
        ]
    for each in found:
        _attribute(each.owner, each.name)
    return [run_of(trainer), *found]


def run_of(trainer: Any) -> Method:
    return Method(trainer, "fit" if is_lightnings(trainer) else "train", Part.RUN)


def has_nothing_to_launch(method: Method, args: Any, kwargs: Any) -> bool:
    """Say whether a call only hands back the norm that clipping has found."""
    given = (*args[1:], kwargs.get("grad_norm")) if method.name == "_get_grad_norm" else ()
    return any(each is not None for each in given)


def model_for(trainer: Any, args: Any, kwargs: Any) -> nn.Module | None:
    """Return the model of a call of one of its methods, with all that it has put around that."""
    names = ("model",) if is_lightnings(trainer) else ("model_wrapped", "model")
    found = (*args[:1], kwargs.get("model"), *(getattr(trainer, name, None) for name in names))
    return next((each for each in found if isinstance(each, nn.Module)), None)


def batches_left(trainer: Any) -> float:
    """Return at most how many more it will train on in this run, as far as it says."""
    try:
        if not is_lightnings(trainer):
            steps = trainer.state.max_steps - trainer.state.global_step
            return float(steps * trainer.args.gradient_accumulation_steps)
        limits = (
            (trainer.max_steps, trainer.global_step, trainer.accumulate_grad_batches),
            (trainer.max_epochs, trainer.current_epoch, trainer.num_training_batches),
        )
        return min(float((end - at) * size) if end > 0 else math.inf for end, at, size in limits)
    except (AttributeError, TypeError):
        return math.inf


def counts_parameters(module: nn.Module) -> bool:
    return hasattr(type(module), "num_parameters")


def is_plain(method: Any) -> bool:
    """Say whether a module's method is known to do nothing but its walk."""
    return getattr(method, "__globals__", {}).get("__name__") in _PLAIN  # No ``wraps`` copies it.


def _is_of(value: Any, home: str) -> bool:
    return isinstance(value, getattr(sys.modules.get(home), "Trainer", ()))


def _attribute(owner: Any, name: str) -> Any:
    if not hasattr(owner, name):
        raise Unknown(f"its {type(owner).__name__} has no `{name}`")
    return getattr(owner, name)
