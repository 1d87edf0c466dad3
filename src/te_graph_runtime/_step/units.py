"""The tier below a graph of the step: its modules get graphs as under `graph_model`."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from torch import nn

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
        if "create_graph" in reachable.keywords:
            return "no module's graph can serve create_graph"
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
            retains = "retain_graph" in reachable.keywords
            self.trees.append(self._tree(roots, retains))

    @contextlib.contextmanager
    def enabled(self) -> Iterator[None]:
        for tree in self.trees:
            tree.shared.is_disabled = False
        try:
            yield
        finally:
            for tree in self.trees:
                tree.shared.is_disabled = True

    def reset(self) -> None:
        while self.trees:
            self.trees.pop().reset()

    def _tree(self, roots: list[nn.Module], retains_graph: bool) -> UnitTree:
        options = {**self._options, "retain_graph_in_backward": retains_graph}
        tree = UnitTree(self._driver, roots, options)
        tree.is_of_a_step = tree.shared.is_disabled = True
        return tree
