"""Train a small network twice, eagerly and with `graph_step`, and compare the two runs."""

import time

import torch
from torch import nn

from te_graph_runtime import graph_step

STEPS, TIMED_STEPS, BATCH, WIDTH = 200, 100, 64, 64


def make_step(device):
    """Return an ordinary training step for a new model, with the same weights every time."""
    torch.manual_seed(0)
    hidden = (each for _ in range(4) for each in (nn.Linear(WIDTH, WIDTH), nn.GELU()))
    model = nn.Sequential(*hidden, nn.Linear(WIDTH, 1)).to(device)
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.003)

    def train_step(x, target):
        optimizer.zero_grad()
        loss = nn.functional.mse_loss(model(x), target)
        loss.backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        return loss.detach()

    return train_step


def train(step, batches):
    """Return the losses, and the milliseconds that a step takes towards the end."""
    losses = [step(*batch) for batch in batches[:-TIMED_STEPS]]
    losses[-1].item()  # Wait for the GPU before the clock starts.
    start = time.perf_counter()
    losses += [step(*batch) for batch in batches[-TIMED_STEPS:]]
    return torch.stack(losses).cpu(), 1000 * (time.perf_counter() - start) / TIMED_STEPS


def main():
    has_gpu = torch.cuda.is_available()
    device = "cuda" if has_gpu else "cpu"
    torch.manual_seed(0)
    inputs = (torch.randn(BATCH, WIDTH, device=device) for _ in range(STEPS))
    batches = [(x, x[:, :4].sum(1, keepdim=True).sin()) for x in inputs]

    # This is the only line that graphs need. It is usually written as `@graph_step`.
    graphed_step = graph_step(make_step(device), on_fallback="error" if has_gpu else "silent")

    expected, eager_ms = train(make_step(device), batches)
    losses, graphed_ms = train(graphed_step, batches)
    for step in (*range(0, STEPS, 50), STEPS - 1):
        print(f"step {step:3}  graphed {losses[step]:.6f}  eager {expected[step]:.6f}")
    print(graphed_step)
    torch.testing.assert_close(losses, expected)
    assert losses[-10:].mean() < losses[:10].mean()
    assert bool(graphed_step.stats.replays) == has_gpu
    if has_gpu:
        print(f"Equal to eager, at {graphed_ms:.2f} ms a step against {eager_ms:.2f} ms.")
    else:
        print("There is no CUDA device, so every call ran eagerly.")


if __name__ == "__main__":
    main()
