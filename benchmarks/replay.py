"""Time a step of each workload for every contender, and check the speed targets."""

import argparse
import json
import statistics
from importlib import metadata
from pathlib import Path

import torch

import contenders
import timing
import workloads
from reporting import plot, table, verdict

# The limits on time(ours or direct) / time(reference).
TARGETS = {
    "small": [
        ("ours", "te", 1 / 2),
        ("ours", "torch", 1),
        ("direct", "floor", 1.3),
        ("direct", "te", 1 / 4),
        ("ours", "direct", 1.2),
    ],
    "accum": [
        ("ours", "te", 1 / 1.8),
        ("ours", "torch", 1),
        ("direct", "floor", 1.1),
        ("ours", "direct", 1.2),
    ],
    "experts": [("ours", "te", 1 / 2.3), ("direct", "floor", 1.5)],
    "fp8": [("ours", "te", 1 / 1.8), ("direct", "te", 1 / 3)],
    "large": [("ours", "te", 1), ("ours", "floor", 1.07), ("direct", "floor", 1.04)],
    "call": [("ours", "te", 1 / 3), ("ours", "floor", 1.5), ("ours", "eager", 1)],
}
CHECKS_LIMIT = 1.05
BASELINE_LIMIT = 1.03
STYLES = {
    "eager": ("eager", "#b8b8b8"),
    "compile": ("reduce-overhead", "#d9b38c"),
    "te": ("TE's function", "#76b900"),
    "torch": ("torch's function", "#ee4c2c"),
    "ours": ("ours", "#6ea8dc"),
    "direct": ("ours, direct", "#1f5fa6"),
}


def measure(title, names, rounds):
    """Print the verdicts. Return each contender's milliseconds and peak reserved MiB."""
    is_call = title == "call"
    workload = workloads.CALL if is_call else workloads.TRAINING[title]
    build = contenders.inference_call if is_call else contenders.training_step
    steps, memory = {}, {}
    torch.compiler.reset()
    torch._C._cuda_clearCublasWorkspaces()  # Or freeing the last workload's would count as a gain.
    with torch.set_grad_enabled(not is_call):
        # torch.compile frees every cuBLAS workspace, so it goes before those who have one.
        chosen = (name for name in names if contenders.applies(name, workload))
        for name in sorted(chosen, key=lambda name: name != "compile"):
            before = timing.reserved_mib()
            try:
                step = build(name, workload)
                timing.seconds(step, 3)
            except RuntimeError as error:
                if name != "compile":
                    raise
                print(f"{title}: compile fails: {str(error)[:120]}")
                continue
            timing.reserved_mib()
            timing.seconds(step, 2)
            steps[name], memory[name] = step, timing.peak_mib() - before
        times = timing.rounds(steps, rounds)
        row = {
            name: {"ms": statistics.median(times[name]) * 1e3, "mib": memory[name]}
            for name in steps
        }
        olds = [(name, f"old {name}", BASELINE_LIMIT) for name in ("ours", "direct")]
        for name, reference, limit in TARGETS[title] + olds:
            if name in steps and reference in steps:
                ratio = timing.ratio(times[name], times[reference])
                verdict(f"{title}: {name} / {reference}", ratio, limit)
        if title == "small" and "ours" in steps:
            unchecked = contenders.without_checks(steps["ours"])
            pair = timing.rounds(
                {"checked": steps["ours"], "unchecked": unchecked}, count=301, length=0.02
            )
            verdict(
                f"{title}: ours / ours without checks", timing.ratio(*pair.values()), CHECKS_LIMIT
            )
    return row


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--workloads", nargs="+", choices=TARGETS, default=list(TARGETS))
    parser.add_argument("--skip", nargs="+", choices=contenders.WRAPPERS, default=[])
    parser.add_argument("--one-thread", action="store_true", help="run backward on the main thread")
    parser.add_argument("--baseline", type=Path, help="also time the runtime of this checkout")
    parser.add_argument("--rounds", type=int, default=timing.ROUNDS, help="more give less noise")
    parser.add_argument("--json", type=Path, help="also write the results here")
    parser.add_argument("--plot", type=Path, help="draw the results to this image")
    options = parser.parse_args()
    if not torch.cuda.is_available():
        parser.exit(2, "This benchmark needs a CUDA device.\n")

    te = metadata.version("transformer-engine") if contenders.HAS_TE else "absent"
    print(f"{torch.cuda.get_device_name()}, torch {torch.__version__}, TE {te}")
    timing.forget_imports()
    torch.autograd.set_multithreading_enabled(not options.one_thread)
    if options.baseline:
        contenders.add_baseline(options.baseline)
    names = [name for name in (*contenders.WRAPPERS, "floor") if name not in options.skip]
    results = {title: measure(title, names, options.rounds) for title in options.workloads}
    table(results, names, "ms", "4g")
    table({title: row for title, row in results.items() if title != "call"}, names, "mib", "0f")
    if options.json:
        options.json.write_text(json.dumps(results, indent=2))
    if options.plot:
        plot(results, STYLES, "floor", options.plot)


if __name__ == "__main__":
    main()
