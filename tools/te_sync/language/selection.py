"""The places that a pattern matches, and the edits that can be made there."""

from __future__ import annotations

import ast
import re
import textwrap
from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace

from . import edit_context, fragments, patterns
from .journal import Failure, Journal
from .source import EditError, Source, Splice


@dataclass(eq=False)
class Draft:
    """The file under one patch, which all of its selections share. Each edit replaces `source`."""

    source: Source
    journal: Journal


@dataclass(frozen=True)
class Match:
    """One expression, one statement or a run of statements."""

    nodes: tuple[ast.AST, ...]
    holes: patterns.Holes


def search(source: Source, roots: Iterable[ast.AST], pattern: str) -> list[Match]:
    """Return every match at or below the roots, in source order."""
    wanted = patterns.parse(pattern)
    found = [
        (node.lineno, node.col_offset, Match((node,), holes))
        for node in source.walk(roots, patterns.telling_word(pattern))
        if type(node) is type(wanted)
        and isinstance(node, (ast.stmt, ast.expr))
        and (holes := patterns.match(wanted, node)) is not None
    ]
    return [match for _, _, match in sorted(found, key=lambda item: item[:2])]


@dataclass(frozen=True)
class Selection:
    """An exact number of matches. It is looked up anew for each edit, so it never goes stale.

    In a template, ``$name`` is what the pattern's hole bound and ``$_`` is the whole match.
    """

    module: Draft
    lookup: Callable[[], list[Match] | None]
    pattern: str
    scope_name: str
    count: int
    line: int

    def find(self, pattern: str, *, count: int = 1, containing: str | None = None) -> Selection:
        """Select the `count` matches inside this selection, optionally those that hold another."""
        patterns.parse(pattern)

        def lookup() -> list[Match] | None:
            if (outer := self.matches()) is None:
                return None
            source = self.module.source
            found = search(source, (node for match in outer for node in match.nodes), pattern)
            return [m for m in found if containing is None or search(source, m.nodes, containing)]

        line = self.module.journal.line()
        selection = Selection(self.module, lookup, pattern, self.scope_name, count, line)
        selection.matches()
        return selection

    def has(self, pattern: str) -> bool:
        """Say whether the pattern occurs in this selection, for use in ``absorbed``."""
        return any(
            search(self.module.source, match.nodes, pattern) for match in self.matches() or ()
        )

    def through(self, pattern: str) -> Selection:
        """Extend each statement to the next one in its block that is the pattern."""

        def lookup() -> list[Match] | None:
            if (starts := self.matches()) is None:
                return None
            source, runs = self.module.source, []
            for match in starts:
                first = source.path(match.nodes[0])[-1]
                block = source.block(first)
                rest = block[block.index(first) :]
                ends = {source.path(end.nodes[0])[-1] for end in search(source, rest[1:], pattern)}
                if (last := next((i for i, s in enumerate(rest) if s in ends), None)) is not None:
                    runs.append(Match(tuple(rest[: last + 1]), match.holes))
            return runs

        return replace(self, lookup=lookup, pattern=pattern, line=self.module.journal.line())

    def replace(self, template: str) -> None:
        """Replace each match. With ``$_`` in the template, this wraps it."""

        def splice(source: Source, match: Match) -> Splice:
            node = match.nodes[0]
            if isinstance(node, ast.expr) and self._run(source, match) is None:
                code = fragments.fill(patterns.name_holes(template), self._holes(source, match))
                code = code.replace("\n", "\n" + source.indent(node))
                return Splice(*source.span(node), fragments.as_operand(code))
            run = self._statements(source, match)
            start, end = source.lines(run)
            holes, block = self._holes(source, match), source.read(start, end)
            return Splice(
                start, end, fragments.render(template, source.indent(run[0]), holes, block)
            )

        self._edit(splice, kept=template)

    def remove(self) -> None:
        """Remove each statement, with the comments directly above it."""

        def overtaken(source: Source, match: Match) -> list[ast.stmt]:
            return edit_context.followers(source, match.nodes[-1])[:1]

        self._edit(lambda source, match: self._cut(source, match, ""), kept="", overtaken=overtaken)

    def insert_before(self, template: str) -> None:
        """Add statements before the statement that holds each match."""
        self._edit(lambda source, match: self._insertion(source, match, template, after=False))

    def insert_after(self, template: str) -> None:
        """Add statements after the statement that holds each match."""
        self._edit(lambda source, match: self._insertion(source, match, template, after=True))

    def add_argument(self, argument: str) -> None:
        """Pass one more keyword argument in each call."""

        def splice(source: Source, match: Match) -> Splice:
            call = match.nodes[0]
            if not isinstance(call, ast.Call):
                raise EditError("add_argument needs a pattern that is a call")
            start, end = source.span(call)
            code = fragments.with_argument(source.read(start, end), argument, source.indent(call))
            return Splice(start, end, code)

        self._edit(splice)

    def extract(self, template: str = "$_", *, before: Selection, leave: str = "") -> None:
        """Move the statements into `template`, put that ahead of `before`, and leave `leave`."""
        if not (targets := before.matches()):
            return

        def arrival(source: Source, match: Match) -> Splice:
            if self.count != 1 or len(targets) != 1:
                raise EditError("extract moves one run of statements to one place")
            block = source.read(*source.lines(self._statements(source, match), comments=True))
            return self._insertion(source, targets[0], template, after=False, block=block)

        def overtaken(source: Source, match: Match) -> list[ast.stmt]:
            if _is_function(template):  # It runs where it is called, and not where it stands.
                return edit_context.followers(source, match.nodes[-1])
            return edit_context.crossed(source, match.nodes, targets[0].nodes[0])

        self._edit(arrival, lambda source, m: self._cut(source, m, leave), overtaken=overtaken)

    def watch(self, *names: str) -> None:
        """Change nothing, but stop a rebase at any change to the code that mentions these names.

        With no names, watch the whole selection. It is for upstream code that stays in the file,
        although our modules now do its job or repeat its logic.
        """
        if found := self.matches():
            roots = [node for match in found for node in match.nodes]
            watched = (
                edit_context.mentioning(roots, names)
                if names
                else edit_context.statements_in(roots)
            )
            traces = edit_context.headers(self.module.source, watched)
            self.module.journal.note("watched code", traces, self.scope_name)

    def matches(self) -> list[Match] | None:
        """Return the matches, or None after noting that their number is wrong."""
        found = self.lookup()
        if found is not None and len(found) != self.count:
            self._fail(self.line, f"expected {self.count} match(es), found {len(found)}")
            return None
        return found

    def _fail(self, line: int, problem: str) -> None:
        self.module.journal.fail(Failure(line, problem, self.pattern, self.scope_name))

    def _edit(
        self,
        *splicers: Callable[[Source, Match], Splice],
        kept: str = "$_",
        overtaken: Callable[[Source, Match], list[ast.stmt]] | None = None,
    ) -> None:
        """Make an edit. `kept` is the template, which shows what survives of each match.

        An edit that takes statements away passes `overtaken`, which gives the statements that
        could then run in another order with them.
        """
        if (found := self.matches()) is None:
            return
        source, journal = self.module.source, self.module.journal
        try:
            splices = [splicer(source, match) for match in found for splicer in splicers]
            if all(_changes_nothing(source, splice) for splice in splices):
                raise EditError("the edit changes nothing")
            self.module.source = source.spliced(splices)
        except EditError as error:
            self._fail(journal.line(), str(error))
            return
        used = set(re.findall(r"\$(\w+)", kept))
        traces: list[edit_context.Trace] = []
        for match in found:
            traces += edit_context.enclosing_blocks(source, match.nodes[0])
            if overtaken:
                traces += edit_context.predecessor(source, match.nodes[0])
            if "_" not in used:
                carried = [node for name, node in match.holes.items() if name in used]
                traces.append(edit_context.discarded(match.nodes, carried))
        journal.note(self.pattern, traces, self.scope_name)
        if overtaken and any(not isinstance(n, ast.FunctionDef) for m in found for n in m.nodes):
            others = [statement for match in found for statement in overtaken(source, match)]
            order = edit_context.headers(source, others)
            journal.note(f"order around {self.pattern}", order, self.scope_name)

    def _cut(self, source: Source, match: Match, leave: str) -> Splice:
        run = self._statements(source, match)
        text = fragments.render(leave, source.indent(run[0]), {}) if leave else ""
        start, end = source.lines(run, comments=True)
        while (
            not leave
            and source.read(start - 2, start) == "\n\n"
            and source.read(end, end + 1) == "\n"
        ):
            end += 1
        return Splice(start, end, text)

    def _insertion(
        self, source: Source, match: Match, template: str, after: bool, block: str = ""
    ) -> Splice:
        anchor = source.path(match.nodes[-1 if after else 0])[-1]
        offset = source.lines([anchor], comments=True)[after]
        indent = source.indent(anchor)
        text = fragments.render(template, indent, self._holes(source, match), block)
        if _is_function(template):
            gap = "\n" if indent else "\n\n"
            text = gap + text if after else text + gap
        return Splice(offset, offset, text)

    def _statements(self, source: Source, match: Match) -> list[ast.stmt]:
        if (run := self._run(source, match)) is None:
            raise EditError("the match is part of a statement, and this edit needs a whole one")
        return run

    @staticmethod
    def _run(source: Source, match: Match) -> list[ast.stmt] | None:
        run = [node for node in match.nodes if isinstance(node, ast.stmt)]
        if run:
            return run
        holder = source.path(match.nodes[0])[-1]
        return [holder] if isinstance(holder, ast.Expr) and holder.value is match.nodes[0] else None

    @staticmethod
    def _holes(source: Source, match: Match) -> dict[str, str]:
        whole = match.nodes[0]
        nodes = {**match.holes, "_": whole} if isinstance(whole, ast.expr) else match.holes
        return {name: source.read(*source.span(node)) for name, node in nodes.items()}


def _is_function(template: str) -> bool:
    return template.lstrip().startswith("def ")


def _changes_nothing(source: Source, splice: Splice) -> bool:
    """Say whether a splice only respells the code that it replaces."""
    texts = source.read(splice.start, splice.end), splice.text
    try:
        old, new = (ast.dump(ast.parse(textwrap.dedent(text))) for text in texts)
    except SyntaxError:  # Not whole statements, so only the text can tell.
        old, new = texts
    return old == new
