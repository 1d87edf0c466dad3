"""Moving to git refs, and to upstreams that have changed under the patches."""

import ast
import re
import shutil
import sys

import git
import pytest

from te_sync.inputs import releases, repository
from te_sync.project import Project
from tests.tooling.checkouts import GRAPH, replaced, run, te_commit


@pytest.fixture
def te(tmp_path):
    return tmp_path / "te"


def move(checkout, te, change, *arguments, status=0):
    return checkout.sync(
        "--repo", te, "--te", te_commit(te, "2.16.0", change), *arguments, status=status
    )


def test_tags_branches_commits_and_pull_requests(te):
    old, new = te_commit(te, "2.17.0"), te_commit(te, "2.21.0")
    repo = git.Repo(te)
    repo.git.update_ref("refs/tags/v2.17", old)
    repo.git.update_ref("refs/pull/7/head", old)
    repo.create_head("feature/x", new)
    for ref, commit in {"v2.17": old, "pull/7/head": old, "feature/x": new, old: old}.items():
        pin = repository.fetch(te.as_uri(), ref).pin
        assert (pin.commit, pin.version) == (commit, "2.17.0" if commit == old else "2.21.0")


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


def test_a_conflict_report_lists_every_failure(checkout, te):
    def renamed(text):
        text = replaced(text, "torch.cuda.Stream()", "torch.cuda.Stream(priority=1)")
        text = replaced(text, "g.copy_(grad)", "g.add_(grad)")
        return replaced(text, "per_callable_kwargs_keys", "per_callable_keywords")

    output = move(checkout, te, renamed, status=1)
    lines = (te / "transformer_engine/pytorch/graph.py").read_text().splitlines()
    for patch, anchor in (
        ("capture_stream", "Stream("),
        ("private_samples", "per_callable_keywords ="),
    ):
        assert f"conflict {patch}" in output
        assert re.search(
            rf"patches/{patch}.py:\d+: expected 1 match\(es\), found 0\n  pattern: ", output
        )
        assert f"line {next(n for n, line in enumerate(lines, 1) if anchor in line)}: " in output
    assert "g.add_(grad)" in output and "applied  keep_graph" in output and "UPSTREAM.md" in output


@pytest.mark.parametrize(
    ("old", "new", "shown"),
    [
        ("g.copy_(grad)", "g.copy_(grad, non_blocking=True)", r"(?m)^ +\+ .*non_blocking=True"),
        ("tuple(static_grad_inputs)", "tuple(static_grad_inputs[::1])", r"\+.*inputs\[::1\]"),
        ("from .ops import Sequential", "from .ops.v2 import Sequential", r"\+from .ops.v2"),
        ("    set_capture_end()\n", "    gc.collect()\n    set_capture_end()\n", r"\+after gc"),
        ("    set_capture_start()\n", "    set_capture_start()\n    pass\n", None),
        (
            "    need_bwd_dw_graph = {}",
            "    if pool:\n        need_bwd_dw_graph = {}",
            r"\+under if pool",
        ),
    ],
)
def test_a_change_under_a_patch_stops_until_accepted(checkout, te, old, new, shown):
    def change(text):
        return replaced(text, old, new)

    if shown:
        assert re.search(shown, move(checkout, te, change, status=1))
        assert re.search(shown, move(checkout, te, change, "--accept"))
        checkout.sync("--te", "2.16")
    move(checkout, te, change)
    assert Project(checkout.root).lock().pin.repo == str(te)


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
    (releases.cache() / f"commit-{Project(checkout.root).lock().pin.commit}.json").unlink()
    shutil.rmtree(te)
    assert "-> TE 2.17.0" in checkout.sync("--te", "2.17")
