"""Time contenders in turn in one process: the host is too noisy to compare across processes."""

import gc
import statistics
import time

import torch

ROUNDS = 15
ROUND_SECONDS = 0.06


def forget_imports():
    """Keep the objects that exist so far out of every garbage collection."""
    gc.collect()
    gc.freeze()


def seconds(function, repeats=1):
    torch.cuda.synchronize()
    start = time.perf_counter()
    for _ in range(repeats):
        function()
    torch.cuda.synchronize()
    return (time.perf_counter() - start) / repeats


def rounds(functions, count=ROUNDS, length=ROUND_SECONDS):
    """Return each function's time in every round, in seconds."""
    repeats = {name: max(1, int(length / seconds(f, 3))) for name, f in functions.items()}
    times = {name: [] for name in functions}
    for _ in range(count):
        for name, function in functions.items():
            function()  # Refill the caches that the last contender used.
            times[name].append(seconds(function, repeats[name]))
    return times


def medians(functions):
    return {name: statistics.median(times) for name, times in rounds(functions).items()}


def ratio(times, reference):
    """Return the median ratio within a round, in which the host's drift cancels."""
    return statistics.median(a / b for a, b in zip(times, reference, strict=True))


def reserved_mib():
    """Return the memory that is reserved once nothing is cached, and reset the peak."""
    gc.collect()
    torch.cuda.synchronize()
    torch.cuda.empty_cache()
    torch.cuda.reset_peak_memory_stats()
    return torch.cuda.memory_reserved() / 2**20


def peak_mib():
    return torch.cuda.max_memory_reserved() / 2**20
