"""See into captured graphs."""

from __future__ import annotations

import os
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import IO, TYPE_CHECKING, Any

from ._handles import GraphedModel, StepHandle

if TYPE_CHECKING:
    from torch import Tensor


@dataclass(frozen=True)
class GraphInfo:
    """The facts about one captured graph, which is one row of the table that `describe` prints.

    ``dataclasses.asdict`` turns it into data that JSON can hold.

    Attributes
    ----------
    module
        The name of the module or the step.
    kind
        The pass that the graph runs: ``"forward"``, ``"backward"``, ``"wgrad"`` or ``"step"``. A
        step that is several graphs has ``"step, part 0"`` and so on.
    inputs, outputs
        The static tensors by name, each as text such as ``float32[4, 8]``.
    static_bytes
        The size of those tensors.
    pool_bytes
        The size of the whole memory pool, which other graphs may share.
    replays
        How often this graph was launched.
    fallbacks
        For a forward graph, the fallbacks of its module by cause. It is empty for the other kinds.
    nodes
        The number of nodes of each kind. It is None unless the capture had ``keep_graph=True`` and
        cuda.core is installed.
    kernels
        The number of kernels by demangled name. It is None whenever `nodes` is.
    branches
        How many of its kernels may run side by side.
    critical_path_seconds
        The time of its longest chain of kernels that depend on each other, which no number of
        branches can beat. It is None until the graph has had its trial of branches.
    gain
        How many times as fast its branches make it. Where they were chosen under ``"auto"`` by
        `graph_step`, `graph_trainer` or `graph_model`, that is the real step beside one captured
        without branches. Otherwise it is one launch beside the same capture as a chain.
    """

    module: str
    kind: str
    inputs: dict[str, str]
    outputs: dict[str, str]
    static_bytes: int
    pool_bytes: int
    replays: int
    fallbacks: dict[str, int]
    nodes: dict[str, int] | None
    kernels: dict[str, int] | None
    branches: int = 1
    critical_path_seconds: float | None = None
    gain: float | None = None


def describe(
    graphed: Any, *, picture: str | os.PathLike[str] | None = None, file: IO[str] | None = None
) -> list[GraphInfo]:
    """Print a table of captured graphs, and return its rows.

    See ``docs/inspecting.md`` for an example.

    Parameters
    ----------
    graphed
        A graphed module or callable, a tuple of them, or the handle of any other entry point.
    picture
        A path at which to draw the graphs. The file gets the suffix ``.dot``, and an ``.svg`` is
        written too if Graphviz is installed. This needs a capture with ``keep_graph=True``, and the
        ``cuda-core`` extra.
    file
        Where to print. None means standard output.

    Returns
    -------
    list of GraphInfo
        The rows of the table, one for each graph.
    """
    import torch

    from . import _drawing
    from ._compat import graph_nodes
    from ._dispatch import captured_passes

    has_a_tape = isinstance(graphed, (StepHandle, GraphedModel))
    callables = [] if isinstance(graphed, StepHandle) else captured_passes.callables_in(graphed)
    rows, drawn, notes = [], [], []
    for one in graphed._captured_passes() if has_a_tape else captured_passes.passes_in(callables):
        can_walk = one.graph.shows_nodes and (picture or graph_nodes.is_available())
        with torch.cuda.device(one.graph.device):
            nodes = graph_nodes.read(one.graph.cuda_graph) if can_walk else None
        kernels = Counter(node.name for node in nodes or () if node.kind == "kernel")
        outcome = one.graph.brancher.outcome
        rows.append(
            GraphInfo(
                one.name,
                str(one.kind),
                _texts(one.inputs),
                _texts(one.outputs),
                sum(t.nbytes for t in (*one.inputs.values(), *one.outputs.values())),
                one.graph.pool.bytes,
                one.replays,
                dict(one.fallbacks),
                None if nodes is None else dict(Counter(node.kind for node in nodes)),
                None if nodes is None else dict(kernels.most_common()),
                *(outcome.branches, outcome.critical_path_seconds, outcome.gain),
            )
        )
        drawn.append((f"{one.name} {one.kind}", nodes))
        notes += [f"{one.name} {one.kind} has {outcome}."] * one.graph.brancher.was_asked
    if picture is not None:
        _drawing.write(Path(picture), drawn)
    notes += [f"{each.name} has no graphs: {each.stats}" for each in callables if not each.replays]
    notes += [repr(graphed)] if isinstance(graphed, StepHandle) and not rows else []
    print("\n".join([*_report(rows), *notes]), file=file)
    return rows


def _texts(tensors: Mapping[str, Tensor]) -> dict[str, str]:
    return {
        name: f"{str(t.dtype).removeprefix('torch.')}{list(t.shape)}" for name, t in tensors.items()
    }


def _report(rows: Sequence[GraphInfo]) -> list[str]:
    from ._drawing import short_name

    table = [
        ("module", "pass", "inputs", "outputs", "static", "pool", "replays", "fallbacks", "nodes")
    ]
    table += [
        (
            *(row.module, row.kind, _brief(row.inputs), _brief(row.outputs)),
            *(_size(row.static_bytes), _size(row.pool_bytes), str(row.replays)),
            *(_counts(row.fallbacks), _counts(row.nodes or {})),
        )
        for row in rows
    ]
    widths = [max(map(len, column)) for column in zip(*table, strict=True)]
    lines = ["  ".join(map(str.ljust, cells, widths)).rstrip() for cells in table] if rows else []
    kernels: Counter[str] = Counter()
    for row in rows:
        for name, count in (row.kernels or {}).items():
            kernels[short_name(name)] += count
    if kernels:
        lines += ["", "kernels", *(f"{count:7}  {name}" for name, count in kernels.most_common())]
    elif rows:
        lines += ["", "For nodes and kernels, capture with keep_graph=True and install cuda-core."]
    return lines


def _brief(tensors: Mapping[str, str]) -> str:
    shown = [f"{name}: {text}" for name, text in list(tensors.items())[:1]]
    return ", ".join(shown + [f"+{len(tensors) - 1} more"] * (len(tensors) > 1)) or "-"


def _counts(counts: Mapping[str, int]) -> str:
    return ", ".join(f"{count} {name}" for name, count in counts.items()) or "-"


def _size(size: int) -> str:
    return f"{size / 2**20:.1f} MiB" if size >= 2**20 else f"{size / 2**10:.1f} KiB"
