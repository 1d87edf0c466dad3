"""The functions and objects through which Python reaches the world, with no variable to show it."""

from __future__ import annotations

import datetime
import inspect
import io
import os
import queue
import socket
import time
from multiprocessing import queues
from types import BuiltinFunctionType, FunctionType
from typing import Any

import torch

_FUNCTIONS: dict[Any, str] = {
    **dict.fromkeys((print, input, breakpoint), "prints"),
    **dict.fromkeys((open, torch.save, torch.load, os.system, os.stat), "uses a file"),
    **dict.fromkeys(
        (
            *(time.time, time.time_ns, time.perf_counter, time.perf_counter_ns, time.sleep),
            *(time.monotonic, time.monotonic_ns, time.process_time, datetime.datetime.now),
        ),
        "reads the clock",
    ),
    **dict.fromkeys(
        (torch.manual_seed, torch.seed, torch.cuda.manual_seed, torch.cuda.manual_seed_all),
        "sets a seed",
    ),
    **dict.fromkeys(
        (torch.cuda.memory_allocated, torch.cuda.max_memory_allocated, torch.cuda.memory_reserved),
        "asks how much memory is in use",
    ),
    os.urandom: "draws random numbers on the CPU",
}
# torch.compile wraps some of them when it is imported.
_FUNCTIONS = {inspect.unwrap(function): words for function, words in _FUNCTIONS.items()}


def of_using(value: Any) -> str | None:
    """Say, to follow "it", what a step does if it uses this function or lasting object."""
    if isinstance(value, (FunctionType, BuiltinFunctionType)):
        return _FUNCTIONS.get(inspect.unwrap(value))
    if isinstance(value, (io.IOBase, socket.socket)):
        return "uses a file"
    if isinstance(value, (queue.Queue, queue.SimpleQueue, queues.Queue, queues.SimpleQueue)):
        return "uses a queue"
    if isinstance(value, torch.cuda.Event):
        return "records an event"
    return "advances an iterator" if hasattr(type(value), "__next__") else None


def of_calling(owner: Any, method: object) -> str | None:
    sets_state = method in ("manual_seed", "seed", "set_state", "set_offset")
    return "sets a seed" if sets_state and isinstance(owner, torch.Generator) else None
