"""Loops in the manner of well-known scripts, from twelve fields, with `graph_step` and no edit."""

import collections
import copy
import itertools
import math
import random

import numpy as np
import pytest
import torch
from torch import distributions, nn, optim
from torch.nn import functional

from te_graph_runtime import graph_step
from tests import launches
from tests.steps import WHOLE, same, state_of
from tests.support import DEVICE, randn

pytestmark = pytest.mark.slow

STEPS = 28
LOOPS = {}


def loop(function):
    """It gets a decorator for its step, and yields after each call of that."""
    LOOPS[function.__name__] = function


def net(*sizes):
    layers = (each for a, b in itertools.pairwise(sizes) for each in (nn.Linear(a, b), nn.Tanh()))
    return nn.Sequential(*list(layers)[:-1]).to(DEVICE)


def adam(*modules):
    """A large eps keeps it from blowing rounding up."""
    return optim.Adam([p for each in modules for p in each.parameters()], 3e-3, eps=1e-3)


def descend(optimizer, loss):
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()


def tokens(*shape):
    return torch.from_numpy(np.random.randint(0, 16, shape)).to(DEVICE)


@loop
def character_gpt(graphed):
    block = nn.TransformerEncoderLayer(8, 2, 16, batch_first=True)
    model = nn.Sequential(nn.Embedding(16, 8), block, nn.Linear(8, 16)).to(DEVICE)
    optimizer, corpus = adam(model), np.random.randint(0, 16, 500)
    scaler = torch.amp.GradScaler(DEVICE, enabled=False)

    def get_batch():
        rows = torch.stack(
            [torch.from_numpy(corpus[i : i + 7]) for i in np.random.randint(0, 490, 2)]
        )
        return rows[:, :-1].to(DEVICE), rows[:, 1:].to(DEVICE)

    x, y = get_batch()

    @graphed
    def iteration(number):
        nonlocal x, y
        for group in optimizer.param_groups:
            group["lr"] = 1e-3 * (1.1 + math.cos(number / 9))
        for _ in range(2):
            loss = functional.cross_entropy(model(x).flatten(0, 1), y.flatten()) / 2
            x, y = get_batch()
            scaler.scale(loss).backward()
        scaler.unscale_(optimizer)
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        scaler.step(optimizer)
        optimizer.zero_grad(set_to_none=True)
        return loss.item() * 2 if number % 3 == 0 else None

    yield from ((iteration(number), model) for number in itertools.count())


@loop
def word_lstm(graphed):
    model = nn.ModuleList([nn.Embedding(16, 8), nn.GRU(8, 8), nn.Linear(8, 16)]).to(DEVICE)
    hidden, total = torch.zeros(1, 3, 8, device=DEVICE), 0.0

    @graphed
    def step(text):
        nonlocal hidden, total
        model.zero_grad()
        output, hidden = model[1](model[0](text[:-1]), hidden.detach())
        loss = functional.cross_entropy(model[2](output).flatten(0, 1), text[1:].flatten())
        loss.backward()
        nn.utils.clip_grad_norm_(model.parameters(), 0.25)
        for parameter in model.parameters():
            parameter.data.add_(parameter.grad, alpha=-0.5)
        total += loss.item()
        return math.exp(total / 100)

    while True:
        yield step(tokens(5, 3)), model


@loop
def image_classifier(graphed):
    layers = nn.Conv2d(3, 4, 3), nn.BatchNorm2d(4), nn.SiLU(), nn.Flatten(), nn.Linear(64, 16)
    model, seen = nn.Sequential(*layers).to(DEVICE), collections.Counter()
    optimizer = optim.SGD(model.parameters(), 0.02, 0.9)
    scheduler = optim.lr_scheduler.OneCycleLR(optimizer, 0.05, total_steps=100)

    @graphed
    def step(images, labels, paths):
        images, share = images.to(DEVICE), np.random.beta(0.4, 0.4)
        order = torch.from_numpy(np.random.permutation(4)).to(DEVICE)
        scores = model(share * images + (1 - share) * images[order])
        losses = [functional.cross_entropy(scores, each) for each in (labels, labels[order])]
        descend(optimizer, share * losses[0] + (1 - share) * losses[1])
        scheduler.step()
        seen["right"] += scores.argmax(1).eq(labels).sum().item()
        return seen["right"]

    for number in itertools.count():
        yield step(randn(4, 3, 6, 6).cpu(), tokens(4), [f"{number}.jpg"]), model


@loop
def gan(graphed):
    generator, critic = net(4, 16, 8), net(8, 16, 1)
    of_generator, of_critic, history = adam(generator), adam(critic), []

    @graphed
    def step(real):
        label = torch.full((4, 1), 1.0, device=DEVICE)
        critic.zero_grad()
        on_real = critic(real)
        functional.binary_cross_entropy_with_logits(on_real, label).backward()
        belief, fake = on_real.mean().item(), generator(randn(4, 4))
        functional.binary_cross_entropy_with_logits(
            critic(fake.detach()), label.fill_(0)
        ).backward()
        of_critic.step()
        loss = functional.binary_cross_entropy_with_logits(critic(fake), label.fill_(1))
        descend(of_generator, loss)
        history.append(loss.item())
        return belief, history[-1]

    while True:
        yield step(randn()), nn.ModuleList([generator, critic])


@loop
def diffusion(graphed):
    model = net(9, 16, 8)
    optimizer, average = adam(model), copy.deepcopy(model).requires_grad_(False)
    kept = torch.linspace(0.99, 0.1, 50, device=DEVICE)

    @graphed
    def step(clean, number):
        times, noise = torch.randint(50, (4, 1), device=DEVICE), torch.randn_like(clean)
        noisy = kept[times].sqrt() * clean + (1 - kept[times]).sqrt() * noise
        loss = functional.mse_loss(model(torch.cat([noisy, times / 50], 1)), noise)
        descend(optimizer, loss)
        decay = min(0.999, (1 + number) / (10 + number))
        for mean, parameter in zip(average.parameters(), model.parameters(), strict=True):
            mean.mul_(decay).add_(parameter.detach(), alpha=1 - decay)
        return {"loss": loss.detach().item(), "step": number}

    yield from ((step(randn(), n), nn.ModuleList([model, average])) for n in itertools.count())


@loop
def variational_autoencoder(graphed):
    encoder, decoder = net(8, 16, 8), net(4, 16, 8)
    optimizer, state = adam(encoder, decoder), {"step": 0}

    @graphed
    def step(x):
        state["step"] += 1
        mean, spread = encoder(x).chunk(2, 1)
        posterior = distributions.Normal(mean, functional.softplus(spread))
        prior = distributions.Normal(torch.zeros_like(mean), torch.ones_like(mean))
        divergence = distributions.kl_divergence(posterior, prior).mean()
        error = functional.mse_loss(decoder(posterior.rsample()), x)
        descend(optimizer, error + state["step"] / 100 * divergence)
        return error.item(), divergence.item()

    while True:
        yield step(randn()), nn.ModuleList([encoder, decoder])


@loop
def ppo(graphed):
    actor, critic, fractions = net(8, 16, 3), net(8, 16, 1), []
    optimizer, order = adam(actor, critic), np.arange(16)

    @graphed
    def update(rows):
        policy = distributions.Categorical(logits=actor(seen[rows]))
        ratio, value = (policy.log_prob(actions[rows]) - old[rows]).exp(), critic(seen[rows])
        with torch.no_grad():
            fractions.append(((ratio - 1).abs() > 0.2).float().mean().item())
        gain = (gains[rows] - gains[rows].mean()) / (gains[rows].std() + 1e-8)
        loss = torch.max(-gain * ratio, -gain * ratio.clamp(0.8, 1.2)).mean()
        loss = loss + (value.view(-1) - gains[rows]).square().mean() - policy.entropy().mean() / 100
        descend(optimizer, loss)
        return np.mean(fractions).item()

    while True:
        seen, actions, old, gains = randn(16, 8), tokens(16) % 3, randn(16) / 9 - 1.1, randn(16)
        np.random.shuffle(order)
        yield from (
            (update(order[at : at + 4]), nn.ModuleList([actor, critic])) for at in (0, 4, 8, 12)
        )


@loop
def soft_actor_critic(graphed):
    actor, critic = net(8, 16, 4), net(10, 16, 1)
    target, of_actor, of_critic = copy.deepcopy(critic), adam(actor), adam(critic)
    log_alpha = torch.zeros(1, device=DEVICE, requires_grad=True)
    of_alpha, alpha = optim.Adam([log_alpha], 1e-2, eps=1e-3), 1.0
    memory = np.random.randn(64, 19).astype("float32")

    def act(seen):
        mean, log_spread = actor(seen).chunk(2, 1)
        policy = distributions.Normal(mean, log_spread.tanh().exp())
        raw = policy.rsample()
        return raw.tanh(), policy.log_prob(raw).sum(1, keepdim=True)

    @graphed
    def update():
        nonlocal alpha
        rows = torch.tensor(memory[np.random.randint(0, 64, 4)], device=DEVICE)
        seen, action, reward, after = rows.split([8, 2, 1, 8], 1)
        with torch.no_grad():
            chosen, odds = act(after)
            goal = reward + 0.9 * (target(torch.cat([after, chosen], 1)) - alpha * odds)
        descend(of_critic, functional.mse_loss(critic(torch.cat([seen, action], 1)), goal))
        chosen, odds = act(seen)
        descend(of_actor, (alpha * odds - critic(torch.cat([seen, chosen], 1))).mean())
        descend(of_alpha, (-log_alpha.exp() * (odds.detach() - 2)).mean())
        alpha = log_alpha.exp().item()
        for slow, fast in zip(target.parameters(), critic.parameters(), strict=True):
            slow.data.copy_(0.01 * fast.data + 0.99 * slow.data)
        return alpha

    while True:
        yield update(), nn.ModuleList([actor, critic, target])


@loop
def contrastive_queue(graphed):
    model = net(8, 16, 4)
    optimizer = adam(model)
    model.register_buffer("queue", randn(4, 8))
    model.register_buffer("pointer", torch.zeros(1, dtype=torch.long, device=DEVICE))

    @graphed
    def step(x):
        query = functional.normalize(model(x), dim=1)
        with torch.no_grad():
            key = functional.normalize(model(x + 0.1 * torch.randn_like(x)), dim=1)
        scores = torch.cat([(query * key).sum(1, True), query @ model.queue.clone().detach()], 1)
        loss = functional.cross_entropy(scores / 0.2, torch.zeros(4, dtype=torch.long).to(DEVICE))
        descend(optimizer, loss)
        at = int(model.pointer)
        model.queue[:, at : at + 4] = key.T
        model.pointer[0] = (at + 4) % 8
        return loss.item()

    while True:
        yield step(randn()), model


@loop
def physics_informed(graphed):
    model, best = net(1, 16, 16, 1), [math.inf]
    optimizer = adam(model)
    scheduler = optim.lr_scheduler.ReduceLROnPlateau(optimizer, factor=0.9, patience=1)

    @graphed
    def step():
        times = torch.rand(8, 1, device=DEVICE).requires_grad_()
        height = model(times)
        (speed,) = torch.autograd.grad(height, times, torch.ones_like(height), create_graph=True)
        loss = (speed + height).square().mean() + (model(times * 0) - 1).square().mean()
        descend(optimizer, loss)
        scheduler.step(loss.item())
        best[0] = min(best[0], loss.item())
        return best[0]

    while True:
        yield step(), model


@loop
def graph_network(graphed):
    model = nn.ModuleList([net(8, 8), net(8, 16)])
    optimizer, features, labels = adam(model), randn(12, 8), tokens(12)
    edges, trained = tokens(2, 30) % 12, torch.arange(6, device=DEVICE)

    def convolve(layer, x):
        return torch.zeros_like(y := layer(x)).index_add_(0, edges[1], y[edges[0]]) / 3

    @graphed
    def epoch(number):
        model.train()
        scores = convolve(model[1], functional.dropout(convolve(model[0], features).tanh(), 0.2))
        descend(optimizer, functional.cross_entropy(scores[trained], labels[trained]))
        model.eval()
        with torch.no_grad():
            scores = convolve(model[1], convolve(model[0], features).tanh())
        return f"{number:03d}", scores.cpu().numpy().mean(0)

    yield from ((epoch(number), model) for number in itertools.count())


@loop
def translation_with_teacher_forcing(graphed):
    model = nn.ModuleList([nn.Embedding(16, 8), nn.RNNCell(8, 8), nn.Linear(8, 16)]).to(DEVICE)
    optimizer = adam(model)

    @graphed
    def step(target):
        forces, loss = random.random() < 0.5, 0
        word, hidden = torch.tensor([0, 0], device=DEVICE), torch.zeros(2, 8, device=DEVICE)
        for wanted in target:
            hidden = model[1](model[0](word), hidden)
            scores = model[2](hidden)
            loss += functional.cross_entropy(scores, wanted)
            word = wanted if forces else scores.topk(1).indices.squeeze(1).detach()
        descend(optimizer, loss)
        return loss.item() / len(target)

    while True:
        yield step(tokens(3, 2)), model


def run(make, graphed):
    random.seed(0), np.random.seed(0), torch.manual_seed(0)
    results, models = zip(*itertools.islice(make(graphed), STEPS), strict=True)
    return results, state_of(models[-1])


@pytest.mark.parametrize("name", LOOPS)
def test_it_equals_eager_and_replays_whole(name):
    handles = []
    with torch.backends.cudnn.flags(enabled=True, deterministic=True, allow_tf32=False):
        expected = run(LOOPS[name], lambda step: step)
        with launches.counted() as counts:
            actual = run(LOOPS[name], lambda step: handles.append(graph_step(step)) or handles[0])
    same(actual, expected, 1e-3)
    print(step := handles[0])
    assert step.tier == WHOLE and counts["forward"] >= step.stats.replays >= STEPS // 2
