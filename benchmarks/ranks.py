"""Time the host's work for a step under DDP and FSDP2, beside a hand-made graph.

Neither group has other ranks, so nothing here measures communication.
"""

import argparse
import contextlib
import os
import statistics
import tempfile

import torch
import torch.distributed as dist
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel
from torch.testing._internal.distributed.fake_pg import FakeStore

import contenders
import models
import timing
from reporting import table, verdict
from te_graph_runtime import graph_model, graph_step
from te_graph_runtime.testing import run_on_ranks

NAMES = ["eager", "graph_model", "by hand", "graph_step", "live"]
TIME_LIMIT, MEMORY_LIMIT, LOSS_LIMIT, LEAST_REPLAYED = 1.15, 1.25, 0.01, 0.8
#: DDP wants this many steps before a capture by hand.
WARM_UP = 11
#: All contenders make this many before they are compared. By then trials and audits are over.
STEPS = 88


@contextlib.contextmanager
def group_for(title):
    backend, store, size = (
        ("fake", FakeStore(), 8) if title == "fsdp" else ("nccl", dist.HashStore(), 1)
    )
    dist.init_process_group(backend, store=store, rank=0, world_size=size)
    yield
    dist.destroy_process_group()


def task_for(title):
    task = models.task("small")
    if title == "ddp":
        return task._replace(model=DistributedDataParallel(task.model))
    for module in (*task.model, task.model) if title == "fsdp" else ():
        fully_shard(module)
    return task


def by_hand(title):
    """DDP must be built on the stream of the capture."""
    stream = contenders.side_stream()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        task, result = task_for(title), []
        step = models.training_step(task, capturable=True)
        for _ in range(WARM_UP - 3):
            step(*task.batch)
    replay = contenders.as_one_graph(lambda: result.insert(0, step(*task.batch)))
    torch.cuda.current_stream().wait_stream(stream)
    return lambda: (replay(), result[0])[1], WARM_UP, None


def build(name, title):
    """Return a function that makes one step, the number of steps so far, and the handle."""
    if name == "by hand":
        return by_hand(title)
    task, handle, kept = task_for(title), None, []
    step = inner = models.training_step(task)
    if name == "graph_model":
        handle = graph_model(task.model)
    elif name == "graph_step":
        step = handle = graph_step(inner, on_fallback="error")
    elif name == "live":

        @graph_step(on_fallback="error")
        def step(*batch):
            loss = inner(*batch)
            kept.append(loss if len(kept) % 50 else loss.item())
            return loss

        handle = step
    return lambda: step(*task.batch), 0, handle


def measure(title, names, rounds):
    calls, handles, row = {}, {}, {}
    for name in names:
        before = timing.reserved_mib()
        calls[name], made, handles[name] = build(name, title)
        timing.seconds(calls[name], STEPS - made - 2)
        timing.reserved_mib()
        loss = [calls[name]() for _ in range(2)][-1].item()
        row[name] = {"mib": timing.peak_mib() - before, "loss": loss}
    times = timing.rounds(calls, rounds)
    for name in names:
        row[name]["ms"] = 1e3 * statistics.median(times[name])
        if handles[name] is not None:
            with handles[name]:
                print(f"{title}, {name}: {handles[name]}\n", flush=True)
    if "graph_step" in names:
        ours, theirs = row["graph_step"], row["by hand"]
        ratio = timing.ratio(times["graph_step"], times["by hand"])
        verdict(f"{title}: time over the hand-made graph's", ratio, TIME_LIMIT)
        verdict(f"{title}: memory over its memory", ours["mib"] / theirs["mib"], MEMORY_LIMIT)
    for name in names[1:]:
        error = abs(row[name]["loss"] / row["eager"]["loss"] - 1)
        verdict(f"{title}, {name}: distance from eager's loss", error, LOSS_LIMIT)
    return row


def under_the_trainer(steps):
    """Train a narrow BERT on this rank, with lengths padded to a multiple of 16."""
    import transformers

    import trainers

    def narrow_bert():
        sizes = {"hidden_size": 64, "intermediate_size": 256, "num_attention_heads": 1}
        config = transformers.BertConfig(**sizes, num_hidden_layers=4, vocab_size=1000)
        return transformers.BertForSequenceClassification(config)

    os.environ.update(RANK=str(dist.get_rank()), WORLD_SIZE="2", LOCAL_RANK="0")
    os.environ.update(MASTER_ADDR="localhost", MASTER_PORT="1")  # The group is there already.
    run, results = trainers.under_transformers(narrow_bert, 8, 16), {}
    for who in ("eager", "graph_trainer"):
        torch.manual_seed(0)
        with tempfile.TemporaryDirectory() as folder:
            _, _, results[who], handle = run(who, steps, folder)
    return (
        abs(results["graph_trainer"] / results["eager"] - 1),
        handle.stats.share_replayed,
        str(handle),
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    titles = ["ddp", "fsdp", "trainer"]
    parser.add_argument("--workloads", nargs="+", choices=titles, default=titles)
    parser.add_argument("--rounds", type=int, default=timing.ROUNDS, help="more give less noise")
    parser.add_argument("--steps", type=int, default=400, help="those under the trainer")
    options = parser.parse_args()
    if not torch.cuda.is_available():
        parser.exit(2, "This benchmark needs a CUDA device.\n")

    timing.forget_imports()
    for name in ("by hand", "graph_step"):  # Nobody is to be charged for cuBLAS's workspaces.
        timing.seconds(build(name, "alone")[0], 6)
    results = {"alone": measure("alone", NAMES[:2], options.rounds)}
    for title in (each for each in options.workloads if each != "trainer"):
        with group_for(title):
            results[title] = measure(title, NAMES, options.rounds)
    for field, digits in (("ms", "3g"), ("mib", "0f")):
        table(results, NAMES, field, digits)
    if "trainer" in options.workloads:
        for rank, (error, share, report) in enumerate(
            run_on_ranks(under_the_trainer, options.steps)
        ):
            print(report)
            verdict(f"trainer, rank {rank}: share of eager steps", 1 - share, 1 - LEAST_REPLAYED)
            verdict(f"trainer, rank {rank}: distance from eager's loss", error, LOSS_LIMIT)


if __name__ == "__main__":
    main()
