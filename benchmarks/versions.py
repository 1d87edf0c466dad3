"""Time `graph_step` and `graph_model` beside those of another checkout, on whole steps."""

import argparse
import statistics
from pathlib import Path

import torch

import contenders
import models
import te_graph_runtime
import timing
from reporting import verdict

#: An unfused optimizer has the host compute its numbers for each step.
WORKLOADS = ["small", "bert", "lora", "vit", "ppo", "large", "resnet", "fp8"]
WORKLOADS += ["bert, unfused", "ppo, unfused"]
LIMIT, LOSS_LIMIT = 1.05, 0.02
#: After this many calls, the trial of branches and the early audits are over.
SETTLED = 72


def build(package, entry, title):
    """Return a function that makes one step, its handle, and its loss once it has settled."""
    use_own_fp8_state = contenders.own_fp8_state() if title == "fp8" else lambda: None
    task = models.task(title.removesuffix(", unfused"))
    step = handle = models.training_step(task, fused="unfused" not in title or None)
    if entry == "graph_step":
        step = handle = package.graph_step(step)
    elif entry == "graph_model":
        handle = package.graph_model(task.model)

    def call():
        use_own_fp8_state()
        return step(*task.batch)

    return call, handle, [call() for _ in range(SETTLED)][-1].item()


def measure(title, packages, rounds):
    eager_loss = build(None, "eager", title)[2]
    for entry in ["graph_step"] + ["graph_model"] * ("unfused" not in title):
        built = {name: build(package, entry, title) for name, package in packages.items()}
        times = timing.rounds({name: each[0] for name, each in built.items()}, rounds)
        print(", ".join(f"{name} {statistics.median(t) * 1e3:.3f} ms" for name, t in times.items()))
        verdict(f"{title}: {entry}, new / old", timing.ratio(times["new"], times["old"]), LIMIT)
        error = abs(built["new"][2] / eager_loss - 1)
        verdict(f"{title}: {entry}, loss's distance from eager's", error, LOSS_LIMIT)
        print(f"The old one's distance is {abs(built['old'][2] / eager_loss - 1):.3f}.")
        print(built["new"][1].stats, flush=True)
        for _, handle, _ in built.values():
            handle.reset()


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("baseline", type=Path, help="the other checkout")
    parser.add_argument("--workloads", nargs="+", choices=WORKLOADS, default=WORKLOADS)
    parser.add_argument("--rounds", type=int, default=timing.ROUNDS, help="more give less noise")
    options = parser.parse_args()
    if not torch.cuda.is_available():
        parser.exit(2, "This benchmark needs a CUDA device.\n")

    timing.forget_imports()
    packages = {"new": te_graph_runtime, "old": contenders.runtime_of(options.baseline)}
    for title in (each for each in options.workloads if each != "fp8" or contenders.HAS_TE):
        measure(title, packages, options.rounds)


if __name__ == "__main__":
    main()
