"""The docs' code runs, and the docs name what exists."""

import contextlib
import dataclasses
import importlib.util
import inspect
import re

import pytest
import torch

import te_graph_runtime
from te_graph_runtime import cuda_core
from tests.support import DEVICE, ROOT

PAGES = sorted([*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")])
BLOCK = re.compile(r"(?ms)^```python(?: needs=(\S+))?\n(.*?)^```")


def is_met(need):
    if need in ("gpu", "te"):
        return DEVICE == "cuda" and (need == "gpu" or is_met("transformer_engine"))
    return need == "distributed" or importlib.util.find_spec(need)


@pytest.mark.slow
@pytest.mark.parametrize(
    "page", [p for p in PAGES if BLOCK.search(p.read_text())], ids=lambda p: p.name
)
def test_the_code_runs(page, tmp_path, monkeypatch):
    blocks = BLOCK.findall(page.read_text())
    runnable = [code for needs, code in blocks if all(map(is_met, filter(None, needs.split(","))))]
    if not runnable:
        pytest.skip("needs a CUDA device")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("TE_GRAPH_RUNTIME_FALLBACK", "error")
    namespace = {}
    with contextlib.ExitStack() as stack:
        if any(needs == "distributed" for needs, _ in blocks):
            store = torch.distributed.HashStore()
            torch.distributed.init_process_group("gloo", store=store, rank=0, world_size=1)
            stack.callback(torch.distributed.destroy_process_group)
        stack.callback(lambda: namespace.get("swap", contextlib.ExitStack()).close())
        for code in runnable:
            exec(compile(code.replace('"cuda"', repr(DEVICE)), page.name, "exec"), namespace)


def test_the_reference_has_every_public_name():
    names = [
        *te_graph_runtime.__all__,
        *cuda_core.__all__,
        *inspect.signature(te_graph_runtime.make_graphed_callables).parameters,
        *(field.name for field in dataclasses.fields(te_graph_runtime.GraphInfo)),
    ]
    entries = set(re.findall(r"`(\w+)", (ROOT / "docs/reference.md").read_text()))
    assert set(names) - entries == set()


@pytest.mark.parametrize("folder", ["src/te_graph_runtime", "tools/te_sync"])
def test_the_architecture_matches_the_tree(folder):
    sections = (ROOT / "docs/architecture.md").read_text().split("\n## ")
    section = next(text for text in sections if text.startswith(f"`{folder[:3]}"))
    cells = "".join(re.findall(r"(?m)^\|.*?\|(.*)\|$", section))
    listed = set(re.findall(r"`(\w+)`(?! talks)", cells)) - {"ast"}
    assert listed == {path.stem for path in (ROOT / folder).glob("*.py")} - {"__init__"}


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
