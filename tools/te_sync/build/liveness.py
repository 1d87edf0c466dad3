"""Find the code in ``graph.py`` that can no longer affect a call of its public function.

A statement is *live* if it has an effect of its own in a function that is called, or if it defines
a variable that live code reads. The order of statements is ignored. A doubtful statement counts as
unread, because that only makes a rebase show one more change.
"""

from __future__ import annotations

import ast
import functools
from collections.abc import Iterator
from typing import NamedTuple

from ..language.edit_context import head, statements_in
from ..language.patterns import is_prose
from ..language.source import parameters_of
from .api import FUNCTION
from .bindings import FUNCTIONS, bound_in, nodes_in

#: A call of one of these methods only fills the container that it is called on.
_FILLERS = ("add", "append", "extend", "insert", "setdefault", "update")
_DEFINITIONS = (*FUNCTIONS, ast.ClassDef)


class Variable(NamedTuple):
    """A name, and the function that it belongs to. At the top of the file, `scope` is empty."""

    scope: str
    name: str


class _Scope:
    """The module, a class or a function, which knows whose variable each name is."""

    def __init__(self, node: ast.AST, parent: _Scope | None = None) -> None:
        self.node, self.parent = node, parent
        self.name: str = f"{parent.name if parent else ''}.{getattr(node, 'name', '')}".strip(".")
        nodes = list(nodes_in(node))
        shared = (n.names for n in nodes if isinstance(n, (ast.Global, ast.Nonlocal)))
        self.bindings = bound_in(node)
        self._own = self.bindings.keys() - {name for names in shared for name in names}
        self.statements = [n for n in nodes if isinstance(n, ast.stmt) and not is_prose(n)]
        definitions = (s for s in self.statements if isinstance(s, _DEFINITIONS))
        self.inner: dict[ast.stmt, _Scope] = {s: _Scope(s, self) for s in definitions}

    def owner(self, name: str) -> _Scope:
        return self if name in self._own or not self.parent else self.parent.owner(name)

    def variable(self, name: str) -> Variable:
        return Variable(self.owner(name).name, name)

    def function(self, name: str) -> _Scope | None:
        """Return the function that a name certainly refers to."""
        owner = self.owner(name)
        only, *others = owner.bindings.get(name, [None])
        return owner.inner[only] if isinstance(only, ast.FunctionDef) and not others else None


class Liveness:
    """The live statements of a file, and the definitions that none of them reads."""

    def __init__(self, tree: ast.Module) -> None:
        self.live: set[ast.stmt] = set()
        self._read = {Variable("", FUNCTION)}
        self._scopes = [_Scope(tree)]
        #: What calls pass for each parameter. It is read only if the parameter is.
        self._arguments: dict[Variable, list[tuple[_Scope, ast.expr]]] = {}
        size = None
        while size != (size := len(self.live) + len(self._read)):
            for scope in self._scopes:
                self._mark(scope)

    def unread(self) -> dict[Variable, list[ast.AST]]:
        """Return each variable that no live code reads, with the code that defines it."""
        found: dict[Variable, list[ast.AST]] = {}
        for scope in self._scopes:
            for statement in (s for s in scope.statements if s not in self.live):
                for name in defined_by(statement):
                    found.setdefault(scope.variable(name), []).append(statement)
        for parameter, arguments in self._arguments.items():
            if parameter not in self._read:
                found.setdefault(parameter, []).extend(value for _, value in arguments)
        return found

    def _mark(self, scope: _Scope) -> None:
        for statement in reversed(scope.statements):
            if statement not in self.live and self._counts(scope, statement):
                self.live.add(statement)
                is_definition = statement in scope.inner
                self._scopes += [scope.inner[statement]] if is_definition else []
                for part in _signature(statement) if is_definition else head(statement):
                    self._note_reads(scope, part)
        for parameter in self._arguments.keys() & self._read:
            for caller, value in self._arguments.pop(parameter):
                self._note_reads(caller, value)

    def _counts(self, scope: _Scope, statement: ast.stmt) -> bool:
        if isinstance(scope.node, ast.ClassDef):
            return True
        if isinstance(statement, (ast.If, ast.For, ast.While)):
            is_read = any(scope.variable(n) in self._read for n in _loop_variables(statement))
            return is_read or any(inner in self.live for inner in _statements_in(statement))
        names = defined_by(statement)
        if not names or _changes_an_object(scope, statement):
            return True
        return any(scope.variable(name) in self._read for name in names)

    def _note_reads(self, scope: _Scope, node: ast.AST) -> None:
        children = list(ast.iter_child_nodes(node))
        if isinstance(node, ast.Name) and isinstance(node.ctx, ast.Load):
            self._read.add(scope.variable(node.id))
        elif isinstance(node, ast.Call) and (callee := scope.function(ast.unparse(node.func))):
            for name, child, value in bound_arguments(node, callee.node):
                self._arguments.setdefault(callee.variable(name), []).append((scope, value))
                children.remove(child)
        for child in children:
            self._note_reads(scope, child)


@functools.lru_cache(maxsize=2048)
def _statements_in(block: ast.stmt) -> list[ast.stmt]:
    return statements_in([block])


def _signature(definition: ast.stmt) -> list[ast.AST]:
    return [node for node in ast.iter_child_nodes(definition) if not isinstance(node, ast.stmt)]


def _loop_variables(block: ast.stmt) -> list[str]:
    nodes = ast.walk(block.target) if isinstance(block, ast.For) else ()
    return [node.id for node in nodes if isinstance(node, ast.Name)]


def _targets(statement: ast.stmt) -> Iterator[ast.expr]:
    """Yield what a statement assigns to, or the container that it fills."""
    pending: list[ast.expr] = []
    match statement:
        case ast.Assign(targets=targets):
            pending = [*targets]
        case ast.AugAssign() | ast.AnnAssign():
            pending = [statement.target]
        case ast.Expr(ast.Call(ast.Attribute(container, method))) if method in _FILLERS:
            pending = [ast.Subscript(container, ast.Constant(0), ast.Store())]
    for target in pending:
        if isinstance(target, (ast.Tuple, ast.List, ast.Starred)):
            pending += target.elts if not isinstance(target, ast.Starred) else [target.value]
        else:
            yield target


def _root(target: ast.expr) -> ast.expr:
    return _root(target.value) if isinstance(target, ast.Subscript) else target


def defined_by(statement: ast.stmt) -> list[str]:
    """Return the variables that a statement binds, sets an item of, or fills."""
    if isinstance(statement, _DEFINITIONS):
        return [statement.name]
    if isinstance(statement, (ast.Import, ast.ImportFrom)):
        return [alias.asname or alias.name.partition(".")[0] for alias in statement.names]
    return [root.id for root in map(_root, _targets(statement)) if isinstance(root, ast.Name)]


def _changes_an_object(scope: _Scope, statement: ast.stmt) -> bool:
    """Say whether it sets an attribute, or an item of something that a caller has passed in."""
    for target in _targets(statement):
        if not isinstance(root := _root(target), ast.Name):
            return True
        bindings = scope.owner(root.id).bindings.get(root.id, ())
        if root is not target and any(isinstance(binding, ast.arg) for binding in bindings):
            return True
    return False


def bound_arguments(call: ast.Call, function: ast.AST) -> Iterator[tuple[str, ast.AST, ast.expr]]:
    """Yield the name of each parameter that a call fills, its node in the call, and the value."""
    assert isinstance(function, ast.FunctionDef)
    for parameter, value in zip(function.args.args, call.args, strict=False):
        if isinstance(value, ast.Starred) or function.args.posonlyargs:
            break
        yield parameter.arg, value, value
    names = {parameter.arg for parameter in parameters_of(function)}
    yield from ((k.arg, k, k.value) for k in call.keywords if k.arg and k.arg in names)
