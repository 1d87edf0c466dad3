"""Find a definition in TE's source, and all the code there that decides what it does."""

from __future__ import annotations

import ast
import functools
import posixpath
import re
from collections.abc import Iterator
from typing import NamedTuple

from ..inputs.upstream import GRAPH_PATH, Upstream
from ..language.edit_context import Trace
from ..language.patterns import canonical, is_prose
from .bindings import FUNCTIONS, SCOPES, Imported, bound_in, changed_by, nodes_in

#: Reading only these statements saves parsing each large file that has one.
_GRAPH_IMPORT = re.compile(r"(?m)^ *(from [\w.]*\bgraph import (?:\([^)]*\)|(?:.*\\\n)*.*))")


class Home(NamedTuple):
    """The file of TE that defines a name, and the name that it has there."""

    path: str
    name: str


@functools.lru_cache(maxsize=32)
def parsed(text: str) -> ast.Module:
    return ast.parse(text)


def stem(importer: str, statement: ast.ImportFrom) -> str | None:
    """Return the path, without ``.py``, of the module of TE that a statement imports from."""
    path = (statement.module or "").replace(".", "/")
    if statement.level:
        return posixpath.normpath(posixpath.join(importer, *[".."] * statement.level, path))
    return path if path.partition("/")[0] == GRAPH_PATH.partition("/")[0] else None


def home_of(upstream: Upstream, imported: Imported, importer: str = GRAPH_PATH) -> Home | None:
    """Follow an import through any others. Return None if it does not lead into TE."""
    module = stem(importer, imported.statement)
    for path in {f"{module}.py", f"{module}/__init__.py"} & upstream.modules.keys():
        binding = bound_in(parsed(upstream.modules[path])).get(imported.name, [None])[0]
        if isinstance(binding, Imported) and path != importer:
            return home_of(upstream, binding, path)
        return Home(path, imported.name)
    return None


def classes_with(upstream: Upstream, method: str) -> Iterator[Home]:
    """Yield each class outside ``graph.py`` that defines a method of this name."""
    for path, text in sorted(upstream.modules.items()):
        if path != GRAPH_PATH and f"def {method}(" in text:
            classes = (node for node in nodes_in(parsed(text)) if isinstance(node, ast.ClassDef))
            yield from (Home(path, each.name) for each in classes if _members(each, method))


def taken_from_graph(upstream: Upstream) -> set[str]:
    """Return the names that the rest of TE imports from ``graph.py``."""
    names = set()
    for path, text in upstream.modules.items():
        for code in _GRAPH_IMPORT.findall(text) if "graph import" in text else ():
            statement = ast.parse(code).body[0]
            assert isinstance(statement, ast.ImportFrom)
            if f"{stem(path, statement)}.py" == GRAPH_PATH:
                names |= {alias.name for alias in statement.names}
    return names


def traces(upstream: Upstream, home: Home, attribute: str = "") -> Iterator[Trace]:
    """Trace a definition, or one member of a class, and everything in TE that it uses."""
    own = list(_sources(upstream, home))
    classes = [node for _, node in own if attribute and isinstance(node, ast.ClassDef)]
    pending = [(home.path, m) for each in classes for m in _members(each, attribute)]
    pending, seen = pending if attribute else own, {home}
    for path, node in pending:
        yield canonical(node), _without_docstrings(node)
        names = sorted({n.id for n in ast.walk(node) if isinstance(n, ast.Name)})
        homes = [each for name in names if (each := Home(path, name)) not in seen]
        seen.update(homes)
        used = [found for each in homes for found in _sources(upstream, each)]
        used += [(home.path, m) for each in classes for m in _called_methods(each, node)]
        pending += [found for found in dict.fromkeys(used) if found not in pending]


def _sources(upstream: Upstream, home: Home) -> Iterator[tuple[str, ast.stmt]]:
    """Yield each statement that gives a name its value or could change it, with its file."""
    tree = parsed(upstream.source if home.path == GRAPH_PATH else upstream.modules[home.path])
    bindings, statements = _index(tree)
    yield from ((home.path, statement) for statement in statements.get(home.name, ()))
    for binding in bindings.get(home.name, ()):
        if origin := home_of(upstream, binding, home.path):
            yield from _sources(upstream, origin) if origin.path != home.path else ()


@functools.lru_cache(maxsize=32)
def _index(tree: ast.Module) -> tuple[dict[str, list[Imported]], dict[str, list[ast.stmt]]]:
    """Return a file's imports, and the other statements at its top, by the names they affect."""
    bindings = bound_in(tree).items()
    imports = {
        name: [each for each in found if isinstance(each, Imported)] for name, found in bindings
    }
    modules = {a.asname or a.name for n in tree.body if isinstance(n, ast.Import) for a in n.names}
    statements: dict[str, list[ast.stmt]] = {}
    for statement in tree.body:
        nodes = nodes_in(ast.Module([statement], []))
        names = {node.name for node in nodes if isinstance(node, (*FUNCTIONS, ast.ClassDef))}
        names |= {n for g in ast.walk(statement) if isinstance(g, ast.Global) for n in g.names}
        for name in (names | changed_by([statement])) - modules:
            statements.setdefault(name, []).append(statement)
    return imports, statements


def _members(owner: ast.ClassDef, name: str) -> list[ast.stmt]:
    return [each for each in owner.body if name in bound_in(ast.Module([each], []))]


def _called_methods(owner: ast.ClassDef, code: ast.stmt) -> Iterator[ast.stmt]:
    for node in ast.walk(code):
        match node:
            case ast.Attribute(ast.Name(holder), name) if holder in ("self", "cls", owner.name):
                yield from (each for each in _members(owner, name) if isinstance(each, SCOPES))


def _without_docstrings(node: ast.stmt) -> str:
    copy = ast.parse(ast.unparse(node))
    for block in ast.walk(copy):
        if isinstance(body := getattr(block, "body", None), list):
            body[:] = [statement for statement in body if not is_prose(statement)]
    return ast.unparse(copy)
