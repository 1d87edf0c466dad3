"""Moving to git refs, and to upstreams that have changed under the patches."""

import ast
import re
import shutil
import sys

import git
import pytest

from te_sync.inputs import releases, repository
from te_sync.project import Project
from tests.tooling.checkouts import GRAPH, move, replaced, run, te_commit


def test_tags_branches_commits_and_pull_requests(te):
    old, new = te_commit(te, "2.17.0"), te_commit(te, "2.21.0")
    repo = git.Repo(te)
    repo.git.update_ref("refs/tags/v2.17", old)
    repo.git.update_ref("refs/pull/7/head", old)
    repo.create_head("feature/x", new)
    for ref, commit in {"v2.17": old, "pull/7/head": old, "feature/x": new, old: old}.items():
        pin = repository.fetch(te.as_uri(), ref).pin
        assert (pin.commit, pin.version) == (commit, "2.17.0" if commit == old else "2.21.0")


def test_a_missing_ref_gets_a_suggestion(checkout, te):
    commit = te_commit(te, "2.17.0")
    git.Repo(te).git.update_ref("refs/tags/v2.17", commit)
    for ref, hint in (
        ("2.17", "Did you mean v2.17?"),
        ("2.17.0", "Did you mean v2.17?"),
        (commit[:8], "needs its full hash"),
    ):
        assert hint in checkout.sync("--repo", te, "--te", ref, status=2)


def test_a_branch_is_pinned_by_commit(checkout, te, tmp_path):
    commit = te_commit(te, "2.21.0")
    checkout.sync("--repo", te, "--te", "HEAD")
    te_commit(te, "2.17.0")
    assert "Up to date" in checkout.sync(
        "--check", **{releases.CACHE_VARIABLE: str(tmp_path / "cold")}
    )
    assert commit in (checkout / "src/te_graph_runtime/_api.py").read_text()


@pytest.mark.parametrize("style", ["unparsed", "narrow", "wide"])
def test_a_reformatted_upstream_gives_an_equal_tree(checkout, te, tmp_path, style):
    def reformatted(text):
        if style == "unparsed":
            return ast.unparse(ast.parse(text)).replace("\n", "\r\n")
        (tmp_path / "file.py").write_text(text)
        settings = f"--line-length={50 if style == 'narrow' else 200}", "--isolated", "--no-cache"
        run(sys.executable, "-m", "ruff", "format", *settings, tmp_path / "file.py")
        return (tmp_path / "file.py").read_text()

    def tree():
        return re.sub(r"(\\n| )+", " ", ast.dump(ast.parse((checkout / GRAPH).read_text())))

    before = tree()
    move(checkout, te, reformatted)
    assert tree() == before


def test_a_new_parameter_becomes_keyword_only_and_then_cannot_be_dropped(checkout, te):
    old = "    fp8_enabled: "
    move(checkout, te, lambda text: replaced(text, old, f"    novel: int = 1,\n{old}"))
    code = (
        "import inspect, te_graph_runtime as t;"
        "print(inspect.signature(t.make_graphed_callables).parameters['novel'].kind)"
    )
    assert run(sys.executable, "-c", code, cwd=checkout / "src") == "KEYWORD_ONLY\n"
    assert "`novel` would be dropped" in checkout.sync("--te", "2.16", status=1)


def test_a_dropped_parameter_or_another_default_is_a_conflict(checkout, te):
    def change(text):
        text = replaced(text, "fp8_group: Optional", "fp8_team: Optional")
        return replaced(text, "num_warmup_iters: int = 3", "num_warmup_iters: int = 4")

    output = move(checkout, te, change, "--accept", status=1)
    assert "dropped the public parameter `fp8_group`" in output and "is now 4, not 3" in output


def test_what_an_install_would_lack_is_a_conflict(checkout, te):
    def change(text):
        text = replaced(text, "import gc\n", "import gc\nimport numpy\n")
        return replaced(text, "    fp8_enabled: ", "    kind=torch.float32,\n    fp8_enabled: ")

    output = move(checkout, te, change, "--accept", status=1)
    assert "imports numpy" in output and "`kind` is not a literal" in output


def test_a_pin_whose_repository_has_gone_can_be_left(checkout, te):
    move(checkout, te, lambda text: text + "# A fork.\n")
    repository.archive_path(Project(checkout.root).lock().pin).unlink()
    shutil.rmtree(te)
    assert "-> TE 2.17.0" in checkout.sync("--te", "2.17")
