import gc

import pytest

from te_sync.commands import cli
from te_sync.inputs import releases, repository
from tests.tooling.checkouts import Checkout


@pytest.fixture
def checkout(tmp_path):
    return Checkout(tmp_path / "project")


@pytest.fixture
def te(tmp_path):
    """A folder for a repository of TE."""
    return tmp_path / "te"


@pytest.fixture(autouse=True)
def own_cache_of_commits(tmp_path_factory, monkeypatch):
    """Each run makes new commits, which would pile up in the user's cache. Wheels stay there."""
    users, own = releases.cache(), tmp_path_factory.getbasetemp() / "commits"
    monkeypatch.setattr(repository, "cache", lambda: own if (c := releases.cache()) == users else c)


@pytest.fixture(scope="package", autouse=True)
def rare_collections():
    """Collect garbage as seldom as the script does."""
    thresholds = gc.get_threshold()
    gc.set_threshold(cli.GC_THRESHOLD)
    yield
    gc.set_threshold(*thresholds)
