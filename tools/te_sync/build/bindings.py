"""Find the names that a module, class or function binds, and what it binds each one to."""

from __future__ import annotations

import ast
import functools
from collections.abc import Iterable, Iterator
from typing import NamedTuple

FUNCTIONS = (ast.FunctionDef, ast.AsyncFunctionDef)
SCOPES = (*FUNCTIONS, ast.Lambda, ast.ClassDef)


class Imported(NamedTuple):
    """One name of a ``from ... import ...`` statement."""

    statement: ast.ImportFrom
    name: str


class Annotated(NamedTuple):
    """A variable or field of which we know the type."""

    annotation: ast.expr


#: An expression is an assigned value. None is a value that cannot be told, as of a loop variable.
Binding = ast.expr | ast.stmt | ast.arg | Imported | Annotated | None


@functools.lru_cache(maxsize=4096)  # No tree is ever changed.
def nodes_in(scope: ast.AST) -> tuple[ast.AST, ...]:
    """Return a scope's nodes in order, without the insides of inner scopes or type-only code."""
    return tuple(_below(scope))


def _below(node: ast.AST) -> Iterator[ast.AST]:
    is_type_only = isinstance(node, ast.If) and ast.unparse(node.test).endswith("TYPE_CHECKING")
    for child in getattr(node, "orelse", ()) if is_type_only else ast.iter_child_nodes(node):
        yield child
        if not isinstance(child, SCOPES):
            yield from _below(child)


def bound_in(scope: ast.AST) -> dict[str, list[Binding]]:
    """Return the bindings of each name in order. A method also has keys such as ``self.x``."""
    found: dict[str, list[Binding]] = {}
    for node in nodes_in(scope):
        for name, binding in _bindings(node):
            found.setdefault(name, []).append(binding)
    return found


def root_name(node: ast.AST) -> str:
    """Return ``a`` for ``a``, ``a.b`` and ``a[0].b``, and nothing for any other expression."""
    if isinstance(node, (ast.Attribute, ast.Subscript)):
        return root_name(node.value)
    return node.id if isinstance(node, ast.Name) else ""


def changed_by(code: Iterable[ast.AST]) -> set[str]:
    """Return the names that code assigns to, or whose objects it may change.

    A call whose result is dropped is taken to change its arguments and the object it is called on.
    """
    changed: list[ast.AST] = []
    for node in (
        n for part in code if not isinstance(part, SCOPES) for n in (part, *nodes_in(part))
    ):
        match node:
            case ast.Expr(ast.Call(callee, arguments, keywords)):
                changed += [callee] if isinstance(callee, ast.Attribute) else []
                changed += [*arguments, *(keyword.value for keyword in keywords)]
            case _ if isinstance(getattr(node, "ctx", None), (ast.Store, ast.Del)):
                changed.append(node)
    return set(map(root_name, changed)) - {""}


def _bindings(node: ast.AST) -> Iterator[tuple[str, Binding]]:
    if isinstance(node, (*FUNCTIONS, ast.ClassDef)):
        yield node.name, node
    elif isinstance(node, ast.arg):
        yield node.arg, node
    elif isinstance(node, ast.ImportFrom):
        yield from ((a.asname or a.name, Imported(node, a.name)) for a in node.names)
    elif isinstance(node, ast.Import):
        yield from ((a.asname or a.name.partition(".")[0], None) for a in node.names)
    elif isinstance(node, ast.Assign):
        yield from ((ast.unparse(target), node.value) for target in node.targets)
    elif isinstance(node, ast.AnnAssign):
        yield ast.unparse(node.target), Annotated(node.annotation)
    elif isinstance(node, ast.ExceptHandler) and node.name:
        yield node.name, None
    elif isinstance(node, (ast.Name, ast.Attribute)) and isinstance(node.ctx, ast.Store):
        yield ast.unparse(node), None
