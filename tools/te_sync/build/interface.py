"""Check that every name which the generated code takes from the runtime exists there."""

from __future__ import annotations

import ast
import contextlib
from collections.abc import Iterator
from pathlib import Path

from ..project import GRAPH, SEAMS
from .bindings import FUNCTIONS, SCOPES, nodes_in
from .definitions import SEAMS_FILE, Definition, Runtime, UnresolvedError, decorators, is_seam


def seam_names(package: Path) -> list[str]:
    """Return the names that are declared as ``name = Seam(...)``."""
    return [
        name
        for seams in _seams(Runtime(package))
        for name, bindings in seams.bindings.items()
        if any(map(is_seam, bindings))
    ]


def problems(graph: str, package: Path) -> list[str]:
    """Return what the text of ``graph.py``, or the seams, name but `package` does not have."""
    runtime = Runtime(package)
    generated = Definition(runtime, GRAPH.stem, package / GRAPH.name, ast.parse(graph))
    _share_instances(generated)
    found: dict[str, str] = {}  # Each problem is reported once, at its first use.
    for module in (generated, *_seams(runtime)):
        nodes = [(s, n) for s, n in _walk(module) if isinstance(n, (ast.expr, ast.ImportFrom))]
        for scope, node in sorted(nodes, key=lambda pair: pair[1].lineno):
            for use, problem in _problems_at(scope, node):
                file = GRAPH.name if module is generated else SEAMS_FILE
                found.setdefault(problem, f"line {node.lineno} of {file} uses `{use}`, but")
    return [f"{place} {problem}." for problem, place in found.items()]


def _seams(runtime: Runtime) -> Iterator[Definition]:
    if (runtime.package / SEAMS_FILE).exists():  # An old revision under --review has none.
        yield runtime.module(runtime.package / SEAMS)


def _walk(scope: Definition) -> Iterator[tuple[Definition, ast.AST]]:
    """Yield every node, with the scope that it is in."""
    for node in nodes_in(scope.node):
        yield scope, node
        if isinstance(node, SCOPES):
            yield from _walk(scope.inner(node))


def _share_instances(module: Definition) -> None:
    """Let each variable that holds one of our objects give its class to parameters of its name."""
    for scope, node in _walk(module):
        if isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store):
            with contextlib.suppress(UnresolvedError):
                value = scope.evaluate(node)
                if value and value.is_instance:
                    module.runtime.parameters[module.path, node.id] = value


def _problems_at(scope: Definition, node: ast.AST) -> Iterator[tuple[str, str]]:
    """Yield the code that is wrong in one node, with the reason."""
    if isinstance(node, ast.ImportFrom):
        for alias in node.names:
            try:
                if (module := scope.origin(node)) and alias.name != "*":
                    module.member(alias.name)
            except UnresolvedError as error:
                yield alias.name, str(error)
        return
    try:
        if isinstance(node, ast.Attribute) or (isinstance(node, ast.Name) and not scope.parent):
            scope.evaluate(node)
        elif isinstance(node, ast.Call) and (callee := scope.evaluate(node.func)):
            taken = _keywords(callee)
            for name in (keyword.arg for keyword in node.keywords):
                if name and taken is not None and name not in taken:
                    yield (
                        f"{ast.unparse(node.func)}({name}=...)",
                        f"{callee} takes no keyword `{name}`. Add it there, or correct the patch",
                    )
    except UnresolvedError as error:
        yield ast.unparse(node.func if isinstance(node, ast.Call) else node), str(error)


def _keywords(callee: Definition | None) -> set[str] | None:
    """Return the keywords that a function or class takes, or None if it may take any."""
    if callee is None:
        return None
    if isinstance(callee.node, FUNCTIONS):
        arguments = callee.node.args
        named = {parameter.arg for parameter in (*arguments.args, *arguments.kwonlyargs)}
        return None if arguments.kwarg else named
    if not isinstance(callee.node, ast.ClassDef) or callee.is_instance:
        return None
    fields: set[str] = set()
    for owner in callee.ancestry():
        if owner is None:
            return fields or None
        if "__init__" in owner.bindings and not fields:
            return _keywords(owner.member("__init__"))
        if "dataclass" in decorators(owner.node):
            fields.update(_fields(owner.node))
    return fields


def _fields(dataclass: ast.AST) -> Iterator[str]:
    for node in ast.iter_child_nodes(dataclass):
        if isinstance(node, ast.AnnAssign):
            if not any(word in ast.unparse(node) for word in ("ClassVar", "init=False")):
                yield ast.unparse(node.target)
