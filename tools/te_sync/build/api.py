"""Write ``_api.py``: the public signature and the pin, importable without torch."""

from __future__ import annotations

import ast
import json
from collections.abc import Sequence

from ..inputs.lock import Pin
from ..inputs.upstream import GRAPH_PATH
from ..language.source import functions_named, parameters_of
from . import checksum

FUNCTION = "make_graphed_callables"

_TEMPLATE = '''\
"""The public signature of `make_graphed_callables`, and the upstream that it comes from."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from ._generated import load_graph

UPSTREAM_TE_VERSION: str = {version}
UPSTREAM_TE_COMMIT: str | None = {commit}
UPSTREAM_TE_GRAPH_PATH: str = {path}
PATCHES: tuple[str, ...] = (
{patches})


def make_graphed_callables(
{parameters}) -> Any:
    """Capture modules or functions as CUDA graphs, and return callables that replay them.

    A drop-in for Transformer Engine's function of this name. ``docs/reference.md`` describes
    every parameter.

    Parameters
    ----------
    modules
        A module or function, or a tuple of them in the order in which they run.
    sample_args
        Positional arguments like those of a real call, with the same ``requires_grad``; for a
        tuple of modules, one tuple of arguments each. Keywords go in `sample_kwargs`.

    Returns
    -------
    callable or tuple of callables
        The modules themselves, whose ``forward`` now replays; with `_order`, one callable per
        sample. Each has ``stats``, ``reset()`` and ``backward_dw()``. A call that does not match
        its capture is handled as `on_fallback` says.
    """
    return load_graph().make_graphed_callables(
{arguments}    )
'''

_KNOWN = {"bool", "int", "float", "str", "Any", "None"}
_BUILTIN = {"List": "list", "Dict": "dict", "Tuple": "tuple"}


def signature(code: str) -> dict[str, str]:
    """Return each public parameter's declaration, with ``*`` before the keyword-only ones."""
    (function,) = functions_named(ast.parse(code), FUNCTION)
    declarations = {}
    for parameter, default in parameters_of(function).items():
        if parameter in function.args.kwonlyargs:
            declarations["*"] = "*"
        declarations[parameter.arg] = f"{parameter.arg}: {_type(parameter.annotation)}"
        if default is not None:
            declarations[parameter.arg] += f" = {_spelled(default)}"
    return declarations


def render(graph: str, pin: Pin, patches: Sequence[str]) -> str:
    declarations = signature(graph)
    text = _TEMPLATE.format(
        version=json.dumps(pin.version),
        commit=json.dumps(pin.commit) if pin.commit else None,
        path=json.dumps(GRAPH_PATH),
        patches="".join(f"    {json.dumps(name)},\n" for name in patches),
        parameters="".join(f"    {line},\n" for line in declarations.values()),
        arguments="".join(f"        {name}={name},\n" for name in declarations if name != "*"),
    )
    return checksum.added("", text)


def _spelled(default: ast.expr) -> str:
    is_text = isinstance(default, ast.Constant) and isinstance(default.value, str)
    return json.dumps(ast.literal_eval(default)) if is_text else ast.unparse(default)


def _type(node: ast.expr | None) -> str:
    """Spell an annotation without torch or TE: what needs either becomes ``Any``."""
    if isinstance(node, ast.Subscript):
        outer = ast.unparse(node.value)
        items = node.slice.elts if isinstance(node.slice, ast.Tuple) else [node.slice]
        inner = [_type(item) for item in items]
        if outer in ("Optional", "Union"):
            members = [*inner, "None"] if outer == "Optional" else inner
            return "Any" if "Any" in members else " | ".join(members)
        return f"{_BUILTIN[outer]}[{', '.join(inner)}]" if outer in _BUILTIN else "Any"
    name = "Any" if node is None else ast.unparse(node)
    if name == "Callable":
        return "Callable[..., Any]"
    return name if name in _KNOWN or name == "..." else "Any"
