"""How --verify finds, runs and reports tests. The tests here are small ones that need no TE."""

import git
import pytest

from te_sync.commands import upstream_tests
from te_sync.commands.upstream_tests import TEST_FILE
from te_sync.inputs.upstream import OVERRIDE_VARIABLE
from tests.tooling.checkouts import te_commit

OLD = """
import pytest, te_graph_runtime

def test_old():
    assert te_graph_runtime.UPSTREAM_TE_VERSION == "{}"
"""
NEW = """
@pytest.mark.parametrize("case", ["passes", "fails", "skips"])
def test_new(case):
    assert case != "fails", "a fix is missing"
    if case == "skips":
        pytest.skip()
"""


@pytest.fixture
def machine(monkeypatch):
    monkeypatch.setattr(upstream_tests, "require_gpu_and_te", lambda: "no TE")
    monkeypatch.setattr(upstream_tests, "_PLUGIN", "")


def test_a_machine_without_a_gpu_is_told_so(checkout):
    output = checkout.sync("--verify", status=2, CUDA_VISIBLE_DEVICES="")
    assert "needs a CUDA device" in output and "there is no CUDA device" in output


def test_new_tests_are_counted_apart_and_a_failure_is_named(checkout, te, machine):
    old = OLD.format("2.17.0")
    pinned = te_commit(te, "2.16.0", others={TEST_FILE: lambda _: old})
    git.Repo(te).git.update_ref("refs/tags/v2.16", pinned)
    commit = te_commit(te, "2.17.0", others={TEST_FILE: lambda _: old + NEW})
    output = checkout.sync("--verify", "--repo", te, "--te", commit, status=1)
    rows = [line.replace(" ", "") for line in output.splitlines() if line.startswith("| ")]
    assert rows[1:] == ["|neworchangedsincethepin|1|1|1|", "|theothers|1|0|0|"]
    assert "test_new[fails]: AssertionError: a fix is missing" in output


def test_a_checkout_serves_offline_and_nothing_is_written(checkout, te, machine):
    te_commit(te, "2.16.0", others={TEST_FILE: lambda _: OLD.format("2.16.0")})
    before = checkout.snapshot()
    output = checkout.sync("--verify", **{OVERRIDE_VARIABLE: str(te)})
    assert "|all|1|0|0|" in output.replace(" ", "") and checkout.snapshot() == before

    (te / TEST_FILE).write_text("import pytest\n\ndef test_skipped():\n    pytest.skip()\n")
    assert "No test ran" in checkout.sync("--verify", status=1, **{OVERRIDE_VARIABLE: str(te)})
