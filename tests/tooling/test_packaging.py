"""Every way to install gets the generated runtime, from a tree that does not hold it."""

import re
import sys
import tarfile
import zipfile

import pytest

from hatch_metadata import FILES_VARIABLE, IndexPage
from te_sync.build import api
from te_sync.inputs import releases
from te_sync.inputs.upstream import OVERRIDE_VARIABLE
from te_sync.project import LICENCE, PACKAGE, Project
from tests.tooling.checkouts import GRAPH, ROOT, run, te_commit

pytestmark = pytest.mark.long

PIP = sys.executable, "-m", "pip"


@pytest.fixture
def clone(checkout):
    for path in (GRAPH, LICENCE):
        (checkout / path).unlink()
    return checkout


def assert_whole(wheel):
    files = zipfile.ZipFile(wheel)
    assert wheel.name.endswith("-py3-none-any.whl")
    assert files.read("te_graph_runtime/graph.py") == (ROOT / GRAPH).read_bytes()
    assert b"Apache License" in files.read(f"te_graph_runtime/{LICENCE.name}")
    metadata = next(files.read(name).decode() for name in files.namelist() if "METADATA" in name)
    assert "License-File: LICENSE\n" in metadata
    (licence,) = (name for name in files.namelist() if name.endswith(".dist-info/licenses/LICENSE"))
    assert files.read(licence) == (ROOT / "LICENSE").read_bytes()
    needs = [
        line for line in metadata.splitlines() if "Requires-Dist" in line and "extra" not in line
    ]
    assert needs == ["Requires-Dist: torch>=2.8"]


def test_an_sdist_ships_the_file_and_builds_a_wheel_without_the_tool(clone, tmp_path):
    output = run(sys.executable, "-m", "build", "--outdir", tmp_path / "dist", clone.root)
    with tarfile.open(next(tmp_path.glob("dist/*.tar.gz"))) as sdist:
        shipped = {name.partition("/")[2] for name in sdist.getnames()}
    assert {GRAPH, "LICENSE", api.DOCSTRING.relative_to(ROOT).as_posix()} <= shipped
    assert "libcst" not in output.partition("Building wheel")[2]
    assert_whole(next(tmp_path.glob("dist/*.whl")))


@pytest.mark.parametrize("base", ["", "https://example.invalid/blob/v1"])
def test_the_index_page_has_no_relative_link(base, monkeypatch):
    monkeypatch.setenv(FILES_VARIABLE, base)
    metadata = {}
    IndexPage(str(ROOT), {}).update(metadata)
    links = re.findall(r"\]\((.*?)\)", metadata["readme"]["text"])
    assert all(link.startswith(("https://", "#")) for link in links)
    assert (f"{base}/docs/tutorial.md" in links) == bool(base) == bool(metadata["urls"])
    assert "tutorial" in metadata["readme"]["text"]


def test_an_editable_install(clone, tmp_path):
    run(*PIP, "install", "--no-deps", "--target", tmp_path / "site", "-e", clone.root)
    assert Project(clone.root).is_fresh() and not (tmp_path / "site/te_graph_runtime").exists()


def test_an_install_from_git_with_a_git_pin(checkout, tmp_path):
    commit = te_commit(tmp_path / "te", "2.21.0")
    checkout.sync("--repo", tmp_path / "te", "--te", commit)
    checkout.commit()
    cold = {releases.CACHE_VARIABLE: str(tmp_path / "cache")}
    url = f"git+{checkout.root.as_uri()}"
    run(*PIP, "install", "--no-deps", "--no-cache-dir", "--target", tmp_path / "site", url, **cold)
    assert (tmp_path / "site/te_graph_runtime/graph.py").read_text() == (
        checkout / GRAPH
    ).read_text()


def test_without_isolation_a_path_names_the_upstream(clone, tmp_path):
    build = *PIP, "wheel", "--no-deps", "--no-build-isolation", "-w", tmp_path, clone.root
    pinned = Project(clone.root).pinned_upstream().pin.version
    other = "2.21.0" if pinned != "2.21.0" else "2.16.0"
    releases.fetch(other)
    zipfile.ZipFile(releases.wheel_path(other)).extractall(tmp_path / "site")
    assert f"(installed: {other}" in run(*build, status=1, PYTHONPATH=str(tmp_path / "site"))
    wrong, right = ({OVERRIDE_VARIABLE: str(releases.wheel_path(v))} for v in (other, pinned))
    assert "but upstream.lock pins" in run(*build, status=1, **wrong)
    run(*build, **right)
    assert_whole(next(tmp_path.glob("*.whl")))


def test_a_build_refuses_patches_that_the_lock_does_not_know(clone, tmp_path):
    clone.edit("patches/always_warm_up.py", "max($_, 1)", "max($_, 2)")
    wheel = releases.wheel_path(Project(clone.root).pinned_upstream().pin.version)
    build = *PIP, "wheel", "--no-deps", "--no-build-isolation", "-w", tmp_path, clone.root
    assert "Run `python tools/sync.py`" in run(*build, status=1, **{OVERRIDE_VARIABLE: str(wheel)})


def test_a_build_without_the_tool_refuses_a_name_that_the_runtime_has_lost(checkout, tmp_path):
    checkout.edit(PACKAGE / "errors.py", "def user_stacklevel(", "def renamed(")
    for library in ("libcst", "pyflakes", "tqdm", "torch"):
        (tmp_path / f"{library}.py").write_text("raise ImportError")
    build = *PIP, "wheel", "--no-deps", "--no-build-isolation", "-w", tmp_path, checkout.root
    assert "has no `user_stacklevel`" in run(*build, status=1, PYTHONPATH=str(tmp_path))
