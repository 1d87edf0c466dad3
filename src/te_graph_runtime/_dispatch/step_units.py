"""The units of the modules that a live step uses."""

from __future__ import annotations

import weakref
from collections.abc import Callable, Collection, Hashable, Iterable, Mapping
from typing import Any

from torch import nn

from .._core.fallbacks import Stats
from .._core.patching import ATTACHMENT
from ..errors import Cause, Mismatch
from .budget import MemoryBudget
from .learner import REMEMBERED_KINDS
from .unit import Unit
from .unit_tree import UnitTree


class Units:
    """The trees that one step uses. They replay only inside its calls."""

    def __init__(
        self, driver: Callable[..., Any], options: Mapping[str, Any], budget: MemoryBudget
    ) -> None:
        """`options` are keywords of `graph_model`."""
        self._driver, self._options, self._budget = driver, options, budget
        self.trees: list[UnitTree] = []
        #: By the outline of a call, the outermost modules that it uses.
        self._roots: dict[Hashable, list[weakref.ref[nn.Module]]] = {}
        self._covered: set[Hashable] = set()

    def knows(self, outline: Hashable) -> bool:
        return outline in self._roots and all(root() is not None for root in self._roots[outline])

    def note(self, outline: Hashable, modules: Iterable[nn.Module]) -> None:
        inner = {child for module in modules for child in module.children()}
        if len(self._roots) > REMEMBERED_KINDS:
            self._roots.clear()
        self._roots[outline] = [weakref.ref(module) for module in modules if module not in inner]
        self._covered.discard(outline)

    def cover(self, outline: Hashable) -> list[nn.Module]:
        """Attach units to those modules that have no graphs yet. Return all that are new to it."""
        known = () if outline in self._covered else (each() for each in self._roots[outline])
        for root in (new := [each for each in known if each is not None]):
            attached = [
                vars(m)[ATTACHMENT].graphed for m in root.modules() if ATTACHMENT in vars(m)
            ]
            trees = (each.tree for each in attached if isinstance(each, Unit))
            of_steps = {tree for tree in trees if isinstance(tree, UnitTree) and tree.is_of_a_step}
            self.trees += of_steps - {*self.trees}
            if not attached:  # Another step may share one root, and must not keep the others.
                self.trees.append(
                    tree := UnitTree(self._driver, [root], self._options, self._budget)
                )
                tree.is_of_a_step = tree.shared.is_disabled = True
        self._covered.add(outline)
        return new

    def have_replayed(self) -> bool:
        return any(tree.replayed for tree in self.trees)

    def block(self, waiting: Mapping[nn.Module, bool]) -> None:
        """These have waited for the GPU in these modes, so a capture of them would only fail."""
        for module, training in waiting.items():
            if not any(each is not module and each in waiting for each in module.modules()):
                blocker = Mismatch(Cause.UNCAPTURABLE, f"{type(module).__name__} waits for the GPU")
                for tree in (each for each in self.trees if module in each):
                    tree.shared.blockers.reveal(module, training, blocker)

    def run_and_count(self, step: Callable[[], Any], stats: Stats, cause: Cause) -> Any:
        """It counts as a replay if most of the model has replayed, and else under this cause."""
        before = sum(tree.replayed for tree in self.trees)
        try:
            return self.run(step)
        finally:
            if sum(2 * tree.replayed - tree.weight for tree in self.trees) > 2 * before:
                stats.replays += 1
            else:
                stats.eager[cause] += 1

    def run(self, step: Callable[[], Any]) -> Any:
        for tree in self.trees:
            tree.shared.is_disabled = False
        try:
            return step()
        finally:
            for tree in self.trees:
                tree.shared.is_disabled = True

    def forget(self, dropped: Collection[int]) -> None:
        """Let go of the trees whose modules are all among these."""
        self.trees = [t for t in self.trees if any(id(each) not in dropped for each in t.roots)]

    def reset(self) -> None:
        self._covered.clear()
        while self.trees:
            self.trees.pop().reset()
