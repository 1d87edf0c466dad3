"""What printing the handle of `graph_model` gives."""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Iterator, Sequence

from .._core.fallbacks import Stats
from ..errors import Cause
from .tree import UnitTree
from .unit import Unit

_NO_CALLS = (
    "Nothing that could get a graph has been called yet. One of torch's single layers, such as a"
    " Linear, gets none by itself. Calls that torch.compile traces do not count either: to graph a"
    " compiled model, pass what torch.compile has returned."
)


def report(tree: UnitTree) -> str:
    if not (units := tree.used):
        return _NO_CALLS
    shared = tree.shared
    saved = sum(unit.learner.variants.saved_seconds for unit in units)
    budget = "" if shared.budget.limit is None else f" of a budget of {size(shared.budget.limit)}"
    lines = [
        f"{sum((unit.stats for unit in units), Stats())}.",
        f"The graphs hold {size(shared.budget.used)}{budget}. Replays have saved about"
        f" {saved:.1f} s, and captures have taken {shared.capture_seconds:.1f} s.",
    ]
    alike: dict[str, list[Unit]] = defaultdict(list)
    for unit in units:
        alike[re.sub(r"(?<=[.\[])\d+(?=[.\]]|$)", "*", unit.name)].append(unit)
    graphed = [line for name, group in alike.items() for line in _graphed(name, group)]
    eager = list(_eager_parts(tree, alike))
    lines += ["Graphed:", *graphed] if graphed else []
    lines += ["Eager:", *eager] if eager else []
    return "\n".join(lines)


def _graphed(pattern: str, group: Sequence[Unit]) -> Iterator[str]:
    if units := [unit for unit in group if unit.stats.replays]:
        graphs = sum(len(unit.replays) for unit in units)
        held = sum(pool.bytes for unit in units for pool in unit.learner.variants.pools)
        share = sum((unit.stats for unit in units), Stats()).share_replayed
        yield f"  {_label(pattern, units)}: {graphs} kind(s), {share:.0%} replayed, {size(held)}"


def _eager_parts(tree: UnitTree, alike: dict[str, list[Unit]]) -> Iterator[str]:
    """A reason that the modules around the culprit share is given once, for all of them."""
    labels: dict[tuple[Cause, str], list[str]] = defaultdict(list)
    for pattern, group in alike.items():
        for cause in dict.fromkeys(cause for unit in group for cause in unit.learner.reasons):
            units = [unit for unit in group if cause in unit.learner.reasons]
            labels[cause, str(units[0].learner.reasons[cause])].append(_label(pattern, units))
    for (cause, words), names in labels.items():
        yield f"  {', '.join(names)}: {words}. {tree.shared.reporter.advice_for(cause)}."


def _label(pattern: str, units: Sequence[Unit]) -> str:
    return units[0].name if len(units) == 1 else f"{pattern} ({len(units)} modules)"


def size(count: int) -> str:
    return f"{count / 2**20:.1f} MiB"
