"""A step may test integers that follow from ``torch.arange`` alone, and still be one graph."""

from unittest.mock import ANY

import pytest
import torch
from torch import optim

from tests.steps import compared, mlp, state_of
from tests.support import DEVICE, WIDTH, randn


def is_unpacked(positions):
    steps = torch.diff(positions, prepend=positions[:, :1] - 1)
    return ((steps != 1).cumsum(-1)[:, -1] == 0).all()


def positions(x):
    return (torch.arange(len(x), device=DEVICE) + 3).expand(2, -1)


def written(how):
    def test(x):
        how(own := torch.arange(len(x), device=DEVICE), x[0, 0] > 0)
        return (own > 100).any()

    return test


def replaced(own, flag):
    own.data = own + 200 * flag


KNOWN = {
    "packing": lambda x: is_unpacked(positions(x)),
    "the shape": lambda x: (positions(x) > 7).any(),
    "a number": lambda x: int(positions(x).sum()) % 3,
}
UNKNOWN = {
    "the batch": lambda x: (positions(x) * (x[0, 0] > 0)).sum() > 0,
    "a draw": lambda x: (positions(x) + torch.randint(-6, 0, (), device=DEVICE) > 2).any(),
    "a write": written(lambda own, flag: own.add_(200 * flag)),
    "a write to a view": written(lambda own, flag: own[1:2].view(torch.int32).add_(200 * flag)),
    "a write to its data": written(lambda own, flag: own.data[0].copy_(200 * flag)),
    "a result": written(lambda own, flag: torch.mul(own + 200, flag, out=own)),
    "a list": written(lambda own, flag: torch._foreach_add_([own], [200 * flag + 0 * own])),
    "other data": written(replaced),
}


def program_with(test):
    def program(wrap):
        optimizer = optim.SGD((model := mlp()).parameters(), 0.1)

        @wrap
        def step(x):
            optimizer.zero_grad()
            (loss := (model(x) * (2 if test(x) else 1)).square().mean()).backward()
            optimizer.step()
            return loss.detach()

        return [step(randn(rows, WIDTH)) for rows in [4] * 14 + [6, 4] * 8], state_of(model)

    return program


@pytest.mark.parametrize("test", KNOWN.values(), ids=KNOWN)
def test_a_test_of_positions_leaves_the_step_one_graph(test):
    step = compared(program_with(test))
    assert "2 kind(s) of step" in repr(step) and "Live" not in repr(step)


@pytest.mark.parametrize("test", UNKNOWN.values(), ids=UNKNOWN)
def test_a_test_of_anything_else_is_made_in_each_call(test):
    assert "it waits for the GPU" in repr(compared(program_with(test), ANY))


def test_a_llama_with_no_mask_is_one_graph():
    transformers = pytest.importorskip("transformers")
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_attention_heads": 2}
    config = transformers.LlamaConfig(**sizes, vocab_size=20, num_hidden_layers=1, use_cache=False)

    def program(wrap):
        model = transformers.LlamaForCausalLM(config).to(DEVICE)
        optimizer = optim.SGD(model.parameters(), 0.1)

        @wrap
        def step(tokens):
            optimizer.zero_grad()
            (loss := model(tokens, labels=tokens).loss).backward()
            optimizer.step()
            return loss.detach()

        return [step(torch.randint(20, (2, 6), device=DEVICE)) for _ in range(12)], state_of(model)

    assert "Live" not in repr(compared(program))


@pytest.mark.gpu
def test_positions_that_a_triton_kernel_may_write_are_read_in_each_call():
    from tests import kernels

    def test(x):
        kernels.accumulate(own := torch.arange(4, device=DEVICE), (x[0, :4] > 1).long())
        return own.sum() > 6

    assert "it waits for the GPU" in repr(compared(program_with(test), ANY))
