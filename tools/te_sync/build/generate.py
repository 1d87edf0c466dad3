"""Run the series over an upstream, in memory."""

from __future__ import annotations

import ast
import enum
import itertools
import re
import sys
import textwrap
import traceback
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from tqdm import tqdm

from ..errors import SyncError
from ..inputs.series import Patch
from ..inputs.upstream import Upstream
from ..language.journal import Failure, Journal
from ..language.module import Module
from ..language.source import Source
from ..project import API, GRAPH, LICENCE, PACKAGE, SEAMS, Project
from . import api, checksum, interface, te_names, verify

_REMEMBERED = 1000
_outcomes: dict[object, Outcome] = {}


class Status(enum.Enum):
    """How a patch fared on one upstream. The values are the words that reports print."""

    APPLIED = "applied"
    ABSORBED = "absorbed"  # Upstream already does what the patch does.
    CONFLICT = "conflict"


@dataclass(frozen=True)
class Outcome:
    """What one patch did, with the file's text before and after it."""

    patch: Patch
    status: Status
    journal: Journal
    before: str
    after: str


@dataclass(frozen=True)
class Generation:
    """The whole series run over one upstream."""

    upstream: Upstream
    outcomes: list[Outcome]
    problems: list[str]

    @property
    def ok(self) -> bool:
        return not self.problems and all(o.status is not Status.CONFLICT for o in self.outcomes)

    def graph(self, patches: int | None = None) -> str:
        """Return ``graph.py`` after all patches, or after the first few."""
        outcomes = self.outcomes[:patches]
        text = outcomes[-1].after if outcomes else self.upstream.source
        names = ", ".join(o.patch.name for o in outcomes if o.status is Status.APPLIED)
        notice = (
            f"Modified by te-graph-runtime from {self.upstream.pin}, whose licence is in"
            f" {LICENCE.name}, with the patches: {names}."
        )
        copyright_lines = re.match(r"(#.*\n)*", text)
        assert copyright_lines is not None
        lines = textwrap.fill(notice, 100, initial_indent="# ", subsequent_indent="# ")
        return checksum.added(f"{copyright_lines[0]}#\n{lines}\n", text[copyright_lines.end() :])

    def files(self) -> dict[Path, str]:
        graph = self.graph()
        names = [
            outcome.patch.name for outcome in self.outcomes if outcome.status is Status.APPLIED
        ]
        return {
            GRAPH: graph,
            API: api.render(graph, self.upstream.pin, names),
            LICENCE: self.upstream.licence,
        }


def generate(project: Project, upstream: Upstream, patches: Sequence[Patch]) -> Generation:
    """Run every patch, even after a conflict, and check the result if there was none."""
    generation = Generation(upstream, [], [])
    label = str(upstream.pin)
    outcomes = run_series(project, upstream, patches)
    generation.outcomes.extend(
        tqdm(outcomes, label, len(patches), delay=1, leave=False, disable=None, file=sys.stderr)
    )
    if not generation.ok:
        return generation
    graph, package = generation.graph(), project.root / PACKAGE
    problems = verify.problems(graph, package)
    return replace(generation, problems=problems or te_names.unlisted(upstream, graph, package))


def run_series(project: Project, upstream: Upstream, patches: Sequence[Patch]) -> Iterator[Outcome]:
    """Apply the patches one at a time."""
    text = upstream.source.rstrip("\n") + "\n"
    try:
        Source(text)
    except SyntaxError as error:
        raise SyncError(f"graph.py of {upstream.pin} is not valid Python: {error}") from None
    seams = interface.seam_names(project.root / PACKAGE)
    for patch in patches:
        yield (outcome := apply_patch(patch, text, seams))
        text = outcome.after


def apply_patch(patch: Patch, text: str, seams: Sequence[str]) -> Outcome:
    """Run a patch once on each text that it meets, as many releases share their ``graph.py``."""
    key = patch.path.name, patch.path.read_bytes(), text, *seams
    if key not in _outcomes:
        module = Module(Source(text), Journal(patch.path), dict.fromkeys(seams, SEAMS))
        status = _run(patch, module)
        _outcomes[key] = Outcome(patch, status, module.journal, text, module.source.text)
        if len(_outcomes) > _REMEMBERED:
            del _outcomes[next(iter(_outcomes))]
    return replace(_outcomes[key], patch=patch)


def _run(patch: Patch, module: Module) -> Status:
    before, journal = module.source, module.journal
    namespace: dict[str, Any] = {"__name__": patch.name, "__file__": str(patch.path)}
    try:
        exec(compile(patch.tree, str(patch.path), "exec"), namespace)
        if "absorbed" in namespace and namespace["absorbed"](module) and not journal.failures:
            return Status.ABSORBED
        if "apply" not in namespace:
            raise NameError("the patch must define apply(module)")
        namespace["apply"](module)
    except (Exception, SystemExit) as error:
        frames = traceback.extract_tb(error.__traceback__)
        line = next((f.lineno for f in reversed(frames) if f.filename == str(patch.path)), None)
        journal.fail(Failure(line or 1, f"the patch raised {type(error).__name__}: {error}"))
    if not journal.failures and _same_tree(before, module.source):
        journal.fail(Failure(1, "the patch changes nothing: retire it, or give it absorbed()"))
    return Status.CONFLICT if journal.failures else Status.APPLIED


def _same_tree(old: Source, new: Source) -> bool:
    # Comparing kinds of node first stops at an early difference, where a dump would not.
    kinds = itertools.zip_longest(*(map(type, ast.walk(side.tree)) for side in (old, new)))
    return all(a is b for a, b in kinds) and ast.dump(old.tree) == ast.dump(new.tree)
