import gc

import pytest

from te_sync.commands import cli
from tests.tooling.checkouts import Checkout


@pytest.fixture
def checkout(tmp_path):
    return Checkout(tmp_path / "project")


@pytest.fixture
def te(tmp_path):
    """A folder for a repository of TE."""
    return tmp_path / "te"


@pytest.fixture(scope="package", autouse=True)
def rare_collections():
    """Collect garbage as seldom as the script does."""
    thresholds = gc.get_threshold()
    gc.set_threshold(cli.GC_THRESHOLD)
    yield
    gc.set_threshold(*thresholds)
