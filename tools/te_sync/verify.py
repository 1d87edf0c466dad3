"""Checks on the generated code, made before anything is written."""

from __future__ import annotations

import ast
import symtable
from collections.abc import Iterator
from pathlib import Path

from pyflakes import checker, messages

from .editing import UPSTREAM_PACKAGE, functions_named
from .source import Source

_UNDEFINED = (messages.UndefinedName, messages.UndefinedLocal, messages.ImportStarUsed)


def problems(source: Source, package: Path) -> list[str]:
    """Return what would keep the generated file from running beside the modules in `package`."""
    try:
        compile(source.text, "graph.py", "exec")
    except SyntaxError as error:
        return [f"line {error.lineno} does not compile: {error.msg}"]
    found = [
        f"line {message.lineno}: {message.message % message.message_args}"
        for message in checker.Checker(ast.parse(source.text)).messages
        if isinstance(message, _UNDEFINED)
    ]
    if len(functions_named(source.tree, "make_graphed_callables")) != 1:
        found.append("it does not define make_graphed_callables exactly once")
    return found + list(_import_problems(source.tree, package))


def _import_problems(tree: ast.Module, package: Path) -> Iterator[str]:
    for node in ast.walk(tree):
        if not isinstance(node, (ast.Import, ast.ImportFrom)):
            continue
        names = [alias.name for alias in node.names]
        if isinstance(node, ast.Import) or not node.level:
            modules = names if isinstance(node, ast.Import) else [node.module or ""]
            if any(module.startswith(UPSTREAM_PACKAGE) for module in modules):
                yield f"line {node.lineno} still imports TE: take the name from the adapter, _te.py"
            continue
        for module in [node.module] if node.module else names:
            path = package / f"{module}.py"
            if node.level > 1 or not path.exists():
                yield f"line {node.lineno} imports .{module}, which is no module of the runtime"
            elif node.module:
                defined = symtable.symtable(path.read_text("utf-8-sig"), path.name, "exec")
                for name in sorted(set(names) - set(defined.get_identifiers())):
                    yield f"line {node.lineno} needs `{name}`: add it to {path.name}"
