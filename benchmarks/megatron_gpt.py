"""Time a Megatron-Core GPT with both overlaps, under TE's function and under ours."""

import argparse
import contextlib
import json
import statistics
import tempfile

import torch

import te_graph_runtime
import timing
from megatron_job import Job, Trainer

TARGET = 1.3


def compare(job, timed):
    swaps = {
        "te": contextlib.nullcontext,
        "ours": lambda: te_graph_runtime.replace_in_te(on_fallback="error"),
    }
    trainers, result = {}, {"losses": {}}
    for name, swap in swaps.items():
        trainers[name] = Trainer(job)
        result["losses"][name] = trainers[name].train(swap())
    result["replays"] = [graph.stats.replays for graph in trainers["ours"].graphs]
    if timed:
        timing.forget_imports()
        times = timing.rounds({name: trainer.step for name, trainer in trainers.items()})
        theirs, ours = (statistics.median(times[name]) * 1e3 for name in swaps)
        ratio = timing.ratio(times["te"], times["ours"])
        print(
            f"{'fp8' if job.fp8 else 'bf16'}: {theirs:.1f} ms with TE's function, {ours:.1f} with"
            f" ours: {ratio:.2f}x, target {TARGET}: {'met' if ratio >= TARGET else 'MISSED'}"
        )
    for trainer in trainers.values():
        trainer.helper.delete_cuda_graphs()
    return result


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--no-timing", action="store_true", help="only compare the losses")
    timed = not parser.parse_args().no_timing
    with tempfile.TemporaryDirectory() as scratch:
        store = f"file://{scratch}/store"
        torch.distributed.init_process_group("nccl", store, rank=0, world_size=1)
        Job().initialize()
        print(json.dumps({"bf16": compare(Job(), timed), "fp8": compare(Job(fp8=True), timed)}))
        torch.distributed.destroy_process_group()


if __name__ == "__main__":
    main()
