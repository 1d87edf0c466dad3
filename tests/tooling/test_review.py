"""--diff, --review, --matrix and --export."""

import dataclasses
import os
import pty
import re
import sys

import git
import pytest

from te_sync.build import fingerprints, reliance
from te_sync.commands import markdown
from te_sync.inputs import releases
from te_sync.inputs.upstream import GRAPH_PATH
from te_sync.project import Project
from tests.tooling.checkouts import GRAPH, move, replaced, replacing, run, te_commit

pytestmark = pytest.mark.long


def changed_lines(diff):
    return re.findall(r"(?m)^[-+](?![-+]).*", diff)


def test_diff_shows_each_patch_or_one(checkout):
    everything = checkout.sync("--diff")
    patches = Project(checkout.root).patches()
    assert re.findall(r"(?m)^# (\w+): ", everything) == [patch.name for patch in patches]
    assert "+    clone_outputs: bool = False," in everything and "\x1b" not in everything
    plain, blind = (checkout.sync("--diff", "no_trace.py", *flag) for flag in ([], ["-w"]))
    assert len(changed_lines(plain)) > 20 and len(changed_lines(blind)) == 2


def test_diff_is_coloured_on_a_terminal(checkout):
    chunks = []

    def read(descriptor):
        chunks.append(os.read(descriptor, 4096))
        return chunks[-1]

    pty.spawn([sys.executable, str(checkout / "tools/sync.py"), "--diff", "keep_graph"], read)
    assert b"\x1b[32m" in b"".join(chunks)


def test_review_keeps_upstreams_changes_apart_from_ours(checkout):
    checkout.sync("--te", "2.16")
    base = checkout.commit()
    checkout.add_patch(
        "extra", "module.scope('make_graphed_callables').add_parameter('new: int = 1')"
    )
    checkout.sync("--te", "2.19")
    report = checkout.sync("--review", base)
    sections = dict(re.findall(r"(?ms)^## (.*?)\n(.*?)(?=^## |\Z)", report))
    assert "TE 2.16.0 → TE 2.19.0" in report
    assert sections["Public API"].strip().splitlines()[2:] == ["| added | `new: int = 1` |"]
    assert "| `capture_time_hooks` | applied | absorbed |" in sections["Patches"]
    theirs, ours = sections["Upstream's changes"], sections["Our changes"]
    assert "<details>" in theirs and "_run_warmup_forward" in theirs and "new: int" not in theirs
    assert changed_lines(ours) == ["+    new: int = 1,"]


def test_review_lists_what_was_accepted(checkout, te):
    base = checkout.commit()
    assert "## Newly accepted\n\nNone.\n" in checkout.sync("--review", base)
    change = replacing("g.copy_(grad)", "g.copy_(grad, non_blocking=True)")
    move(checkout, te, change, "--accept", "--note", "Ours | never\nblocks.")
    section = checkout.sync("--review", base).split("## Newly accepted\n\n")[1].split("\n\n")[0]
    (row,) = section.splitlines()[2:]
    assert re.fullmatch(r"\| `fast_replay` \| TE 2.16.0 at .* \| Ours \\\| never blocks. \|", row)


def test_text_in_markdown_stays_text():
    assert markdown.text("<b>a|b</b> [x](y) `a_b`") == r"&lt;b&gt;a\|b&lt;/b&gt; \[x\](y) `a_b`"
    assert "````diff\n+```\n````" in markdown.folded_diff("<i>", "+```\n")


def test_the_series_applies_to_every_release_with_accepted_fingerprints(checkout):
    before = checkout.snapshot()
    table = re.findall(r"(?m)^\|.*", checkout.sync("--matrix"))
    header, _, *rows = (re.findall(r"[\w.]+", line) for line in table)
    assert header[1:] == list(releases.SUPPORTED)
    for name, *cells in rows:
        absorbed = 3 * (name in ("param_grad_lifetime", "capture_time_hooks"))
        assert cells == ["applied"] * (len(cells) - absorbed) + ["absorbed"] * absorbed
    assert checkout.snapshot() == before


def test_the_matrix_fails_for_a_release_with_another_default(checkout, monkeypatch):
    release, name, fetch = releases.fetch("2.21.0"), "clone_param_grads_on_return", releases.fetch
    source = replaced(release.source, f"{name}: bool = True", f"{name}: bool = False")
    flipped = dataclasses.replace(release, source=source)
    monkeypatch.setattr(releases, "fetch", lambda v: flipped if v == "2.21.0" else fetch(v))
    assert "TE 2.21.0 changes a public default" in checkout.sync("--matrix", "--accept", status=1)


def test_the_record_has_all_that_the_patches_rely_on_at_the_pin(checkout):
    project = Project(checkout.root)
    relied_on = reliance.survey_pin(project).reliances
    missing = {r.patch.name for r in fingerprints.unaccepted(fingerprints.read(project), relied_on)}
    assert relied_on
    assert not missing, "Run `python tools/sync.py --matrix --accept`."


def test_exported_patches_give_the_generated_file(checkout, tmp_path):
    te_commit(tmp_path / "te", Project(checkout.root).lock().pin.version)
    checkout.sync("--export", tmp_path / "out")
    identity = {"GIT_COMMITTER_NAME": "test", "GIT_COMMITTER_EMAIL": "test@example.invalid"}
    run("git", "am", *sorted((tmp_path / "out").iterdir()), cwd=tmp_path / "te", **identity)
    assert (tmp_path / "te" / GRAPH_PATH).read_text() == (checkout / GRAPH).read_text()
    assert "Test: tests/" in git.Repo(tmp_path / "te").head.commit.message
    assert "already holds patches" in checkout.sync("--export", tmp_path / "out", status=2)
