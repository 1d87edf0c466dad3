"""All the upstream code that the runtime relies on, although a change to it would not reach us."""

from __future__ import annotations

import ast
import bisect
import functools
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from ..errors import SyncError
from ..inputs import releases
from ..inputs.series import Patch
from ..inputs.upstream import Upstream
from ..language import edit_context
from ..language.journal import EditContext
from ..language.source import Source
from ..project import PACKAGE, Project
from . import te_names, te_source
from .generate import Generation, generate
from .handovers import Handover, Handovers
from .liveness import Liveness, Variable


class Reliance(NamedTuple):
    """A piece of upstream's code, with the patch that has cut it off or depends on it."""

    patch: Patch
    context: EditContext


class Survey(NamedTuple):
    """The series run over one upstream, with all that the result relies on."""

    generation: Generation
    reliances: list[Reliance]


def survey(project: Project, upstream: Upstream, pinned: Survey | None = None) -> Survey:
    """Run the series. Names that are new since `pinned` are looked up in the supported releases."""
    generation = generate(project, upstream, project.patches())
    reliances = of(generation, project.root / PACKAGE)
    if not (pinned and generation.ok):
        return Survey(generation, reliances)
    graphs = generation.graph(), pinned.generation.graph()
    words = te_names.new_words(upstream, *graphs)
    problems: list[str] = []
    try:
        supported = [releases.fetch(version) for version in releases.SUPPORTED if words]
        lacks = {word: ", ".join(te_names.lacking(word, supported)) for word in words}
        doubts = {word: f"TE {lack} has no such name" for word, lack in lacks.items() if lack}
        problems += te_names.unsupported(upstream, *graphs, supported)
    except SyncError:
        doubts = dict.fromkeys(words, "the supported releases cannot be had to look for it")
    for word, doubt in sorted(doubts.items()):
        context = EditContext.of(0, f"TE's new name `{word}`", [("", doubt)])
        reliances.append(Reliance(_importer(generation), context))
    return Survey(replace(generation, problems=problems), reliances)


def survey_pin(project: Project) -> Survey:
    """Survey the pin. What is found there counts as read, as the patches were written against it.

    The lock has only the hash of ``graph.py``. The other files of a folder that stands in for the
    pin may be from any commit, even the one to move to, so what comes from them is left out.
    """
    generation, reliances = survey(project, project.pinned_upstream())
    if generation.ok and generation.upstream.origin.is_dir():
        unproven = list(_replaced_helpers(generation, project.root / PACKAGE))
        reliances = [each for each in reliances if each not in unproven]
    return Survey(generation, reliances)


def of(generation: Generation, package: Path) -> list[Reliance]:
    """Return what the edits discard or watch, and what follows from the finished file."""
    found = [Reliance(o.patch, each) for o in generation.outcomes for each in o.journal.contexts]
    if not generation.ok or not generation.outcomes:
        return found
    found += [*_unread_code(generation), *_changes_after_handovers(generation)]
    return [*found, *_replaced_helpers(generation, package)]


def _importer(generation: Generation, name: str = "") -> Patch:
    """Return the patch that redirects the import of a name of TE's, or else the first patch."""
    pattern = f"import {name}"
    outcomes = (o for o in generation.outcomes for c in o.journal.contexts if c.pattern == pattern)
    return next(outcomes, generation.outcomes[0]).patch


@functools.lru_cache(maxsize=64)
def _unread_in(text: str) -> dict[Variable, EditContext]:
    """Describe each definition in a state of the file that no live code reads."""
    source = Source(text)
    return {
        variable: EditContext.of(
            0, f"unread `{variable.name}`", _traces(source, nodes), variable.scope
        )
        for variable, nodes in sorted(Liveness(source.tree).unread().items())
    }


def _traces(source: Source, nodes: list[ast.AST]) -> Iterator[edit_context.Trace]:
    simple = [n for n in nodes if isinstance(n, ast.stmt) and not hasattr(n, "body")]
    yield from edit_context.headers(source, simple)
    yield from (edit_context.discarded([node], ()) for node in nodes if node not in simple)


def _unread_code(generation: Generation) -> Iterator[Reliance]:
    """Each belongs to the patch that took its last reader away."""
    outcomes = generation.outcomes
    for variable, context in _unread_in(outcomes[-1].after).items():
        if variable.name not in generation.upstream.source:  # A patch has added it.
            continue
        first = bisect.bisect_left(outcomes, True, key=lambda o: variable in _unread_in(o.after))
        yield Reliance(outcomes[first].patch, context)


@functools.lru_cache(maxsize=8)
def _handovers_in(text: str, upstream: str) -> list[tuple[Variable, Handover]]:
    return list(Handovers(Source(text), te_source.parsed(upstream)).changed())


def _changes_after_handovers(generation: Generation) -> Iterator[Reliance]:
    """Each belongs to the patch that added the call."""
    outcomes = generation.outcomes
    handovers = _handovers_in(outcomes[-1].after, generation.upstream.source)
    for (scope, name), (callee, changes) in handovers:
        patch = next((o for o in outcomes if f"{callee}(" in o.after), outcomes[-1]).patch
        title = f"changes to `{name}` after `{callee}` has it"
        yield Reliance(patch, EditContext.of(0, title, changes, scope))


def _replaced_helpers(generation: Generation, package: Path) -> Iterator[Reliance]:
    graph = generation.outcomes[-1].after
    for use, traces in te_names.replaced(generation.upstream, graph, package):
        context = EditContext.of(0, f"TE's `{str(use).rstrip('.')}`", traces)
        yield Reliance(_importer(generation, use.name), context)
    for name, traces in te_names.shared(generation.upstream):
        context = EditContext.of(0, f"`{name}`, which the rest of TE imports", traces)
        yield Reliance(_importer(generation), context)
