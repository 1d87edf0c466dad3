"""Moving to git refs, and to upstreams that have changed under the patches."""

import ast
import re
import shutil
import sys

import git
import pytest

from te_sync.build import api
from te_sync.inputs import releases, repository
from te_sync.project import API, Project
from tests.tooling.checkouts import GRAPH, move, replaced, replacing, run, te_commit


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
    checkout.sync("--repo", te.as_uri(), "--te", "HEAD")
    te_commit(te, "2.17.0")
    assert "Up to date" in checkout.sync(
        "--check", **{releases.CACHE_VARIABLE: str(tmp_path / "cold")}
    )
    assert commit in (checkout / "src/te_graph_runtime/_api.py").read_text()


@pytest.mark.parametrize("style", ["unparsed", "narrow", "wide"])
@pytest.mark.long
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
    change = replacing(old, f"    novel: int = 1,\n{old}")
    assert "`novel: int = 1` is new" in move(checkout, te, change, status=1)
    assert "`novel: int = 1` is new" in move(checkout, te, change, "--accept")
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


@pytest.mark.long
def test_the_remedy_for_another_default_of_the_first_signature_works(checkout, te):
    def change(text):
        text = replaced(text, "num_warmup_iters: int = 3", "num_warmup_iters: int = 4")
        return re.sub(r"(?m)^(    sample_args: .*),$", r"\1 = (),", text)

    calls = re.findall(r"keep_default\(.*\)", move(checkout, te, change, status=1))
    anchor = "    public.keep_positional("
    checkout.edit(
        "patches/public_signature.py", anchor, "".join(f"    public.{c}\n" for c in calls) + anchor
    )
    move(checkout, te, change, "--accept")
    assert "sample_args: Any,\n    num_warmup_iters: int = 3," in (checkout / API).read_text()


@pytest.mark.parametrize("wanted", ["True", "False"])
@pytest.mark.long
def test_a_newer_parameters_default_changes_only_through_a_patch(checkout, te, wanted):
    name = "clone_param_grads_on_return"
    commit = te_commit(te, "2.21.0", replacing(f"{name}: bool = True", f"{name}: bool = False"))
    command = "--repo", te, "--te", commit
    for more in ([], ["--accept"]):
        output = checkout.sync(*command, *more, status=1)
        assert f"`{name}` was True, and would be False" in output
    remedy = "".join(re.findall(r"(?m)^    .*public.*\n", output)).replace("True", wanted)
    with Project(checkout.root).patches()[-1].path.open("a") as patch:
        patch.write(remedy)
    checkout.sync(*command, "--accept")
    assert f"{name}: bool = {wanted}," in (checkout / API).read_text()


def test_another_value_in_the_place_of_none_stops_the_rebase(checkout, te):
    change = replacing("cache_quantized_params = False", "cache_quantized_params = True")
    output = move(checkout, te, change, status=1)
    assert "What `cache_quantized_params` becomes when it is None" in output
    assert "- cache_quantized_params = False\n    + cache_quantized_params = True" in output


def test_starred_and_positional_only_parameters_leave_our_signature_as_it_is(checkout, te):
    def change(text):
        head, name, rest = text.partition("def make_graphed_callables(")
        rest = rest.replace("    num_warmup_iters", "    /,\n    num_warmup_iters", 1)
        rest = rest.replace("    pool:", "    *rest,\n    pool:", 1)
        return head + name + rest.replace("\n) ->", "\n    **more,\n) ->", 1)

    before = api.signature((checkout / API).read_text())
    output = move(checkout, te, change, "--accept")
    assert api.signature((checkout / API).read_text()) == before
    assert re.search(r"(?s)override.*\n  \+ def make_graphed_callable.* \.\.\. .*, /, ", output)


def test_another_type_of_a_parameter_stops_the_rebase(checkout, te):
    change = replacing("num_warmup_iters: int = 3", "num_warmup_iters: Optional[int] = 3")
    assert "would become `num_warmup_iters: int | None = 3`" in move(checkout, te, change, status=1)


def test_a_move_says_what_upstream_changed_and_what_arrived(checkout, te):
    start = "    set_capture_start()\n"
    output = move(checkout, te, replacing(start, f"{start}    gc.collect(1)\n"))
    assert re.search(r"(?m)^make_graphed_callables +\+1 +\+1$", output)
    assert "What arrives:\n  + gc.collect(1)\n\n" in output
    assert "patches fare as before" in output and "no_te" not in output
    checkout.sync("--te", "2.16")
    output = checkout.sync("--te", "2.17")
    assert "None of it arrives." in output and "set_skip_fp8" in output
    assert "  - Another way to set the flag" in output
    checkout.sync("--te", "2.16")
    assert "same statements as before" in move(checkout, te, lambda text: f"{text}# A fork.\n")


def test_a_pin_on_a_local_folder_fails_the_check_until_it_has_a_url(checkout, te):
    base = checkout.commit()
    assert f"Warning: upstream.lock names the folder {te}" in move(checkout, te, str)
    assert "names a local folder" in checkout.sync("--review", base)
    output = checkout.sync("--check", status=1)
    commit, url = re.findall(r"(?s)--te (\w+)`.*the URL is (\S+)", output)[0]
    assert "Warning" not in checkout.sync("--repo", url, "--te", commit)
    assert "Up to date" in checkout.sync("--check")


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
