"""Time the capture of an interleaved pipeline schedule, and measure its memory, beside TE."""

import argparse
import statistics

import contenders
import timing
from te_graph_runtime import pipeline_order
from workloads import CAPTURE

ROUNDS = 3


def samples_for(order):
    """Share samples between entries that are never in flight together, as Megatron-Core does."""
    free, held, samples = [], {}, {}
    for kind, chunk, microbatch in order.passes():
        if kind == "backward":
            free += held.pop((chunk, microbatch))
            continue
        layers = range(order.layers_per_chunk[chunk])
        held[chunk, microbatch] = [free.pop() if free else CAPTURE.sample() for _ in layers]
        samples |= {(chunk, microbatch, i): held[chunk, microbatch][i] for i in layers}
    return tuple((samples[entry],) for entry in order.entries)


def capture_once(function, layers, microbatches):
    """Return the seconds taken, and the MiB held afterwards and at the peak, without the model."""
    order = pipeline_order(microbatches, chunks=2, stages=2, layers_per_chunk=len(layers) // 2)
    before, graphs = timing.reserved_mib(), []
    options = {"_order": order, "_reuse_graph_input_output_buffers": True}
    seconds = timing.seconds(lambda: graphs.extend(function(layers, samples_for(order), **options)))
    peak = timing.peak_mib() - before
    return seconds, timing.reserved_mib() - before, peak


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--microbatches", nargs="+", type=int, default=[8, 32, 80])
    parser.add_argument("--rounds", type=int, default=ROUNDS)
    options = parser.parse_args()
    functions = {"ours": contenders.ours} | (
        {"te": contenders.te_function} if contenders.HAS_TE else {}
    )
    layers = CAPTURE.layers()
    for function in functions.values():
        capture_once(function, layers, 2)
    print(
        "| microbatches | graphs | function | seconds | held MiB | peak MiB |\n" + "|---" * 6 + "|"
    )
    for count in options.microbatches:
        rounds = [
            {name: capture_once(function, layers, count) for name, function in functions.items()}
            for _ in range(options.rounds)
        ]
        for name in functions:
            seconds, held, peak = map(
                statistics.median, zip(*(r[name] for r in rounds), strict=True)
            )
            graphs = 2 * count * len(layers)
            print(f"| {count} | {graphs} | {name} | {seconds:.2f} | {held:.0f} | {peak:.0f} |")


if __name__ == "__main__":
    main()
