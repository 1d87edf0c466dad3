"""State that a forward reads or writes through compiled or library code, under all four entries."""

import argparse
import collections
import contextvars
import copy
import dataclasses
import enum
import functools
import gc
import inspect
import itertools
import logging
import operator
import types
import warnings
import weakref

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.checkpoint import checkpoint_sequential
from torch.utils.weak import WeakIdKeyDictionary

from tests.entries import FIRST_CHANGE, Program, changing, net, replays, run, scaled
from tests.support import DEVICE, WIDTH, linear, randn
from tests.tracing.tables import (
    attribute,
    cases,
    doing,
    each_entry,
    held,
    item,
    may_fall_back,
    tagged,
)

pytestmark = pytest.mark.slow


@dataclasses.dataclass
class Config:
    gain: float = 1.0


def ones(*shape, **options):
    return torch.ones(*shape, WIDTH, device=DEVICE, **options)


def owned(read, change, **attributes):
    """Return a program whose forward multiplies by `read(self)`. `change` gets the model too."""
    model = net(lambda self, x: self.last(self.linear(x).tanh() * read(self)), **attributes)
    return Program(model, changing(lambda new: change(model, new)))


# Dot dicts and borrowed special methods


class Dots(dict):
    __getattr__, __setattr__ = dict.__getitem__, dict.__setitem__


class LenientDots(dict):
    __getattr__, __setattr__ = dict.get, dict.__setitem__


class OwnNamespace(dict):
    def __init__(self, **items):
        super().__init__(**items)
        self.__dict__ = self


class Subscripted(Config):
    __getitem__ = object.__getattribute__


def dotted(kind):
    return held(lambda: kind(gain=1.0), lambda config: config.gain, item("gain"))


def storing_by_a_dot(value):
    found = LenientDots()
    program = doing(lambda self, y: setattr(found, "value", value(y)), state=lambda: dict(found))
    return dataclasses.replace(program, between=lambda i: found.clear())


DOTS = {
    "getattr is dict's getitem": dotted(Dots),
    "getattr is dict's get": dotted(LenientDots),
    "dict that is its own namespace": dotted(OwnNamespace),
    "dot dict in a dot dict": held(
        lambda: Dots(loss=Dots(gain=1.0)),
        lambda config: config.loss["gain"],
        lambda config, new: config.loss.update(gain=new),
    ),
    "getitem is object's getattribute": held(
        Subscripted, lambda config: config["gain"], attribute("gain")
    ),
    "tensor stored by a dot": lambda: storing_by_a_dot(lambda y: y.detach().mean()),
    "number stored by a dot": lambda: storing_by_a_dot(len),
}


@may_fall_back
@each_entry
@cases(DOTS)
def test_a_special_method_leads_to_other_state(check):
    check()


# Counters that are cleared


def cleared(make, effect, **start):
    """A case whose forward calls `effect(totals, y)`, and whose change empties the totals."""

    def program():
        totals = make(start)

        def rewind():
            totals.clear(), totals.update(start)

        return doing(
            lambda self, y: effect(totals, y),
            lambda new: totals.clear(),
            state=lambda: dict(totals),
            rewind=rewind,
        )

    return program


def count_tokens(totals, y):
    totals["tokens"] += y.numel()


def replaced_counter():
    def renew(**start):
        model.totals = collections.defaultdict(int, start)

    program = doing(
        lambda self, y: count_tokens(self.totals, y),
        lambda new: renew(),
        state=lambda: dict(model.totals),
        rewind=lambda: model.totals.update(tokens=0),
    )
    model = program.model
    renew(tokens=0)
    return program


def metered(amount, start, change):
    meter = type("Meter", (), {"total": start})()

    def add(self, y):
        meter.total += amount(y)

    return doing(
        add,
        lambda new: change(meter),
        state=lambda: meter.total,
        rewind=lambda: setattr(meter, "total", start),
    )


COUNTERS = {
    "defaultdict": cleared(functools.partial(collections.defaultdict, int), count_tokens, tokens=0),
    "defaultdict that is replaced": replaced_counter,
    "Counter": cleared(collections.Counter, count_tokens, tokens=0),
    "Counter's update": cleared(collections.Counter, lambda totals, y: totals.update(rows=len(y))),
    "default on the class": lambda: metered(len, 0, lambda meter: vars(meter).clear()),
    "sum of tensors": lambda: metered(
        lambda y: y.detach().sum(), 0.0, lambda meter: setattr(meter, "total", 0.0)
    ),
    "list from setdefault": cleared(
        dict, lambda totals, y: totals.setdefault("means", []).append(y.detach().mean())
    ),
    "list in a defaultdict": cleared(
        functools.partial(collections.defaultdict, list),
        lambda totals, y: totals["means"].append(y.detach().mean()),
    ),
}


@may_fall_back
@each_entry
@cases(COUNTERS, eager=("Counter's update",))
def test_a_counter_is_cleared(check):
    check()


# Compiled callbacks


def collecting_gradients(hook_for):
    seen = []
    return doing(
        lambda self, y: y.register_hook(hook_for(seen)), state=lambda: seen, rewind=seen.clear
    )


def hook_on_a_parameter():
    seen = []
    program = doing(lambda self, y: None, state=lambda: len(seen), rewind=seen.clear)
    program.model.linear.weight.register_hook(seen.append)
    return program


def setattr_as_a_hook():
    found = types.SimpleNamespace(grad=None)
    return doing(
        lambda self, y: y.register_hook(functools.partial(setattr, found, "grad")),
        state=lambda: found.grad,
    )


def print_as_a_hook():
    def forward(self, x):
        total = (y := self.linear(x)).sum()
        total.register_hook(print)
        return self.last(y) + 0 * total  # A gradient of zero prints alike whatever the rounding.

    return Program(net(forward))


CALLBACKS = {
    "reduce with getattr": lambda: owned(
        lambda self: functools.reduce(getattr, ["linear", "gain"], self),
        lambda model, new: setattr(model.linear, "gain", new),
        linear=tagged(linear(), gain=1.0),
    ),
    "map with attrgetter": lambda: owned(
        lambda self: sum(map(operator.attrgetter("gain"), self.layers)),
        lambda model, new: setattr(model.layers[0], "gain", new),
        layers=nn.ModuleList([tagged(nn.Identity(), gain=1.0)]),
    ),
    "append as a hook": lambda: collecting_gradients(lambda seen: seen.append),
    "append in a Python hook": lambda: collecting_gradients(lambda seen: lambda g: seen.append(g)),
    "append as a parameter's hook": hook_on_a_parameter,
    "setattr as a hook": setattr_as_a_hook,
    "print as a hook": print_as_a_hook,
}


@may_fall_back
@each_entry
@cases(CALLBACKS, eager=("append as a hook", "setattr as a hook", "print as a hook"))
def test_compiled_code_calls_back(check):
    check()


# Library code behind torch's wrappers


def autocast():
    return torch.autocast(DEVICE, enabled=False)


def wrapped(module, decorator):
    module.forward = decorator(module.forward)
    return module


def wrapped_activation(decorator):
    inner = wrapped(nn.LeakyReLU(0.1), decorator)
    model = net(lambda self, x: self.last(self.inner(self.linear(x))), inner=inner)
    return Program(model, changing(lambda new: setattr(inner, "negative_slope", new)))


def replace_a_layer(layers, new):
    layers[1] = nn.LeakyReLU(new)


def add_a_layer(layers, new):
    layers.append(nn.LeakyReLU(new))


def wrapped_sequential():
    model = wrapped(nn.Sequential(linear(), nn.Tanh(), linear()), autocast())
    return Program(model, changing(lambda new: replace_a_layer(model, new)))


def checkpointed(change, kind=nn.Sequential):
    def forward(self, x):
        return self.last(checkpoint_sequential(self.layers, 2, self.linear(x), use_reentrant=False))

    layers = kind(nn.Tanh(), nn.Softsign())
    return Program(net(forward, layers=layers), changing(lambda new: change(layers, new)))


def reversed_gradient():
    class Reverse(torch.autograd.Function):
        gain = 1.0

        @staticmethod
        def forward(ctx, x):
            return x.view_as(x)

        @staticmethod
        def backward(ctx, grad):
            return -Reverse.gain * grad

    model = net(lambda self, x: self.last(Reverse.apply(self.linear(x))))
    return Program(model, changing(lambda new: setattr(Reverse, "gain", new)))


def by_parameter():
    gains = WeakIdKeyDictionary()
    return owned(
        lambda self: gains.get(self.linear.weight, 1.0),
        lambda model, new: operator.setitem(gains, model.linear.weight, new),
    )


def by_the_seed():
    torch.manual_seed(1)  # The steps start from this seed, so a capture must see it too.
    return scaled(lambda: float(torch.initial_seed()), lambda new: torch.manual_seed(int(new)))


LIBRARIES = {
    "activation under autocast": lambda: wrapped_activation(autocast()),
    "activation under record_function": lambda: wrapped_activation(
        torch.profiler.record_function("activation")
    ),
    "Sequential under autocast": wrapped_sequential,
    "checkpointed layer is replaced": lambda: checkpointed(replace_a_layer),
    "checkpointed list grows": lambda: checkpointed(add_a_layer, lambda *layers: list(layers)),
    "dict under vmap": held(
        lambda: {"gain": ones(2)},
        lambda gains: torch.vmap(lambda each: each["gain"] * 2)(gains).mean(0),
        lambda gains, new: gains.update(gain=ones(2) * new),
    ),
    "class attribute in a Function's backward": reversed_gradient,
    "weak dict by parameter": by_parameter,
    "initial seed": by_the_seed,
}


@may_fall_back
@each_entry
@cases(LIBRARIES)
def test_a_value_changes_behind_a_wrapper_of_torch(check):
    check()


# Nested containers and iterators in compiled code


def grouped(read, kind=dict):
    return held(
        lambda: kind(first=[1.0], second=[0.0]),
        read,
        lambda groups, new: operator.setitem(groups["first"], 0, new),
    )


def configured(read):
    return held(Config, read, attribute("gain"))


def setting_a_context_variable():
    mean = contextvars.ContextVar("mean", default=None)
    program = doing(lambda self, y: mean.set(y.detach().mean()), state=mean.get)
    return dataclasses.replace(program, between=lambda i: mean.set(None))


def returning_its_dict():
    gains = {"gain": 1.0}
    return Program(
        net(lambda self, x: (self.last(self.linear(x)), self.gains), gains=gains),
        changing(lambda new: gains.update(gain=new)),
        output=lambda result: result[0] * result[1]["gain"],
    )


def storing(make, use):
    """The forward stores `make(y)`, and the caller calls `use` with it."""
    program = doing(
        lambda self, y: setattr(self, "logs", make(y)), state=lambda: use(program.model.logs)
    )
    return program


def storing_twice():
    context = types.SimpleNamespace()

    def store(self, y):
        self.logs = context.logs = {"mean": y.detach().mean()}

    program = doing(store, state=lambda: program.model.logs is context.logs)
    return program


def keeping_a_window():
    recent = collections.deque(maxlen=3)
    return doing(
        lambda self, y: recent.append(y.detach().mean()),
        state=lambda: list(recent),
        rewind=recent.clear,
    )


CONTAINERS = {
    "chain of lists": held(
        lambda: [[1.0], [0.0]],
        lambda groups: sum(itertools.chain.from_iterable(groups)),
        lambda groups, new: groups[0].append(new),
    ),
    "zip of a dict's values": grouped(
        lambda groups: sum(a + b for a, b in zip(*groups.values(), strict=True))
    ),
    "sum of an OrderedDict's values": grouped(
        lambda groups: sum(sum(groups.values(), [])),  # noqa: RUF017
        collections.OrderedDict,
    ),
    "any of a dict's values": held(
        lambda: {"first": []},
        lambda groups: 2.0 if any(groups.values()) else 1.0,
        lambda groups, new: groups["first"].append(new),
    ),
    "fromkeys": held(lambda: [1.0], lambda keys: float(len(dict.fromkeys(keys))), list.append),
    "dir": held(
        lambda: argparse.Namespace(gain_1=1.0),
        lambda args: sum(getattr(args, name) for name in dir(args) if name.startswith("gain_")),
        lambda args, new: setattr(args, f"gain_{int(new)}", new),
    ),
    "value of an enum": held(
        lambda: enum.Enum("Preset", {"SMALL": Config()}).SMALL,
        lambda preset: preset.value.gain,
        lambda preset, new: setattr(preset.value, "gain", new),
    ),
    "ChainMap": held(
        lambda: collections.ChainMap({}, {"gain": 1.0}), lambda maps: maps["gain"], item("gain")
    ),
    "asdict": configured(lambda config: dataclasses.asdict(config)["gain"]),
    "deepcopy": configured(lambda config: copy.deepcopy(config).gain),
    "deque of the last few": keeping_a_window,
    "result holds the module's dict": returning_its_dict,
    "context variable": setting_a_context_variable,
    "caller pops from a stored dict": lambda: storing(
        lambda y: {"rows": 1, "mean": y.detach().mean()},
        lambda logs: (logs.pop("rows"), logs.pop("mean")),
    ),
    "caller appends to a stored list": lambda: storing(
        lambda y: [], lambda logs: logs.append(1) or len(logs)
    ),
    "one dict stored in two places": storing_twice,
}


@may_fall_back
@each_entry
@cases(CONTAINERS, eager=("context variable", "one dict stored in two places"))
def test_a_container_is_used_out_of_sight(check):
    check()


# Flags and versions of tensors


def retaining():
    def retain(self, y):
        y.retain_grad()
        self.activation = y

    program = doing(retain, state=lambda: program.model.activation.grad)
    return program


def tagging_the_input():
    inputs = []

    def forward(self, x):
        x.is_seen = True
        return self.last(self.linear(x))

    return Program(
        net(forward),
        arguments=lambda x: inputs.append(x) or (x,),
        state=lambda: hasattr(inputs[-1], "is_seen"),
    )


def cached_by_version():
    def doubled(self):
        if self.version != self.gain._version:
            self.version, self.cache = self.gain._version, self.gain * 2
        return self.cache

    program = owned(doubled, lambda model, new: model.gain.fill_(new), version=-1, gain=ones())
    program.model(randn())
    return program


def frozen_for_a_while():
    def forward(self, x):
        self.last.weight.requires_grad_(False)
        y = self.last(self.linear(x))
        self.last.weight.requires_grad_(True)
        return y

    return Program(net(forward))


def frozen_on_a_schedule():
    schedule = types.SimpleNamespace(trains=True)

    def freeze(self, y):
        self.last.weight.requires_grad = schedule.trains

    program = doing(freeze, state=lambda: program.model.last.weight.requires_grad, steps=16)
    return dataclasses.replace(
        program, between=lambda i: setattr(schedule, "trains", i - FIRST_CHANGE not in (0, 1, 3))
    )


def thawed_in_every_call():
    program = doing(
        lambda self, y: self.last.weight.requires_grad_(True),
        lambda new: program.model.last.weight.requires_grad_(False),
        state=lambda: program.model.last.weight.requires_grad,
    )
    return program


TENSORS = {
    "retain_grad": retaining,
    "attribute set on the input": tagging_the_input,
    "cache by version": cached_by_version,
}
FREEZES = {
    "frozen and thawed in one call": frozen_for_a_while,
    "frozen on a schedule": frozen_on_a_schedule,
    "frozen by the caller, thawed by the forward": thawed_in_every_call,
}


@may_fall_back
@each_entry
@cases(TENSORS, eager=("retain_grad", "attribute set on the input"))
def test_a_forward_uses_a_flag_or_the_version_of_a_tensor(check):
    check()


@may_fall_back
@each_entry
@cases(FREEZES)
def test_a_forward_sets_requires_grad(check):
    check(eager_under=("make_graphed_callables", "graph_layers", "graph_model"))


# Ordinary code that must keep replaying


def reading(read):
    return lambda: scaled(read)


def optional_import():
    try:
        import an_absent_package  # noqa: F401
    except ImportError:
        return 1.0


def quietly(self, y):
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")


def choosing_a_kernel(self, y):
    with sdpa_kernel(SDPBackend.MATH):
        pass


def with_other_weights(self, x):
    return self.last(torch.func.functional_call(self.linear, {"weight": self.linear.weight * 2}, x))


def debugging():
    logger = logging.Logger("forward", logging.INFO)
    return doing(lambda self, y: logger.debug("shape %s", y.shape))


ORDINARY = {
    "optional import": reading(optional_import),
    "signature": reading(lambda: 1.0 + len(inspect.signature(optional_import).parameters)),
    "new module": reading(lambda: nn.Softmax(-1)(ones())),
    "broadcast_shapes": reading(lambda: ones(*torch.broadcast_shapes((1,), (4,)))),
    "new distribution": reading(
        lambda: torch.distributions.Normal(ones(), ones(), validate_args=False).rsample()
    ),
    "NumPy on a field": configured(lambda config: float(np.interp(config.gain, [0, 9], [0, 9]))),
    "catch_warnings": lambda: doing(quietly),
    "sdpa_kernel": lambda: doing(choosing_a_kernel),
    "functional_call": lambda: Program(net(with_other_weights)),
    "logging that is off": debugging,
}


@may_fall_back
@each_entry
@cases(ORDINARY)
def test_ordinary_code_replays(check):
    check()


@each_entry
def test_a_repeated_store_does_not_keep_the_model_alive(entry):
    references = []

    def make():
        program = doing(lambda self, y: setattr(self, "activation", y.detach()))
        references.extend(map(weakref.ref, (program.model, program.model.linear.weight)))
        return program

    assert replays(run(make, entry).launched[:FIRST_CHANGE])
    gc.collect(), gc.collect()
    assert [reference() for reference in references] == [None, None]
