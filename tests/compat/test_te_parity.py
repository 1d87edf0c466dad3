"""Bit for bit against real Transformer Engine: its own function where that is right, and eager."""

import contextlib
import functools
import importlib.util
import os

import pytest
import torch
from torch import nn

import te_graph_runtime
from te_graph_runtime import CaptureError, FallbackWarning, GraphError, graph_layers, pipeline_order
from tests import launches
from tests.support import ROOT, python, same_causes

pytestmark = pytest.mark.te
RECIPES = [None]
if torch.cuda.is_available() and importlib.util.find_spec("transformer_engine"):
    os.environ["NVTE_ALLOW_NONDETERMINISTIC_ALGO"] = "0"
    import transformer_engine.pytorch as te
    from transformer_engine.common import recipe as recipes
    from transformer_engine.pytorch.quantization import FP8GlobalStateManager

    from te_graph_runtime._compat import te as te_compat

    RECIPES += te_compat.recipes()

WIDTH = 256
BF16 = {"params_dtype": torch.bfloat16}
ours = functools.partial(te_graph_runtime.make_graphed_callables, on_fallback="error")
direct = functools.partial(ours, direct_param_grads=True)


def theirs(*args, **kwargs):
    return te.make_graphed_callables(*args, **kwargs)


def eager(modules, *args, **kwargs):
    return modules


def operations():
    options = {"dtype": torch.bfloat16}
    return te.ops.Sequential(
        te.ops.LayerNorm(WIDTH, **options), te.ops.Linear(WIDTH, WIDTH, **options), te.ops.GELU()
    )


LAYERS = {
    "linear": lambda **options: te.Linear(WIDTH, WIDTH, **BF16, **options),
    "layernorm_linear": lambda **options: te.LayerNormLinear(WIDTH, WIDTH, **BF16, **options),
    "layernorm_mlp": lambda **options: te.LayerNormMLP(WIDTH, 2 * WIDTH, **BF16, **options),
    "transformer": lambda **options: te.TransformerLayer(WIDTH, 2 * WIDTH, 4, **BF16, **options),
    "ops": operations,
}
# te.ops has no block scaling.
CASES = [(k, r) for k in LAYERS for r in RECIPES if (k, r) != ("ops", "Float8BlockScaling")]


@pytest.fixture(autouse=True)
def clean_te():
    yield
    FP8GlobalStateManager.reset()
    te.distributed.set_all_rng_states({})


def data(grad=False):
    return torch.randn(128, 2, WIDTH, device="cuda", dtype=torch.bfloat16, requires_grad=grad)


def setup(build, recipe_name, depth=2):
    FP8GlobalStateManager.reset()
    torch.manual_seed(0)
    recipe = (
        recipe_name() if callable(recipe_name) else recipe_name and getattr(recipes, recipe_name)()
    )
    layers = tuple(build() for _ in range(depth))
    return layers, {"enabled": recipe is not None, "recipe": recipe}


def train(layers, precision, *, accumulate=False, caching=False, steps=3):
    """Steps of two microbatches. Returns every output and gradient."""
    parameters, seen = [p for layer in layers for p in layer.parameters()], []
    torch.manual_seed(1)
    for _ in range(steps):
        for microbatch in range(2):
            if not (accumulate and microbatch):
                for parameter in parameters:
                    parameter.grad = None
            x = y = data(grad=True)
            with te.autocast(**precision):
                for layer in layers:
                    y = layer(y, **({"is_first_microbatch": microbatch == 0} if caching else {}))
            y.backward(data())
            for layer in layers:
                if getattr(layer, "need_backward_dw", bool)():
                    layer.backward_dw()
            grads = [getattr(p, "main_grad", p.grad) for p in parameters]
            seen.append([tensor.detach().clone() for tensor in (y, x.grad, *grads)])
        with torch.no_grad():
            for parameter, grad in zip(parameters, grads, strict=True):
                parameter -= 1e-3 * grad
    return seen


def run(function, build, recipe_name, *, eager_steps=0, caching=False, **training):
    layers, precision = setup(build, recipe_name)
    before = train(layers, precision, steps=eager_steps)
    samples = tuple((data(grad=True),) for _ in layers)
    function(layers, samples, cache_quantized_params=caching, **precision)
    with launches.counted() as launched:
        after = train(layers, precision, caching=caching, **training)
    # The replays of TE's function must not pass for ours.
    assert function in (eager, theirs) or set(launched) == {"forward", "backward"}
    return before, after


def assert_identical(functions, *args, **kwargs):
    first, *others = (run(function, *args, **kwargs) for function in functions)
    for other in others:
        torch.testing.assert_close(other, first, rtol=0, atol=0)


@pytest.mark.parametrize(("kind", "recipe"), CASES)
def test_modules_and_recipes(kind, recipe):
    assert_identical((theirs, ours, direct), LAYERS[kind], recipe)
    assert_identical((eager, ours, direct), LAYERS[kind], recipe, accumulate=True)


@pytest.mark.parametrize("recipe", RECIPES[1:] or [None])
@pytest.mark.parametrize("kind", ["linear", "transformer"])
def test_weight_caching(kind, recipe):
    assert_identical((theirs, ours, direct, eager), LAYERS[kind], recipe, caching=True)


@pytest.mark.parametrize("kind", ["layernorm_mlp", "ops"])
def test_a_capture_after_eager_fp8_steps(kind):
    assert_identical((theirs, ours, eager), LAYERS[kind], "DelayedScaling", eager_steps=2)


def custom_recipe(scaling):
    for module, suffix in (
        ("quantizer_factories", ""),
        ("quantization_recipes_base", "_quantizer"),
    ):
        if importlib.util.find_spec(name := f"transformer_engine.pytorch.custom_recipes.{module}"):
            factory = getattr(importlib.import_module(name), f"{scaling}_scaling{suffix}_factory")
            return recipes.CustomRecipe(qfactory=factory)


@pytest.mark.parametrize("scaling", ["current", "delayed"])
def test_a_custom_recipe(scaling):
    assert_identical((eager, ours), LAYERS["linear"], functools.partial(custom_recipe, scaling))


@pytest.mark.slow
def test_fp8_attention_under_current_scaling():
    python(
        ROOT / "tests/compat/fp8_attention.py",
        NVTE_DPA_FP8_RECIPE="DelayedScaling",
        NVTE_ALLOW_NONDETERMINISTIC_ALGO="1",
    )


@pytest.mark.parametrize("recipe", [None, "DelayedScaling", "Float8CurrentScaling"])
@pytest.mark.parametrize("caching", [False, True])
def test_an_audit_changes_no_bit(recipe, caching):
    audited = functools.partial(ours, audit=True)
    assert_identical(
        (eager, audited), LAYERS["transformer"], recipe, caching=caching and bool(recipe)
    )


@pytest.mark.filterwarnings("ignore:Recipe type changed")
def test_a_weight_cache_that_te_has_dropped_is_noticed():
    def training(function):
        layers, precision = setup(LAYERS["linear"], "Float8CurrentScaling", 1)
        function(layers, ((data(grad=True),),), cache_quantized_params=True, **precision)
        other = {"enabled": True, "recipe": recipes.DelayedScaling()}
        return [
            train(layers, p, caching=True, steps=1) for p in (precision, other, precision)
        ], layers

    actual, (layer,) = training(functools.partial(ours, on_fallback="silent"))
    torch.testing.assert_close(actual, training(eager)[0], rtol=0, atol=0)
    assert layer.stats.fallbacks == {"recipe": 2, "fp8": 2}


def test_dropout_under_the_rng_tracker():
    def build():
        return LAYERS["transformer"](get_rng_state_tracker=lambda: tracker)

    results = []
    for function in (theirs, ours, eager):
        tracker = te.distributed.CudaRNGStatesTracker()
        tracker.add("model-parallel-rng", 7)
        results.append(run(function, build, None)[1])
    for result in results[1:]:
        torch.testing.assert_close(result, results[0], rtol=0, atol=0)


@pytest.mark.parametrize("recipe", RECIPES[:2])
@pytest.mark.parametrize("kind", ["linear", "layernorm_mlp"])
def test_delayed_wgrad_equals_eager(kind, recipe):
    build = functools.partial(LAYERS[kind], delay_wgrad_compute=True)
    assert_identical((eager, ours), build, recipe)


@pytest.mark.parametrize("delayed", [False, True])
def test_accumulation_into_main_grad(delayed):
    def build():
        layer = LAYERS["linear"](
            bias=False, fuse_wgrad_accumulation=True, delay_wgrad_compute=delayed
        )
        layer.weight.main_grad = torch.ones(WIDTH, WIDTH, device="cuda")
        return layer

    def theirs_then_cleaned(layers, *args, **kwargs):
        for layer in theirs(layers, *args, **kwargs, num_warmup_iters=1):
            layer.weight.main_grad.fill_(1)

    functions = (eager, ours, direct) if delayed else (eager, theirs_then_cleaned, ours, direct)
    assert_identical(functions, build, "DelayedScaling")


@pytest.mark.parametrize("reuse", [False, True])
@pytest.mark.parametrize("recipe", RECIPES[:2])
def test_an_interleaved_order(recipe, reuse):
    order = pipeline_order(4, chunks=2, stages=2)

    def schedule(function):
        layers, precision = setup(LAYERS["layernorm_mlp"], recipe)
        samples = tuple((data(grad=True),) for _ in order.entries)
        options = {"_order": order, "_reuse_graph_input_output_buffers": reuse}
        graphs, pending, seen = function(layers, samples, **precision, **options), {}, []
        for kind, chunk, microbatch in order.passes() * 2:
            if kind == "forward":
                x = data(grad=True)
                with te.autocast(**precision):
                    pending[chunk, microbatch] = x, graphs[order.graph_index(chunk, microbatch)](x)
                continue
            x, y = pending.pop((chunk, microbatch))
            seen.append(y.detach().clone())
            y.backward(data())
            seen += [tensor.grad.clone() for tensor in (x, *layers[chunk].parameters())]
            layers[chunk].zero_grad()
        assert function is theirs or [graph.stats.replays for graph in graphs] == [2] * 8
        return seen

    torch.testing.assert_close(schedule(ours), schedule(theirs), rtol=0, atol=0)


def test_weight_caching_does_not_freeze_a_later_capture():
    def after_a_caching_capture(layers, *args, **kwargs):
        with torch.random.fork_rng():
            other = ours(LAYERS["linear"](), (data(),), **kwargs | {"cache_quantized_params": True})
            with te.autocast(recipe=kwargs["recipe"]), torch.no_grad():
                other(data(), is_first_microbatch=False)
        ours(layers, *args, **kwargs)

    assert_identical((eager, after_a_caching_capture), LAYERS["linear"], "Float8CurrentScaling")


def test_a_nested_module_of_the_same_class_stays_in_fp8():
    def build():
        return nn.Sequential(nn.Sequential(LAYERS["linear"]()), nn.Tanh())

    assert_identical((eager, ours), build, "DelayedScaling")


@pytest.mark.parametrize("eager_steps", [0, 1])
def test_graph_layers_sees_the_recipe_and_leaves_the_scales(eager_steps):
    def watching(layers, samples, enabled, recipe, **_):
        def forward():
            with te.autocast(enabled, recipe=recipe):
                nn.Sequential(*layers)(*samples[0])

        graph_layers(layers, forward, on_fallback="error")

    assert_identical(
        (eager, watching), LAYERS["transformer"], "DelayedScaling", eager_steps=eager_steps
    )


@pytest.mark.no_replay
@pytest.mark.filterwarnings("ignore:Recipe type changed")
@pytest.mark.parametrize(
    ("captured", "used", "cause"),
    [
        (None, "DelayedScaling", "fp8"),
        ("DelayedScaling", None, "fp8"),
        ("DelayedScaling", "Float8CurrentScaling", "recipe"),
    ],
)
def test_another_precision_falls_back(captured, used, cause):
    expected = train(*setup(LAYERS["linear"], used, 1))
    (layer,), precision = setup(LAYERS["linear"], captured, 1)
    te_graph_runtime.make_graphed_callables(layer, (data(grad=True),), **precision)
    with pytest.warns(FallbackWarning, match="was captured with"):
        actual = train([layer], setup(nn.Identity, used)[1])
    torch.testing.assert_close(actual, expected, rtol=0, atol=0)
    same_causes(layer.stats.fallbacks, {cause: 6})


def test_a_failed_capture_leaves_fp8_state_as_it_was():
    def failing_first(layers, samples, **options):
        def fail(*_):
            return torch.cuda.is_current_stream_capturing() and samples[0][0].sum().item()

        with layers[1][0].register_forward_hook(lambda *_: fail() or None):
            with pytest.raises(RuntimeError, match="forward capture"):
                ours(layers, samples, **options)
        assert not te.graph.is_graph_capturing() and not FP8GlobalStateManager.is_fp8_enabled()
        ours(layers, samples, **options)

    def build():
        return nn.Sequential(LAYERS["linear"]())

    assert_identical((eager, failing_first), build, "DelayedScaling", eager_steps=1)


@pytest.mark.no_replay
def test_delayed_scaling_that_a_replay_would_not_update_is_refused():
    from te_graph_runtime import cuda_core

    class OwnAutocast(nn.Sequential):
        def forward(self, x):
            with te.autocast(recipe=recipes.DelayedScaling()):
                return super().forward(x)

    with pytest.raises(CaptureError, match="inside its forward"):
        ours(OwnAutocast(LAYERS["linear"]()), (data(),))
    options = {"enabled": True, "recipe": recipes.DelayedScaling(), "keep_graph": True}
    with pytest.raises(GraphError, match="updates its scales"):
        cuda_core.export(ours(LAYERS["linear"](), (data(),), **options))


@pytest.mark.no_replay
def test_replace_in_te_and_back():
    original = te.make_graphed_callables
    with te_graph_runtime.replace_in_te(on_fallback="silent"):
        graphed = te.graph.make_graphed_callables(LAYERS["linear"](), (data(),))
    graphed(data()[:64])
    assert graphed.stats.fallbacks == {"shape": 1}
    assert te.make_graphed_callables is te.graph.make_graphed_callables is original


@pytest.mark.parametrize("forks_inside", [False, True])
def test_graphs_follow_a_trackers_forks_and_new_states(forks_inside):
    tracker = te.distributed.CudaRNGStatesTracker()

    class Noisy(nn.Linear):
        def forward(self, x):
            x = nn.functional.dropout(super().forward(x), 0.5)
            with tracker.fork() if forks_inside else contextlib.nullcontext():
                return nn.functional.dropout(x, 0.5)

    def forked(model):
        with tracker.fork():
            return model(data())

    def training(is_graphed):
        torch.manual_seed(0)
        tracker.reset()
        tracker.add("model-parallel-rng", 7)
        model = nn.Sequential(*(Noisy(WIDTH, WIDTH).cuda().bfloat16() for _ in range(2)))
        graphs = is_graphed and graph_layers(model, lambda: forked(model), on_fallback="silent")
        saved = {name: state.clone_state() for name, state in tracker.get_states().items()}
        with torch.no_grad():
            seen = [forked(model), forked(model), model(data())]
            tracker.set_states(saved)
            seen += [forked(model), forked(model), data()]
        return seen, graphs and graphs.stats

    actual, stats = training(True)
    torch.testing.assert_close(actual, training(False)[0], rtol=0, atol=0)
    assert (stats.replays, stats.fallbacks) == ((8, {"generator": 2}) if forks_inside else (10, {}))


def test_the_first_microbatch_overwrites_main_grad_without_a_sample_of_it():
    def main_grad(is_graphed):
        torch.manual_seed(0)
        layer = te.Linear(WIDTH, WIDTH, bias=False, fuse_wgrad_accumulation=True)
        layer.weight.main_grad = torch.zeros_like(layer.weight)
        batches = [torch.randn(32, WIDTH, device="cuda", requires_grad=True) for _ in range(5)]
        if is_graphed:
            te_graph_runtime.make_graphed_callables(layer, (batches[0],))
        for number, x in enumerate(batches):
            layer(x, is_first_microbatch=number % 3 == 0).square().mean().backward()
        assert not is_graphed or layer.stats.replays == 5
        return layer.weight.main_grad

    torch.testing.assert_close(main_grad(True), main_grad(False))
