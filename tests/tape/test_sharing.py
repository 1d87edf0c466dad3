"""Tensors of a live step that share memory or a history with others."""

import collections
import sys
import threading
import time

import pytest
import torch
from torch import nn

from te_graph_runtime import graph_model, make_graphed_callables
from tests.steps import UNITS, compared, mlp, same, state_of
from tests.support import DEVICE, WIDTH, randn
from tests.tape.stepping import caught, checked, having

A_BANK = having(bank=lambda: randn(64, WIDTH))


def queued(s, x):
    y, at = s.model(x), 4 * s.i % 64
    s.bank[at : at + 4].copy_(y.detach())
    return s.descend((y @ s.bank.clone().T).square().mean())


def decayed(s, x):
    s.bank.mul_(0.5).add_(x.mean())
    return s.descend(s.loss(x + s.bank[s.i]))


def summed(s, x):
    s.bank[s.i].add_(x[0])
    s.log.append((loss := s.loss(x + s.bank.sum(0))).item())
    return s.descend(loss)


@pytest.mark.parametrize("body", [queued, decayed, summed])
def test_a_moving_slice_of_a_tensor_that_the_step_writes(body):
    checked(body, steps=60, setup=A_BANK)


class Banked(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("bank", torch.ones(16, WIDTH))
        self.layer = nn.Linear(WIDTH, WIDTH)

    def forward(self, x):
        self.bank.mul_(0.5)
        return self.layer(x.sin())


@pytest.mark.parametrize("entry", ["model", "samples"])
def test_a_module_is_given_a_view_of_a_buffer_that_it_writes(entry):
    def results(is_graphed):
        torch.manual_seed(0)
        model, x = Banked().to(DEVICE), randn()
        if is_graphed and entry == "model":
            stats = graph_model(model, on_fallback="silent")
        elif is_graphed:
            stats = make_graphed_callables(model, (x,), on_fallback="silent")
        with torch.no_grad():
            found = [model(x if i < 6 else model.bank[i : i + 4]) for i in range(12)]
        assert not is_graphed or stats.stats.replays >= 3
        return found

    same(results(True), results(False))


@pytest.mark.parametrize("alias", [torch.detach, torch.flatten, torch.Tensor.data.__get__])
def test_an_alias_of_a_gradient_follows_a_later_backward(alias):
    def body(s, x):
        s.optimizer.zero_grad()
        s.loss(x).backward()
        grad = alias(s.model[0].weight.grad)
        s.loss(x * 2).backward()
        norm = grad.norm()
        s.optimizer.step()
        return norm

    checked(body, steps=40)


@pytest.mark.parametrize("use", ["retain", "hook", "grad", "inputs"])
@pytest.mark.parametrize("first", [0, 14])
def test_a_view_is_asked_for_its_gradient_after_its_use(use, first):
    def body(s, x):
        hidden = s.model[:2](x).view(2, 2, -1)
        loss = s.model[2:](hidden).square().mean()
        loss.detach().cpu().numpy()
        if s.i >= first and use == "retain":
            hidden.retain_grad()
        elif s.i >= first and use == "hook":
            hidden.register_hook(lambda grad: grad * 3)
        elif s.i >= first and use == "grad":
            s.log.append(torch.autograd.grad(loss, hidden, retain_graph=True))
        elif s.i >= first:
            loss.backward(inputs=[hidden], retain_graph=True)
        return s.descend(loss), hidden.grad if hidden.retains_grad else None

    checked(body, steps=20, least=4)


def through_a_used_trunk(s, x):
    y = s.model(x)
    first, second = y.sum(), y.square().mean()
    first.backward()
    if s.i >= 12:
        caught(s, second.backward)


def through_what_was_overwritten(s, x):
    y = s.model(x).sigmoid()
    caught(s, (y.mul_(2) if s.i >= 12 else y).sum().backward)


def a_write_to_a_chunk(s, x):
    y = s.model(x)
    caught(s, lambda: (y.chunk(2)[0] if s.i >= 12 else y[:2]).mul_(2))
    y.sum().backward()


@pytest.mark.parametrize(
    "body", [through_a_used_trunk, through_what_was_overwritten, a_write_to_a_chunk]
)
def test_autograds_errors_come_from_the_programs_own_line(body):
    checked(body, steps=18, least=3)


def a_factor_that_thaws(s, x, is_late):
    y = (h := s.model(x) + 1) * s.factor.requires_grad_(is_late)
    return y + h.add_(1)


def a_slope_that_turns(s, x, is_late):
    return (nn.functional.leaky_relu_(s.model(x) + 1, -0.1 if is_late else 0.1) + 1).mul_(2)


def a_write_to_another_result(s, x, is_late):
    h = s.model(x)
    saved, plain = h[:2].exp(), h[:3] + 1
    (saved if is_late else plain).mul_(2)
    return saved.sum() + plain.sum()


@pytest.mark.parametrize(
    "make", [a_factor_that_thaws, a_slope_that_turns, a_write_to_another_result]
)
def test_so_they_do_for_a_backward_like_one_that_was_allowed(make):
    def body(s, x):
        caught(s, make(s, x, s.i >= 12).sum().backward)

    checked(body, UNITS, 26, 3, having(factor=lambda: nn.Parameter(randn(WIDTH))))


@pytest.mark.parametrize("of_a_weight", [False, True])
def test_a_write_to_a_slice_without_gradients(of_a_weight):
    def body(s, x):
        y = s.model(x) + 1
        with torch.no_grad():
            (s.model[0].bias if of_a_weight else y)[0].clamp_(-0.1, 0.1)
        return s.descend(y.square().mean())

    checked(body, UNITS, least=8)


@pytest.mark.skipif(sys.version_info < (3, 12), reason="Only sys.monitoring sees other threads.")
def test_a_thread_that_polls_a_deque_waits_for_the_value():
    def body(s, x):
        jobs = collections.deque()

        def work():
            while not jobs:
                time.sleep(1e-4)
            s.log.append(jobs.popleft() * 2)

        (thread := threading.Thread(target=work)).start()
        jobs.append((loss := s.loss(x)).detach())
        end = time.monotonic() + 0.01
        while time.monotonic() < end:
            pass
        s.descend(loss)
        thread.join()

    checked(body, steps=14, least=3)


def test_an_update_by_itself_sees_the_gradients_of_a_group_that_is_added_later():
    def program(wrap):
        model, kept = mlp(), []
        optimizer = torch.optim.SGD(model[0].parameters(), 0.1)
        update = wrap(lambda: optimizer.step())
        for step in range(20):
            if step == 8:
                optimizer.add_param_group({"params": model[2].parameters()})
            kept.append([each.grad for each in model.parameters()])  # So new ones lie elsewhere.
            model.zero_grad()
            model(randn()).square().mean().backward()
            update()
        return state_of(model, optimizer)

    compared(program)
