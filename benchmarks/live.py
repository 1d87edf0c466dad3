"""Time steps whose Python must run, beside hand-made graphs and eager, and check the targets."""

import argparse
import contextlib
import io
import math
import random
import statistics

import numpy as np
import torch
from torch import distributions, nn
from torch.nn.attention import SDPBackend, sdpa_kernel

import contenders
import models
import timing
from reporting import table, verdict
from te_graph_runtime import graph_step

#: The limits on time / time(by hand): for the chatty step, and for that with every forward live.
TARGETS = {
    "small": (1.05, 1.4),
    "bert": (1.05, 1.4),
    "lora": (1.05, None),
    "vit": (1.05, None),
    "ppo": (1.4, None),
}
MEMORY_LIMIT, UPDATE_LIMIT, WANDERING_LIMIT, LOSS_LIMIT = 1.25, 1 / 4, 1.1, 0.02
#: After this many calls, the modules are skipped and the trials of branches are over.
SETTLED, COMPARED = 88, 16


def optimizer_for(task, **settings):
    trainable = [parameter for parameter in task.model.parameters() if parameter.requires_grad]
    return trainable, torch.optim.AdamW(trainable, lr=1e-5, fused=True, **settings)


def chatty(task):
    """Return a step that tests its loss before the backward, counts, keeps and prints."""
    (trainable, optimizer), counts, losses = optimizer_for(task), {"steps": 0, "tokens": 0}, []

    def step(*batch):
        optimizer.zero_grad()
        loss = task.loss(task.model, *batch)
        if not math.isfinite(loss.item()):
            raise FloatingPointError
        loss.backward()
        norm = nn.utils.clip_grad_norm_(trainable, 1.0)
        optimizer.step()
        counts["steps"] += 1
        counts["tokens"] += batch[0].numel()
        losses.append(loss.detach())
        if counts["steps"] % 50 == 0:
            print(f"step {counts['steps']}: norm {norm.item():.3f}")
        return losses[-1]

    return step


def logging(task):
    """Return a step that has a scheduler, and reads its loss only at the end."""
    trainable, optimizer = optimizer_for(task)
    scheduler = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, 100_000)

    def step(*batch):
        optimizer.zero_grad()
        (loss := task.loss(task.model, *batch)).backward()
        nn.utils.clip_grad_norm_(trainable, 1.0)
        optimizer.step()
        scheduler.step()
        return loss.item()

    return step


def by_hand(task):
    """The chatty step as two graphs, with the read between them."""
    (trainable, optimizer), kept = optimizer_for(task, capturable=True), {}
    static = [tensor.clone() for tensor in task.batch]

    def forward():
        optimizer.zero_grad()
        kept["loss"] = task.loss(task.model, *static)

    def rest():
        kept["loss"].backward()
        nn.utils.clip_grad_norm_(trainable, 1.0)
        optimizer.step()

    first, second = contenders.as_graphs(forward, rest)

    def step(*batch):
        torch._foreach_copy_(static, batch)
        first()
        if not math.isfinite(kept["loss"].item()):
            raise FloatingPointError
        second()
        return kept["loss"].detach().clone()

    return step


def with_every_forward_live(task):
    """A hook that counts and looks at its count keeps each module around it from being skipped."""
    calls = [0]

    def count(*_):
        calls[0] = calls[0] + 1

    for module in task.model.modules():
        if isinstance(module, nn.Linear):
            module.register_forward_pre_hook(count)
    return task


def ppo_update(task):
    """Return the update of a minibatch, as single-file implementations of PPO write it."""
    model, (trainable, optimizer), fractions = task.model, optimizer_for(task), []
    seen, actions, old, gains, returns = (
        each.repeat(8, *[1] * (each.dim() - 1)) for each in task.batch
    )
    rng, actions = np.random.default_rng(0), actions.squeeze(1)

    def update(rows):
        policy = distributions.Categorical(logits=model.actor(seen[rows]))
        odds, entropy, values = (
            policy.log_prob(actions[rows]),
            policy.entropy(),
            model.critic(seen[rows]),
        )
        ratio = (odds - old[rows]).exp()
        with torch.no_grad():
            fractions.append(((ratio - 1.0).abs() > 0.2).float().mean().item())
        gain = gains[rows]
        gain = (gain - gain.mean()) / (gain.std() + 1e-8)
        loss = torch.max(-gain * ratio, -gain * torch.clamp(ratio, 0.8, 1.2)).mean()
        loss = loss - 0.01 * entropy.mean() + 0.25 * ((values.view(-1) - returns[rows]) ** 2).mean()
        optimizer.zero_grad()
        loss.backward()
        nn.utils.clip_grad_norm_(trainable, 0.5)
        optimizer.step()
        return loss.detach()

    return update, lambda: (rng.integers(len(seen), size=256),)


def wandering(task):
    """Return a step that has other sizes, and other blocks in another order, each time."""
    (_, optimizer), rng = optimizer_for(task), random.Random(0)

    def step(x):
        optimizer.zero_grad()
        x = x[:, : rng.randrange(1, x.shape[1])].repeat(rng.randrange(1, 40), 1, 1)
        for block in rng.sample(list(task.model), 8):
            x = block(x)
        (loss := x.float().square().mean()).backward()
        optimizer.step()
        return loss.detach()

    return step


def prepared(title, make, wrap):
    """Return a function that makes one step, its first losses, its MiB, and what it calls."""
    before, task = timing.reserved_mib(), models.task(title)
    step = make(task)
    step, arguments = step if isinstance(step, tuple) else (step, lambda: task.batch)
    step = wrap(step)
    torch.manual_seed(1)
    losses = [float(step(*arguments())) for _ in range(COMPARED if wrap is same else SETTLED)]
    timing.reserved_mib()
    timing.seconds(call := lambda: step(*arguments()), 2)
    return call, losses[:COMPARED], timing.peak_mib() - before, step


def same(step):
    return step


def measure(title, makers, rounds):
    """`makers` has, by name, how to make the step and how to wrap it. The first is eager."""
    with contextlib.redirect_stdout(io.StringIO()):
        built = {name: prepared(title, *each) for name, each in makers.items()}
        times = timing.rounds({name: each[0] for name, each in built.items()}, rounds)
    for name, (_, losses, _, step) in built.items():
        if hasattr(step, "stats"):
            errors = (abs(a - b) / abs(b) for a, b in zip(losses, built["eager"][1], strict=True))
            verdict(f"{title}, {name}: error of the loss", max(errors), LOSS_LIMIT)
            print(step, flush=True)
            step.reset()
    row = {n: {"ms": statistics.median(times[n]) * 1e3, "mib": built[n][2]} for n in built}
    return times, row


def of_a_workload(title, rounds):
    makers = {"eager": (chatty, same), "by hand": (by_hand, same), "chatty": (chatty, graph_step)}
    makers["logging"] = logging, graph_step
    if TARGETS[title][1]:
        makers["all live"] = lambda task: chatty(with_every_forward_live(task)), graph_step
    times, row = measure(title, makers, rounds)
    for name, limit in zip(("chatty", "all live"), TARGETS[title], strict=True):
        if limit:
            verdict(
                f"{title}: {name} / by hand", timing.ratio(times[name], times["by hand"]), limit
            )
    verdict(f"{title}: MiB / by hand", row["chatty"]["mib"] / row["by hand"]["mib"], MEMORY_LIMIT)
    return row


def of_the_update(rounds):
    times, row = measure(
        "ppo", {"eager": (ppo_update, same), "chatty": (ppo_update, graph_step)}, rounds
    )
    verdict("PPO's update / eager", timing.ratio(times["chatty"], times["eager"]), UPDATE_LIMIT)
    return row


@sdpa_kernel(SDPBackend.FLASH_ATTENTION)  # Whoever went first would pay for cuDNN's plans.
def of_wandering(steps=400):
    """Whole runs from their first call, in turns of 20 steps."""
    tasks = [models.task("small") for _ in range(2)]
    pair = wandering(tasks[0]), graph_step(wandering(tasks[1]), on_fallback="silent")
    totals = np.zeros(2)
    for _ in range(steps // 20):
        totals += [20 * timing.seconds(lambda s=step: s(*tasks[0].batch), 20) for step in pair]
    verdict("never the same path / eager", totals[1] / totals[0], WANDERING_LIMIT)
    weights = (next(task.model.parameters()).float() for task in tasks)
    verdict("never the same path: error of a weight", torch.dist(*weights).item(), LOSS_LIMIT)
    print(pair[1])


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    choices = [*TARGETS, "update", "wandering"]
    parser.add_argument("--workloads", nargs="+", choices=choices, default=choices)
    parser.add_argument("--rounds", type=int, default=timing.ROUNDS, help="more give less noise")
    options = parser.parse_args()
    if not torch.cuda.is_available():
        parser.exit(2, "This benchmark needs a CUDA device.\n")

    timing.forget_imports()
    with graph_step(models.training_step(task := models.task("ppo"))) as step:
        timing.seconds(lambda: step(*task.batch), 5)  # Nobody is to be charged for workspaces.
    by_hand(models.task("ppo"))
    results = {t: of_a_workload(t, options.rounds) for t in options.workloads if t in TARGETS}
    if "update" in options.workloads:
        results["PPO's update"] = of_the_update(options.rounds)
    if "wandering" in options.workloads:
        of_wandering()
    names = ["eager", "by hand", "chatty", "all live", "logging"]
    table(results, names, "ms", "4g")
    table(results, names, "mib", "0f")


if __name__ == "__main__":
    main()
