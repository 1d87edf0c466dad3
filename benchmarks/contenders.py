"""The ways to run a workload. Each builder returns a function that makes one step."""

import functools
import importlib.util
import sys
import types

import torch

import te_graph_runtime

HAS_TE = importlib.util.find_spec("transformer_engine") is not None
te_function = (
    HAS_TE and importlib.import_module("transformer_engine.pytorch").make_graphed_callables
)
ours = functools.partial(te_graph_runtime.make_graphed_callables, on_fallback="error")


def without_checks(step):
    """Return the same step of ours with the per-call checks taken out, to see what they cost."""
    replays = [layer.forward.replays[0] for layer in step.layers]
    checks = [replay.guard for replay in replays]
    waived = types.SimpleNamespace(check=lambda args, *_: args, has_frozen=False)

    def unchecked_step():
        for replay in replays:
            replay.guard = waived
        step()
        for replay, guard in zip(replays, checks, strict=True):
            replay.guard = guard

    return unchecked_step


def compiled(layers, samples, **options):
    return [torch.compile(layer, mode="reduce-overhead") for layer in layers]


WRAPPERS = {
    "eager": lambda layers, samples, **options: layers,
    "compile": compiled,
    "te": te_function,
    "torch": torch.cuda.make_graphed_callables,
    "ours": ours,
    "direct": functools.partial(ours, direct_param_grads=True),
}


def runtime_of(checkout):
    path = checkout / "src/te_graph_runtime/__init__.py"
    spec = importlib.util.spec_from_file_location("baseline", path)
    package = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(package)
    return package


def add_baseline(checkout):
    """Add the contenders "old ours" and "old direct": the runtime of another checkout."""
    package = runtime_of(checkout)
    for name in ("ours", "direct"):
        options = WRAPPERS[name].keywords
        WRAPPERS[f"old {name}"] = functools.partial(package.make_graphed_callables, **options)


def applies(name, workload):
    if name == "te" or workload.fp8:
        return HAS_TE and name not in ("torch", "compile")
    return True


def training_step(name, workload):
    layers, (options, precision) = workload.layers(), workload.precision()
    use_own_fp8_state = own_fp8_state() if workload.fp8 else lambda: None
    parameters = [parameter for layer in layers for parameter in layer.parameters()]
    x = workload.sample()
    wrap = WRAPPERS["eager" if name == "floor" else name]
    layers = wrap(layers, tuple((workload.sample(),) for _ in layers), **options)

    def step():
        use_own_fp8_state()
        for tensor in (*parameters, x):
            tensor.grad = None
        if name == "compile":
            torch.compiler.cudagraph_mark_step_begin()
        for _ in range(workload.microbatches):
            y = x
            with precision():
                for layer in layers:
                    y = layer(y)
            y.square().mean().backward()

    step.layers = layers
    return as_one_graph(step) if name == "floor" else step


def inference_call(name, workload):
    """The caller holds torch.no_grad()."""
    (layer,), x = workload.layers(), workload.sample().detach()
    if name != "floor":
        with torch.enable_grad():
            (layer,) = WRAPPERS[name]((layer,), ((x.clone(),),))
        return lambda: layer(x)
    static = x.clone()
    replay = as_one_graph(lambda: layer(static))

    def call():
        static.copy_(x)
        replay()

    return call


@functools.cache
def side_stream():
    """cuBLAS keeps a workspace for each stream, so all graphs are captured on one."""
    return torch.cuda.Stream()


def as_graphs(*functions):
    """Capture functions that run in turn into one pool, and return what replays each."""
    graphs, stream = [torch.cuda.CUDAGraph() for _ in functions], side_stream()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        for function in 3 * functions:
            function()
    pool = torch.cuda.graph_pool_handle()
    for graph, function in zip(graphs, functions, strict=True):
        with torch.cuda.graph(graph, pool, stream):
            function()
        graph.function = function  # The graph reads the model, so the model must outlive it.
    return [graph.replay for graph in graphs]


def as_one_graph(function):
    return as_graphs(function)[0]


def own_fp8_state():
    """TE updates the scales of every module in the process; keep each contender's apart."""
    from transformer_engine.pytorch.quantization import FP8GlobalStateManager as manager

    manager.reset()
    return functools.partial(setattr, manager, "quantization_state", manager.quantization_state)
