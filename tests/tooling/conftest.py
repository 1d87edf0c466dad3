import dataclasses
import gc

import pytest

from te_sync.build import generate
from te_sync.commands import cli
from tests.tooling.checkouts import Checkout


@pytest.fixture
def checkout(tmp_path):
    return Checkout(tmp_path / "project")


@pytest.fixture(scope="package", autouse=True)
def remembered_outcomes():
    """Run a patch once on each text that it meets. Most tests repeat the series at the pin."""
    outcomes, apply_patch = {}, generate.apply_patch

    def remembering(patch, text, seams):
        key = patch.name, patch.path.read_bytes(), text, *seams
        if key not in outcomes:
            outcomes[key] = apply_patch(patch, text, seams)
        return dataclasses.replace(outcomes[key], patch=patch)

    with pytest.MonkeyPatch.context() as monkeypatch:
        monkeypatch.setattr(generate, "apply_patch", remembering)
        yield


@pytest.fixture(scope="package", autouse=True)
def rare_collections():
    """Collect garbage as seldom as the script does."""
    thresholds = gc.get_threshold()
    gc.set_threshold(cli.GC_THRESHOLD)
    yield
    gc.set_threshold(*thresholds)
