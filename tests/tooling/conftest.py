import pytest

from tests.tooling.checkouts import Checkout


@pytest.fixture
def checkout(tmp_path):
    return Checkout(tmp_path / "project")
