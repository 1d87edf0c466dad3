"""Checks on the generated code, made before anything is written."""

from __future__ import annotations

import ast
import symtable
import sys
from collections.abc import Iterator
from pathlib import Path

from pyflakes import checker, messages

from ..language.module import UPSTREAM_PACKAGE
from ..language.source import Source, functions_named, parameters_of
from .api import FUNCTION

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
    return [*found, *_signature_problems(source.tree), *_import_problems(source.tree, package)]


def _signature_problems(tree: ast.Module) -> Iterator[str]:
    """The signature is copied into ``_api.py``, which has none of this file's names."""
    functions = functions_named(tree, FUNCTION)
    if len(functions) != 1:
        yield f"it does not define {FUNCTION} exactly once"
        return
    for parameter, default in parameters_of(functions[0]).items():
        if default and any(isinstance(node, ast.Name) for node in ast.walk(default)):
            yield f"the default of `{parameter.arg}` is not a literal: make it one in a patch"


def _import_problems(tree: ast.Module, package: Path) -> Iterator[str]:
    for node in ast.walk(tree):
        if not isinstance(node, (ast.Import, ast.ImportFrom)):
            continue
        names = [alias.name for alias in node.names]
        if isinstance(node, ast.Import) or not node.level:
            modules = names if isinstance(node, ast.Import) else [node.module or ""]
            for top in (module.partition(".")[0] for module in modules):
                if top == UPSTREAM_PACKAGE:
                    yield f"line {node.lineno} still imports TE: take the name from _te.py"
                elif top != "torch" and top not in sys.stdlib_module_names:
                    yield f"line {node.lineno} imports {top}, but an install has only torch"
            continue
        for module in [node.module] if node.module else names:
            is_package = (package / module).is_dir()
            path = package / (f"{module}/__init__.py" if is_package else f"{module}.py")
            if node.level > 1 or not path.exists():
                yield f"line {node.lineno} imports .{module}, which is no module of the runtime"
            elif node.module:
                for name in sorted(set(names) - defined_in(path)):
                    yield f"line {node.lineno} needs `{name}`: add it to {path.name}"


def defined_in(path: Path) -> set[str]:
    return set(symtable.symtable(path.read_text("utf-8-sig"), path.name, "exec").get_identifiers())
