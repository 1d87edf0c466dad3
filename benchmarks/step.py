"""Time whole training steps under `graph_step` beside its peers, and check the targets."""

import argparse
import json
import statistics
from pathlib import Path

import torch
from torch import nn

import contenders
import models
import timing
import workloads
from reporting import plot, table, verdict
from te_graph_runtime import graph_step

#: The limits on time(serial) / time(by hand), and on time(4 branches) / time(by hand).
TARGETS = {
    "small": (1.05, 1 / 1.25),
    "bert": (1.05, 1 / 1.25),
    "lora": (1.05, 1 / 1.25),
    "vit": (1.05, 1 / 1.25),
    "ppo": (1.25, 1 / 1.3),
    "large": (1.05, None),
    "resnet": (None, None),
    "fp8": (None, None),
    "bert, compiled": (1.05, None),
}
AUTO_LIMIT, MEMORY_LIMIT, BRANCHES_MIB, READY_STEPS = 1.02, 1.15, 400, 15
BRANCHES = {"serial": 1, "4 branches": 4, "auto": "auto"}
#: torch.compile frees every cuBLAS workspace, so it goes before those who have one.
NAMES = ["reduce-overhead", "eager", "te", "by hand", *BRANCHES]
STYLES = {
    "eager": ("eager", "#b8b8b8"),
    "reduce-overhead": ("reduce-overhead", "#d9b38c"),
    "te": ("TE's function", "#76b900"),
    "serial": ("graph_step, no branches", "#6ea8dc"),
    "4 branches": ("graph_step, 4 branches", "#1f5fa6"),
}
#: After this many calls, the trial of branches and the early audits are over.
SETTLED = 40


class Loss(nn.Module):
    """A model with its loss, as TE's function takes only tensors."""

    def __init__(self, task):
        super().__init__()
        self.model, self.loss = task.model, task.loss

    def forward(self, *batch):
        return self.loss(self.model, *batch)


def by_hand(task):
    step = models.training_step(task, capturable=True)
    static = [tensor.clone() for tensor in task.batch]
    replay = contenders.as_one_graph(lambda: step(*static))

    def call(*batch):
        torch._foreach_copy_(static, batch)
        replay()

    return call


def by_te(task, title):
    """The whole model is one callable, which is the fastest way to use TE's function."""
    if title == "fp8":
        options, _ = workloads.TRAINING[title].precision()
        graphed, loss = contenders.te_function(task.model, task.batch, **options), task.loss
    else:
        graphed = contenders.te_function(Loss(task), task.batch, allow_unused_input=True)
        loss = Loss.__call__
    return models.training_step(models.Task(graphed, task.batch, loss))


def applies(name, title):
    if title == "fp8" or name == "te":
        return contenders.HAS_TE and name != "reduce-overhead" and "compiled" not in title
    return name != "reduce-overhead" or "compiled" not in title


def build(name, title):
    """Return a function that makes one step, and what it calls."""
    use_own_fp8_state = contenders.own_fp8_state() if title == "fp8" else lambda: None
    task = models.task(title.removesuffix(", compiled"))
    if name == "reduce-overhead" or "compiled" in title:
        mode = name if name == "reduce-overhead" else None
        task = task._replace(model=torch.compile(task.model, mode=mode))
    if name in ("by hand", "te"):
        step = by_te(task, title) if name == "te" else by_hand(task)
    else:
        step = models.training_step(task)
    if name in BRANCHES:
        step = graph_step(step, branches=BRANCHES[name], on_fallback="error")

    def call():
        use_own_fp8_state()
        if name == "reduce-overhead":
            torch.compiler.cudagraph_mark_step_begin()
        step(*task.batch)

    return call, step


def seconds_until_ready(title):
    """Return the time of all calls up to the first replay, with the default options."""
    call, step = build("auto", title)
    with step:
        return sum(timing.seconds(call) for _ in iter(lambda: step.stats.replays, 1))


def measure(title, names, rounds):
    """Print the verdicts. Return each contender's milliseconds and peak reserved MiB."""
    calls, steps, memory = {}, {}, {}
    torch.compiler.reset()
    for name in (name for name in names if applies(name, title)):
        if name != "reduce-overhead":  # Nobody is to be charged for cuBLAS's workspaces.
            timing.seconds(build("by hand" if name == "te" else name, "ppo")[0], 5)
        before = timing.reserved_mib()
        calls[name], steps[name] = build(name, title)
        timing.seconds(calls[name], SETTLED if name in BRANCHES else 3)
        timing.reserved_mib()
        timing.seconds(calls[name], 2)
        memory[name] = timing.peak_mib() - before
    times = timing.rounds(calls, rounds)
    row = {n: {"ms": statistics.median(times[n]) * 1e3, "mib": memory[n]} for n in calls}
    pairs = ("serial", "by hand"), ("4 branches", "by hand"), ("auto", "serial")
    for (name, other), limit in zip(pairs, (*TARGETS[title], AUTO_LIMIT), strict=True):
        if limit:
            verdict(f"{title}: {name} / {other}", timing.ratio(times[name], times[other]), limit)
    verdict(f"{title}: MiB, serial / by hand", memory["serial"] / memory["by hand"], MEMORY_LIMIT)
    verdict(f"{title}: MiB for branches", memory["4 branches"] - memory["serial"], BRANCHES_MIB)
    print(steps["auto"], flush=True)
    for name in BRANCHES:
        steps[name].reset()
    row["auto"]["ready"] = seconds_until_ready(title) / statistics.median(times["eager"])
    verdict(f"{title}: eager steps until ready", row["auto"]["ready"], READY_STEPS)
    return row


def check_growth(count):
    call, step = build("auto", "ppo")
    with step:
        timing.seconds(call, SETTLED)
        before = timing.reserved_mib()
        timing.seconds(call, count)
        verdict(f"ppo: MiB gained in {count} steps", timing.reserved_mib() - before, 0)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--workloads", nargs="+", choices=TARGETS, default=list(TARGETS))
    parser.add_argument("--skip", nargs="+", choices=["reduce-overhead", "te"], default=[])
    parser.add_argument("--rounds", type=int, default=timing.ROUNDS, help="more give less noise")
    parser.add_argument("--json", type=Path, help="also write the results here")
    parser.add_argument("--plot", type=Path, help="draw the results to this image")
    options = parser.parse_args()
    if not torch.cuda.is_available():
        parser.exit(2, "This benchmark needs a CUDA device.\n")

    timing.forget_imports()
    names = [name for name in NAMES if name not in options.skip]
    titles = (title for title in options.workloads if applies("eager", title))
    results = {title: measure(title, names, options.rounds) for title in titles}
    if "ppo" in results:
        check_growth(20_000)
    table(results, names, "ms", "4g")
    table(results, names, "mib", "0f")
    if options.json:
        options.json.write_text(json.dumps(results, indent=2))
    if options.plot:
        plot(results, STYLES, "by hand", options.plot)


if __name__ == "__main__":
    main()
