"""Tell a maintainer what happened to each patch, and what to do about it."""

from __future__ import annotations

import ast
import difflib
import textwrap
from collections.abc import Iterator, Sequence

from ..build.fingerprints import Change
from ..build.generate import Generation
from ..language import patterns
from ..language.journal import Failure
from ..language.source import functions_named


def statuses(generation: Generation) -> str:
    return "\n".join(f"  {o.status.value:<9}{o.patch.name}" for o in generation.outcomes)


def conflicts(generation: Generation) -> str:
    """List every failure, with the upstream lines that a lost anchor may have become."""
    tree = ast.parse(generation.upstream.source)
    sections = [
        "\n".join(_failure(outcome.patch.path.name, failure, tree))
        for outcome in generation.outcomes
        for failure in outcome.journal.failures
    ]
    if generation.problems:  # These are looked for only when every patch has applied.
        listed = "\n".join(f"  {problem}" for problem in generation.problems)
        return (
            f"The graph.py generated from {generation.upstream.pin} is unusable:\n{listed}\n\n"
            'Nothing was written. See "Seams" and "Resolve a conflict" in UPSTREAM.md.'
        )
    advice = (
        "Nothing was written. Start with the first failure, as later ones may follow from it:\n"
        "correct the patch at that line or, if upstream now does its job, give it absorbed().\n"
        'See "Resolve a conflict" in UPSTREAM.md.'
    )
    return "\n\n".join(
        [f"The series does not apply to {generation.upstream.pin}.", *sections, advice]
    )


def changed(changes: Sequence[Change]) -> str:
    sections = []
    for change in changes:
        old, new = change.old_text.splitlines(), change.new.text.splitlines()
        lines = list(difflib.unified_diff(old, new, lineterm=""))[2:]
        sections.append(
            f"patches/{change.patch.path.name}:{change.new.line}: upstream changed or moved code"
            f" that this edit discards or relies on\n  pattern: {change.new.pattern}\n"
            + textwrap.indent("\n".join(lines), "    ")
        )
    return "\n\n".join(sections)


def _failure(patch: str, failure: Failure, tree: ast.Module) -> Iterator[str]:
    yield f"patches/{patch}:{failure.line}: {failure.problem}"
    if not failure.pattern:
        return
    yield f"  pattern: {failure.pattern}" + (f"   (in {failure.scope})" if failure.scope else "")
    is_function = failure.pattern.startswith("def ")
    scopes = [] if is_function else functions_named(tree, failure.scope)
    candidates = patterns.nearest(failure.pattern, ast.walk(scopes[0] if scopes else tree))
    if candidates:
        yield "  nearest in upstream:"
    for line, text in candidates:
        yield f"    line {line}: {text[:100]}"
