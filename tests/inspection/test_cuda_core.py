import gc
import weakref

import pytest
import torch

from te_graph_runtime import GraphError, cuda_core, make_graphed_callables
from tests.delayed import Delayed, full_step
from tests.support import Block, close, pair, randn, step

pytestmark = pytest.mark.no_replay  # cuda.core launches these graphs, and torch does not.
gpu = pytest.mark.gpu


def definition():
    from cuda.core.graph import GraphDefinition

    return GraphDefinition()


def exported(function):
    return cuda_core.export(make_graphed_callables(function, (randn(),), keep_graph=True))


def test_export_needs_keep_graph_and_an_existing_pass():
    with pytest.raises(GraphError, match="without keep_graph=True"):
        cuda_core.export(pair()[0])
    with pytest.raises(ValueError, match="no 'wgrad' graph"):
        cuda_core.export(pair(keep_graph=True)[0], "wgrad")


@gpu
def test_dropout_is_refused():
    with pytest.raises(GraphError, match="repeat one dropout mask"):
        cuda_core.export(pair(Block(0.5), keep_graph=True)[0])


@gpu
@pytest.mark.parametrize("module", [Block, Delayed])
def test_all_passes_as_one_graph_equal_eager(module):
    graphed, twin = pair(module(), keep_graph=True)
    kinds = ["forward", "backward", *["wgrad"] * (module is Delayed)]
    forward, backward, *wgrad = (cuda_core.export(graphed, kind) for kind in kinds)
    assert len(forward.definition.edges()) == len(forward.definition.nodes()) - 1 >= 0
    whole = definition()
    last = forward.add_to(whole)
    last = cuda_core.add_copy(whole, backward.inputs[0], forward.outputs[0], after=[last])
    for part in (backward, *wgrad):
        last = part.add_to(whole, after=[last])
    x = randn(grad=True)
    forward.inputs[0].copy_(x.detach())
    cuda_core.launch(whole.instantiate())
    output, grad = (full_step if wgrad else step)(twin, x)
    close((forward.outputs[0], 2 * backward.tensors["x.grad"]), (output, grad))
    for name, parameter in twin.named_parameters():
        close(2 * (wgrad[0] if wgrad else backward).tensors[f"{name}.grad"], parameter.grad)


@gpu
def test_a_child_of_a_running_capture():
    from cuda.core import Device

    sine, x, result = exported(torch.sin), randn(), randn()
    builder = Device().create_graph_builder().begin_building()
    with torch.cuda.stream(torch.cuda.ExternalStream(int(builder.stream.handle))):
        sine.inputs[0].copy_(x)
        sine.add_to(builder)
        result.copy_(sine.outputs[0])
    cuda_core.launch(builder.end_building().complete())
    close(result, x.sin())


@gpu
@pytest.mark.parametrize("kind", ["if", "switch"])
def test_a_flag_on_the_device_picks_the_branch(kind):
    functions, x, result = (torch.sin, torch.cos), randn(), randn()
    flag = torch.zeros((), dtype=torch.bool if kind == "if" else torch.int64, device="cuda")
    whole = definition()
    if kind == "if":
        branches = cuda_core.add_if(whole, flag).branches[::-1]
    else:
        branches = cuda_core.add_switch(whole, flag, 2).branches
    for branch, part in zip(branches, map(exported, functions), strict=True):
        part.inputs[0].copy_(x)
        cuda_core.add_copy(branch, result, part.outputs[0], after=[part.add_to(branch)])
    graph = whole.instantiate()
    for value in (1, 0):
        flag.fill_(value)
        cuda_core.launch(graph)
        close(result, functions[value](x))


@gpu
@pytest.mark.parametrize(("start", "end"), [(1.0, 128.0), (500.0, 500.0)])
def test_a_loop_runs_until_the_device_says_stop(start, end):
    double = exported(lambda x: (2 * x, 2 * x.max() < 100))
    state, flag = double.inputs[0], double.outputs[1]

    def fill(body):
        cuda_core.add_copy(body, state, double.outputs[0], after=[double.add_to(body)])

    whole = definition()
    cuda_core.add_while(whole, flag, fill)
    state.fill_(start), flag.fill_(start < 100)
    cuda_core.launch(whole.instantiate())
    assert state.unique().tolist() == [end]


@gpu
def test_memory_lives_as_long_as_any_graph_and_use_after_reset_raises():
    graphed, twin = pair(Block().eval(), (randn(),), keep_graph=True)
    part, whole = cuda_core.export(graphed), definition()
    x, result = randn(), randn()
    part.inputs[0].copy_(x)
    cuda_core.add_copy(whole, result, part.outputs[0], after=[part.add_to(whole)])
    graph, record = whole.instantiate(), weakref.ref(graphed.forward.replays[0].record)
    graphed.reset()
    with pytest.raises(GraphError, match="was reset"):
        part.add_to(whole)
    del part, whole, graphed
    gc.collect(), torch.cuda.synchronize(), torch.cuda.empty_cache()
    assert record() is not None
    cuda_core.launch(graph)
    close(result, twin(x))


@gpu
def test_bad_flags_and_copies_are_refused():
    with pytest.raises(ValueError, match="one element on the GPU"):
        cuda_core.add_if(definition(), torch.tensor(True))
    with pytest.raises(ValueError, match="one layout"):
        cuda_core.add_copy(definition(), randn(8, 8), randn(8, 8).t())
