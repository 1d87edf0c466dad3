"""With deterministic kernels, a run has eager's bits."""

import logging

import pytest
import torch
from torch import nn, optim
from torch.nn import functional

from te_graph_runtime import graph_model, graph_step
from tests.steps import same, state_of
from tests.support import DEVICE, randn

pytestmark = pytest.mark.gpu
NOISE, SIZES = 100, (512, 256, 128, 64)


def networks():
    """Return a DCGAN for images of 64 by 64."""
    up = [nn.ConvTranspose2d(NOISE, SIZES[0], 4, bias=False)]
    down = [nn.Conv2d(SIZES[0], 1, 4, bias=False), nn.Sigmoid()]
    for wide, narrow in zip(SIZES, (*SIZES[1:], 3), strict=True):
        double = nn.ConvTranspose2d(wide, narrow, 4, 2, 1, bias=False)
        up += nn.BatchNorm2d(wide), nn.ReLU(True), double
        halve = nn.Conv2d(narrow, wide, 4, 2, 1, bias=False)
        down[:0] = halve, nn.BatchNorm2d(wide), nn.LeakyReLU(0.2, True)
    return nn.Sequential(*up, nn.Tanh()).to(DEVICE), nn.Sequential(*down).to(DEVICE)


def train(wrap_model, wrap_step, batch, steps=14):
    torch.manual_seed(0)
    models = generator, critic = networks()
    for_generator, for_critic = (optim.Adam(m.parameters(), 2e-4, (0.5, 0.999)) for m in models)
    handles = list(map(wrap_model, models))

    def backward(images, label):
        scores = critic(images).view(-1)
        loss = functional.binary_cross_entropy(scores, torch.full_like(scores, label))
        loss.backward()
        return loss.detach()

    @wrap_step
    def step(real):
        critic.zero_grad()
        fake = generator(randn(batch, NOISE, 1, 1))
        losses = [backward(real, 1.0), backward(fake.detach(), 0.0)]
        for_critic.step()
        generator.zero_grad()
        losses.append(backward(fake, 1.0))
        for_generator.step()
        return losses

    results = [step(randn(batch, 3, 64, 64)) for _ in range(steps)], list(map(state_of, models))
    return results, [each for each in (*handles, step) if hasattr(each, "stats")]


def as_it_is(subject):
    return subject


@pytest.mark.parametrize("is_tuned", [False, True])
@pytest.mark.parametrize("entries", [(graph_model, as_it_is), (as_it_is, graph_step)])
def test_a_dcgan(entries, is_tuned):
    batch = 48 if is_tuned else 64  # cuDNN keeps what it has picked for a shape, in either mode.
    # cuDNN times its algorithms once for each thread, and may pick others each time. Eager has the
    # picks of a capture only if its backward is on the same thread.
    with (
        torch.backends.cudnn.flags(enabled=True, benchmark=is_tuned, deterministic=True),
        torch.autograd.set_multithreading_enabled(not is_tuned),
    ):
        expected, (actual, handles) = train(as_it_is, as_it_is, batch)[0], train(*entries, batch)
    same(actual, expected, 0)
    assert all(handle.stats.replays > 5 for handle in handles)


def test_cudnn_times_a_further_shape_before_its_capture(caplog):
    def run(wrap):
        torch.manual_seed(0)
        model = nn.Conv2d(5, 7, 3, device=DEVICE)  # No other test has had it time these sizes.

        @wrap
        def step(x):
            model.zero_grad()
            model(x).square().mean().backward()
            return model.weight.grad.clone()

        return [step(randn(rows, 5, 11, 11)) for rows in [3] * 8 + [6] * 12], step

    caplog.set_level(logging.DEBUG, "te_graph_runtime")
    with torch.backends.cudnn.flags(enabled=True, benchmark=True, allow_tf32=False):
        (actual, step), (expected, _) = run(graph_step), run(as_it_is)
    same(actual, expected)
    assert caplog.text.count("Captured step") == 2 and "failed" not in caplog.text
    assert step.stats.replays > 8
