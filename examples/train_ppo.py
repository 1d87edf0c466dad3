"""Teach an agent to balance a pole on a cart with PPO, with `graph_step` and without.

The cart is that of Barto, Sutton and Anderson (1983), simulated on the GPU.
"""

import time

import torch
from torch import nn

from te_graph_runtime import graph_step

CARTS, HORIZON, ITERATIONS, EPOCHS, MINIBATCHES, LONGEST = 256, 32, 60, 4, 4, 500


def advance(state, push):
    """Return each cart's state 20 ms later, and whether it has failed."""
    position, speed, angle, spin = state.unbind(-1)
    pull = (20 * push - 10 + 0.05 * spin**2 * angle.sin()) / 1.1
    turn = (9.8 * angle.sin() - angle.cos() * pull) / (2 / 3 - angle.cos() ** 2 / 22)
    state = state + 0.02 * torch.stack([speed, pull - turn * angle.cos() / 22, spin, turn], -1)
    return state, (position.abs() > 2.4) | (angle.abs() > 0.21)


def network():
    return nn.Sequential(
        nn.Linear(4, 64), nn.Tanh(), nn.Linear(64, 64), nn.Tanh(), nn.Linear(64, 1), nn.Flatten(-2)
    ).cuda()


def log_probability(logits, pushes):
    return -nn.functional.binary_cross_entropy_with_logits(logits, pushes, reduction="none")


class Agent:
    def __init__(self):
        self.actor, self.critic = network(), network()
        self.parameters = [*self.actor.parameters(), *self.critic.parameters()]
        self.optimizer = torch.optim.Adam(self.parameters, lr=3e-3)
        updates = ITERATIONS * EPOCHS * MINIBATCHES
        self.scheduler = torch.optim.lr_scheduler.LinearLR(self.optimizer, 1, 0.1, updates)

    @torch.no_grad()
    def explore(self, state):
        """Return the carts' next state, and what they have met on the way as one table."""
        steps, rows, advantage = [], [], 0
        for _ in range(HORIZON):
            logits = self.actor(state)
            push = torch.bernoulli(logits.sigmoid())
            after, has_failed = advance(state, push)
            steps.append((state, push, log_probability(logits, push), ~has_failed))
            state = torch.where(has_failed[:, None], torch.rand_like(state) / 10 - 0.05, after)
        later = self.critic(state)
        for before, push, likelihood, goes_on in reversed(steps):
            value = self.critic(before)
            advantage = 0.02 + 0.98 * goes_on * (later + 0.95 * advantage) - value
            rows.append(
                torch.column_stack([before, push, likelihood, advantage, advantage + value])
            )
            later = value
        return state, torch.cat(rows)

    def learn(self, rows):
        states, (pushes, likelihoods, advantages, returns) = rows[:, :4], rows[:, 4:].unbind(-1)
        advantages = (advantages - advantages.mean()) / (advantages.std() + 1e-8)
        ratio = (log_probability(self.actor(states), pushes) - likelihoods).exp()
        gain = torch.min(ratio * advantages, ratio.clamp(0.8, 1.2) * advantages).mean()
        self.optimizer.zero_grad()
        ((self.critic(states) - returns).square().mean() - gain).backward()
        nn.utils.clip_grad_norm_(self.parameters, 0.5)
        self.optimizer.step()
        self.scheduler.step()

    @torch.no_grad()
    def mean_lifetime(self):
        state = torch.rand(CARTS, 4).cuda() / 10 - 0.05
        is_up, total = True, 0
        for _ in range(LONGEST):
            state, has_failed = advance(state, self.actor(state) > 0)
            is_up &= ~has_failed
            total += is_up.float().mean()
        return float(total)


def train(wrap):
    torch.manual_seed(0)
    agent, state = Agent(), torch.zeros(CARTS, 4).cuda()
    explore, learn = wrap(agent.explore), wrap(agent.learn)
    before, start = agent.mean_lifetime(), time.perf_counter()
    for _ in range(ITERATIONS):
        state, rows = explore(state)
        for _ in range(EPOCHS):
            for minibatch in rows[torch.randperm(len(rows), device=rows.device)].chunk(MINIBATCHES):
                learn(minibatch)
    torch.cuda.synchronize()
    seconds, after = time.perf_counter() - start, agent.mean_lifetime()
    print(
        f"In {seconds:.1f} s, the pole's time upright rose from {before:.0f} to {after:.0f} steps."
    )
    assert after > 0.9 * LONGEST
    return explore, learn


def main():
    if not torch.cuda.is_available():
        print("There is no CUDA device, and this comparison needs one.")
        return
    print("Eager:")
    train(lambda function: function)
    print("Graphed:")
    steps = train(graph_step(on_fallback="error"))
    print(*steps, sep="\n")
    print(f"The agent has learned to balance in {sum(s.stats.replays for s in steps)} replays.")


if __name__ == "__main__":
    main()
