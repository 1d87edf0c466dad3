"""The tier below a graph of the step: its modules get graphs as under `graph_model`."""

from __future__ import annotations

from collections.abc import Callable, Collection, Mapping
from typing import Any

from .._core.attachment import ATTACHMENT
from .._first_use.tree import UnitTree
from .._first_use.unit import Unit
from .._variables.reachable import Reachable


class Units:
    """The trees that one step uses. They replay only inside its calls."""

    def __init__(self, driver: Callable[..., Any], options: Mapping[str, Any]) -> None:
        """`options` are keywords of `graph_model`."""
        self._driver, self._options = driver, options
        self.trees: list[UnitTree] = []

    @staticmethod
    def obstacle(reachable: Reachable) -> str | None:
        return None if reachable.modules else "it calls no module"

    def cover(self, reachable: Reachable) -> None:
        """Attach units to the outermost modules that have no graphs of any kind yet."""
        inner = {child for module in reachable.modules for child in module.children()}
        roots = []
        for root in (module for module in reachable.modules if module not in inner):
            attached = [
                vars(each)[ATTACHMENT] for each in root.modules() if ATTACHMENT in vars(each)
            ]
            trees = (each.graphed.tree for each in attached if isinstance(each.graphed, Unit))
            of_steps = {tree for tree in trees if isinstance(tree, UnitTree) and tree.is_of_a_step}
            self.trees += of_steps - {*self.trees}
            roots += [] if attached else [root]
        if roots:
            self.trees.append(tree := UnitTree(self._driver, roots, self._options))
            tree.is_of_a_step = tree.shared.is_disabled = True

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
        while self.trees:
            self.trees.pop().reset()
