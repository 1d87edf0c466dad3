"""What version 0.1.0 made public. Add to these tables when you add a name.

Change or drop an entry only where users gain, with the upgrade step in CHANGELOG.md.
A release may add names and optional keyword parameters, and give a required parameter a default.
"""

import contextlib
import dataclasses
import inspect
import io
import json
import pkgutil
from collections import Counter
from inspect import Parameter

import pytest
import torch
from torch import nn

import te_graph_runtime
from te_graph_runtime import FallbackError, FallbackWarning, describe, make_graphed_callables
from tests.support import DEVICE, Block, Lambda, linear, pair, python, randn, same_causes, step

MAKE_GRAPHED_CALLABLES = """modules, sample_args, num_warmup_iters=3, allow_unused_input=False,
sample_kwargs=None, fp8_enabled=None, fp8_calibrating=None, fp8_recipe=None, fp8_group=None,
fp8_weight_caching=None, enabled=None, calibrating=None, recipe=None, amax_reduction_group=None,
cache_quantized_params=None, _order=None, _num_layers_per_chunk=None, pool=None,
retain_graph_in_backward=False, _reuse_graph_input_output_buffers=False, pre_warmup_hook=None,
post_warmup_hook=None, *, clone_param_grads_on_return=True, _clone_param_grads_on_return=True,
capture_time_hooks=None, on_fallback=None, capture_error_mode="thread_local", capture_stream=None,
clone_outputs=False, direct_param_grads=False, keep_graph=False, audit=None"""
GRAPH_INFO = """module, kind, inputs, outputs, static_bytes, pool_bytes, replays, fallbacks, nodes,
kernels"""
SIGNATURES = {
    "make_graphed_callables": MAKE_GRAPHED_CALLABLES,
    "graph.make_graphed_callables": MAKE_GRAPHED_CALLABLES,
    "graph.graph_pool_handle": "",
    "graph.is_graph_capturing": "",
    "graph.restore_fp8_tensors": "modules, fp8_tensors",
    "graph.save_fp8_tensors": "modules, recipe",
    "graph.set_capture_end": "",
    "graph.set_capture_start": "",
    "cuda_core.ExportedGraph": "replay, one",
    "cuda_core.ExportedGraph.add_to": "self, target, *, after=()",
    "cuda_core.add_copy": "definition, target, source, *, after=()",
    "cuda_core.add_if": "definition, flag, *, after=()",
    "cuda_core.add_switch": "definition, flag, count, *, after=()",
    "cuda_core.add_while": "definition, flag, fill, *, after=()",
    "cuda_core.export": "graphed, kind='forward', *, index=0",
    "cuda_core.launch": "graph, *, device=None",
    "description.GraphInfo": GRAPH_INFO,
    "description.describe": "graphed, *, picture=None, file=None",
    "errors.Mismatch": "cause, detail",
    "errors.user_stacklevel": "",
    "layers.GraphedLayers": "graphed",
    "layers.GraphedLayers.disabled": "self",
    "layers.GraphedLayers.reset": "self",
    "layers.graph_layers": "layers, run, *more_runs, **options",
    "layers.GraphedModel.disabled": "self",
    "layers.GraphedModel.reset": "self",
    "model.graph_model": """model, *, memory_budget=None, on_fallback=None, audit=None,
        direct_param_grads=False, retain_graph_in_backward=False, keep_graph=False""",
    "pipeline.PipelineOrder": "order, layers_per_chunk",
    "pipeline.PipelineOrder.graph_index": "self, chunk, microbatch, layer=0",
    "pipeline.PipelineOrder.passes": "self",
    "pipeline.pipeline_order": """microbatches, chunks=1, stages=1, rank=0, *, layers_per_chunk=1,
        group_size=None""",
    "step.GraphedStep.disabled": "self",
    "step.GraphedStep.reset": "self",
    "step.graph_step": """function=None, *, branches="auto", memory_budget=None, on_fallback=None,
        audit=None, keep_graph=False""",
    "swap.replace_in_te": "**options",
    "testing.run_on_ranks": "function, *args, world_size=2, timeout=300",
}
BASES = {
    "GraphError": {RuntimeError},
    "CaptureError": {te_graph_runtime.GraphError, RuntimeError},
    "FallbackError": {te_graph_runtime.GraphError, RuntimeError},
    "ReplayError": {te_graph_runtime.GraphError, RuntimeError},
    "MissingTransformerEngine": {te_graph_runtime.GraphError, RuntimeError, ImportError},
    "FallbackWarning": {UserWarning, Warning},
}
#: Names that the package exports, by the module that has them too.
HOMES = {
    "description": ["GraphInfo", "describe"],
    "errors": list(BASES),
    "layers": ["GraphedLayers", "GraphedModel", "graph_layers"],
    "model": ["graph_model"],
    "pipeline": ["PipelineOrder", "pipeline_order"],
    "step": ["GraphedStep", "graph_step"],
    "swap": ["replace_in_te"],
}
CONSTANTS = {
    "UPSTREAM_TE_COMMIT": str | None,
    "UPSTREAM_TE_GRAPH_PATH": str,
    "UPSTREAM_TE_VERSION": str,
}
REPORT = """te_graph_runtime upstream upstream_commit patches python torch cuda gpu
transformer_engine transformer_engine_error recipes cuda_core self_test"""
ELSEWHERE = "cpu" if DEVICE == "cuda" else "meta"


def find(path):
    return pkgutil.resolve_name(f"te_graph_runtime.{path}")


def parameters(text):
    return inspect.signature(eval(f"(lambda {text}: None)")).parameters


def breaks(old, new):
    """Return the parameters by which a call that suits `old` may fail, or differ, with `new`."""

    def is_kept(was):
        now = new.get(was.name)
        return (
            now
            and now.kind == was.kind
            and (was.default is was.empty or repr(now.default) == repr(was.default))
        )

    def is_harmless(added):
        if added.kind == Parameter.POSITIONAL_OR_KEYWORD:  # It must take no old argument.
            later = [
                old[name].kind for name in list(new)[list(new).index(added.name) :] if name in old
            ]
            if min(later, default=Parameter.KEYWORD_ONLY) < Parameter.KEYWORD_ONLY:
                return False
        return added.default is not added.empty

    changed = {name for name in old if not is_kept(old[name])}
    added = {name for name in new if name not in old and not is_harmless(new[name])}
    ordered = {name for name in old if name in new and old[name].kind < Parameter.KEYWORD_ONLY}
    orders = ([name for name in each if name in ordered] for each in (old, new))
    return changed | added | {was for was, now in zip(*orders, strict=True) if was != now}


@pytest.mark.parametrize(
    ("new", "broken"),
    [
        ("a=0, b=1, d=3, *, e=4, c=2", ""),
        ("a, *, c=2", "b"),
        ("a, b, *, c=2", "b"),
        ("a, b=True, *, c=2", "b"),
        ("a, *, b=1, c=2", "b"),
        ("b=1, a=0, *, c=2", "ab"),
        ("a, d=3, b=1, *, c=2", "d"),
        ("a, b=1, *, c=2, d", "d"),
    ],
)
def test_what_counts_as_a_break(new, broken):
    assert breaks(parameters("a, b=1, *, c=2"), parameters(new)) == set(broken)


@pytest.mark.parametrize("path", SIGNATURES)
def test_signatures(path):
    assert breaks(parameters(SIGNATURES[path]), inspect.signature(find(path)).parameters) == set()


def test_exported_names():
    for home, names in HOMES.items():
        for name in names:
            assert find(name) is find(f"{home}.{name}") and name in te_graph_runtime.__all__
    for name, kind in CONSTANTS.items():
        assert isinstance(find(name), kind) and name in te_graph_runtime.__all__
    for path in SIGNATURES:
        if path.startswith("cuda_core."):
            assert path.split(".")[1] in find("cuda_core.__all__")
    assert "make_graphed_callables" in set(te_graph_runtime.__all__) & set(find("graph.__all__"))


@pytest.mark.parametrize("name", BASES)
def test_the_error_hierarchy(name):
    ancestors = set(find(name).__mro__[1:])
    assert ancestors >= BASES[name]
    assert ancestors & set(map(find, BASES)) <= BASES[name]


def test_the_fields_of_a_row():
    names = list(parameters(GRAPH_INFO))
    assert [field.name for field in dataclasses.fields(find("GraphInfo"))][: len(names)] == names
    with pytest.raises(dataclasses.FrozenInstanceError):
        find("GraphInfo")(*names).kind = "other"


def test_the_attributes_of_a_graphed_callable():
    module, function = linear(), make_graphed_callables(torch.sin, (randn(grad=True),))
    assert make_graphed_callables(module, (randn(grad=True),)) is module
    assert module.stats is module.forward.stats
    for graphed in (module, function):
        step(graphed, is_first_microbatch=True, cuda_graph_stream=None, cuda_graph_event=None)
    for graphed in (module, module.forward, function):
        assert (graphed.stats.replays, graphed.stats.fallbacks) == (1, {})
        assert isinstance(graphed.stats.fallbacks, Counter)
        assert [field.name for field in dataclasses.fields(graphed.stats)][:2] == [
            "replays",
            "fallbacks",
        ]
        assert graphed.backward_dw() is None
    for graphed in (module.forward, function):
        graphed.reset()
        step(graphed)
        assert graphed.stats.replays == 1
    assert module.reset() is None


def test_the_attributes_of_a_handle():
    block = Block()
    with te_graph_runtime.graph_layers([block], lambda: block(randn(grad=True))) as handle:
        step(block)
        assert isinstance(handle, te_graph_runtime.GraphedLayers)
        assert list(handle) == [block.forward]
        assert (handle.stats.replays, handle.stats.fallbacks) == (1, Counter())


@pytest.mark.parametrize("name", ["make_graphed_callables", "graph_model"])
def test_the_branches_option(name):
    default = inspect.signature(find(name)).parameters["branches"].default
    assert default == ("auto" if name == "graph_model" else None)
    fields = {field.name for field in dataclasses.fields(find("GraphInfo"))}
    assert fields >= {"branches", "critical_path_seconds", "gain"}


def test_the_attributes_of_a_step():
    graphed = te_graph_runtime.graph_step(torch.sin)
    assert (graphed.tier, graphed.stats.replays, graphed.memory_bytes) == ("eager", 0, 0)
    assert set(find("errors.Tier")) >= {"whole step", "forward and backward", "units", "eager"}


def test_the_attributes_of_an_order():
    order = te_graph_runtime.pipeline_order(1, layers_per_chunk=2)
    assert isinstance(order, te_graph_runtime.PipelineOrder) and isinstance(order, list)
    assert (order.entries, order.layers_per_chunk) == ([(0, 0, 0), (0, 0, 1)], [2])
    assert json.dumps(order.passes()) == '[["forward", 0, 0], ["backward", 0, 0]]'


def test_an_export_has_a_definition():  # Its tensors need a GPU, and are tested with cuda.core.
    assert hasattr(find("cuda_core.ExportedGraph"), "definition")


def call(module, extra=None, **keywords):
    return module(randn(), [randn(), 1] if extra is None else extra, **keywords)


def under_autocast(module):
    with torch.autocast(DEVICE, torch.bfloat16):
        call(module)


#: The causes "fp8" and "recipe" are tested with Transformer Engine.
CAUSES = {
    "shape": lambda m: call(m, [randn(1, 8), 1]),
    "dtype": lambda m: call(m, [randn(dtype=torch.float64), 1]),
    "device": lambda m: call(m, [randn().to(ELSEWHERE), 1]),
    "structure": lambda m: call(m, []),
    "requires_grad": lambda m: call(m, [randn(grad=True), 1]),
    "constant": lambda m: call(m, [randn(), 2]),
    "keyword": lambda m: call(m, other=2),
    "uncaptured_tensor": lambda m: call(m, other=randn()),
    "parameter": lambda m: (setattr(m.linear[0], "bias", nn.Parameter(randn(8))), call(m)),
    "buffer": lambda m: (setattr(m.linear[1], "running_mean", randn(8)), call(m)),
    "submodule": lambda m: (m.linear.append(nn.Tanh()), call(m)),
    "mode": lambda m: (m.linear[1].eval(), call(m)),
    "attribute": lambda m: (setattr(m.linear[1], "eps", 1.0), call(m)),
    "hook": lambda m: (m.linear.register_forward_hook(lambda *_: None), call(m)),
    "autocast": under_autocast,
    "order": lambda m: (call(m), call(m)),
}


# The stand-in cannot tell the CPU from another device that has no index.
@pytest.mark.parametrize(
    "cause", [pytest.param(c, marks=[pytest.mark.gpu] * (c == "device")) for c in CAUSES]
)
def test_a_cause_is_its_string(cause):
    module = Lambda(lambda layer, x, extra, other=None: layer(x))
    module.linear = nn.Sequential(linear(), nn.BatchNorm1d(8, device=DEVICE))
    make_graphed_callables(module, (randn(), [randn(), 1]), on_fallback="silent")
    call(module)
    CAUSES[cause](module)
    forward, backward = describe(module, file=io.StringIO())
    same_causes(module.stats.fallbacks, {cause: 1})
    same_causes(forward.fallbacks, {cause: 1})
    assert f"{forward.kind} {backward.kind!r}" == "forward 'backward'"


def test_the_cause_without_a_device_is_its_string():
    x = torch.ones(2, device=ELSEWHERE)
    module = make_graphed_callables(nn.Linear(2, 2, device=ELSEWHERE), (x,), on_fallback="silent")
    module(x)
    same_causes(module.stats.fallbacks, {"no_cuda": 1})


@pytest.mark.parametrize(
    ("value", "outcome"),
    [
        ("", lambda: pytest.warns(FallbackWarning)),
        ("warn", lambda: pytest.warns(FallbackWarning)),
        ("Error", lambda: pytest.raises(FallbackError)),
        ("SILENT", contextlib.nullcontext),  # A warning would be an error here.
    ],
)
def test_the_environment_variable(monkeypatch, value, outcome):
    monkeypatch.setenv("TE_GRAPH_RUNTIME_FALLBACK", value)
    graphed, _ = pair()
    step(graphed)
    with outcome():
        graphed(randn(1, 8))
    assert graphed.stats.fallbacks == {"shape": 1}


@pytest.mark.slow
def test_the_command_and_its_flag():
    assert set(json.loads(python("-m", "te_graph_runtime", "--json").stdout)) >= set(REPORT.split())
    lines = python("-m", "te_graph_runtime").stdout.splitlines()
    assert {line.split()[0] for line in lines if line.strip()} >= set(REPORT.split())
