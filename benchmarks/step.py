"""Time whole training steps under `graph_step` beside its peers, and check the targets."""

import argparse
import contextlib
import json
import statistics
from pathlib import Path
from unittest import mock

import torch
from torch import nn

import contenders
import models
import timing
import workloads
from reporting import plot, table, verdict
from te_graph_runtime import graph_step

#: How many times as fast as the hand-made graph the defaults must be, and that when waiting.
TARGETS = {
    **dict.fromkeys(("small", "bert", "lora", "vit"), (1.3, 1.2)),
    "ppo": (1.3, None),
    "fp8": (1.1, 1.0),
    **dict.fromkeys(("small, compiled", "bert, compiled", "vit, compiled"), (1.15, None)),
    **dict.fromkeys(("large", "resnet, compiled"), (None, None)),
}
MEAN_OF, MEAN_TARGET = ("small", "bert", "lora", "vit", "ppo"), 1.4
MEMORY_LIMIT, BRANCHES_MIB, READY_STEPS, LOSS_LIMIT = 1.15, 400, 15, 0.03
OURS = {"serial": {"branches": 1}, "default": {}}
#: torch.compile frees every cuBLAS workspace, so it goes before those who have one.
NAMES = ["reduce-overhead", "eager", "te", "by hand", *OURS]
STYLES = {
    "eager": ("eager", "#b8b8b8"),
    "reduce-overhead": ("reduce-overhead", "#d9b38c"),
    "te": ("TE's function", "#76b900"),
    "default": ("graph_step", "#1f5fa6"),
}
#: After this many calls, the choice of branches and the early audits are over.
SETTLED = 72
#: The classes that a compiled workload compiles one by one. ResNet is compiled whole.
LAYERS = ("Block", "BertLayer")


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
    return name != "reduce-overhead" or "compiled" not in title or "resnet" in title


def task_for(name, title):
    task = models.task(title.removesuffix(", compiled"))
    if name == "reduce-overhead":
        return task._replace(model=torch.compile(task.model, mode=name))
    layers = [each for each in task.model.modules() if type(each).__name__ in LAYERS]
    for each in (layers or [task.model]) if "compiled" in title else ():
        each.compile()
    return task


def build(name, title):
    """Return a function that makes one step, and what it calls."""
    use_own_fp8_state = contenders.own_fp8_state() if title == "fp8" else lambda: None
    task = task_for(name, title)
    if name == "te":
        step = by_te(task, title)
    elif name == "by hand":
        # Under a capture transformers builds a mask, for which a layer would be compiled again.
        unaware = mock.patch("torch.cuda.is_current_stream_capturing", bool)
        with unaware if "compiled" in title else contextlib.nullcontext():
            step = by_hand(task)
    else:
        step = models.training_step(task)
    if name in OURS:
        step = graph_step(step, **OURS[name])

    def call():
        use_own_fp8_state()
        if name == "reduce-overhead":
            torch.compiler.cudagraph_mark_step_begin()
        return step(*task.batch)

    return call, step


def waiting(call):
    return lambda: (call(), torch.cuda.synchronize())


def seconds_until_ready(title):
    """Return the time of all calls up to the first replay."""
    call, step = build("default", title)
    with step:
        return sum(timing.seconds(call) for _ in iter(lambda: step.stats.replays, 1))


def measure(title, names, rounds):
    """Print the verdicts. Return a row, and perhaps one for a loop that waits after each step."""
    calls, steps, memory, losses = {}, {}, {}, {}
    for name in (name for name in names if applies(name, title)):
        if name != "reduce-overhead":  # Nobody is to be charged for cuBLAS's workspaces.
            timing.seconds(build("by hand" if name == "te" else name, "ppo")[0], 5)
        before = timing.reserved_mib()
        calls[name], steps[name] = build(name, title)
        for _ in range(SETTLED if name in (*OURS, "eager") else 3):
            losses[name] = calls[name]()
        timing.reserved_mib()
        timing.seconds(calls[name], 2)
        memory[name] = timing.peak_mib() - before
    rows, target, when_waiting = {}, *TARGETS[title]
    loops = [(title, calls, target)]
    if when_waiting:
        loops += [(f"{title}, waiting", {n: waiting(c) for n, c in calls.items()}, when_waiting)]
    for label, functions, least in loops:
        times = timing.rounds(functions, rounds)
        row = rows[label] = {n: {"ms": statistics.median(times[n]) * 1e3} for n in calls}
        row["default"]["ratio"] = timing.ratio(times["default"], times["by hand"])
        if least:
            verdict(f"{label}: time over the hand-made graph's", row["default"]["ratio"], 1 / least)
        if "resnet" in title and "reduce-overhead" in times:
            ratio = timing.ratio(times["default"], times["reduce-overhead"])
            verdict(f"{label}: time over reduce-overhead's", ratio, 1)
    for name in calls:
        rows[title][name]["mib"] = memory[name]
    error = abs(float(losses["default"] / losses["eager"]) - 1)
    verdict(f"{title}: distance from eager's loss", error, LOSS_LIMIT)
    verdict(f"{title}: MiB, serial / by hand", memory["serial"] / memory["by hand"], MEMORY_LIMIT)
    verdict(f"{title}: MiB for branches", memory["default"] - memory["serial"], BRANCHES_MIB)
    print(steps["default"], flush=True)
    for name in OURS:
        steps[name].reset()
    ready = seconds_until_ready(title) * 1e3 / rows[title]["eager"]["ms"]
    verdict(f"{title}: eager steps until ready", ready, READY_STEPS)
    return rows


def check_growth(count):
    call, step = build("default", "ppo")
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
    results = {}
    for title in (title for title in options.workloads if applies("eager", title)):
        torch.compiler.reset()
        results |= measure(title, names, options.rounds)
    if results.keys() >= {*MEAN_OF}:
        mean = statistics.geometric_mean(results[title]["default"]["ratio"] for title in MEAN_OF)
        verdict("geometric mean: time over the hand-made graph's", mean, 1 / MEAN_TARGET)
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
