"""Markdown in which text from patches and repositories stays text."""

from __future__ import annotations

import html
import re
from collections.abc import Iterable, Sequence

from ..build.generate import Generation


def text(value: object) -> str:
    """Escape prose for a paragraph or a table cell. Code spans are kept."""
    pieces = re.split(r"(`[^`]+`)", " ".join(str(value).split()))
    pieces[::2] = (re.sub(r"([\\`*_\[\]])", r"\\\1", html.escape(p, False)) for p in pieces[::2])
    return "".join(pieces).replace("|", r"\|")


def table(header: Sequence[str], rows: Iterable[Sequence[object]]) -> str:
    lines = [header, ["---"] * len(header), *([text(cell) for cell in row] for row in rows)]
    return "".join(f"| {' | '.join(line)} |\n" for line in lines)


def folded_diff(title: str, diff: str) -> str:
    fence = "`" * max([3, *(len(run) + 1 for run in re.findall("`+", diff))])
    summary = f"<summary>{html.escape(title)}</summary>"
    return f"<details>{summary}\n\n{fence}diff\n{diff}{fence}\n\n</details>\n"


def patch_table(generation: Generation) -> str:
    """Return the pin and the series, as UPSTREAM.md shows them."""
    rows = (
        (f"`{o.patch.name}`", o.patch.summary, o.patch.upstream, o.status.value)
        for o in generation.outcomes
    )
    pin = text(generation.upstream.pin)
    return f"The pin is **{pin}**.\n\n" + table(["Patch", "Why", "Upstream", "At the pin"], rows)
