"""Transformer Engine is imported only for programs that need it, and may come at any time."""

import json

import pytest

from tests.compat import fake_te
from tests.support import ROOT, python

pytestmark = pytest.mark.long


@pytest.mark.parametrize(
    "when",
    [
        "between_steps",
        "inside_a_capture",
        "inside_a_run",
        "inside_a_model",
        "for_an_option",
        "for_a_swap",
    ],
)
def test_a_fake_that_is_imported(tmp_path, when):
    python("-m", "tests.compat.late_te", f"imported_{when}", path=[*fake_te.write(tmp_path), ROOT])


@pytest.mark.te
@pytest.mark.parametrize("when", ["between_steps", "inside_a_capture", "for_an_option"])
def test_the_real_one_imported(when):
    python("-m", "tests.compat.late_te", f"real_{when}", path=[ROOT])


def test_the_report_loads_it(tmp_path):
    source = fake_te.SOURCE + "\n".join(
        f"FP8GlobalStateManager.is_{name}_available = lambda: (False, '')"
        for name in ("fp8", "fp8_block_scaling", "mxfp8", "nvfp4")
    )
    output = python("-m", "te_graph_runtime", "--json", path=fake_te.write(tmp_path, source)).stdout
    assert json.loads(output)["transformer_engine"] == "2.16.0"


def test_one_that_lacks_a_name_is_reported_once_the_program_imports_it(tmp_path):
    program = """
import sys, torch, te_graph_runtime as rt
for name in ("sys", "transformer_engine.pytorch"):
    __import__(name)
    rt.make_graphed_callables(torch.nn.Linear(2, 2), (torch.ones(2),))
    print("captured", file=sys.stderr)
"""
    path = fake_te.write(tmp_path, fake_te.SOURCE + "del OperationFuser")
    before, after, _ = python("-c", program, path=path).stderr.split("captured\n")
    assert "cannot load" not in before and "cannot load (AttributeError" in after
