"""The ways in which Python code reaches a value that lasts from call to call."""

import contextvars
import copy
import dataclasses
import functools
import operator
import sys
import threading
import types
import weakref

import torch

from tests.support import DEVICE

WEIGHT = 1.0


class Settings:
    shared = 1.0

    def __init__(self):
        self.plain = self._hidden = 1.0
        self.step = self.loss = 0

    @property
    def computed(self):
        return self._hidden


@dataclasses.dataclass(slots=True)
class Slotted:
    value: float = 1.0


def imported():
    from tests.variables import WEIGHT

    return WEIGHT


def imported_whole():
    import tests.variables

    return tests.variables.WEIGHT


def matched(subject):
    match subject:
        case Slotted(value):
            return value


def in_a_closure():
    value = 1.0

    def set_(new):
        nonlocal value
        value = new

    return torch.no_grad()(lambda: value), set_


def variables():
    """Return pairs of a function that reads a variable and one that sets it."""
    box, space, slotted = Settings(), types.SimpleNamespace(a=1.0), Slotted()
    table, nested, boxes = {"a": 1.0}, {"a": [first := {"b": 1.0, "c": 0}]}, [Settings()]
    module, host, name = types.ModuleType("settings"), torch.ones(()), "plain"
    module.a, Settings.shared, globals()["WEIGHT"] = 1.0, 1.0, 1.0
    space.tensor, long = torch.ones((), device=DEVICE), [1.0] * 5000

    cached, bounded = functools.cache(Settings), functools.lru_cache(2)(Settings)
    local, context, layer = threading.local(), contextvars.ContextVar("a"), torch.nn.Identity()
    reference, proxy, view = weakref.ref(box), weakref.proxy(box), types.MappingProxyType(table)
    partial, layer.plain = functools.partial(dict, a=1.0), 1.0

    class Patched:
        def value(self):
            return 1.0

    patched = Patched()

    def setter(owner, key):
        return lambda value: setattr(owner, key, value)

    return {
        "global": (lambda: WEIGHT, setter(sys.modules[__name__], "WEIGHT")),
        "closure": in_a_closure(),
        "attribute": (lambda: box.plain, setter(box, "plain")),
        "class": (lambda: box.shared, setter(Settings, "shared")),
        "shadowed": (lambda: box.shared, setter(box, "shared")),
        "property": (lambda: box.computed, setter(box, "_hidden")),
        "getattr": (lambda: getattr(box, name), setter(box, "plain")),
        "absent": (lambda: getattr(box, "late", 1.0), setter(box, "late")),
        "vars": (lambda: vars(space)["a"], setter(space, "a")),
        "namespace": (lambda: space.a, setter(space, "a")),
        "slots": (lambda: slotted.value, setter(slotted, "value")),
        "module": (lambda: module.a, setter(module, "a")),
        "item": (lambda: table["a"], lambda value: table.update(a=value)),
        "get": (lambda: table.get("b", 1.0), lambda value: table.update(b=value)),
        "nested": (lambda: nested["a"][0]["b"], lambda value: nested["a"][0].update(b=value)),
        "indexed": (
            lambda: (nested["a"][len(name) - 5]["b"], first["c"])[0],
            lambda value: first.update(b=value),
        ),
        "loop": (lambda: sum([each.plain for each in boxes]), setter(boxes[0], "plain")),
        "returned": (lambda: (lambda: box)().plain, setter(box, "plain")),
        "computed name": (lambda: getattr(box, f"p{name[1:]}"), setter(box, "plain")),
        "added name": (lambda: getattr(layer, "pl" + name[2:], "x"), setter(layer, "plain")),
        "joined name": (
            lambda: next(getattr(box, f"pl{end}") for end in ["ain"]),
            setter(box, "plain"),
        ),
        "names": (lambda: sum([getattr(box, n) for n in ("step", "plain")]), setter(box, "plain")),
        "method": (lambda: patched.value(), lambda new: setattr(Patched, "value", lambda _: new)),
        "temporary": (
            lambda: (lambda t: t.box.plain)(types.SimpleNamespace(box=box)),
            setter(box, "plain"),
        ),
        "picked": (lambda: [box, space][len(name) - 5].plain, setter(box, "plain")),
        "attrgetter": (lambda: operator.attrgetter("plain")(box), setter(box, "plain")),
        "import from": (imported, setter(sys.modules[__name__], "WEIGHT")),
        "import": (imported_whole, setter(sys.modules[__name__], "WEIGHT")),
        "match": (lambda: matched(slotted), setter(slotted, "value")),
        "copy": (lambda: copy.copy(box).plain, setter(box, "plain")),
        "new instance": (lambda: Settings().shared, setter(Settings, "shared")),
        "cached": (lambda: cached().plain, setter(cached(), "plain")),
        "bounded cache": (lambda: bounded().plain, setter(bounded(), "plain")),
        "thread": (lambda: getattr(local, "a", 1.0), setter(local, "a")),
        "context": (lambda: context.get(1.0), context.set),
        "reference": (lambda: reference().plain, setter(box, "plain")),
        "proxy": (lambda: proxy.shared, setter(box, "shared")),
        "view": (lambda: view["a"], lambda value: table.update(a=value)),
        "partial": (lambda: partial()["a"], lambda value: partial.keywords.update(a=value)),
        "long list": (lambda: long[-1], long.append),
        "host tensor": (lambda: host, host.fill_),
        "new tensor": (
            lambda: space.tensor,
            lambda value: setattr(space, "tensor", torch.full((), value, device=DEVICE)),
        ),
    }
