"""Describe the upstream code that an edit depends on, so that a change to it can be noticed."""

from __future__ import annotations

import ast
from collections.abc import Collection, Iterable, Iterator, Sequence

from .patterns import canonical, first_line
from .source import Source

#: A line for the fingerprint, which is the same on every Python version, and one for people.
Trace = tuple[str, str]


def enclosing_blocks(source: Source, node: ast.AST) -> Iterator[Trace]:
    """Trace the functions, loops and conditions that a node is under."""
    for header in source.context(node):
        yield header, f"under {header}"


def discarded(nodes: Sequence[ast.AST], carried: Sequence[ast.AST]) -> Trace:
    """Trace the code that an edit drops, without the parts that it carries over."""
    return canonical(list(nodes), carried), "\n".join(map(ast.unparse, nodes))


def predecessor(source: Source, node: ast.AST) -> Iterator[Trace]:
    """Trace what a statement follows. An edit that takes it away would hide a reordering."""
    statement = source.path(node)[-1]
    block = source.block(statement)
    for earlier in block[: block.index(statement)][-1:]:
        if isinstance(earlier, ast.FunctionDef):
            yield earlier.name, f"after def {earlier.name}"
        elif not hasattr(earlier, "body") or hasattr(earlier, "test") or hasattr(earlier, "iter"):
            yield canonical(_head(earlier)), f"after {first_line(earlier)}"


def mentions(source: Source, roots: Iterable[ast.AST], names: Collection[str]) -> Iterator[Trace]:
    """Trace each statement, or header of a block, that mentions one of the names."""
    statements = (n for root in roots for n in ast.walk(root) if isinstance(n, ast.stmt))
    for statement in sorted(statements, key=lambda node: node.lineno):
        head = _head(statement)
        if any(getattr(node, "id", None) in names for part in head for node in ast.walk(part)):
            blocks = source.context(statement)
            yield "\n".join([*blocks, canonical(head)]), f"{blocks[-1]}: {first_line(statement)}"


def _head(statement: ast.stmt) -> list[ast.AST]:
    """Return a simple statement, or the expressions in a block's header."""
    if not hasattr(statement, "body"):
        return [statement]
    return [n for n in ast.iter_child_nodes(statement) if isinstance(n, (ast.expr, ast.withitem))]
