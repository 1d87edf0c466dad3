"""Small changes to upstream's file, and what becomes of each in a rebase."""

from __future__ import annotations

import ast
import contextlib
import enum
import random
from collections.abc import Iterator
from dataclasses import replace
from typing import NamedTuple

from ..language.edit_context import followers, head, statements_in
from ..language.patterns import first_line
from ..language.source import EditError, Source, Splice
from ..project import PACKAGE, Project
from . import fingerprints, reliance
from .generate import Generation, run_series
from .liveness import Liveness
from .reliance import Reliance, Survey

_MARK = "a mutant"
#: Comments on the two neighbours of a new statement. Edits carry them along.
_BEFORE, _AFTER = "  # before the mutation", "  # after the mutation"
_JUMPS = (ast.Return, ast.Raise, ast.Break, ast.Continue)


class Fate(enum.Enum):
    """What a rebase does with a change. The values are the words that reports print."""

    ARRIVES = "reach live code"
    FLAGGED = "stop the rebase with a flag"
    CONFLICT = "stop the rebase with a conflict"
    LOST = "are lost"
    REORDERED = "arrive in another order"


class Mutant(NamedTuple):
    """One change to one statement."""

    description: str
    splices: list[Splice]


def mutants_of(text: str) -> list[Mutant]:
    """For each statement, change one expression, and add a statement before it or at the end."""
    source, found = Source(text), []
    for statement in statements_in([source.tree]):
        where = f"line {statement.lineno}, `{first_line(statement)[:60]}`"
        if values := [value for part in head(statement) for value in _values(part)]:
            start, end = source.span(random.Random(first_line(statement)).choice(values))
            changed = f"(({source.read(start, end)}), {_MARK!r})[0]"
            found.append(Mutant(f"a change to {where}", [Splice(start, end, changed)]))
        with contextlib.suppress(EditError):  # Nothing can go before an `elif`.
            block = source.block(statement)
            earlier = block[: block.index(statement)][-1:]
            start, end = source.lines([statement], comments=True)
            new = f"{source.indent(statement)}print({_MARK!r})\n"
            tags = [*_tags(source, earlier, _BEFORE), *_tags(source, [statement], _AFTER)]
            found.append(Mutant(f"a statement before {where}", [Splice(start, start, new), *tags]))
            if not followers(source, statement) and not isinstance(statement, _JUMPS):
                tags = _tags(source, [statement], _BEFORE)
                found.append(Mutant(f"a statement after {where}", [Splice(end, end, new), *tags]))
    return found


def fate(project: Project, pinned: Survey, mutant: Mutant) -> Fate:
    """Run the series over the changed file, as far as the first thing that would stop a rebase."""
    upstream = pinned.generation.upstream
    upstream = replace(upstream, source=Source(upstream.source).spliced(mutant.splices).text)
    known = fingerprints.including({}, pinned, "")
    generation = Generation(upstream, [], [])
    for outcome in run_series(project, upstream, [o.patch for o in pinned.generation.outcomes]):
        generation.outcomes.append(outcome)
        if outcome.journal.failures:
            return Fate.CONFLICT
        edits = (Reliance(outcome.patch, context) for context in outcome.journal.contexts)
        if fingerprints.unaccepted(known, edits):
            return Fate.FLAGGED
    if fingerprints.unaccepted(known, reliance.of(generation, project.root / PACKAGE)):
        return Fate.FLAGGED
    text = generation.outcomes[-1].after
    live = (part for s in Liveness(ast.parse(text)).live for part in head(s))
    if not any(getattr(node, "value", None) == _MARK for part in live for node in ast.walk(part)):
        return Fate.LOST
    positions = [text.index(word) for word in (_BEFORE, _MARK, _AFTER) if word in text]
    return Fate.ARRIVES if positions == sorted(positions) else Fate.REORDERED


def _values(node: ast.AST) -> Iterator[ast.expr]:
    """Yield the expressions that can be wrapped where they stand."""
    is_loaded = isinstance(getattr(node, "ctx", ast.Load()), ast.Load)
    is_part = isinstance(node, (ast.Starred, ast.Slice, ast.Tuple, ast.GeneratorExp))
    if isinstance(node, ast.expr) and is_loaded and not is_part:
        yield node
    if not isinstance(node, ast.JoinedStr):  # Python 3.11 has no positions inside an f-string.
        for child in ast.iter_child_nodes(node):
            yield from _values(child)


def _tags(source: Source, statements: list[ast.stmt], tag: str) -> list[Splice]:
    """Return the splices that put a comment at the end of each statement's first line."""
    splices = []
    for statement in statements:
        start, end = source.lines([statement])
        line = source.read(start, end).partition("\n")[0]
        if not line.endswith("\\") and '"""' not in line:
            offset = start + len(line.encode())
            splices.append(Splice(offset, offset, tag))
    return splices
