"""A run that fits in eager finishes, and a model that the program drops is freed."""

import contextlib
import gc
import weakref

import pytest
import torch
from torch import nn, optim
from torch.utils.checkpoint import checkpoint

from te_graph_runtime import FallbackWarning, graph_layers, graph_model, graph_step
from te_graph_runtime._compat import cuda
from te_graph_runtime._dispatch import memory_pressure
from tests.steps import WHOLE, mlp, plain_step, same
from tests.support import DEVICE, ROOT, WIDTH, python, randn

ENTRIES = pytest.mark.parametrize("entry", ["step", "model", "layers"])
_has_room = [lambda: True]


@torch.library.custom_op("tests::hungry", mutates_args=())
def hungry(x: torch.Tensor) -> torch.Tensor:
    if len(x) > 4 and not _has_room[0]():
        raise torch.OutOfMemoryError("out of memory")
    return x.clone()


hungry.register_autograd(lambda ctx, grad: grad)


class Hungry(nn.Module):
    def forward(self, x):
        return hungry(x)


def graphed(entry, model, sample, **options):
    def step(x):
        loss = (model(x) - x).square().mean()
        optimizer.zero_grad()  # The last gradients live through the forward.
        loss.backward()
        optimizer.step()
        return loss.detach()

    optimizer = optim.SGD(model.parameters(), 0.01)
    if entry == "step":
        return (step := graph_step(step, **options)), step
    if entry == "layers":
        return step, graph_layers([model], lambda: model(sample), **options)
    return step, entry and graph_model(model, **options)


def losses(step, rows):
    torch.manual_seed(1)
    return [step(randn(each, WIDTH)) for each in rows]


@ENTRIES
@pytest.mark.filterwarnings("ignore:.*Pad to a captured shape")
def test_an_operator_that_finds_no_memory_gets_that_of_the_graphs(entry, monkeypatch):
    def run(entry):
        torch.manual_seed(0)
        step, handle = graphed(entry, mlp(Hungry()), randn())
        if entry == "layers":
            _has_room[0] = lambda: not any(layer.replays for layer in handle)
        else:
            _has_room[0] = lambda: not (entry and handle.memory_bytes)
        return losses(step, [4] * 8 + [6] + [4] * 8), handle

    monkeypatch.setattr(memory_pressure, "FEW_BYTES", 1)
    monkeypatch.setattr(memory_pressure, "SMALL_SHARE", 1e-30)
    warns = pytest.warns(FallbackWarning, match="an eager call needed the memory")
    with warns if entry == "layers" else contextlib.nullcontext():
        actual, handle = run(entry)
    same(actual, run(None)[0])
    assert handle.stats.replays >= 8


@contextlib.contextmanager
def only_this_much_more(size):
    gc.collect()
    torch.cuda.empty_cache()
    total = torch.cuda.mem_get_info()[1]
    torch.cuda.set_per_process_memory_fraction((torch.cuda.memory_reserved() + size) / total)
    try:
        yield
    finally:
        torch.cuda.set_per_process_memory_fraction(1.0)


def deep():
    """Its activations take 16 kB for each row."""
    middle = (each for _ in range(15) for each in (nn.Linear(256, 256), nn.Tanh()))
    return nn.Sequential(nn.Linear(WIDTH, 256), *middle, nn.Linear(256, WIDTH)).to(DEVICE)


@pytest.mark.gpu
@ENTRIES
def test_a_long_batch_after_the_capture(entry):
    def run(entry):
        torch.manual_seed(0)
        model = deep()
        with only_this_much_more(1500 << 20):
            step, handle = graphed(entry, model, randn(rows[0], WIDTH), on_fallback="silent")
            return losses(step, rows), handle

    rows = [24_000] * 8 + [66_000] + [24_000] * 4
    expected, (actual, handle) = run(None)[0], run(entry)
    same(actual, expected)
    assert handle.stats.replays >= 3


def test_a_later_call_of_the_same_function_in_a_live_step_gets_memory_too(monkeypatch):
    @graph_step
    def step(x):
        return sum(hungry(x).sum().item() for _ in range(3))

    def has_room():
        calls.append(None)
        return len(calls) != 3

    calls, other = [], graphed("step", mlp(), None)[0]
    losses(other, [4] * 8)
    assert other.stats.replays
    monkeypatch.setattr(memory_pressure, "FEW_BYTES", 0)
    monkeypatch.setattr(memory_pressure, "SMALL_SHARE", 1e-30)
    losses(step, [4] * 3)
    monkeypatch.setattr(memory_pressure, "_known", None)
    monkeypatch.setitem(globals(), "_has_room", [has_room])
    assert step(torch.ones(5, WIDTH, device=DEVICE)) == 15 * WIDTH
    assert len(calls) == 4


@pytest.mark.gpu
def test_three_steps_that_fit_one_at_a_time():
    def run(entry):
        torch.manual_seed(0)
        steps = [graphed(entry, deep(), None, on_fallback="silent")[0] for _ in range(3)]
        with only_this_much_more(1500 << 20):
            return [losses(step, [30_000]) for _ in range(10) for step in steps], steps

    expected, (actual, steps) = run(None)[0], run("step")
    same(actual, expected)
    assert any(step.stats.replays for step in steps)


@pytest.mark.gpu
def test_free_memory_is_within_the_processes_share():
    with only_this_much_more(100 << 20):
        assert 90 << 20 < cuda.free_bytes() < 1 << 30


@pytest.mark.gpu
def test_under_cuda_malloc_async_everything_runs_eagerly():
    script = """if True:
        from tests.dispatch.test_memory_pressure import *
        results = []
        for entry in (None, "step", "model"):
            torch.manual_seed(0)
            step, handle = graphed(entry, mlp(), None, on_fallback="silent")
            results.append(losses(step, [4] * 8))
            same(results[-1], results[0], 0)
            assert not entry or handle.stats.eager == {"allocator": 8}, handle
    """
    python("-c", script, path=[ROOT], PYTORCH_CUDA_ALLOC_CONF="backend:cudaMallocAsync")


@contextlib.contextmanager
def without_automatic_collections():
    gc.disable()
    try:
        yield
    finally:
        gc.enable()


def update(model, optimizer, x):
    return plain_step(model, optimizer)(x)


@pytest.mark.parametrize("entry", ["one step", "step", "model", "layers"])
def test_a_sweep_keeps_no_earlier_model(entry, monkeypatch):
    def trial():
        optimizer = optim.Adam((model := mlp()).parameters())
        if entry == "one step":
            handle = shared
            for _ in range(7):
                shared(model, optimizer, randn())
        else:
            step, handle = graphed(entry, model, randn())
            losses(step, [4] * 7)
        assert handle.stats.replays
        return model[0].weight

    gc.collect()
    monkeypatch.setattr(memory_pressure, "_collections", memory_pressure._Collections())
    monkeypatch.setattr(memory_pressure, "_holders", weakref.WeakSet())
    shared, alive = graph_step(update), weakref.WeakValueDictionary()
    optim.Adam(mlp().parameters())  # The first one imports a lot, which leaves cycles.
    with without_automatic_collections():
        for number in range(14 if entry == "one step" else 4):  # It cannot afford 14 captures.
            alive[number] = trial()
            assert len(alive) <= 2
    gc.collect()
    assert not alive and not shared.memory_bytes


def test_models_that_take_turns_keep_their_graphs():
    step, members = graph_step(update), [mlp() for _ in range(3)]
    optimizers = [optim.SGD(model.parameters(), 0.1) for model in members]
    for turn in range(12):
        for pair in zip(members, optimizers, strict=True):
            step(*pair, randn())
        if turn == 7:
            gc.collect()
            warm_ups = step.stats.eager["warmup"]
    assert step.tier == WHOLE and step.stats.eager["warmup"] == warm_ups


def test_the_first_capture_of_a_process_is_not_kept():
    script = """if True:
        from tests.dispatch.test_memory_pressure import *
        from tests import cpu_graphs
        torch.cuda.is_available() or cpu_graphs.install()
        step = graph_step(lambda x, model=mlp(): model(x).sum().backward())
        weight = weakref.ref(step.__wrapped__.__defaults__[0][0].weight)
        losses(step, [4] * 9)
        assert step.stats.replays
        del step
        gc.collect()
        assert weight() is None
    """
    python("-c", script, path=[ROOT])


def test_a_sweep_whose_step_finds_its_model_in_a_variable():
    step, alive = graph_step(lambda x: update(*current, x)), weakref.WeakSet()
    for _ in range(4):
        current = (model := mlp()), optim.SGD(model.parameters(), 0.1)
        alive.add(model)
        losses(step, [4] * 7)
    gc.collect()
    gc.collect()
    assert set(alive) == {model} and step.stats.replays >= 8


@pytest.mark.parametrize("entry", ["model", "layers"])
def test_graphs_stay_for_a_checkpoint_that_has_yet_to_recompute(entry):
    def run(entry):
        torch.manual_seed(0)
        losses(graphed(entry, model := mlp(), randn())[0], [4] * 5)
        y = checkpoint(lambda x: model(x).sin(), randn(), use_reentrant=False)
        memory_pressure.give_back()
        return torch.autograd.grad(y.sum(), [*model.parameters()])

    same(run(entry), run(None))


@pytest.mark.filterwarnings("ignore:.*nested tensors")
@pytest.mark.parametrize("is_listed", [False, True])
def test_an_eager_call_with_a_nested_tensor_beside_large_pools(is_listed, monkeypatch):
    class Doubling(nn.Module):
        def forward(self, x):
            return 2 * (x[0] if is_listed else x)

    monkeypatch.setattr(memory_pressure, "FEW_BYTES", 0)
    handle, nested = graph_model(model := Doubling()), torch.nested.nested_tensor([randn(2)])
    with handle.disabled():
        same(model([nested] if is_listed else nested)[0], 2 * nested[0])
