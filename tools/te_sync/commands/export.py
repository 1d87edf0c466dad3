"""Write the series as ``git format-patch`` files for a TE checkout at the pin."""

from __future__ import annotations

import shutil
import tempfile
from pathlib import Path

import git

from ..build.generate import Generation, Status
from ..errors import SyncError
from ..inputs.upstream import GRAPH_PATH

_AUTHOR = git.Actor("te-graph-runtime", "te-graph-runtime@example.invalid")


def export(generation: Generation, directory: Path) -> str:
    if directory.is_file() or any(directory.glob("*.patch")):
        raise SyncError(f"{directory} is a file or already holds patches. Name a new directory.")
    with tempfile.TemporaryDirectory() as scratch, git.Repo.init(scratch) as repo:
        base = _commit(repo, generation.upstream.source, str(generation.upstream.pin))
        for number, outcome in enumerate(generation.outcomes, 1):
            if outcome.status is Status.APPLIED:
                patch = outcome.patch
                parts = patch.summary, patch.body, f"Upstream: {patch.upstream}\nTest: {patch.test}"
                _commit(repo, generation.graph(number), "\n\n".join(filter(None, parts)))
        written = repo.git.format_patch(base, "--no-cover-letter", "--suffix=.patch", "-o", "out")
        shutil.copytree(Path(scratch, "out"), directory, dirs_exist_ok=True)
    return f"Wrote {len(written.splitlines())} patches to {directory}"


def _commit(repo: git.Repo, text: str, message: str) -> str:
    path = Path(repo.working_dir, GRAPH_PATH)
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(text.encode())
    repo.index.add([GRAPH_PATH])
    return repo.index.commit(message, author=_AUTHOR, committer=_AUTHOR, skip_hooks=True).hexsha
