"""The collectives of a call, and whether a graph can hold them.

Note [Collectives]
~~~~~~~~~~~~~~~~~~
Ranks never agree on anything. A replay makes the very collectives of an eager call, in the same
order, so each rank may replay, run eagerly or capture as it sees fit. A capture launches nothing,
and a graph that holds a collective is launched only as a real call, in audits and trials too.

A capture may hold only the collectives that a real call has made. That rules out any difference in
their order, and also a new size, for which NCCL might first have to connect to the other ranks.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import torch

from .._compat import cuda, distributed, modes
from ..errors import Cause, Mismatch
from .memory_trace import tensors_in

OTHER_COLLECTIVES = Mismatch(Cause.COLLECTIVE, "under capture, it makes other collectives")
HIDDEN = Mismatch(Cause.COLLECTIVE, "it communicates with other ranks inside a custom operator")


class Collective(NamedTuple):
    """One call of an operator that communicates."""

    name: str
    group: Any
    #: The kind of device, the dtype and the size of each tensor.
    tensors: tuple[tuple[str, torch.dtype, int], ...]

    @classmethod
    def of(cls, func: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Collective | None:
        """Return None for any other operator, and for one that only waits."""
        if not (schema := modes.schema_of(func)).is_collective or schema.name == distributed.LOCAL:
            return None
        named = dict(zip(schema.names, args, strict=False)) | dict(kwargs)
        if (group := distributed.group_among(named)) is None:
            return None
        tensors = ((t.device.type, t.dtype, t.numel()) for t in tensors_in(named.values()))
        return cls(schema.name, group, tuple(tensors))

    def obstacle(self) -> Mismatch | None:
        backend = type(distributed.backend_of(self.group)).__name__
        if self.name in distributed.BLOCKING:
            how = "and waits for them"
        elif not self.name.startswith(distributed.OPERATORS):
            how = f"through `{self.name}`"
        elif any(device != cuda.TYPE for device, _, _ in self.tensors):
            how = "through tensors on the CPU"
        elif backend not in distributed.CAPTURABLE_BACKENDS:
            how = f"through a {backend}, which a graph cannot hold"
        else:
            return None
        return Mismatch(Cause.COLLECTIVE, f"it communicates with other ranks {how}")
