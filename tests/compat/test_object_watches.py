"""A watch of objects sees each get another class or another dict, however many there are."""

import pytest
from torch import nn

from te_graph_runtime._compat import object_watches
from te_graph_runtime._compat.host_memory import WordWatch


class Slotted(nn.Identity):
    __slots__ = ("extra",)


class Listed(nn.Identity, list):
    __hash__ = object.__hash__


def give_another_class(module):
    module.__class__ = type("Other", (type(module),), {"__slots__": ()})


def give_another_dict(module):
    module.__dict__ = dict(vars(module))


@pytest.mark.parametrize("count", [1, object_watches.MANY])
@pytest.mark.parametrize("kind", [nn.Identity, Slotted, Listed])
@pytest.mark.parametrize("change", [give_another_class, give_another_dict])
def test_a_change_to_one(change, kind, count):
    modules = [*(nn.Tanh() for _ in range(count)), kind()]
    holds = object_watches.of_classes_and_dicts(modules, modules)
    assert isinstance(getattr(holds, "__self__", None), WordWatch) == (count > 1)
    modules[-1].eval()
    assert holds()
    change(modules[-1])
    assert not holds()
