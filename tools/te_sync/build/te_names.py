"""Follow the names that ``graph.py`` takes from the rest of TE.

The runtime pairs the pinned ``graph.py`` with whichever supported TE is installed, or with none.
So a name that upstream starts to use must exist in each of those, and a helper that we replace
with our own must be watched, as no fix to it would reach us.
"""

from __future__ import annotations

import ast
import functools
import posixpath
import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

from ..inputs.upstream import GRAPH_PATH, Upstream
from ..language.edit_context import Trace
from ..language.patterns import canonical, is_prose
from .bindings import Imported, bound_in, nodes_in

ADAPTER = "_compat/te.py"


class Use(NamedTuple):
    """An attribute that is read straight from an imported name, as in ``Manager.reset``."""

    name: str
    attribute: str

    def __str__(self) -> str:
        return f"{self.name}.{self.attribute}"


class Home(NamedTuple):
    """The file of TE that defines a name, and the name that it has there."""

    path: str
    name: str


def unlisted(upstream: Upstream, graph: str, package: Path) -> list[str]:
    """Return the attributes of upstream's that the stand-ins for an absent TE do not declare."""
    stand_ins = _stand_ins(package)
    return [
        f"upstream uses `{use}`, but `{stand_in.name}` in {ADAPTER}, which stands in when TE is"
        f" absent, has no `{use.attribute}`. Add it there, with a value if it can run without TE."
        for use in sorted(_uses(upstream.source, upstream) & _uses(graph, upstream))
        if (stand_in := stand_ins.get(_imports(upstream.source)[use.name].name))
        and use.attribute not in bound_in(stand_in)
    ]


def new_words(upstream: Upstream, graph: str, old_graph: str) -> set[str]:
    """Return the attributes and keywords of TE's that `graph` has and `old_graph` does not."""
    added = _members(graph) - _members(old_graph)
    return added and added & _vocabulary(upstream)


def lacking(word: str, releases: Sequence[Upstream]) -> list[str]:
    """Return the versions of the releases that do not have a word anywhere."""
    return [release.pin.version for release in releases if word not in _vocabulary(release)]


def unsupported(
    upstream: Upstream, graph: str, old_graph: str, releases: Sequence[Upstream]
) -> Iterator[str]:
    """Describe each new use that would raise under some of the releases."""
    for use in sorted(_uses(graph, upstream) - _uses(old_graph, upstream)):
        imported = _imports(upstream.source)[use.name]
        having = [_has(each, imported, use.attribute) for each in (upstream, *releases)]
        versions = [r.pin.version for r, has in zip(releases, having[1:], strict=True) if not has]
        if having[0] and versions:
            yield (
                f"upstream uses `{use}`, which TE {', '.join(versions)} lacks. Write a patch that"
                f" calls a function of {ADAPTER} there, and make that work on each release."
            )


def replaced(upstream: Upstream, graph: str, package: Path) -> Iterator[tuple[Use, list[Trace]]]:
    """Trace what upstream's file calls in the rest of TE, but the runtime does not."""
    taken = _stand_ins(package)
    ours = _words("".join(p.read_text("utf-8") for p in package.glob("*/**/*.py")) + graph)
    imports = _imports(upstream.source)
    whole = [Use(name, "") for name, imported in imports.items() if imported.name not in taken]
    parts = [use for use in _uses(upstream.source, upstream) if use.attribute not in ours]
    for use in sorted([*whole, *parts]):
        yield use, list(_traces(upstream, _home(upstream, imports[use.name]), use.attribute))


@functools.lru_cache(maxsize=32)
def _parsed(text: str) -> ast.Module:
    return ast.parse(text)


@functools.lru_cache(maxsize=32)
def _words(text: str) -> frozenset[str]:
    return frozenset(re.findall(r"\w+", text))


@functools.lru_cache(maxsize=16)
def _vocabulary(upstream: Upstream) -> frozenset[str]:
    return _words("\n".join(text for path, text in upstream.modules.items() if path != GRAPH_PATH))


def _members(text: str) -> set[str]:
    nodes = list(ast.walk(_parsed(text)))
    keywords = {node.arg for node in nodes if isinstance(node, ast.keyword) and node.arg}
    return keywords | {node.attr for node in nodes if isinstance(node, ast.Attribute)}


@functools.lru_cache(maxsize=4)
def _imports(source: str) -> dict[str, Imported]:
    """Return what upstream's file imports from TE at any depth, by the name that it gives each."""
    return {
        alias.asname or alias.name: Imported(node, alias.name)
        for node in ast.walk(_parsed(source))
        if isinstance(node, ast.ImportFrom) and _stem(GRAPH_PATH, node)
        for alias in node.names
    }


def _uses(text: str, upstream: Upstream) -> set[Use]:
    return {
        Use(node.value.id, node.attr)
        for node in ast.walk(_parsed(text))
        if isinstance(node, ast.Attribute) and isinstance(node.value, ast.Name)
        if node.value.id in _imports(upstream.source)
    }


def _stand_ins(package: Path) -> dict[str, ast.ClassDef | None]:
    """Return each name that the adapter takes from TE, with the class that stands in for it."""
    if not (package / ADAPTER).exists():  # An old revision under --review has none.
        return {}
    bindings = bound_in(ast.parse((package / ADAPTER).read_bytes()))
    found = {}
    for name, (value, *_) in bindings.items():
        if isinstance(value, ast.Call) and ast.unparse(value.func) == "_take":
            otherwise = ast.unparse(value.args[2]) if value.args[2:] else "_Absent"
            stand_in = bindings.get(otherwise, [None])[0]
            found[name] = stand_in if isinstance(stand_in, ast.ClassDef) else None
    return found


def _stem(importer: str, statement: ast.ImportFrom) -> str | None:
    """Return the path, without ``.py``, of the module of TE that a statement imports from."""
    path = (statement.module or "").replace(".", "/")
    if statement.level:
        return posixpath.normpath(posixpath.join(importer, *[".."] * statement.level, path))
    return path if path.partition("/")[0] == GRAPH_PATH.partition("/")[0] else None


def _home(upstream: Upstream, imported: Imported, importer: str = GRAPH_PATH) -> Home | None:
    stem = _stem(importer, imported.statement)
    for path in {f"{stem}.py", f"{stem}/__init__.py"} & upstream.modules.keys():
        binding = bound_in(_parsed(upstream.modules[path])).get(imported.name, [None])[0]
        if isinstance(binding, Imported) and path != importer:
            return _home(upstream, binding, path)
        return Home(path, imported.name)
    return None


def _has(upstream: Upstream, imported: Imported, attribute: str) -> bool:
    home = _home(upstream, imported)
    return home is not None and attribute in _words(upstream.modules[home.path])


def _traces(upstream: Upstream, home: Home | None, attribute: str) -> Iterator[Trace]:
    """Trace a definition, and everything that it uses at the top level of its file."""
    if home is None:
        return
    tree = _parsed(upstream.modules[home.path])
    pending = _definitions(tree, home.name)
    if attribute:
        pending = [member for owner in pending for member in _definitions(owner, attribute)]
    for node in pending:
        yield canonical(node), _without_docstrings(node)
        names = {n.id for n in ast.walk(node) if isinstance(n, ast.Name)} - {home.name}
        used = (found for name in sorted(names) for found in _definitions(tree, name))
        pending += [found for found in dict.fromkeys(used) if found not in pending]


def _definitions(scope: ast.AST, name: str) -> list[ast.stmt]:
    return [
        node
        for node in nodes_in(scope)
        if isinstance(node, (ast.FunctionDef, ast.ClassDef, ast.Assign, ast.AnnAssign))
        if name in bound_in(ast.Module([node], []))
    ]


def _without_docstrings(node: ast.stmt) -> str:
    copy = ast.parse(ast.unparse(node))
    for block in ast.walk(copy):
        if isinstance(body := getattr(block, "body", None), list):
            body[:] = [statement for statement in body if not is_prose(statement)]
    return ast.unparse(copy)
