import warnings

import pytest

from te_graph_runtime._compat import te
from tests.support import both, pair, step


@pytest.mark.parametrize(
    ("version", "count"),
    [("2.16.0", 0), (f"{te.NEWEST_TESTED}+abc123", 0), ("2.100.0", 1), ("3.0.0.dev0+abc123", 1)],
)
def test_a_te_newer_than_any_tested_gets_one_warning(monkeypatch, version, count):
    monkeypatch.setattr(te, "version", lambda: version)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        for _ in range(2):
            both(pair(), step)
    ours = [each for each in caught if f"{version} is newer" in str(each.message)]
    assert len(ours) == count
