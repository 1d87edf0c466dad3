"""What the scripts here have in common."""

import contextlib
import gc
import sys
import traceback
import warnings

import torch

from tests import cpu_graphs, launches

failures = []


def begin():
    warnings.simplefilter("ignore")
    if not torch.cuda.is_available():
        cpu_graphs.install()
    launches.install()
    torch.set_num_threads(1)
    gc.freeze()  # Collections need not walk the database.


@contextlib.contextmanager
def checking(name):
    """Go on after a failure, so that one run shows them all."""
    try:
        yield
    except Exception as error:
        place = traceback.extract_tb(error.__traceback__)[-1]
        failures.append(f"{name}: {error!r:.400} at {place.filename}:{place.lineno}")
        print(failures[-1], flush=True)  # The process may not get to its end.


def end():
    sys.exit(f"{len(failures)} failed" if failures else None)
