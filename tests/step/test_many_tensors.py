"""A step with many tensors checks them in bulk, and must miss none of their changes."""

import ctypes
import gc

import pytest
import torch
from torch import nn, optim

from te_graph_runtime._compat import tensor_watches
from te_graph_runtime._steps import grad_buffers
from tests.steps import compared, losses, plain_step, state_of
from tests.support import DEVICE, WIDTH, randn


def last(model):
    return model[-1].weight


def state(model, optimizer):
    return optimizer.state[last(model)]["exp_avg"]


CHANGES = {
    "a parameter's data": lambda m, o: setattr(last(m), "data", last(m).data * 2),
    "a parameter's strides": lambda m, o: setattr(last(m), "data", last(m).data.t()),
    "a swap": lambda m, o: torch._C._swap_tensor_impl(last(m), nn.Parameter(last(m).data * 2)),
    "a list's order": lambda m, o: o.param_groups[0]["params"].reverse(),
    "a list's end": lambda m, o: o.state.pop(o.param_groups[0]["params"].pop()),
    "a frozen parameter": lambda m, o: last(m).requires_grad_(False),
    "a state's data": lambda m, o: setattr(state(m, o), "data", torch.ones_like(last(m))),
    "a state's storage": lambda m, o: state(m, o).set_(torch.ones_like(last(m))),
    "a gradient that is kept": lambda m, o: last(m).grad,
    "a view of a gradient": lambda m, o: last(m).grad[1:],
    "an alias of a gradient": lambda m, o: last(m).grad.detach(),
    "a gradient's storage": lambda m, o: last(m).grad.untyped_storage(),
    "a lazy clone": lambda m, o: torch._lazy_clone(last(m).detach()),
    "a gradient that moves": lambda m, o: (last(m).grad, setattr(last(m), "grad", None))[0],
    "a gradient that is set": lambda m, o: setattr(last(m), "grad", torch.ones_like(last(m))),
    "gradients that are cleared": lambda m, o: o.zero_grad(),
}


def training(wrap):
    model = nn.Sequential(*(nn.Linear(WIDTH, WIDTH) for _ in range(tensor_watches.MANY // 2)))
    optimizer = optim.Adam(model.to(DEVICE).parameters(), 0.01, foreach=False)
    return model, optimizer, wrap(plain_step(model, optimizer))


def test_this_torch_can_be_watched():
    assert tensor_watches.are_worth_it(tensor_watches.MANY)


def test_what_earlier_objects_have_left_in_memory_misleads_no_experiment():
    expected, libc = tensor_watches._find_positions(), ctypes.CDLL(None)
    libc.malloc.restype = ctypes.POINTER(ctypes.c_size_t)
    for _ in range(8):
        earlier = [torch.zeros(3, 3, device="cpu") for _ in range(4)]
        traces = [torch._C._dispatch_keys(earlier[0]).raw_repr(), *(t._cdata for t in earlier)]
        del earlier
        for trace in traces:
            blocks = [(libc.malloc(8 * size), size) for size in range(16, 32) for _ in range(16)]
            for block, size in blocks:
                for at in range(size):
                    block[at] = trace
                libc.free(block)
            assert tensor_watches._find_positions() == expected


def test_the_experiments_save_nothing_into_a_checkpoint():
    saved = []
    tensor_watches._positions.cache_clear()
    with torch.autograd.graph.saved_tensors_hooks(saved.append, id):
        assert tensor_watches.are_worth_it(tensor_watches.MANY) and not saved


def test_no_tensor_spans_all_memory():
    holds = tensor_watches.of_layouts([randn()])
    tensors = [each for each in gc.get_objects() if type(each) is torch.Tensor]
    assert holds() and all(each.numel() < 1 << 40 for each in tensors if not each.is_nested)


@pytest.mark.parametrize("change", CHANGES)
def test_a_change_between_two_replays(change):
    def program(wrap):
        model, optimizer, step = training(wrap)
        history = losses(step, 5)
        kept = CHANGES[change](model, optimizer)
        history += losses(step, 6)
        if isinstance(kept, torch.UntypedStorage):
            kept = torch.empty(0, device=DEVICE).set_(kept)
        is_checked = torch.is_tensor(kept) and ("gradient" in change or "clone" in change)
        kept = kept.clone() if is_checked else None
        return history, kept, state_of(model, optimizer)

    compared(program, audit=False)


@pytest.mark.parametrize("clears", [False, True])
def test_a_steady_step_asks_no_gradient_for_its_references(clears, monkeypatch):
    asked, real = [], grad_buffers.GradBuffers._references

    def program(wrap):
        model, optimizer, step = training(wrap)
        for at in range(12):
            if at == 8 and hasattr(step, "stats"):
                spy = lambda buffers: asked.append(at) or real(buffers)  # noqa: B023, E731
                monkeypatch.setattr(grad_buffers.GradBuffers, "_references", spy)
            if clears:
                optimizer.zero_grad()
            step(randn())
        return state_of(model, optimizer)

    assert compared(program, audit=False).stats.replays >= 8 and not asked
