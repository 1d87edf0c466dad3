"""The private names of Hugging Face's transformers, which is never imported here."""

from __future__ import annotations

import sys
from typing import Any

#: The attribute through which a layer calls ``torch.utils.checkpoint``.
CHECKPOINT_FUNCTION = "_gradient_checkpointing_func"


def is_collecting_hook(hook: Any) -> bool:
    """Say whether this is the hook by which a model collects outputs, when asked for them."""
    return getattr(hook, "__name__", "") == "output_capturing_hook"


def collected_outputs() -> list[str]:
    """Return what those hooks are collecting from inside the layers right now."""
    capturing = sys.modules.get("transformers.utils.output_capturing")
    wanted = capturing and capturing._active_collector.get()
    return [name for name in wanted or () if "hidden_states" not in name]
