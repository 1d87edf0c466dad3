"""Every patch earns its place, and the series works on every release."""

import ast
import functools
import re
import shutil

import pytest

from te_sync.build import api
from te_sync.commands import sync
from te_sync.inputs import releases
from te_sync.project import API, PACKAGE, Project
from tests.tooling.checkouts import GRAPH, ROOT, wheel
from tests.tooling.forked import runtime_tests

PROJECT = Project(ROOT)
PATCHES = PROJECT.patches()


@functools.cache
def generation(version):
    return sync.generated(PROJECT, releases.fetch(version))


def generated_code(version):
    return generation(version).outcomes[-1].after


@pytest.mark.parametrize("count", range(len(PATCHES) + 1), ids=["none", *(p.name for p in PATCHES)])
@pytest.mark.long
def test_a_patchs_test_fails_before_it_and_passes_after(tmp_path, count):
    oldest = generation(releases.SUPPORTED[0])  # It absorbs no patch.
    shutil.copytree(ROOT / PACKAGE, tmp_path / PACKAGE)
    graph = oldest.graph(count)
    (tmp_path / GRAPH).write_text(graph)
    (tmp_path / API).write_text(api.render(graph, oldest.upstream.pin, []))
    # The failing one goes last, as early stages do not clean up after a failure.
    expected = {patch.test: "PASSED" for patch in PATCHES[:count][-1:]}
    expected |= {patch.test: "FAILED" for patch in PATCHES[count : count + 1]}
    _, output = runtime_tests(tmp_path / "src", *expected)
    outcomes = re.findall(r"(?m)^(PASSED|FAILED) ([\w/.:]+)", output)
    assert {test: outcome for outcome, test in outcomes} == expected, output


def test_each_patch_that_discards_code_names_what_took_it_over():
    for patch in PATCHES:
        assert all((ROOT / PACKAGE / path).exists() for path in patch.successors), patch.name
        assert patch.successors or ".remove()" not in patch.path.read_text(), patch.name


def earlier_twin(version):
    """Return the first release that has the same graph.py, if that is another one."""
    earlier = releases.SUPPORTED[: releases.SUPPORTED.index(version)]
    source = releases.fetch(version).source
    return next((other for other in earlier if releases.fetch(other).source == source), None)


@pytest.mark.parametrize("version", releases.SUPPORTED)
@pytest.mark.long
def test_the_pin_moves_to_each_release(checkout, version):
    checkout.sync("--te", version)
    assert Project(checkout.root).is_fresh()
    assert (checkout / GRAPH).read_text() == generation(version).graph()
    if twin := earlier_twin(version):
        assert generated_code(version) == generated_code(twin)


@pytest.mark.releases
@pytest.mark.parametrize("version", releases.SUPPORTED)
def test_the_runtimes_tests_pass_on_each_release(checkout, version):
    """They run once for each distinct code. The rest of the suite is that run for the pin's."""
    pinned = sync.generated(PROJECT, PROJECT.pinned_upstream()).outcomes[-1].after
    if earlier_twin(version) or generated_code(version) == pinned:
        pytest.skip("the pin or an earlier release gives the same code")
    checkout.sync("--te", version)
    status, output = runtime_tests(checkout / "src", "-m", "not long", "--ignore=tests/tooling")
    assert status == 0 and " passed" in output, output


@pytest.mark.parametrize("version", ["2.14.0", *releases.SUPPORTED])
def test_the_adapters_names_are_in_each_wheel(version):
    files = wheel(version)

    def source(module):
        stem = "transformer_engine/" + module.replace(".", "/")
        names = {f"{stem}.py", f"{stem}/__init__.py"} & set(files.namelist())
        return files.read(names.pop()).decode() if names else ""

    package = ROOT / "src/te_graph_runtime"
    adapter = ast.parse((package / "_compat/te.py").read_text())
    for call in ast.walk(adapter):
        if isinstance(call, ast.Call) and getattr(call.func, "id", "") == "_take":
            module, name = (argument.value for argument in call.args[:2])
            is_absent = call.keywords and not source(module)
            assert is_absent or re.search(
                rf"(def |class |import .*|^){name}\b", source(module), re.M
            )
    used = "".join(
        (package / name).read_text()
        for name in ("_compat/te.py", "_graphs/quantization.py", "graph.py")
    )
    methods = re.findall(r'(?:_manager|FP8GlobalStateManager)\.(\w+)\(|"(is_\w+_available)"', used)
    assert len(methods) > 10
    for method in map("".join, methods):
        assert f"def {method}(" in source("pytorch.quantization")
    for attribute in ("wgrad_accumulation_and_reduce_hooks", "wgrad_store", "fp8_meta"):
        assert f"self.{attribute}" in source("pytorch.module.base")
