import inspect
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

import te_graph_runtime
from te_graph_runtime import make_graphed_callables
from te_sync.project import Project
from tests.support import ROOT, linear, python, randn

V2_16 = """modules sample_args num_warmup_iters allow_unused_input sample_kwargs fp8_enabled
fp8_calibrating fp8_recipe fp8_group fp8_weight_caching enabled calibrating recipe
amax_reduction_group cache_quantized_params _order _num_layers_per_chunk pool
retain_graph_in_backward _reuse_graph_input_output_buffers pre_warmup_hook post_warmup_hook"""
OURS = """clone_param_grads_on_return _clone_param_grads_on_return capture_time_hooks on_fallback
capture_error_mode capture_stream clone_outputs direct_param_grads keep_graph"""


def test_the_generated_runtime_matches_the_patches():
    assert Project(ROOT).is_fresh(), "Run `python tools/sync.py`."


@pytest.mark.slow
def test_importing_needs_neither_torch_nor_te():
    code = (
        "import inspect, sys; from te_graph_runtime import *;"
        "inspect.signature(make_graphed_callables);"
        "print([name for name in ('torch', 'transformer_engine') if name in sys.modules])"
    )
    assert python("-c", code).stdout == "[]\n"


def test_both_signatures_are_those_of_v2_16_and_then_ours():
    from te_graph_runtime import graph

    public, generated = (
        [(p.name, p.kind, p.default) for p in inspect.signature(function).parameters.values()]
        for function in (make_graphed_callables, graph.make_graphed_callables)
    )
    private = "_frontend", inspect.Parameter.KEYWORD_ONLY
    assert public == [parameter for parameter in generated if parameter[:2] != private]
    assert "_frontend" not in inspect.signature(make_graphed_callables).parameters
    assert [name for name, kind, _ in public if kind != kind.KEYWORD_ONLY] == V2_16.split()
    assert {name for name, kind, _ in public if kind == kind.KEYWORD_ONLY} >= set(OURS.split())


@pytest.mark.no_replay
def test_deprecation_warnings_point_at_the_caller():
    from te_graph_runtime import graph

    for function in (make_graphed_callables, graph.make_graphed_callables):
        with pytest.warns(DeprecationWarning, match="fp8_enabled") as caught:
            function(linear(), (randn(),), fp8_enabled=False)
        assert [w.filename for w in caught if "fp8_enabled" in str(w.message)] == [__file__]


def test_exports():
    from te_graph_runtime import graph

    assert te_graph_runtime.UPSTREAM_TE_GRAPH_PATH == "transformer_engine/pytorch/graph.py"
    assert (Path(te_graph_runtime.__file__).parent / "py.typed").exists()
    assert all(hasattr(te_graph_runtime, name) for name in te_graph_runtime.__all__)
    graph.set_capture_start()
    assert graph.is_graph_capturing()
    graph.set_capture_end()
    assert graph.restore_fp8_tensors([linear()], graph.save_fp8_tensors([linear()], None)) is None


@pytest.mark.slow
def test_importing_without_the_generated_file_names_the_command(tmp_path):
    package = Path(te_graph_runtime.__file__).parent
    shutil.copytree(package, tmp_path / package.name, ignore=shutil.ignore_patterns("graph.*"))
    command = [sys.executable, "-c", "import te_graph_runtime"]
    result = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert "python tools/sync.py" in result.stderr.splitlines()[-1]
