"""What warm-up learns about a layer and signature, beyond running it."""

from __future__ import annotations

from collections.abc import Hashable, Iterable, Iterator, Sequence
from typing import Any

from torch import Tensor, nn

from .._compat import torch_private
from .._core import attributes, memory
from .._core.attributes import AttributePath, Store
from .._core.autograd_graph import nodes_behind
from .._core.signature import Signature
from .._graphs import delayed_wgrad, rng
from .._graphs.generator_roles import Role
from .._graphs.module_state import has_a_history
from .._guards.dependencies import Dependencies
from .._guards.module_guard import ModuleGuard
from .._guards.module_snapshot import ModuleSnapshot
from .._tracing.attribute_state import Change
from .._tracing.operator_trace import Operator
from .._tracing.usage import Usage
from ..errors import CaptureError, Mismatch


class WarmupFindings:
    """Shared by all the entries that run one layer on one signature."""

    def __init__(self, module: nn.Module, signature: Signature, entry: int, managed: bool) -> None:
        self.module, self.signature = module, signature
        #: An entry that warm-up is sure to run.
        self.entry = entry
        #: Whether a framework runs the modules' hooks itself, and keeps its bookkeeping on them.
        self.is_managed = managed
        #: Whether to look into the modules' lists and dicts. A delayed wgrad queues tensors there.
        self.is_deep = not (managed or any(map(delayed_wgrad.is_needed, module.modules())))
        self.is_explored = self.has_run_backward = False
        self.usage = Usage()
        self.operators: Sequence[Operator] = ()
        #: What a later capture may take as a precedent, and whether this one has followed one.
        self.path: Hashable | None = None
        self.follows_a_precedent = False
        #: Every trainable tensor, as of the last `read_leaves`.
        self.leaves: list[Tensor] = []
        #: Trainable tensors that the forward uses and the module does not list.
        self.foreign: list[Tensor] = []
        #: Where each forward stores tensors, and of those places, where it reads what the last
        #: one stored and where it at least looks whether something is there.
        self.stored: set[AttributePath] = set()
        self.carried: list[AttributePath] = []
        self.required: list[AttributePath] = []
        self.writes_state_in_place = False
        #: Flags and other plain values that each forward assigns.
        self.constants: list[Change] = []
        #: Whether it branches on the `requires_grad` of an input, and never of a parameter.
        self.asks_inputs_for_grad, self.may_freeze = False, True
        #: The inputs that it writes to, and those that a kernel got the address of.
        self.written_inputs: set[int] = set()
        self.exposed_inputs: set[int] = set()
        #: The grad mode, if the forward does something else in the other one.
        self.grad_mode: bool | None = None
        #: Why no call may replay, or whether only the first may not.
        self.obstacle: Mismatch | None = None
        self.needs_setup_call = False
        #: What the backward reads.
        self.saved_outputs: list[int] = []
        self.saved_inputs: list[int] = []
        self.saved_tensors: list[Tensor] = []
        #: Whether the forward draws on the device, and writes state after all that it saves.
        self.draws = self.updates_state_last = False
        #: Attributes that had a history when the capture began, with the leaves in their place.
        self.flowing: dict[AttributePath, Tensor] = {}
        self.is_compiled = False
        self.draws_on_the_host = self.draws_random_numbers = False
        #: The generator states that a forward moves, and those that it forks to itself.
        self.generator_roles: set[Role] = set()
        self.forked_roles: set[Role] = set()
        self.has_collectives = False
        self.process_groups: set[Any] = set()
        self.rng_plan: rng.Plan = []
        self._guard: ModuleGuard | None = None

    def guard(self, moving: Sequence[Tensor]) -> ModuleGuard:
        """Return a guard of the module as it is now: one for all entries, while that holds."""
        if self._guard is None or self._guard.mismatch() or self._guard.has_frozen():
            source = Dependencies(self.module, self.usage, set(map(id, moving)), self.is_managed)
            self._guard = ModuleGuard(ModuleSnapshot(source, self.foreign, self.signature.objects))
        return self._guard

    def loaded_state(self) -> list[AttributePath]:
        """Return the state that the forward reads, whether it or another one stores it."""
        known = (
            path
            for module, names in self.usage.reads.items()
            for path, how in attributes.state_of(module).items()
            if how is not Store.APPEND and path not in self.stored and path.name in names
        )
        return [*self.carried, *known]

    def lasting_tensors(self) -> list[Tensor]:
        """Return all that the forward reads in place, with the trainable tensors first."""
        passing = memory.storages_of(self.flowing.values()).union(self.usage.written)
        tensors = {id(t): t for t in (*self.leaves, *self.usage.tensors_read())}.values()
        return [tensor for tensor in tensors if passing.isdisjoint(memory.storages_of([tensor]))]

    def histories(self, changes: Iterable[Change]) -> list[Change]:
        """Return those of a forward's changes through which a gradient can come into it."""
        flowing = (c for c in changes if c.how is not Store.DATA and has_a_history(c.value))
        return list(flowing) if self.is_deep else []

    def read_leaves(self) -> None:
        self.leaves = [t for t in (*self.module.parameters(), *self.foreign) if t.requires_grad]

    def note_leaves(self, inputs: Sequence[Tensor], leaves: Sequence[Tensor]) -> None:
        self.read_leaves()
        known = set(map(id, (*inputs, *self.leaves, *self.flowing.values())))
        self.foreign += [leaf for leaf in leaves if id(leaf) not in known]
        self.read_leaves()


def leaves_behind(outputs: Sequence[Tensor], since: int = 0) -> Iterator[Tensor]:
    """Yield the leaves that the outputs' gradients reach through nodes numbered `since` or more."""
    yield from (output for output in outputs if output.requires_grad and output.is_leaf)
    for node in nodes_behind(outputs):
        if torch_private.is_accumulator(node):
            yield node.variable
        elif torch_private.node_number(node) < since:
            raise CaptureError(
                f"It uses a tensor that was computed outside it ({node.name()}) and needs a"
                " gradient. Pass that tensor as an argument, or compute it in the forward."
            )
