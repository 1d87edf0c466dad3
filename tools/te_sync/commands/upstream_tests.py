"""Run upstream's own CUDA graph tests, with our function in the place of TE's."""

from __future__ import annotations

import ast
import collections
import os
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import NamedTuple
from xml.etree import ElementTree

from tabulate import tabulate

from ..build.generate import Generation
from ..errors import ConflictError, SyncError
from ..inputs import releases, repository, upstream
from ..inputs.upstream import Upstream
from ..language.patterns import canonical
from ..project import PACKAGE, Project
from . import sync

TESTS = "tests/pytorch"
TEST_FILE = f"{TESTS}/test_cuda_graphs.py"
OUTCOMES = ("passed", "failed", "skipped")

_PROBE = """
import pytest, torch
assert torch.cuda.is_available(), "there is no CUDA device"
import transformer_engine.pytorch
print("TE", transformer_engine.__version__, "on", torch.cuda.get_device_name())
"""
#: Pytest loads it before the tests import TE's function. A fallback would hide a failure.
_PLUGIN = "import te_graph_runtime\n\nte_graph_runtime.replace_in_te(on_fallback='error')\n"


class Result(NamedTuple):
    """How one test ended."""

    name: str
    outcome: str
    message: str

    @property
    def function(self) -> str:
        return self.name.partition("[")[0]


def verify(project: Project, request: str | None, repo: str | None) -> str:
    """Test the runtime that `request`, or else the pin, would give. The checkout is not changed."""
    machine = require_gpu_and_te()
    generation = sync.generated(project, sync.target(project, request, repo))
    files = _tests_of(generation.upstream, repo)
    new, remarks = set(), []
    if request is not None:
        try:
            old = _tests_of(project.pinned_upstream(), repo)
            new = _changed_tests(old[TEST_FILE], files[TEST_FILE])
        except SyncError as error:
            remarks.append(f"The pin's tests cannot be had, so new ones are not set apart. {error}")
    results = _run(project, generation, files)

    rows = {
        "new or changed since the pin": [r.outcome for r in results if r.function in new],
        "the others" if new else "all": [r.outcome for r in results if r.function not in new],
    }
    table = [[name, *map(row.count, OUTCOMES)] for name, row in rows.items() if row]
    failures = [f"  {r.name}: {r.message[:200]}" for r in results if r.outcome == "failed"]
    lines = [
        f"The tests of {generation.upstream.pin}, run with {machine}:\n",
        tabulate(table, ["tests", *OUTCOMES], "github"),
        *remarks,
        *_details(results, new),
    ]
    if failures:
        raise ConflictError("\n".join([*lines, "\nThese failed:", *failures]))
    if not any(result.outcome == "passed" for result in results):
        raise ConflictError("\n".join([*lines, "\nNo test ran, so nothing has been verified."]))
    return "\n".join(lines)


def require_gpu_and_te() -> str:
    """Return the installed TE's version and the GPU's name."""
    probe = subprocess.run([sys.executable, "-c", _PROBE], capture_output=True, text=True)
    if probe.returncode:
        reason = "".join(probe.stderr.strip().splitlines()[-1:]).removeprefix("AssertionError: ")
        raise SyncError(
            f"--verify needs a CUDA device, Transformer Engine and pytest, but here: {reason}."
            " Run it on a machine that has them."
        )
    return probe.stdout.strip().splitlines()[-1]


def _tests_of(version: Upstream, repo: str | None) -> dict[str, str]:
    """Return a version's tests. A wheel has none, so a release's come from its tag."""
    files = version.python_files(TESTS)
    if TEST_FILE not in files and not version.pin.repo:
        tag = repository.tag_of(version.pin.version)
        try:
            files = repository.fetch(repo or upstream.REPOSITORY, tag).python_files(TESTS)
        except SyncError as error:
            raise SyncError(f"{error} Pass --repo with a clone of TE that has that tag.") from None
    if TEST_FILE not in files:
        raise SyncError(f"{version.pin} has no {TEST_FILE}.")
    return files


def _changed_tests(old: str, new: str) -> set[str]:
    def functions(text: str) -> set[tuple[str, str]]:
        nodes = ast.walk(ast.parse(text))
        return {(n.name, canonical(n)) for n in nodes if isinstance(n, ast.FunctionDef)}

    return {name for name, _ in functions(new) - functions(old)}


def _run(project: Project, generation: Generation, tests: Mapping[str, str]) -> list[Result]:
    releases.cache().mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=releases.cache()) as scratch:
        root = Path(scratch).resolve()
        shutil.copytree(project.root / PACKAGE, root / PACKAGE)
        files = {str(path): text for path, text in generation.files().items()}
        files |= {**tests, "src/swap_in.py": _PLUGIN, "pytest.ini": ""}
        for path, text in files.items():
            (root / path).parent.mkdir(parents=True, exist_ok=True)
            (root / path).write_bytes(text.encode())
        inherited = os.environ.get("PYTHONPATH", "").split(os.pathsep)
        paths = [str(root / "src"), *map(os.path.abspath, filter(None, inherited))]
        options = "-q", "-p", "swap_in", "--junitxml=out.xml"
        pytest = subprocess.run(
            [sys.executable, "-m", "pytest", *options, TEST_FILE],
            cwd=root,
            env={**os.environ, "PYTHONPATH": os.pathsep.join(paths)},
            stdout=sys.__stderr__,
        )
        if pytest.returncode not in (0, 1) or not (root / "out.xml").exists():
            raise SyncError(
                f"The tests of {generation.upstream.pin} did not run to their end; pytest's output"
                " is above. They may need that version of TE to be installed."
            )
        return [_result(case) for case in ElementTree.parse(root / "out.xml").iter("testcase")]


def _result(case: ElementTree.Element) -> Result:
    name = case.attrib["name"]
    for tag, outcome in (("failure", "failed"), ("error", "failed"), ("skipped", "skipped")):
        if (found := case.find(tag)) is not None:
            return Result(name, outcome, " ".join(found.get("message", "").split()))
    return Result(name, "passed", "")


def _details(results: list[Result], new: set[str]) -> Iterator[str]:
    """Name each new test, because one that was skipped has checked nothing."""
    for function in sorted(new):
        own = (r.outcome for r in results if r.function == function)
        if counts := collections.Counter(own):
            yield f"  {function}: {', '.join(f'{n} {outcome}' for outcome, n in counts.items())}"
