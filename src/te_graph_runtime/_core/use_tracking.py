"""A tensor that notes how its data is used."""

from __future__ import annotations

from typing import Any

from torch import Tensor


class UseTrackingTensor(Tensor):
    """Stands in for a tensor during warm-up, to show whether and how a pass reads it."""

    #: The names of the operations that have used it, or anything made from it.
    uses: set[str]

    @classmethod
    def over(cls, tensor: Tensor) -> UseTrackingTensor:
        probe = tensor.as_subclass(cls)
        probe.uses = set()
        return probe

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = super().__torch_function__(func, types, args, kwargs or {})  # type: ignore[no-untyped-call]
        if isinstance(result, Tensor) or func.__name__ == "data_ptr":
            for value in (*args, *(kwargs or {}).values()):
                for item in value if isinstance(value, (list, tuple)) else (value,):
                    if isinstance(item, cls) and hasattr(item, "uses"):
                        item.uses.add(func.__name__)
                        if isinstance(result, cls):
                            result.uses = item.uses
        return result
