"""torch's own samples of its operators, optimizers and modules.

Importing them freezes torch's global flags, so each runs in a process of its own.
"""

import pytest

from tests.support import ROOT, python


def run(name, *arguments):
    print(python("-m", f"tests.databases.{name}", *arguments, path=[ROOT]).stdout)


@pytest.mark.gpu
def test_no_known_operator_writes_outside_its_footprint():
    run("operators")


@pytest.mark.gpu
def test_every_optimizer_gives_eagers_bits():
    run("optimizers")


@pytest.mark.gpu
@pytest.mark.parametrize("entry", ["make_graphed_callables", "graph_model", "graph_step"])
def test_every_module_gives_eagers_result(entry):
    run("modules", entry)
