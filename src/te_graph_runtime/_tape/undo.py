"""Take back what the calls before a read have changed. See Note [Previews]."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from .._compat import cuda, torch_private
from .._tracing import generators
from .entries import Entry

#: Calls that write to more of the tensors from before their segment get no preview.
MOST_BYTES = 4 << 20


class Stage:
    """The calls between one read and the one before, and room for what they overwrite."""

    def __init__(self, read: Entry, externals: Sequence[Tensor]) -> None:
        entries = read.path()
        self.earlier = next((each for each in entries[-2::-1] if each.is_a_read), None)
        own = entries[self.earlier.depth if self.earlier else 0 :]
        owners = (entry.call.refs[at].owner for entry in own for at in entry.signature.written)
        written = sorted({ref.index for ref in owners if ref.entry is None})
        self.is_undoable = all(entry.signature.is_undoable for entry in own) and (
            sum(externals[index].nbytes for index in written) <= MOST_BYTES
        )
        self._draws = any(entry.signature.draws for entry in own)
        self._generators = [each for entry in own for each in entry.call.held]
        by_dtype: dict[Any, list[int]] = defaultdict(list)
        for index in written if self.is_undoable else ():
            by_dtype[externals[index].dtype].append(index)
        with torch.inference_mode(False):
            self._copies = [
                (indices, [torch.empty_like(externals[index]).detach() for index in indices])
                for indices in by_dtype.values()
            ]

    def saved(self, externals: Sequence[Tensor]) -> list[Callable[[], None]]:
        """Return functions that put back what is there now."""
        drawn = (cuda.default_generator(), *self._generators) if self._draws else ()
        restorers = list(map(generators.rewinder, drawn))
        for indices, copies in self._copies:
            tensors = [externals[index] for index in indices]
            with torch.no_grad():
                torch_private.foreach_copy(copies, tensors)
            restorers.append(lambda t=tensors, c=copies: _restore(t, c))  # type: ignore[misc]
        return restorers


def _restore(tensors: Sequence[Tensor], copies: Sequence[Tensor]) -> None:
    torch_private.foreach_copy([each.data for each in tensors], copies)
