"""Run the runtime's tests on another copy of the package, without importing torch each time."""

import contextlib
import gc
import io
import multiprocessing
import os
import sys
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import pytest

_ROOT = Path(__file__).parents[2]

# One server imports these, and each run is a fork of it that has never seen the package.
_CONTEXT = multiprocessing.get_context("forkserver")
_CONTEXT.set_forkserver_preload(["pytest", "torch", "torch._dynamo"])


def runtime_tests(source, *arguments):
    """Run pytest on the package in the folder `source`. Return its exit status and its output."""
    with ProcessPoolExecutor(1, _CONTEXT) as process:
        return process.submit(_pytest, str(source), arguments).result()


def _pytest(source, arguments):
    gc.freeze()  # Or each collection would go through all of torch's objects, and copy their pages.
    os.chdir(_ROOT)
    os.environ["PYTHONPATH"] = source
    sys.path.insert(0, source)
    with contextlib.redirect_stdout(io.StringIO()) as output:
        status = pytest.main(["-q", "-rA", "--tb=short", "-p", "no:cacheprovider", *arguments])
    assert sys.modules["te_graph_runtime"].__file__.startswith(source)
    return status, output.getvalue()
