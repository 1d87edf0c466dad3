"""Follow the names that ``graph.py`` takes from the rest of TE.

The runtime pairs the pinned ``graph.py`` with whichever supported TE is installed, or with none.
So a name that upstream starts to use must exist in each of those, and a helper that we replace
with our own must be watched, as no fix to it would reach us.
"""

from __future__ import annotations

import ast
import functools
import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

from ..inputs.upstream import GRAPH_PATH, Upstream
from ..language.edit_context import Trace
from . import te_source
from .api import FUNCTION
from .bindings import Imported, bound_in
from .te_source import Home, parsed

ADAPTER = "_compat/te.py"


class Use(NamedTuple):
    """An attribute that is read straight from an imported name, as in ``Manager.reset``."""

    name: str
    attribute: str

    def __str__(self) -> str:
        return f"{self.name}.{self.attribute}"


def unlisted(upstream: Upstream, graph: str, package: Path) -> list[str]:
    """Return the attributes of upstream's that the stand-ins for an absent TE do not declare."""
    stand_ins = _stand_ins(package)
    return [
        f"upstream uses `{use}`, but `{stand_in.name}` in {ADAPTER}, which stands in when TE is"
        f" absent, has no `{use.attribute}`. Add it there, with a value if it can run without TE."
        " If a supported release lacks it, patch the call to go through that module instead."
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
    homes = {use: [te_source.home_of(upstream, imports[use.name])] for use in (*whole, *parts)}
    for method in _methods(upstream.source) - ours - {use.attribute for use in parts}:
        for home in te_source.classes_with(upstream, method):
            homes.setdefault(Use(home.name, method), []).append(home)
    for use in sorted(homes):
        found = filter(None, homes[use])
        yield use, [t for home in found for t in te_source.traces(upstream, home, use.attribute)]


def shared(upstream: Upstream) -> Iterator[tuple[str, list[Trace]]]:
    """Trace what the rest of TE takes from upstream's file. It gets TE's copy, and never ours."""
    for name in sorted(te_source.taken_from_graph(upstream) - {FUNCTION}):
        yield name, list(te_source.traces(upstream, Home(GRAPH_PATH, name)))


@functools.lru_cache(maxsize=32)
def _words(text: str) -> frozenset[str]:
    return frozenset(re.findall(r"\w+", text))


@functools.lru_cache(maxsize=16)
def _vocabulary(upstream: Upstream) -> frozenset[str]:
    return _words("\n".join(text for path, text in upstream.modules.items() if path != GRAPH_PATH))


def _methods(text: str) -> set[str]:
    callees = (node.func for node in ast.walk(parsed(text)) if isinstance(node, ast.Call))
    return {callee.attr for callee in callees if isinstance(callee, ast.Attribute)}


def _members(text: str) -> set[str]:
    nodes = list(ast.walk(parsed(text)))
    keywords = {node.arg for node in nodes if isinstance(node, ast.keyword) and node.arg}
    return keywords | {node.attr for node in nodes if isinstance(node, ast.Attribute)}


@functools.lru_cache(maxsize=4)
def _imports(source: str) -> dict[str, Imported]:
    """Return what upstream's file imports from TE at any depth, by the name that it gives each."""
    return {
        alias.asname or alias.name: Imported(node, alias.name)
        for node in ast.walk(parsed(source))
        if isinstance(node, ast.ImportFrom) and te_source.stem(GRAPH_PATH, node)
        for alias in node.names
    }


def _uses(text: str, upstream: Upstream) -> set[Use]:
    return {
        Use(node.value.id, node.attr)
        for node in ast.walk(parsed(text))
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


def _has(upstream: Upstream, imported: Imported, attribute: str) -> bool:
    home = te_source.home_of(upstream, imported)
    return home is not None and attribute in _words(upstream.modules[home.path])
