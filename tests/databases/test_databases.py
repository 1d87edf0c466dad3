"""torch's own samples of its operators, optimizers and modules.

Importing them freezes torch's global flags, so each runs in a process of its own.
"""

import re
from concurrent.futures import ThreadPoolExecutor

import pytest

from te_graph_runtime._compat import foreign_launches
from te_graph_runtime._tracing import known_operators
from tests.support import ROOT, python

pytestmark = pytest.mark.long
PARTS = 4
#: Of the samples of the modules, this share must replay.
LEAST_SHARE = 0.85


def run(name, *arguments):
    print(output := python("-m", f"tests.databases.{name}", *arguments, path=[ROOT]).stdout)
    return output


@pytest.mark.gpu
def test_no_known_operator_writes_outside_its_footprint():
    with ThreadPoolExecutor(PARTS) as pool:
        outputs = pool.map(lambda part: run("operators", part, PARTS), range(PARTS))
    assert not known_operators.LISTED.difference(*map(str.split, outputs))


@pytest.mark.gpu
def test_no_kernel_of_inductors_writes_outside_its_footprint():
    assert set(run("foreign", "inductor").split()) == {"run"}


@pytest.mark.gpu
@pytest.mark.te
def test_no_known_function_of_tes_writes_outside_its_footprint():
    assert not foreign_launches.TE_FUNCTIONS.keys() - run("foreign", "te").split()


@pytest.mark.gpu
@pytest.mark.parametrize("part", range(2 * PARTS))
def test_every_optimizer_gives_eagers_bits(part):
    run("optimizers", part, 2 * PARTS)


@pytest.mark.gpu
@pytest.mark.parametrize("entry", ["make_graphed_callables", "graph_model", "graph_step"])
def test_every_module_gives_eagers_result(entry):
    with ThreadPoolExecutor(PARTS) as pool:
        outputs = pool.map(lambda part: run("modules", entry, part, PARTS), range(PARTS))
    counts = [re.search(r"(?m)^(\d+) (\d+)$", output).groups() for output in outputs]
    eager, tried = (sum(map(int, column)) for column in zip(*counts, strict=True))
    assert eager <= (1 - LEAST_SHARE) * tried
