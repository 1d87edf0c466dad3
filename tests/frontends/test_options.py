"""Every entry point refuses a bad option by its name, before it runs or changes anything."""

import functools
import inspect

import numpy
import pytest
import torch

from te_graph_runtime import (
    graph_layers,
    graph_model,
    graph_step,
    make_graphed_callables,
    replace_in_te,
)
from tests.steps import compared, losses
from tests.support import Block, both, pair, randn, step
from tests.training import Net, trained

FLAGS = """allow_unused_input retain_graph_in_backward _reuse_graph_input_output_buffers keep_graph
clone_outputs clone_param_grads_on_return _clone_param_grads_on_return direct_param_grads enabled
calibrating cache_quantized_params fp8_enabled fp8_calibrating fp8_weight_caching audit""".split()
BAD = {
    **{name: ["false", "", 2, 0.5, ["no"], numpy.ones(2), print] for name in FLAGS},
    **{name: ["delayed", Block, True, {}] for name in ("recipe", "fp8_recipe")},
    **{name: ["world", 0, [0, 1]] for name in ("amax_reduction_group", "fp8_group")},
    **{name: ["print", [print], lambda x: x] for name in ("pre_warmup_hook", "post_warmup_hook")},
    "num_warmup_iters": [-1, "3", 2.5, None, True],
    "_num_layers_per_chunk": ["1", 1.0, [1.0]],
    "_order": ["1", [1, 1]],
    "pool": [1, "shared", [0, 1], (0,), torch.cuda.graph_pool_handle],
    "capture_time_hooks": [print, [{"hooks": {}}]],
    "capture_error_mode": ["local", None, numpy.ones(2)],
    "capture_stream": [0, "cuda"],
    "on_fallback": ["raise", True],
    "branches": [0, 33, "4", True, numpy.ones(2)],
    "memory_budget": ["4GB", 0.5, -1, True, float("nan"), float("inf")],
}


def keywords(function):
    return inspect.signature(function).parameters.keys() & BAD.keys()


#: How to call each with a module and options, and the options that it takes.
ENTRIES = {
    "make_graphed_callables": (
        lambda module, **options: make_graphed_callables(module, (randn(),), **options),
        keywords(make_graphed_callables),
    ),
    "graph_layers": (
        lambda module, **options: graph_layers([module], lambda: module(randn()), **options),
        keywords(make_graphed_callables),
    ),
    "graph_layers without a run": (
        lambda module, **options: graph_layers([module], **options),
        keywords(graph_model),
    ),
    "graph_model": (graph_model, keywords(graph_model)),
    "graph_step": (graph_step, keywords(graph_step)),
    "graph_step as a decorator": (lambda _, **options: graph_step(**options), keywords(graph_step)),
}


@pytest.mark.parametrize("entry", ENTRIES)
def test_a_bad_value_leaves_earlier_graphs_alone(entry):
    (call, names), models = ENTRIES[entry], pair()
    runs = models[0].runs
    for name in names:
        for value in BAD[name]:
            with pytest.raises((TypeError, ValueError), match=name):
                call(models[0], **{name: value})
    assert models[0].runs == runs
    both(models, step)


def test_a_string_is_no_flag():
    with pytest.raises(TypeError, match="direct_param_grads must be True or False, not 'false'"):
        pair(direct_param_grads="false")


@pytest.mark.parametrize("entry", ENTRIES)
@pytest.mark.parametrize("variable", ["TE_GRAPH_RUNTIME_AUDIT", "TE_GRAPH_RUNTIME_FALLBACK"])
def test_a_bad_variable(monkeypatch, entry, variable):
    monkeypatch.setenv(variable, "often")
    with pytest.raises(ValueError, match=variable):
        ENTRIES[entry][0](module := Block())
    assert not module.runs


@pytest.mark.parametrize(
    ("entry", "name", "words"),
    [
        ("graph_layers", "num_warmup_iter", "did you mean `num_warmup_iters`"),
        ("graph_layers", "memory_budget", "leave out that, or the runs"),
        ("graph_layers", "_frontend", "no option"),
        ("graph_layers without a run", "keep_graphs", "did you mean `keep_graph`"),
        ("graph_layers without a run", "num_warmup_iters", "give graph_layers a run"),
        ("graph_layers without a run", "xyz", "it takes audit, branches"),
    ],
)
def test_an_unknown_keyword(entry, name, words):
    with pytest.raises(TypeError, match=f"`{name}`.*{words}"):
        ENTRIES[entry][0](module := Block(), **{name: 1})
    assert not module.runs and "forward" not in vars(module)


def test_the_defaults_of_a_swap_are_checked_when_it_is_made():
    with pytest.raises(TypeError, match="keep_graph must be"):
        replace_in_te(keep_graph="no")
    with pytest.raises(TypeError, match="did you mean `on_fallback`"):
        replace_in_te(fallback="error")


@pytest.mark.parametrize("off", [0, None, numpy.False_], ids=repr)
@pytest.mark.parametrize("on", [1, numpy.True_], ids=repr)
def test_other_spellings_of_a_flag(on, off):
    options = dict.fromkeys(("enabled", "calibrating", "cache_quantized_params", "keep_graph"), off)
    options |= dict.fromkeys(("allow_unused_input", "clone_outputs", "direct_param_grads"), on)
    both(pair(**options, retain_graph_in_backward=off), step)


@pytest.mark.parametrize("flag", [0, 1, None, numpy.True_], ids=repr)
def test_other_spellings_on_first_use(flag):
    assert trained(Net(), keep_graph=flag, retain_graph_in_backward=flag).stats.replays
    compared(lambda wrap: losses(wrap(torch.tanh)), keep_graph=flag)


def test_other_spellings_of_the_rest():
    hook = functools.partial(lambda count: None, 1)
    options = {"recipe": False, "pre_warmup_hook": hook, "post_warmup_hook": dict}
    both(pair(num_warmup_iters=numpy.int64(2), enabled=[numpy.False_], **options), step)
    for budget in (4e9, numpy.int64(1 << 32)):
        handle = trained(Net(), memory_budget=budget, audit=numpy.False_)
        assert handle.stats.replays and "budget of" in repr(handle)
