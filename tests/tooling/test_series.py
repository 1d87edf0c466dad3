"""Every patch earns its place, and the series works on every release."""

import ast
import functools
import re

import pytest

from te_sync.build import api
from te_sync.commands import sync
from te_sync.inputs import releases
from te_sync.project import API, Project
from tests.tooling.checkouts import GRAPH, ROOT, wheel

PROJECT = Project(ROOT)
PATCHES = PROJECT.patches()
# These start other processes or frameworks, and do not depend on the upstream.
SLOW = ("distributed", "docs", "examples", "huggingface", "megatron")


@functools.cache
def generation():
    """The series on the oldest release, which absorbs no patch."""
    return sync.generated(PROJECT, releases.fetch(releases.SUPPORTED[0]))


@pytest.mark.parametrize("count", range(len(PATCHES) + 1), ids=["none", *(p.name for p in PATCHES)])
def test_a_patchs_test_fails_before_it_and_passes_after(checkout, count):
    graph = generation().graph(count)
    (checkout / GRAPH).write_text(graph)
    (checkout / API).write_text(api.render(graph, generation().upstream.pin, []))
    # The failing one goes last, as early stages do not clean up after a failure.
    expected = {patch.test: "PASSED" for patch in PATCHES[:count][-1:]}
    expected |= {patch.test: "FAILED" for patch in PATCHES[count : count + 1]}
    outcomes = re.findall(
        r"(?m)^(PASSED|FAILED) ([\w/.:]+)", checkout.pytest(*expected, status=None)
    )
    assert {test: outcome for outcome, test in outcomes} == expected


@pytest.mark.parametrize("version", releases.SUPPORTED)
def test_the_runtimes_tests_pass_on_each_release(checkout, version):
    source = releases.fetch(version).source
    earlier = releases.SUPPORTED[: releases.SUPPORTED.index(version)]
    if twins := [other for other in earlier if releases.fetch(other).source == source]:
        assert generated_code(version) == generated_code(twins[0])
        return
    checkout.sync("--te", version)
    assert " passed" in checkout.pytest(*(f"--ignore=tests/test_{name}.py" for name in SLOW))


@functools.cache
def generated_code(version):
    return sync.generated(PROJECT, releases.fetch(version)).outcomes[-1].after


@pytest.mark.parametrize("version", ["2.14.0", *releases.SUPPORTED])
def test_the_adapters_names_are_in_each_wheel(version):
    files = wheel(version)

    def source(module):
        stem = "transformer_engine/" + module.replace(".", "/")
        names = {f"{stem}.py", f"{stem}/__init__.py"} & set(files.namelist())
        return files.read(names.pop()).decode() if names else ""

    package = ROOT / "src/te_graph_runtime"
    adapter = ast.parse((package / "_te.py").read_text())
    for call in ast.walk(adapter):
        if isinstance(call, ast.Call) and getattr(call.func, "id", "") == "_take":
            module, name = (argument.value for argument in call.args[:2])
            is_absent = call.keywords and not source(module)
            assert is_absent or re.search(
                rf"(def |class |import .*|^){name}\b", source(module), re.M
            )
    used = "".join(
        (package / name).read_text() for name in ("_te.py", "_quantization.py", "graph.py")
    )
    methods = re.findall(r'(?:_manager|FP8GlobalStateManager)\.(\w+)\(|"(is_\w+_available)"', used)
    assert len(methods) > 10
    for method in map("".join, methods):
        assert f"def {method}(" in source("pytorch.quantization")
    for attribute in ("wgrad_accumulation_and_reduce_hooks", "wgrad_store", "fp8_meta"):
        assert f"self.{attribute}" in source("pytorch.module.base")
