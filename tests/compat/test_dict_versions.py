"""A watch of many dicts names each one that has changed, whatever else changes meanwhile."""

import sys
import types
from collections import OrderedDict

import pytest

from te_graph_runtime._compat import dict_versions
from te_graph_runtime._compat.dict_versions import MANY, DictWatch

CHANGES = {
    "set": lambda owner: setattr(owner, "value", object()),
    "add": lambda owner: setattr(owner, "other", 1),
    "delete": lambda owner: delattr(owner, "value"),
    "pop": lambda owner: vars(owner).popitem(),
    "clear": lambda owner: vars(owner).clear(),
    "update": lambda owner: vars(owner).update(value=object()),
    "default": lambda owner: vars(owner).setdefault("other"),
}


class Owner:
    def __init__(self):
        self.value = 0


def settled(tables):
    """Return a watch that has had several looks, and a function that changes another's dict."""
    watch, others = DictWatch(tables), DictWatch([other := {}])

    def disturb():
        others.changed()
        other["value"] = object()

    for _ in range(4):
        disturb(), watch.changed()
    return watch, disturb


@pytest.mark.parametrize("kind", [Owner, lambda: types.SimpleNamespace(value=0)])
@pytest.mark.parametrize("change", CHANGES)
def test_a_change_to_one_of_many(change, kind):
    owners = [kind() for _ in range(MANY)]
    watch, disturb = settled([*map(vars, owners)])
    for owner in owners[:: MANY // 32]:  # Until the interpreter has specialised the change.
        disturb(), CHANGES[change](owner)
        assert id(vars(owner)) in map(id, watch.changed())
        disturb()
        assert len(watch.changed()) == (0 if watch.works else MANY)


def test_an_empty_dict_that_is_filled_at_once():
    watch, _ = settled(tables := [{} for _ in range(MANY)])
    tables[-1].update({"value": 1})
    assert id(tables[-1]) in map(id, watch.changed())


def test_an_ordered_dict_that_is_reordered():
    watch, _ = settled(tables := [OrderedDict(first=1, second=2) for _ in range(MANY)])
    tables[-1].move_to_end("first")
    assert id(tables[-1]) in map(id, watch.changed())


def test_a_change_elsewhere_asks_no_dict_where_there_are_tags(monkeypatch):
    asked, version = [], dict_versions.dict_version
    watch, disturb = settled([{"value": 0} for _ in range(MANY)])
    monkeypatch.setattr(dict_versions, "dict_version", lambda d: asked.append(d) or version(d))
    disturb(), watch.changed()
    assert dict_versions.HAVE_TAGS == (sys.version_info < (3, 13))
    assert len(asked) < MANY or not dict_versions.HAVE_TAGS
