"""Find what upstream does to a value after our code has taken it.

A patch may pass a variable to the runtime early, or have the runtime record a result. If upstream
then corrects that variable, its own code sees the new value and ours keeps the old one.
"""

from __future__ import annotations

import ast
import builtins
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from ..language import edit_context
from ..language.edit_context import Trace
from ..language.patterns import canonical
from ..language.source import Source, parameters_of
from .bindings import bound_in, changed_by, nodes_in, root_name
from .liveness import Variable, bound_arguments, defined_by


class Handover(NamedTuple):
    """The first function of ours that takes or sets a variable, and what upstream does after it."""

    callee: str
    changes: list[Trace]


class Handovers:
    """The variables that a patched file shares with the runtime."""

    def __init__(self, source: Source, upstream: ast.Module) -> None:
        self._source = source
        functions = (n for n in ast.walk(source.tree) if isinstance(n, ast.FunctionDef))
        self._functions = {function: nodes_in(function) for function in functions}
        self._theirs = {node.id for node in ast.walk(upstream) if isinstance(node, ast.Name)}
        self._not_ours = {"", *self._theirs, *dir(builtins), *(f.name for f in self._functions)}

    def changed(self) -> Iterator[tuple[Variable, Handover]]:
        """Yield each variable that upstream's code may change after the runtime has had it."""
        for function in self._functions:
            calls: dict[str, list[ast.Call]] = {}
            for call, name in self._shared_in(function):
                calls.setdefault(name, []).append(call)
            for name, sharers in calls.items():
                later = dict.fromkeys(s for call in sharers for s in self._after(call, name))
                if changes := list(dict.fromkeys(self._changes(function, later, name, set()))):
                    callee = ast.unparse(sharers[0].func)
                    yield Variable(function.name, name), Handover(callee, changes)

    def _is_ours(self, node: ast.AST | None) -> bool:
        return isinstance(node, ast.Call) and root_name(node.func) not in self._not_ours

    def _shared_in(self, function: ast.FunctionDef) -> Iterator[tuple[ast.Call, str]]:
        """Yield each call of ours with each of upstream's variables that it takes or sets."""
        variables = bound_in(function).keys() & self._theirs
        for node in self._functions[function]:
            call = node.value if isinstance(node, ast.Assign) else node
            if isinstance(call, ast.Call) and self._is_ours(call):
                names = _names(call) if call is node else changed_by([node])
                yield from ((call, name) for name in sorted(names & variables))

    def _after(self, call: ast.Call, name: str) -> Iterator[ast.stmt]:
        """Yield the statements that follow a call, as far as the end of the variable's life."""
        path = self._source.path(call)
        if hasattr(path[-1], "body"):  # The call is in a block's header.
            yield path[-1]
        for statement in reversed(path):
            is_loop = isinstance(statement, (ast.For, ast.While))
            if statement in self._functions or (is_loop and name in bound_in(statement)):
                return
            yield from edit_context.followers(self._source, statement)

    def _changes(
        self, function: ast.FunctionDef, code: Iterable[ast.stmt], name: str, seen: set[Variable]
    ) -> Iterator[Trace]:
        """Trace what code does to a variable, also in closures and in functions that receive it."""
        if Variable(function.name, name) in seen:
            return
        seen.add(Variable(function.name, name))
        own = (statement for statement in code if statement not in self._functions)
        for node in (n for statement in own for n in (statement, *nodes_in(statement))):
            if isinstance(node, ast.stmt) and not self._is_ours(getattr(node, "value", None)):
                filled = defined_by(node) if isinstance(node, ast.Expr) else ()
                if name in (filled or changed_by(edit_context.head(node))):
                    yield from edit_context.headers(self._source, [node])
            elif isinstance(node, ast.Call) and isinstance(node.func, ast.Name):
                for callee in (f for f in self._functions if f.name == node.func.id):
                    yield from self._passed_on(node, callee, name, seen)
        for inner in self._functions[function]:
            if isinstance(inner, ast.FunctionDef) and not _has_its_own(inner, name):
                yield from self._changes(inner, inner.body, name, seen)

    def _passed_on(
        self, call: ast.Call, callee: ast.FunctionDef, name: str, seen: set[Variable]
    ) -> Iterator[Trace]:
        """Follow a variable into a call, which changes it by passing anything else in its place."""
        values = {parameter: value for parameter, _, value in bound_arguments(call, callee)}
        for parameter in (each.arg for each in parameters_of(callee)):
            value = values.get(parameter, ast.Constant(...))
            if parameter == name or name in _names(value):
                if ast.unparse(value) != name:
                    start = f"{callee.name}({parameter}="
                    yield start + canonical(value), f"{start}{ast.unparse(value)})"
                yield from self._changes(callee, callee.body, parameter, seen)


def _has_its_own(function: ast.FunctionDef, name: str) -> bool:
    shared = (node.names for node in nodes_in(function) if isinstance(node, ast.Nonlocal))
    return name in bound_in(function) and not any(name in names for names in shared)


def _names(code: ast.AST) -> set[str]:
    """Return the variables whose values an expression uses, other than as an index."""
    if isinstance(code, ast.Name):
        return {code.id}
    parts = [code.value] if isinstance(code, ast.Subscript) else ast.iter_child_nodes(code)
    return {name for part in parts for name in _names(part)}
