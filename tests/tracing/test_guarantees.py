"""Each kind of change and of effect, through all four entries under default options."""

import array
import contextlib
import ctypes
import dataclasses
import functools
import io
import itertools
import logging
import multiprocessing
import os
import random
import types
from unittest import mock

import numpy as np
import pytest
import torch
from torch import nn
from torch.backends import cuda, cudnn

from te_graph_runtime import FallbackError, FallbackWarning, make_graphed_callables
from tests import launches
from tests.entries import FIRST_CHANGE, Program, changing, compared, net, replays, scaled
from tests.support import DEVICE, WIDTH, both, close, falls_back, pair, randn, step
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
from tests.variables import Settings, variables

pytestmark = pytest.mark.slow

GAIN, RECORDS = 1.0, []
BIG, MIDDLE = 20_000, 9_973

# Reads


def variable(name):
    return scaled(*variables()[name])


def setting(read):
    return held(Settings, read, attribute("plain"))


def either(box, missing=None):
    return (missing or box).plain


def first_of_two(box):
    other = Settings()
    return (box or other).plain


def alias_on_one_line(box):
    alias = box; return alias.plain  # fmt: skip  # noqa: E702


def alias_bound_twice(box):
    alias = Settings()
    unused = alias.plain; alias = box; return alias.plain * unused  # fmt: skip  # noqa: E702


def through_super(name):
    class Base(Settings):
        shared = 1.0

    class Derived(Base):
        def read(self):
            return super().shared * super().computed

    derived = Derived()
    owner = Base if name == "shared" else derived
    return scaled(lambda: derived.read(), lambda new: setattr(owner, name, new))


def equal_code_in_two_files(changed):
    # Code objects compare equal whatever their files, and these two have different globals.
    spaces = [{"__name__": name, "GAIN": 1.0} for name in ("first", "second")]
    for space in spaces:
        exec(compile("def read():\n    return GAIN", f"{space['__name__']}.py", "exec"), space)
    first, second = (space["read"] for space in spaces)
    assert first.__code__ == second.__code__
    return scaled(lambda: first() * second(), lambda new: spaces[changed].update(GAIN=new))


def own_attribute():
    model = net(lambda self, x: self.last(self.linear(x).tanh() * self.gain), gain=1)
    return Program(model, changing(lambda new: setattr(model, "gain", int(new))))


def config_field():
    config = Settings()
    model = net(lambda self, x: self.last(self.linear(x).tanh() * self.config.plain), config=config)
    return Program(model, changing(lambda new: setattr(config, "plain", new)))


def own_global(read=lambda: GAIN):
    globals().update(GAIN=1.0)
    return scaled(read, lambda new: globals().update(GAIN=new))


def environment(read, **start):
    os.environ.update(start)
    return scaled(read, lambda new: os.environ.update(TEST_GAIN=str(new)))


READS = {name: functools.partial(variable, name) for name in variables()} | {
    "own attribute": own_attribute,
    "config field": config_field,
    "or, second": setting(either),
    "or, first": setting(first_of_two),
    "and": setting(lambda box: (box and box).plain),
    "conditional, first": setting(lambda box: (box if box.shared else Settings).plain),
    "conditional, second": setting(lambda box: (Settings if box.step else box).plain),
    "super, class attribute": lambda: through_super("shared"),
    "super, property": lambda: through_super("_hidden"),
    "eval of a local": setting(lambda box: eval("box.plain")),
    "eval of a global": lambda: own_global(lambda: eval("GAIN")),
    "eval with its own globals": held(
        lambda: {"gain": 1.0}, lambda space: eval("gain", space), item("gain")
    ),
    "alias on one line": setting(alias_on_one_line),
    "alias bound twice": setting(alias_bound_twice),
    "walrus": setting(lambda box: (alias := box).shared * alias.plain),
    "equal code in two files, first": lambda: equal_code_in_two_files(0),
    "equal code in two files, second": lambda: equal_code_in_two_files(1),
    "environ": lambda: environment(lambda: float(os.environ["TEST_GAIN"]), TEST_GAIN="1"),
    "getenv, unset at first": lambda: environment(lambda: float(os.getenv("TEST_GAIN", "1"))),
}


@may_fall_back
@each_entry
@cases(READS)
def test_a_value_that_the_forward_reads_changes(check):
    check(around=lambda: mock.patch.dict(os.environ))


# Functions


def new_code(function, new):
    function.__code__ = eval(f"lambda *_: {new}").__code__


def new_object():
    return type("Schedule", (), {"gain": lambda self: 1.0, "__call__": lambda self: 1.0})()


def on_the_class(name):
    return lambda owner, new: setattr(type(owner), name, lambda self: new)


def forward_with(gain):
    """Return a forward with no closure, whose code can take the place of another's."""
    return eval(f"lambda self, x: self.linear(x).tanh() * {gain}")


def replaced_forward(change, is_inner):
    inner = net(forward_with(1.0))
    model = net(lambda self, x: self.last(self.inner(x)), inner=inner) if is_inner else inner
    model.last.requires_grad_(is_inner), inner.last.requires_grad_(False)
    return Program(model, changing(lambda new: change(inner, forward_with(new))))


def of_the_class(module, forward):
    type(module).forward = forward


def code_of_the_class(module, forward):
    type(module).forward.__code__ = forward.__code__


def of_the_instance(module, forward):
    module.forward = types.MethodType(forward, module)


def replaced_method(owner_of):
    model = net(lambda self, x: self.last(self.linear(x).tanh() * self.gain()))
    type(model).gain = staticmethod(lambda: 1.0)
    change = changing(lambda new: setattr(owner_of(model), "gain", functools.partial(float, new)))
    return Program(model, change)


def default_of_the_forward():
    model = net(lambda self, x, *, gain=1.0: self.last(self.linear(x).tanh() * gain))
    return Program(model, changing(lambda new: type(model).forward.__kwdefaults__.update(gain=new)))


def called(make, change):
    return held(make, lambda function: function(), change)


FUNCTIONS = {
    "code": called(lambda: lambda: 1.0, new_code),
    "code of a method": held(
        new_object, lambda o: o.gain(), lambda o, new: new_code(type(o).gain, new)
    ),
    "default": called(
        lambda: lambda gain=1.0: gain, lambda f, new: setattr(f, "__defaults__", (new,))
    ),
    "keyword-only default, replaced": called(
        lambda: lambda *, gain=1.0: gain, lambda f, new: setattr(f, "__kwdefaults__", {"gain": new})
    ),
    "keyword-only default, updated": called(
        lambda: lambda *, gain=1.0: gain, lambda f, new: f.__kwdefaults__.update(gain=new)
    ),
    "keyword-only default of the forward": default_of_the_forward,
    "method on an instance": held(
        new_object, lambda o: o.gain(), lambda o, new: setattr(o, "gain", lambda: new)
    ),
    "method on a class": held(new_object, lambda o: o.gain(), on_the_class("gain")),
    "special method on a class": called(new_object, on_the_class("__call__")),
    "method on the module": lambda: replaced_method(lambda model: model),
    "method on the module's class": lambda: replaced_method(type),
    "forward of the class": lambda: replaced_forward(of_the_class, False),
    "code of the forward": lambda: replaced_forward(code_of_the_class, False),
    "forward of a child's class": lambda: replaced_forward(of_the_class, True),
    "code of a child's forward": lambda: replaced_forward(code_of_the_class, True),
    "forward of a child": lambda: replaced_forward(of_the_instance, True),
}


@may_fall_back
@each_entry
@cases(FUNCTIONS)
def test_a_function_that_the_forward_calls_changes(check):
    check()


# Opaque and big values


def with_value(make):
    return held(make, lambda shared: shared.value, attribute("value"))


def indexed(make, index=1, kind=float):
    return held(make, lambda values: float(values[index]), item(index, kind))


def swap_a_member(members, new):
    """Keep the size, so that only a look at the members finds the change."""
    members ^= {MIDDLE, -1}


def distribution(change):
    loc, scale = torch.zeros(WIDTH, device=DEVICE), torch.ones(WIDTH, device=DEVICE)
    prior = torch.distributions.Normal(loc, scale, validate_args=False)
    model = net(lambda self, x: self.last(prior.log_prob(self.linear(x).tanh())))
    return Program(model, changing(lambda new: change(prior, new)))


def pinned(read):
    return held(lambda: torch.ones(()).pin_memory(), read, torch.Tensor.fill_)


class Point(ctypes.Structure):
    _fields_ = (("value", ctypes.c_double),)


VALUES = {
    "shared value": with_value(lambda: multiprocessing.Value("d", 1.0, lock=False)),
    "shared value with a lock": with_value(lambda: multiprocessing.Value("d", 1.0)),
    "shared array": indexed(lambda: multiprocessing.Array("d", [1.0] * 3, lock=False)),
    "ctypes number": with_value(lambda: ctypes.c_double(1.0)),
    "ctypes structure": with_value(lambda: Point(1.0)),
    "bytearray": indexed(lambda: bytearray([1] * 3), kind=int),
    "array": indexed(lambda: array.array("d", [1.0] * 3)),
    "memoryview": indexed(lambda: memoryview(bytearray([1] * 3)), kind=int),
    "big list": indexed(lambda: [1.0] * BIG, MIDDLE),
    "big list, summed": held(lambda: [0.0] * BIG, lambda values: 1 + sum(values), item(MIDDLE)),
    "big dict": indexed(lambda: dict.fromkeys(range(BIG), 1.0), MIDDLE),
    "big set": held(lambda: set(range(BIG)), lambda s: 1.0 if MIDDLE in s else 2.0, swap_a_member),
    "small NumPy array": indexed(lambda: np.ones(3)),
    "big NumPy array": indexed(lambda: np.ones(15 * BIG), MIDDLE),
    "big CPU tensor": held(lambda: torch.ones(15 * BIG), lambda t: t[MIDDLE], item(MIDDLE)),
    "pinned scalar": pinned(lambda scalar: scalar),
    "pinned scalar, as a number": pinned(float),
    "distribution, new tensor": lambda: distribution(
        lambda prior, new: setattr(prior, "scale", torch.full_like(prior.scale, new))
    ),
    "distribution, in place": lambda: distribution(lambda prior, new: prior.scale.fill_(new)),
}
PINNED = ("pinned scalar", "pinned scalar, as a number")


@may_fall_back
@each_entry
@cases(VALUES, eager=("shared value with a lock", "big CPU tensor", *PINNED), gpu=PINNED)
def test_an_opaque_or_big_value_changes(check):
    check()


# Arguments and results


@dataclasses.dataclass
class Masked:
    values: torch.Tensor

    def __post_init__(self):
        self.mask, self.gain = self.values > 0, 1.0


def with_arguments(forward, arguments, **fields):
    """`arguments` gets the batch, and the value that changes."""
    box = Settings()
    return Program(
        net(forward),
        changing(lambda new: setattr(box, "plain", new)),
        arguments=lambda x: arguments(x, box.plain),
        **fields,
    )


def masking(self, batch):
    return self.last(self.linear(batch.values) * batch.mask * batch.gain)


def attending(self, query, key):
    y = self.linear(query) * self.last(key)
    return y.tanh() if query is key else y


def with_result(**extra):
    """`extra` has functions of the values, for what the forward sets on its result."""

    def forward(self, x):
        y = self.last(self.linear(x).tanh())
        return tagged(Masked(y), **{name: make(y) for name, make in extra.items()})

    return Program(net(forward), output=lambda result: result.values * result.mask * result.gain)


ARGUMENTS = {
    "derived mask": lambda: with_arguments(masking, lambda x, _: (Masked(x),)),
    "mask set by the caller": lambda: with_arguments(
        masking, lambda x, value: (tagged(Masked(x), mask=x > value - 1.5),)
    ),
    "number beside the fields": lambda: with_arguments(
        masking, lambda x, value: (tagged(Masked(x), gain=value),)
    ),
    "later attribute of a tensor": lambda: with_arguments(
        lambda self, x: self.last(self.linear(x) * getattr(x, "gain", 1.0)),
        lambda x, value: (x if value == 1 else tagged(x, gain=value),),
    ),
    "query is key at first": lambda: with_arguments(
        attending, lambda x, value: (x, x if value == 1 else x + 1)
    ),
    "query is key later": lambda: with_arguments(
        attending, lambda x, value: (x, x + 1 if value == 1 else x)
    ),
    "result with a derived mask": with_result,
    "result with a mask set later": lambda: with_result(mask=lambda y: y < 0.1),
    "result with a number set later": lambda: with_result(gain=lambda y: 2.0),
}


@may_fall_back
@each_entry
@cases(ARGUMENTS)
def test_an_argument_or_a_result_has_more_state_than_its_tensors(check):
    check()


# Effects that a replay cannot repeat


def drawing(make, draw):
    generator = make(0)
    return scaled(lambda: 0.5 + draw(generator), rewind=lambda: generator.seed(0))


def from_a_numpy_generator():
    generator = np.random.default_rng(0)
    bits, start = generator.bit_generator, generator.bit_generator.state
    return scaled(lambda: 0.5 + generator.random(), rewind=lambda: setattr(bits, "state", start))


def logging_at(level):
    logger, stream = logging.Logger("forward", level), io.StringIO()
    logger.manager = logging.Manager(logger)  # Or else `setLevel` would clear others' caches only.
    logger.addHandler(logging.StreamHandler(stream))
    return doing(
        lambda self, y: logger.info("%d rows", len(y)),
        lambda new: logger.setLevel(logging.INFO),
        state=stream.getvalue,
        rewind=lambda: (stream.seek(0), stream.truncate()),
    )


PERIOD = (0.5, 0.75, 1.0, 1.25, 1.5)


def generated():
    while True:
        yield from PERIOD


def iterating(iterator, where):
    table = {"gains": iterator}
    take = {
        "a dict": lambda self: next(table["gains"]),
        "an attribute": lambda self: next(self.gains),
        "a closure": lambda self: next(iterator),
    }[where]
    model = net(lambda self, x: self.last(self.linear(x).tanh() * take(self)))
    if where == "an attribute":
        model.gains = iterator
    # `in` runs it to the end of a period. A new iterator would be a change, and hide the effect.
    return Program(model, rewind=lambda: PERIOD[-1] in iterator)


def writing(values):
    def count(self, y):
        values[1] += 1

    return doing(count, state=lambda: list(values), rewind=lambda: item(1, int)(values, 0))


def recording(record):
    recorder = types.SimpleNamespace(is_on=False, seen=[])
    return doing(
        lambda self, y: recorder.is_on and record(recorder.seen, y),
        lambda new: setattr(recorder, "is_on", True),
        state=lambda: recorder.seen,
    )


def counting(gain=lambda model: 1.0):
    def forward(self, x):
        self.calls += 1
        return self.last(self.linear(x).tanh() * gain(self))

    model = net(forward, calls=0)
    return Program(model, state=lambda: model.calls, rewind=lambda: setattr(model, "calls", 0))


ITERATORS = {
    "cycle": lambda: itertools.cycle(PERIOD),
    "list iterator": lambda: iter([*PERIOD] * 20),
    "generator": generated,
}
EFFECTS = {
    "random": lambda: scaled(lambda: random.uniform(0.5, 1.5)),
    "own Random": lambda: drawing(random.Random, lambda own: own.random()),
    "NumPy random": lambda: scaled(lambda: float(np.random.uniform(0.5, 1.5))),
    "NumPy RandomState": lambda: drawing(np.random.RandomState, lambda own: own.rand()),
    "NumPy Generator": from_a_numpy_generator,
    "print": lambda: doing(lambda self, y: print(len(y), "rows")),
    "logging": lambda: logging_at(logging.INFO),
    **{
        f"{name} in {where}": lambda make=make, where=where: iterating(make(), where)
        for name, make in ITERATORS.items()
        for where in ("a dict", "an attribute", "a closure")
    },
    "write to a NumPy array": lambda: writing(np.zeros(3)),
    "write to an array": lambda: writing(array.array("i", [0] * 3)),
    "write to a bytearray": lambda: writing(bytearray(3)),
    "counter that a branch reads": lambda: counting(
        lambda model: 2.0 if model.calls > FIRST_CHANGE else 1.0
    ),
    "counter that is a factor": lambda: counting(lambda model: model.calls / 8),
}
SWITCHED_ON = {
    "logging switched on": lambda: logging_at(logging.WARNING),
    "print switched on": lambda: recording(lambda seen, y: print(len(y), "rows")),
    "recorder of tensors": lambda: recording(lambda seen, y: seen.append(y.detach())),
    "recorder of numbers": lambda: recording(lambda seen, y: seen.append(y.sum().item())),
}


@may_fall_back
@each_entry
@cases(EFFECTS | SWITCHED_ON, eager=EFFECTS)
def test_an_effect_happens_in_every_call(check):
    check()


# Stores that a replay repeats


def assigning():
    found = {}

    def store(self, y):
        found["mean"] = y.detach().mean(0)

    return dataclasses.replace(doing(store, state=lambda: found), between=lambda i: found.clear())


def appending(value):
    RECORDS.clear()
    return doing(
        lambda self, y: RECORDS.append(value(y)), state=lambda: RECORDS, rewind=RECORDS.clear
    )


def marking():
    context = types.SimpleNamespace(stage="outside")

    def mark(self, y):
        context.stage = "inside"

    program = doing(mark, state=lambda: context.stage)
    return dataclasses.replace(program, between=lambda i: setattr(context, "stage", "outside"))


def hooked():
    found = {}

    def hook(module, args, output):
        found["linear"] = output.detach()

    program = doing(lambda self, y: None, state=lambda: found)
    program.model.linear.register_forward_hook(hook)
    return program


STORES = {
    "hook puts a tensor in a dict": hooked,
    "tensor in a dict that is emptied": assigning,
    "tensor appended to a global list": lambda: appending(lambda y: y.detach().mean(0)),
    "number appended to a global list": lambda: appending(len),
    "plain value on a context object": marking,
    "counter that nothing reads": counting,
}


@each_entry
@cases(STORES)
def test_an_understood_store_is_repeated_after_a_replay(check):
    run = check()
    # One launch is the whole call. Graphs of the layers around an eager store would be two.
    assert sum(counts["forward"] == 1 for counts in run.launched[-4:]) >= 2
    assert run.handle.stats.replays >= 2
    assert not run.handle.stats.fallbacks


# Global switches


def flag(owner, name):
    return lambda: getattr(owner, name), lambda value: setattr(owner, name, value)


FLAGS = {
    "TF32 in matmul": flag(cuda.matmul, "allow_tf32"),
    "TF32 in cuDNN": flag(cudnn, "allow_tf32"),
    "fp16 reduction": flag(cuda.matmul, "allow_fp16_reduced_precision_reduction"),
    "bf16 reduction": flag(cuda.matmul, "allow_bf16_reduced_precision_reduction"),
    "fp16 accumulation": flag(cuda.matmul, "allow_fp16_accumulation"),
    "determinism": (torch.are_deterministic_algorithms_enabled, torch.use_deterministic_algorithms),
    "determinism in cuDNN": flag(cudnn, "deterministic"),
    "flash attention": (cuda.flash_sdp_enabled, cuda.enable_flash_sdp),
    "efficient attention": (cuda.mem_efficient_sdp_enabled, cuda.enable_mem_efficient_sdp),
    "cuDNN attention": (cuda.cudnn_sdp_enabled, cuda.enable_cudnn_sdp),
}


def _restore(get, set_, old):
    if get() != old:
        set_(old)


@contextlib.contextmanager
def restoring_switches():
    with contextlib.ExitStack() as stack:
        # Older releases of torch refuse deterministic matmuls without this.
        stack.enter_context(mock.patch.dict(os.environ, CUBLAS_WORKSPACE_CONFIG=":4096:8"))
        for get, set_ in (*FLAGS.values(), (torch.get_default_dtype, torch.set_default_dtype)):
            stack.callback(_restore, get, set_, get())
        yield


def flipped(get, set_):
    """The forward does not ask for the switch: only torch's kernels do."""

    def forward(self, x):
        y = self.linear(x)[None, None]
        return self.last(nn.functional.scaled_dot_product_attention(y, y, y)[0, 0])

    other = not get()
    return Program(net(forward), changing(lambda new: set_(other)))


def asked(get, set_):
    first = get()
    return scaled(lambda: 1.0 if get() == first else 2.0, lambda new: set_(not first))


def default_dtype():
    return scaled(
        lambda: torch.full((WIDTH,), 1 / 3, device=DEVICE).float(),
        lambda new: torch.set_default_dtype(torch.bfloat16),
    )


def inference_mode():
    modes = [torch.no_grad]
    program = scaled(
        lambda: 2.0 if torch.is_inference_mode_enabled() else 1.0,
        lambda new: modes.append(torch.inference_mode),
        mode=lambda: modes[-1](),
    )
    program.model.eval()
    return program


SWITCHES = {name: functools.partial(flipped, *pair) for name, pair in FLAGS.items()} | {
    "TF32, asked": lambda: asked(*FLAGS["TF32 in matmul"]),
    "determinism, asked": lambda: asked(*FLAGS["determinism"]),
    "flash attention, asked": lambda: asked(*FLAGS["flash attention"]),
    "default dtype": default_dtype,
    "inference mode, asked": inference_mode,
}


@may_fall_back
@each_entry
@cases(SWITCHES)
def test_a_global_switch_changes(check):
    counts = check(around=restoring_switches).launched[FIRST_CHANGE:]
    # Another kernel may give the same numbers, so see that no graph from before is launched.
    before_a_capture = itertools.takewhile(lambda step: not step["capture"], counts)
    assert not replays(before_a_capture), "a graph from before the switch replayed"


@pytest.mark.parametrize("first", ["ieee", "tf32"])
def test_the_precision_changes_by_its_newer_name(first, request):
    """The older getter then raises, or no longer does."""
    if torch.__version__ < "2.9":
        pytest.skip("this torch has only the older name")
    before, cuda.matmul.fp32_precision = cuda.matmul.fp32_precision, first
    request.addfinalizer(lambda: setattr(cuda.matmul, "fp32_precision", before))
    both(models := pair(), step)
    cuda.matmul.fp32_precision = "tf32" if first == "ieee" else "ieee"
    falls_back(models, "attribute", "matmul_precision")
    cuda.matmul.fp32_precision = first
    both(models, step)


# With `_order`, a call has no eager route


def ordered(model):
    return make_graphed_callables((model,), ((randn(grad=True),),), _order=[1, -1])[0]


@cases({"global": own_global, "config field": config_field, "int attribute": own_attribute})
def test_a_changed_value_is_an_error_where_no_eager_route_exists(make):
    program, x = make(), randn(grad=True)
    expected, graph = program.model(x).detach(), ordered(program.model)
    with launches.counted() as launched:
        close((y := graph(x)).detach(), expected)
        y.sum().backward()
    assert launched == {"forward": 1, "backward": 1}
    program.between(FIRST_CHANGE)
    with pytest.raises(FallbackError):
        graph(x)


def test_a_skipped_effect_is_reported_at_the_capture_where_no_eager_route_exists():
    model, x = EFFECTS["print"]().model, randn(grad=True)
    expected = model(x).detach()
    with pytest.warns(FallbackWarning):
        graph = ordered(model)
    with launches.counted() as launched:
        close((y := graph(x)).detach(), expected)
        y.sum().backward()
    assert launched == {"forward": 1, "backward": 1}


@each_entry
@pytest.mark.parametrize("change", [None, "a keyword", "a keyword, in place", "the function"])
@may_fall_back
def test_a_partial_that_is_made_anew_for_each_step(entry, change):
    def make():
        model = net(lambda self, x: self.last(self.activation(self.linear(x))))

        def between(i):
            is_late = i >= FIRST_CHANGE
            if is_late and change == "a keyword, in place":
                model.activation.keywords["alpha"] = 3.0
                return
            name = "celu" if is_late and change == "the function" else "elu"
            alpha = 3.0 if is_late and change == "a keyword" else 2.0
            model.activation = functools.partial(getattr(torch.nn.functional, name), alpha=alpha)

        between(0)
        return Program(model, between)

    launched = compared(make, entry).launched
    assert replays(launched[:FIRST_CHANGE]) >= 4
    assert change or replays(launched[FIRST_CHANGE:]) >= 3
