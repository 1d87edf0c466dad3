"""The docs' code runs, and the docs name what exists."""

import contextlib
import importlib.util
import re

import pytest
import torch

import reference
from te_graph_runtime import FallbackWarning, errors
from tests.support import DEVICE, ROOT

PAGES = sorted([*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")])
#: A block of code, with what it needs, whether it warns, and the output that the page shows for it.
BLOCK = re.compile(
    r"(?ms)^```python(?: needs=(\S+))?( warns)?\n(.*?)^```(?:\n\n```text output\n(.*?)^```)?"
)


def is_met(need):
    if need in ("gpu", "te"):
        return DEVICE == "cuda" and (need == "gpu" or is_met("transformer_engine"))
    return need == "distributed" or importlib.util.find_spec(need)


def shows(shown, printed):
    """Say whether the output ends as a page shows it, spaces aside. An ellipsis is any text."""
    parts = (re.escape(" ".join(part.split())) for part in shown.split("…"))
    return re.search(".*".join(parts) + "$", " ".join(printed.split()))


@pytest.mark.slow
@pytest.mark.parametrize(
    "page", [p for p in PAGES if BLOCK.search(p.read_text())], ids=lambda p: p.name
)
def test_the_code_runs(page, tmp_path, monkeypatch, capsys):
    text = page.read_text()
    blocks = BLOCK.findall(text)
    runnable = [b[1:] for b in blocks if all(map(is_met, filter(None, b[0].split(","))))]
    if not runnable:
        pytest.skip("needs a CUDA device")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("TE_GRAPH_RUNTIME_FALLBACK", "error")
    namespace = {}
    with contextlib.ExitStack() as stack:
        if any(needs == "distributed" for needs, *_ in blocks):
            store = torch.distributed.HashStore()
            backend = "nccl" if DEVICE == "cuda" else "gloo"
            torch.distributed.init_process_group(backend, store=store, rank=0, world_size=1)
            stack.callback(torch.distributed.destroy_process_group)
        stack.callback(lambda: namespace.get("swap", contextlib.ExitStack()).close())
        for warns, code, output in runnable:
            with pytest.warns(FallbackWarning) if warns else contextlib.nullcontext() as caught:
                exec(compile(code.replace('"cuda"', repr(DEVICE)), "train.py", "exec"), namespace)
            printed = capsys.readouterr().out
            if DEVICE != "cuda":  # A GPU adds lines that depend on its timings.
                assert shows(output, printed), printed
            if warns:
                message = str(caught.pop(FallbackWarning).message).replace("on cpu", "on cuda:0")
                assert message in " ".join(text.split()), "The page must quote the warning."


def test_the_reference_is_up_to_date():
    is_fresh = reference.PAGE.read_text("utf-8") == reference.render()
    assert is_fresh, f"docs/reference.md is out of date. Run `{reference.COMMAND}`."


def test_the_reference_says_where_each_name_imports_from():
    head, *sections = reference.render().split("\n## ")
    for section in sections:
        title = re.match(r"`([\w.]+)`", section)
        module = importlib.import_module(title[1] if title else reference.PACKAGE)
        is_table = "\n| Name |" in section
        for name in re.findall(r"(?m)^\| `(\w+)`" if is_table else r"(?m)^### `(\w+)`", section):
            assert hasattr(module, name) != (f"`{name}`" in head), name


def test_the_readme_links_every_page_and_example():
    linked = set(re.findall(r"\]\(([^)#]*)", (ROOT / "README.md").read_text()))
    files = {path.relative_to(ROOT).as_posix() for path in (*PAGES, *ROOT.glob("examples/*.py"))}
    assert files - linked == {"README.md"}


def test_a_new_public_name_appears_in_the_reference(monkeypatch):
    def newcomer(size, *, fast=False):
        """Do something new. See ``docs/correctness.md#direct-gradients``.

        Parameters
        ----------
        size
            How big
            it is.
        fast
            Whether to hurry.
        """

    package = reference.public_modules()[0]
    monkeypatch.setattr(package, "newcomer", newcomer, raising=False)
    monkeypatch.setattr(package, "__all__", [*package.__all__, "newcomer"])
    page = reference.render()
    assert "`newcomer(size, *, fast=False)`" in page
    assert "See [Direct gradients](correctness.md#direct-gradients)." in page
    assert "| `size` |  | How big it is. |\n| `fast` | `False` | Whether to hurry. |\n" in page

    newcomer.__doc__ = newcomer.__doc__.replace("fast", "quick")
    with pytest.raises(SystemExit, match=r"newcomer disagree about \['fast', 'quick'\]"):
        reference.render()


def first_column(page, title):
    """Return the names that begin the rows of the tables in one section of a page."""
    sections = re.split(r"(?m)^#+ ", (ROOT / page).read_text())
    section = next(text for text in sections if text.startswith(f"{title}\n"))
    return set(re.findall(r"`(\w+)`", "".join(re.findall(r"(?m)^\|(.*?)\|", section))))


@pytest.mark.parametrize(
    ("folder", "page", "title"),
    [
        ("src/te_graph_runtime", "CONTRIBUTING.md", "The runtime's packages"),
        ("tools/te_sync", "UPSTREAM.md", "The tool's code"),
    ],
)
def test_the_layout_matches_the_tree(folder, page, title):
    packages = {path.parent.name for path in (ROOT / folder).glob("*/__init__.py")}
    modules = {path.stem for path in (ROOT / folder).glob("*.py")}
    assert first_column(page, title) - modules == packages


def test_every_cause_of_a_fallback_is_explained():
    assert first_column("docs/correctness.md", "Causes") == set(map(str, errors.Cause))


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for path, anchor in re.findall(
        r"\]\(([^):#]*)(?:#([^)]*))?\)", BLOCK.sub("", page.read_text())
    ):
        target = page.parent / path if path else page
        assert target.exists(), path
        if anchor:
            titles = re.findall(r"(?m)^#+ (.*)", target.read_text())
            assert anchor in [re.sub(r"[^\w -]", "", t).lower().replace(" ", "-") for t in titles]
