"""Time `graph_model` in steady steps."""

import argparse
import functools
from statistics import median

import models
import timing
from te_graph_runtime import describe, graph_layers, graph_model

MODELS = ["small", "bert", "lora", "vit", "large"]
#: The most time that a step may take: of the model graphed by hand, and for *large* of eager.
STEP_TARGET, LARGE_TARGET = 1.2, 1.05
#: By then it has chosen whether to have branches, and the audits have become rare.
SETTLED = 640


def compare_steps(name):
    _, unit, ours = tasks = [models.task(name) for _ in range(3)]
    options = {"direct_param_grads": True, "on_fallback": "error"}
    by_hand = graph_layers([unit.model], lambda: unit.loss(unit.model, *unit.batch), **options)
    with by_hand, graph_model(ours.model) as handle:
        steps = {
            who: functools.partial(models.training_step(task), *task.batch)
            for who, task in zip(("eager", "unit", "ours"), tasks, strict=True)
        }
        timing.seconds(steps["ours"], SETTLED)
        times = timing.rounds(steps)
        reference, target = ("eager", LARGE_TARGET) if name == "large" else ("unit", STEP_TARGET)
        ratio = timing.ratio(times["ours"], times[reference])
        figures = ", ".join(f"{who} {1e3 * median(each):.2f} ms" for who, each in times.items())
        verdict = "" if ratio <= target else f"  MISSED {target}x"
        print(f"{name}: {figures}; {ratio:.2f}x {reference}{verdict}; {handle.stats}", flush=True)
        describe(handle)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--models", nargs="*", choices=MODELS, default=MODELS)
    options = parser.parse_args()
    for name in options.models:
        compare_steps(name)


if __name__ == "__main__":
    main()
