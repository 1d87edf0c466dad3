"""torch's own samples of its operators, optimizers and modules.

Importing them freezes torch's global flags, so each runs in a process of its own.
"""

from concurrent.futures import ThreadPoolExecutor

import pytest

from te_graph_runtime._tracing import known_operators
from tests.support import ROOT, python

pytestmark = pytest.mark.slow
PARTS = 4


def run(name, *arguments):
    print(output := python("-m", f"tests.databases.{name}", *arguments, path=[ROOT]).stdout)
    return output


@pytest.mark.gpu
def test_no_known_operator_writes_outside_its_footprint():
    with ThreadPoolExecutor(PARTS) as pool:
        outputs = pool.map(lambda part: run("operators", part, PARTS), range(PARTS))
    assert not known_operators.LISTED.difference(*map(str.split, outputs))


@pytest.mark.gpu
@pytest.mark.parametrize("part", range(PARTS))
def test_every_optimizer_gives_eagers_bits(part):
    run("optimizers", part, PARTS)


@pytest.mark.gpu
@pytest.mark.parametrize("entry", ["make_graphed_callables", "graph_model", "graph_step"])
def test_every_module_gives_eagers_result(entry):
    run("modules", entry)
