"""Find the generated ``graph.py``, and load it on first use."""

from __future__ import annotations

import importlib
import importlib.util
from types import ModuleType

_NAME = f"{__package__}.graph"


def require_graph() -> None:
    if importlib.util.find_spec(_NAME) is None:
        raise ImportError(
            f"{_NAME} has not been generated yet. Run `python tools/sync.py` in the checkout, or"
            " install the package with pip.",
            name=_NAME,
        )


def load_graph() -> ModuleType:
    return importlib.import_module(_NAME)
