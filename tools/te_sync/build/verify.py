"""Checks on the generated code, made before anything is written."""

from __future__ import annotations

import ast
import sys
from collections.abc import Iterator
from pathlib import Path

from pyflakes import checker, messages

from ..language.module import UPSTREAM_PACKAGE
from ..language.source import functions_named, parameters_of
from . import interface
from .api import FUNCTION
from .definitions import EXPORT_ADVICE

_UNDEFINED = (messages.UndefinedName, messages.UndefinedLocal, messages.ImportStarUsed)


def problems(graph: str, package: Path) -> list[str]:
    """Return what would keep the generated file from running beside the modules in `package`."""
    try:
        compile(graph, "graph.py", "exec")
    except SyntaxError as error:
        return [f"line {error.lineno} does not compile: {error.msg}"]
    tree = ast.parse(graph)
    found = [*_signature_problems(tree), *_import_problems(tree)]
    undefined = [
        f"line {message.lineno}: {message.message % message.message_args}"
        for message in checker.Checker(tree).messages
        if isinstance(message, _UNDEFINED)
    ]
    return found + (undefined or interface.problems(graph, package))


def _signature_problems(tree: ast.Module) -> Iterator[str]:
    """The signature is copied into ``_api.py``, which has none of this file's names."""
    functions = functions_named(tree, FUNCTION)
    if len(functions) != 1:
        yield f"it does not define {FUNCTION} exactly once"
        return
    for parameter, default in parameters_of(functions[0]).items():
        if default and any(isinstance(node, ast.Name) for node in ast.walk(default)):
            yield f"the default of `{parameter.arg}` is not a literal: make it one in a patch"


def _import_problems(tree: ast.Module) -> Iterator[str]:
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            modules = [alias.name for alias in node.names]
        elif isinstance(node, ast.ImportFrom) and not node.level:
            modules = [node.module or ""]
        else:
            continue
        for top in (module.partition(".")[0] for module in modules):
            if top == UPSTREAM_PACKAGE:
                yield f"line {node.lineno} still imports TE. For each name, {EXPORT_ADVICE}."
            elif top != "torch" and top not in sys.stdlib_module_names:
                yield f"line {node.lineno} imports {top}, but an install has only torch"
