"""Graphs that share a pool or cuBLAS workspaces never run at once, whatever their streams."""

import copy
import gc

import pytest
import torch
from torch import nn

from te_graph_runtime import make_graphed_callables
from tests.support import DEVICE, both, close, pair, randn, same_grads, step

pytestmark = pytest.mark.gpu


def on_streams(modules, inputs, streams):
    outputs, main = [], torch.cuda.current_stream()
    for module, x, stream in zip(modules, inputs, streams, strict=True):
        stream.wait_stream(main)
        with torch.cuda.stream(stream):
            outputs.append(module(x))
    for stream in streams:
        main.wait_stream(stream)
    return outputs


def test_two_towers_of_one_pool():
    def tower():
        return nn.Sequential(*(m for _ in range(8) for m in (nn.Linear(64, 64), nn.Tanh())))

    towers, streams = (
        nn.ModuleList([tower(), tower()]).to(DEVICE),
        [torch.cuda.Stream() for _ in "ab"],
    )
    twins = copy.deepcopy(towers)
    make_graphed_callables(towers, [(randn(32, 64),)] * 2)
    for _ in range(3):
        inputs = randn(2, 32, 64)
        (twins[0](inputs[0]) * twins[1](inputs[1])).sum().backward()
        first, second = on_streams(towers, inputs, streams)
        torch.cuda._sleep(20_000_000)  # The host runs ahead, so both backwards are ready at once.
        (first * second).sum().backward()
        torch.cuda.synchronize()
        same_grads(towers, twins)


@torch.no_grad()
def test_two_captures_whose_matmuls_need_the_workspace():
    inputs, streams = randn(2, 32, 32768), [torch.cuda.Stream() for _ in "ab"]
    pairs = [pair(nn.Linear(32768, 64, device=DEVICE).eval(), (x,)) for x in inputs]
    expected = [twin(x) for (_, twin), x in zip(pairs, inputs, strict=True)]
    for _ in range(5):
        torch.cuda._sleep(10_000_000)
        close(on_streams([graphed for graphed, _ in pairs], inputs, streams), expected)


@torch.no_grad()
def test_a_kept_output_survives_a_replay_on_another_stream():
    (graphed, twin), x = pair(), randn()
    kept = graphed(x)
    on_streams([graphed], [randn()], [torch.cuda.Stream()])
    close(kept, twin(x))


def test_a_model_that_is_collected_inside_someone_elses_capture():
    gc.disable()
    try:
        both(pair(), step)
        counter, graph = torch.zeros(1, device=DEVICE), torch.cuda.CUDAGraph()
        with torch.cuda.stream(torch.cuda.Stream()):
            graph.capture_begin()
            counter += 1
            gc.collect()
            graph.capture_end()
    finally:
        gc.enable()
    graph.replay()
    assert counter.item() == 1
