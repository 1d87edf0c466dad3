"""One eager pass with every trace on."""

from __future__ import annotations

import contextlib
import copy
import weakref
from collections.abc import Hashable, Iterable, Iterator, Sequence
from typing import Any

from torch import Tensor, nn

from .._compat import cuda, modes, torch_private
from .._core import trees
from .._core.attributes import AttributePath, Store
from .._core.autograd_graph import nodes_behind
from .._tracing import generators
from .._tracing.attribute_state import AttributeState, Change
from .._tracing.attribute_trace import AttributeTrace
from .._tracing.operator_trace import OperatorTrace
from .state_restorer import StateRestorer

#: Watching for extensions slows a pass, so it is left out for the modules that have called none.
_without_extensions: weakref.WeakSet[nn.Module] = weakref.WeakSet()


class TracedPass:
    """What a pass read, wrote, drew, called and stored. The restorer is shown all it changes."""

    def __init__(self, restorer: StateRestorer, is_deep: bool) -> None:
        self._restorer, self._is_deep = restorer, is_deep
        self._before: dict[nn.Module, AttributeState] = {}
        self.memory = restorer.memory_trace()
        self._attributes = AttributeTrace(self._meet)
        self._operators = OperatorTrace(self.memory.expose)
        self.reads, self.operators = self._attributes.reads, self._operators.operators
        #: The tensors that it left on modules, and all attributes that it gave another value.
        self.changes: list[Change] = []
        self.reassigned: dict[nn.Module, set[str]] = {}
        #: The attributes that it set to something without tensors, such as None or a flag.
        self.constants: dict[AttributePath, Any] = {}
        self.drew_on_the_host = self.updates_state_last = False
        #: The name of an attribute in which it left a tensor on one of its outputs.
        self.output_attribute: str | None = None

    @contextlib.contextmanager
    def running(self, modules: Iterable[nn.Module], is_forward: bool = True) -> Iterator[None]:
        """Trace the block. Other modules than these are met when it first touches them."""
        self._given = set(modules := list(modules))
        for module in modules:
            self._note(module)
        may_call = self._is_deep and not (is_forward and _without_extensions >= self._given)
        on_the_host = list(self._restorer.host_generators)
        positions = list(map(generators.position, on_the_host))
        try:
            with (
                modes.uncompiled(),
                self.memory.watching_extensions() if may_call else contextlib.nullcontext(),
                self._attributes.watching(),
                self._operators,
                self.memory,
            ):
                yield
            if is_forward and not self.memory.has_called_an_extension:
                _without_extensions.update(modules)
        finally:
            for module, before in self._before.items():
                self.changes += before.changes()
                self.reassigned[module] = before.reassigned()
                for path in before.paths() if self._is_deep else ():
                    if (id(module), path.name) in self._attributes.assigned:
                        if _is_constant(value := path.get()):
                            self.constants[path] = copy.deepcopy(value)
            self._before.clear()
        self.drew_on_the_host = positions != list(map(generators.position, on_the_host)) or any(
            generator.device.type != cuda.TYPE for generator in self.memory.generators.values()
        )

    def note_backward(self, roots: Sequence[Tensor]) -> None:
        """Compare the forward's writes with what it has saved for the backward of these."""
        first = self.memory.first_node_after_writes
        nodes = (node for node in nodes_behind(roots) if torch_private.saves_tensors(node))
        is_followed = first is None or any(torch_private.node_number(n) >= first for n in nodes)
        is_carried = any(c.path.name in self.reads.get(c.path.module, ()) for c in self.changes)
        grows = any(change.how is Store.APPEND for change in self.changes)
        self.updates_state_last = is_carried or grows or not is_followed

    def keep_only(self, modules: Iterable[nn.Module]) -> None:
        """Forget the other modules, such as those that the forward builds for one call."""
        known = set(modules)
        self.changes = [change for change in self.changes if change.path.module in known]
        self.reads = {module: names for module, names in self.reads.items() if module in known}

    def path(self) -> Hashable | None:
        """Return the functions and lines that it ran, unless it has left a change on the host."""
        # It may build other modules for one call, such as a loss.
        if self.changes or self.drew_on_the_host or any(map(self.reassigned.get, self._given)):
            return None
        return tuple((operator.name, operator.line) for operator in self.operators)

    @property
    def is_compiled(self) -> bool:
        """Whether some of its operators came from code that ``torch.compile`` would have run."""
        return self._operators.has_met_compiled_code

    @property
    def asked_for_requires_grad(self) -> set[int]:
        """The ids of the tensors whose `requires_grad` the user's code looked at."""
        return self._operators.asked_for_requires_grad

    @property
    def stores(self) -> set[tuple[Hashable, ...]]:
        """Where it stored tensors, and the constants that it stored beside them."""
        return {
            (path, how, *(leaf.key for leaf in leaves if _is_value(leaf)))
            for path, how, value, _ in self.changes
            for leaves in [trees.template("", value, host=True).leaves()]
        }

    def _meet(self, module: nn.Module) -> None:
        if module not in self._before:
            with modes.untraced():
                self._note(module)

    def _note(self, module: nn.Module) -> None:
        self._restorer.meet(module, self._is_deep)
        self._before[module] = AttributeState(module, self._is_deep)


def _is_constant(value: Any) -> bool:
    return all(map(_is_value, trees.template("", value, host=True).leaves()))


def _is_value(leaf: trees.TensorSpec | trees.Constant) -> bool:
    return isinstance(leaf, trees.Constant) and not leaf.is_opaque
