"""What warm-up learns about a layer and signature, beyond running it."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Any

from torch import Tensor, nn

from .._compat import torch_private
from .._core.signature import Signature
from .._graphs import rng
from .._guards import settings
from .._guards.module_guard import ModuleGuard
from .._guards.module_snapshot import ModuleSnapshot
from ..errors import CaptureError
from . import tensor_attributes


class WarmupFindings:
    """Shared by all the entries that run one layer on one signature."""

    def __init__(self, module: nn.Module, signature: Signature, entry: int) -> None:
        self.module = module
        self.signature = signature
        #: An entry that warm-up is sure to run.
        self.entry = entry
        self.is_explored = False
        self.attributes: settings.Snapshot = {}
        #: Every trainable tensor, as of the last `read_leaves`.
        self.leaves: list[Tensor] = []
        #: Trainable tensors that the forward uses and the module does not list.
        self.foreign: list[Tensor] = []
        #: Its buffers and tensor attributes before it first ran.
        self.held: dict[tensor_attributes.AttributeKey, tensor_attributes.TensorAttribute] = {}
        #: Those that every forward assigns anew: with memory to write back to, and without.
        self.homes: list[tensor_attributes.TensorAttribute] = []
        self.stored: list[tensor_attributes.TensorAttribute] = []
        #: What the backward reads.
        self.saved_outputs: list[int] = []
        self.saved_parameters: list[Tensor] = []
        #: True only if every pass drew: another thread may use the same generators.
        self.draws_on_the_host = True
        self.draws_random_numbers = False
        self.rng_plan: rng.Plan = []
        self._guard: ModuleGuard | None = None

    def guard(self, moving: Sequence[Tensor], managed: bool) -> ModuleGuard:
        """Return a guard of the module as it is now: one for all entries, while that holds."""
        if self._guard is None or self._guard.mismatch() or self._guard.addresses.has_frozen():
            snapshot = ModuleSnapshot(
                self.module,
                self.attributes,
                foreign=self.foreign,
                objects=self.signature.objects,
                stored={held.place for held in self.stored},
                moving=moving,
                managed=managed,
            )
            self._guard = ModuleGuard(snapshot)
        return self._guard

    def read_leaves(self) -> None:
        self.leaves = [t for t in (*self.module.parameters(), *self.foreign) if t.requires_grad]

    def note(self, module: nn.Module) -> None:
        """Remember how a module, ours or one that a function calls, looks before it first runs."""
        if id(module) not in self.attributes:
            objects = [constant.value for constant in self.signature.objects]
            self.attributes = settings.snapshot(module, objects) | self.attributes
            self.held = tensor_attributes.survey(module) | self.held

    def find_foreign(self, inputs: Sequence[Tensor], outputs: Sequence[Tensor], since: int) -> None:
        self.read_leaves()
        known = set(map(id, (*inputs, *self.leaves)))
        self.foreign += [leaf for leaf in leaves_behind(outputs, since) if id(leaf) not in known]
        self.read_leaves()


def leaves_behind(outputs: Sequence[Tensor], since: int = 0) -> Iterator[Tensor]:
    """Yield the leaves that the outputs' gradients reach through nodes numbered `since` or more."""
    yield from (output for output in outputs if output.requires_grad and output.is_leaf)
    pending: list[Any] = [output.grad_fn for output in outputs]
    seen = {None}
    while pending:
        node = pending.pop()
        if node in seen:
            continue
        seen.add(node)
        if torch_private.is_accumulator(node):
            yield node.variable
        elif torch_private.node_number(node) < since:
            raise CaptureError(
                f"It uses a tensor that was computed outside it ({node.name()}) and needs a"
                " gradient. Pass that tensor as an argument, or compute it in the forward."
            )
        pending += [following for following, _ in node.next_functions]
