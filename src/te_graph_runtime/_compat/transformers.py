"""The private names of Hugging Face's transformers, which is never imported here."""

from __future__ import annotations

import sys
from collections.abc import Collection
from typing import Any

#: The attribute through which a layer calls ``torch.utils.checkpoint``.
CHECKPOINT_FUNCTION = "_gradient_checkpointing_func"
#: The name of the hooks by which a model collects its layers' outputs.
COLLECTING_HOOK = "output_capturing_hook"
_IS_CAPTURING = "is_cuda_stream_capturing"


def output_collected_by(hook: Any) -> str | None:
    """If this is a hook by which a model collects an output when asked to, return its name."""
    if getattr(hook, "__name__", "") != COLLECTING_HOOK:
        return None
    return str(hook.__closure__[hook.__code__.co_freevars.index("key")].cell_contents)


def only_requires_grad(hook: Any) -> bool:
    """Say whether this is the hook that makes embeddings need a gradient, here or in PEFT."""
    return getattr(hook, "__name__", "").startswith("make_inputs_require_grad") and (
        hook.__module__.startswith(("transformers.", "peft."))
    )


def being_collected(outputs: Collection[str]) -> list[str]:
    """Return those of these outputs that a model around the present call is collecting."""
    capturing = sys.modules.get("transformers.utils.output_capturing")
    wanted = capturing and capturing._active_collector.get()
    return [name for name in wanted or () if name in outputs]


def capture_test() -> tuple[Any, dict[str, Any]] | None:
    """Return a module, and what to patch into it so that models do not notice a capture. They would
    build masks that they do not need, and so get other attention kernels and other dropout."""
    home = sys.modules.get("transformers.utils.import_utils")
    return (home, {_IS_CAPTURING: bool}) if hasattr(home, _IS_CAPTURING) else None
