import gc
import importlib.util
import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from tests import launches

pytest.register_assert_rewrite("tests.support", "tests.steps")

ROOT = Path(__file__).parent.parent

# The tool's tests need its libraries and the package index. The runtime's need neither.
HAS_TOOL = all(map(importlib.util.find_spec, ("libcst", "git", "pyflakes")))
collect_ignore = [] if HAS_TOOL else ["tooling"]
_imported, _since_a_freeze = [0], [0]


def pytest_addoption(parser):
    parser.addoption("--fuzz", type=int, default=60, help="how many seeds the fuzzer tries")


def pytest_report_header():
    graphs = torch.cuda.get_device_name() if torch.cuda.is_available() else "the CPU stand-in"
    return f"torch {torch.__version__} on {graphs}" + "; the tool is not installed" * (not HAS_TOOL)


def pytest_configure(config):
    if not (ROOT / "src/te_graph_runtime/graph.py").exists():
        subprocess.run([sys.executable, ROOT / "tools/sync.py"], check=True)
    config.addinivalue_line("filterwarnings", "error::te_graph_runtime.FallbackWarning")
    for name in ("FALLBACK", "AUDIT"):
        os.environ.pop(f"TE_GRAPH_RUNTIME_{name}", None)
    if not torch.cuda.is_available():
        from tests import cpu_graphs

        cpu_graphs.install()
    launches.install()
    torch.set_num_threads(1)


def pytest_runtest_setup(item):
    _since_a_freeze[0] += 1
    if len(sys.modules) > _imported[0] + 100 or _since_a_freeze[0] > 20:
        # Collections need not walk the libraries, or what earlier tests have left, each time.
        _imported[0], _since_a_freeze[0] = len(sys.modules), 0
        gc.collect()
        gc.freeze()
    needs_te = item.get_closest_marker("te")
    if (needs_te or item.get_closest_marker("gpu")) and not torch.cuda.is_available():
        pytest.skip("needs a CUDA device")
    if needs_te and importlib.util.find_spec("transformer_engine") is None:
        pytest.skip("needs Transformer Engine")


@pytest.hookimpl(wrapper=True)
def pytest_runtest_call(item):
    """Fail a test that captures and never replays: it would pass with no graphs at all."""
    with launches.counted() as counts:
        result = yield
    if counts.keys() == {"capture"} and not item.get_closest_marker("no_replay"):
        pytest.fail("It captured and never replayed. If that is meant, mark it `no_replay`.", False)
    return result


@pytest.fixture(autouse=True)
def clock(request, monkeypatch):
    if request.node.get_closest_marker("real_clock") and torch.cuda.is_available():
        monkeypatch.setattr("te_graph_runtime._compat.cuda.Stopwatch", launches.Stopwatch.real)
        monkeypatch.setattr("te_graph_runtime._compat.cuda.seconds_between", launches.no_time.real)


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)
