"""Read ``patches/series`` and the header of each patch, without running any."""

from __future__ import annotations

import ast
import re
from dataclasses import dataclass
from pathlib import Path

from ..errors import SyncError
from ..language.patterns import canonical
from .lock import sha256

_FIELD = re.compile(r"(?m)^(Upstream|Test|Taken over by): *(.+)$")


@dataclass(frozen=True)
class Patch:
    """A patch file and what its docstring says about it."""

    path: Path
    tree: ast.Module
    summary: str
    body: str
    upstream: str
    test: str
    #: The files and folders of the runtime that do the job of the code that the patch discards.
    successors: tuple[str, ...]

    @property
    def name(self) -> str:
        return self.path.stem

    @property
    def digest(self) -> str:
        """A hash of what the patch does, blind to its layout, comments and header."""
        return sha256(canonical(self.tree))


def read(directory: Path) -> list[Patch]:
    """Return the patches in the order that ``series`` lists them."""
    series = directory / "series"
    lines = series.read_text(encoding="utf-8-sig").splitlines()
    names = [name for line in lines if (name := line.partition("#")[0].strip())]
    present = {path.name for path in directory.glob("*.py")}
    problems = [
        *(f"{name!r} is listed, but no such patch exists" for name in names if name not in present),
        *(f"{name} is listed twice" for name in sorted(present) if names.count(name) > 1),
        *(
            f"{name} is not listed: add it, or delete the file"
            for name in sorted(present - {*names})
        ),
    ]
    if problems:
        raise SyncError("\n".join(f"patches/series: {problem}" for problem in problems))
    return [_read_patch(directory / name) for name in names]


def digest(patches: list[Patch]) -> str:
    """Hash what the patches do, so that a stale runtime shows without regenerating it."""
    return sha256("\n".join(f"{patch.name} {patch.digest}" for patch in patches))


def _read_patch(path: Path) -> Patch:
    try:
        tree = ast.parse(path.read_bytes(), str(path))
    except SyntaxError as error:
        raise SyncError(f"patches/{path.name}:{error.lineno}: {error.msg}") from None
    header = ast.get_docstring(tree) or ""
    fields = {key: value.strip() for key, value in _FIELD.findall(header)}
    summary, _, body = _FIELD.sub("", header).strip().partition("\n\n")
    if not summary or not fields.keys() >= {"Upstream", "Test"}:
        raise SyncError(
            f"patches/{path.name}: the docstring needs a sentence that says why the patch exists,"
            " an `Upstream:` line and a `Test:` line"
        )
    summary = " ".join(summary.split())
    successors = tuple(fields.get("Taken over by", "").replace(",", " ").split())
    return Patch(path, tree, summary, body.strip(), fields["Upstream"], fields["Test"], successors)
