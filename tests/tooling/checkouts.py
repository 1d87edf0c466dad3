"""Scratch copies of this project, and TE repositories built from real wheels."""

import contextlib
import io
import os
import shutil
import subprocess
import zipfile
from pathlib import Path
from unittest import mock

import git

from te_sync.commands import cli
from te_sync.inputs import releases
from te_sync.inputs.upstream import GRAPH_PATH
from te_sync.project import Project

ROOT = Path(__file__).parent.parent.parent
GRAPH = "src/te_graph_runtime/graph.py"
_AUTHOR = git.Actor("test", "test@example.invalid")


def run(*command, status=0, cwd=None, **variables):
    """Run a command, check its exit status, and return all that it printed."""
    environment = {**os.environ, "PYTHONPATH": "", "PYTHONDONTWRITEBYTECODE": "1", **variables}
    result = subprocess.run(
        list(map(str, command)), cwd=cwd, env=environment, capture_output=True, text=True
    )
    output = result.stdout + result.stderr
    assert status is None or result.returncode == status, output
    return output


class Checkout:
    """A copy of the files that the tool and a build read, for a test to change."""

    def __init__(self, root):
        self.root = root
        clutter = shutil.ignore_patterns("__pycache__")
        for folder in ("patches", "src", "tools"):
            shutil.copytree(ROOT / folder, root / folder, ignore=clutter)
        for file in (
            ".gitignore",
            "LICENSE",
            "README.md",
            "UPSTREAM.md",
            "pyproject.toml",
            "upstream.lock",
        ):
            shutil.copy(ROOT / file, root)

    def __truediv__(self, path):
        return self.root / path

    def sync(self, *arguments, status=0, **variables):
        """Run a command line in this process. A failure must be brief and change nothing."""
        before = self.snapshot()
        with mock.patch.dict(os.environ, variables):
            with contextlib.redirect_stderr(io.StringIO()) as messages:
                try:
                    found, report = cli.main(Project(self.root), list(map(str, arguments)))
                except SystemExit as refusal:  # From argparse.
                    found, report = refusal.code, ""
        output = f"{report}\n{messages.getvalue()}"
        assert found == status, output
        assert "Traceback" not in output
        assert status == 0 or self.snapshot() == before
        return output

    def snapshot(self):
        files = (path for path in self.root.rglob("*") if ".git" not in path.parts)
        return {path: path.read_bytes() for path in files if path.is_file()}

    def edit(self, path, old, new):
        (self / path).write_text(replaced((self / path).read_text(), old, new))

    def add_patch(self, name, body):
        header = '"""A test.\n\nUpstream: no\nTest: none\n"""\n'
        (self / f"patches/{name}.py").write_text(f"{header}def apply(module):\n    {body}\n")
        with (self / "patches/series").open("a") as series:
            series.write(f"{name}.py\n")

    def commit(self):
        return commit_all(self.root)


def replaced(text, old, new):
    assert old in text
    return text.replace(old, new)


def replacing(old, new):
    return lambda text: replaced(text, old, new)


def move(checkout, te, change, *arguments, others=None, status=0):
    """Move the pin to a commit of the repository `te` that changes the pinned release."""
    commit = te_commit(te, "2.16.0", change, others)
    return checkout.sync("--repo", te, "--te", commit, *arguments, status=status)


def commit_all(root):
    with git.Repo.init(root) as repo:
        repo.git.add("--all")
        return repo.index.commit("Test", author=_AUTHOR, committer=_AUTHOR).hexsha


def wheel(version):
    releases.fetch(version)
    return zipfile.ZipFile(releases.wheel_path(version))


def te_commit(root, version, change=str, others=None):
    """Commit a release's files to a repository at `root`.

    `change` edits the text of graph.py, and `others` has such a function for any other path.
    """
    release = releases.fetch(version)
    files = {**release.modules, "LICENSE": release.licence, "build_tools/VERSION.txt": version}
    for path, edit in {GRAPH_PATH: change, **(others or {})}.items():
        files[path] = edit(files.get(path, ""))
    for path, text in files.items():
        (root / path).parent.mkdir(parents=True, exist_ok=True)
        (root / path).write_bytes(text.encode())
    return commit_all(root)
