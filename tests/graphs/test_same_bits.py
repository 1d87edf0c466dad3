"""With deterministic kernels, a run has eager's bits."""

import pytest
import torch
from torch import nn, optim
from torch.nn import functional

from te_graph_runtime import graph_model, graph_step
from tests.steps import same, state_of
from tests.support import DEVICE, randn

pytestmark = pytest.mark.gpu
BATCH, NOISE, SIZES = 64, 100, (512, 256, 128, 64)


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


def train(wrap_model, wrap_step, steps=14):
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
        fake = generator(randn(BATCH, NOISE, 1, 1))
        losses = [backward(real, 1.0), backward(fake.detach(), 0.0)]
        for_critic.step()
        generator.zero_grad()
        losses.append(backward(fake, 1.0))
        for_generator.step()
        return losses

    results = [step(randn(BATCH, 3, 64, 64)) for _ in range(steps)], list(map(state_of, models))
    return results, [each for each in (*handles, step) if hasattr(each, "stats")]


def as_it_is(subject):
    return subject


@pytest.mark.parametrize("is_tuned", [False, True])
@pytest.mark.parametrize("entries", [(graph_model, as_it_is), (as_it_is, graph_step)])
def test_a_dcgan(entries, is_tuned):
    with torch.backends.cudnn.flags(enabled=True, benchmark=is_tuned, deterministic=True):
        expected, (actual, handles) = train(as_it_is, as_it_is)[0], train(*entries)
    same(actual, expected, 0)
    assert all(handle.stats.replays > 5 for handle in handles)
